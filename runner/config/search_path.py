"""Where config files are found: in the user's folders, then in a stored run's snapshot, then in our conf/.

A snapshot holds the files of conf/ as they were when a run or a sweep began, so that later changes of default never
reach it. It is one JSON file in that folder: {"format": ..., "files": {"model/gru.yaml": "its text", ...}}.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.errors import require
from runner.runs.atomic import write_text
from runner.runs.folder import SNAPSHOT_FILE, read_versioned, read_yaml, to_json
from runner.runs.migrate import stamped
from runner.runs.yaml_aliases import refuse_alias_nest

ROOT_CONFIG = "runner"  # not "config", which a user's own ./conf is likely to hold


@dataclass(frozen=True)
class Root:
    """What --config-name, --config-path and --config-dir say. A sweep stores it, so its paths are absolute."""

    name: str = ROOT_CONFIG
    path: str | None = None  # in place of ./conf
    dirs: Sequence[str] = ()  # searched after it

    @classmethod
    def of(cls, name: str | None, path: str | None, dirs: Sequence[str]) -> "Root":
        def absolute(folder: str, flag: str) -> str:
            found = Path(folder).expanduser().absolute()
            require(found.is_dir(), f"{flag} {folder}: there is no such folder. Name a file with --config-name.")
            return str(found)

        if path is not None:
            path = absolute(path, "--config-path")
            require(
                name or not (Path(path) / "config.yaml").is_file() or (Path(path) / f"{ROOT_CONFIG}.yaml").is_file(),
                f"{path} holds a config.yaml. To start from it, add --config-name config.",
            )
        extra = tuple(absolute(folder, "--config-dir") for folder in dirs)
        root, file = cls((name or ROOT_CONFIG).removesuffix(".yaml"), path, extra), Path(name or "").expanduser()
        if not name or not name.endswith(".yaml") or (root.file() and not file.is_absolute()):
            return root
        if not file.is_file():  # such as runner.yaml, which is in none of the user's folders
            require(not file.parent.name, f"--config-name {name}: there is no such file.")
            return root
        return cls(file.stem, str(file.absolute().parent), tuple(map(str, root.folders())))

    def flags(self) -> list[str]:
        """Return the flags that give this root."""
        pairs = [("--config-name", self.name != ROOT_CONFIG and self.name), ("--config-path", self.path)]
        pairs += [("--config-dir", folder) for folder in self.dirs]
        return [word for flag, value in pairs if value for word in (flag, str(value))]

    def file(self) -> Path | None:
        """Return the primary config, if it is in one of the user's folders."""
        return next(filter(Path.is_file, (folder / f"{self.name}.yaml" for folder in self.folders())), None)

    def folders(self) -> list[Path]:
        """Return the user's folders, in the order in which they are searched."""
        folders = [Path(self.path or Path.cwd() / "conf"), *map(Path, self.dirs)]
        return [folder for folder in folders if folder.is_dir()]

    def saved_run(self) -> dict[str, Any] | None:
        """Return the primary config if it is the config.yaml that a run wrote, which is complete and resolved."""
        file = self.file()
        if file is None or b"\nchoice:" not in file.read_bytes():
            return None
        config = read_yaml(file)
        return None if "defaults" in config else config


DEFAULT_ROOT = Root()


def write_snapshot(folder: Path, files: Mapping[str, str], like: Mapping[str, Any] | None = None) -> None:
    """Write the files as of today's format, or as of that of the snapshot `like` that they come from."""
    write_text(folder / SNAPSHOT_FILE, to_json(stamped({"files": dict(sorted(files.items()))}, like), indent=1))


class SnapshotSource(ConfigSource):
    """Lets Hydra read `snapshot://FILE` as if it were a folder of configs."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.files: dict[str, str] = read_versioned(Path(self.path))["files"]

    @staticmethod
    def scheme() -> str:
        return "snapshot"

    def available(self) -> bool:
        return True

    def load_config(self, config_path: str) -> ConfigResult:
        text = self.files[self._normalize_file_name(config_path)]
        refuse_alias_nest(text, f"{config_path} in {self.path}")
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(text), self._get_header_dict(text))

    def is_config(self, config_path: str) -> bool:
        return self._normalize_file_name(config_path) in self.files

    def is_group(self, config_path: str) -> bool:
        return any(name.startswith(f"{config_path}/") for name in self.files)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """List a group's options. Nested groups are left to the folders behind this source."""
        if results_filter is ObjectType.GROUP:
            return []
        return sorted(Path(name).stem for name in self.files if Path(name).parent == Path(config_path))
