"""Where composing starts: the primary config, and the user's folders of configs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import require
from runner.runs.folder import read_yaml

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
        return cls((name or ROOT_CONFIG).removesuffix(".yaml"), path, extra)

    def folders(self) -> list[Path]:
        """Return the user's folders, in the order in which they are searched."""
        folders = [Path(self.path or Path.cwd() / "conf"), *map(Path, self.dirs)]
        return [folder for folder in folders if folder.is_dir()]

    def saved_run(self) -> dict[str, Any] | None:
        """Return the primary config if it is the config.yaml that a run wrote, which is complete and resolved."""
        files = [folder / f"{self.name}.yaml" for folder in self.folders()]
        file = next((file for file in files if file.is_file()), None)
        if file is None or b"\nchoice:" not in file.read_bytes():
            return None
        config = read_yaml(file)
        return None if "defaults" in config else config


DEFAULT_ROOT = Root()
