"""The files of conf/ as they were when a run or a sweep began, so that later changes of default never reach it.

A snapshot is one JSON file: {"format": 2, "files": {"model/gru.yaml": "its text", ...}}. A run or a sweep writes one
into its folder. Format 1 wrote none, so all of release 1's conf/ is kept in format_1.json, which must never change.
"""

from collections.abc import Mapping
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.runs.aliases import refuse_alias_nest
from runner.runs.atomic import write_text
from runner.runs.folder import SNAPSHOT_FILE, SWEEP_FILE, RunFolder, format_of, read_versioned, to_json

RELEASE_1 = Path(__file__).with_name("format_1.json")


def find_snapshot(path: Path) -> Path | None:
    """Return the snapshot that the run or sweep in this folder began with, or None if the folder holds neither."""
    folder = RunFolder(path)
    if (folder.path / SWEEP_FILE).is_file():
        began_in = read_versioned(folder.path / SWEEP_FILE)["format"]
    elif folder.exists() and "choice" in (config := folder.config()):
        began_in = format_of(config)
    else:
        return None
    if began_in == 1:
        return RELEASE_1
    candidates = [folder.path / SNAPSHOT_FILE]
    if (folder.path.parent / SWEEP_FILE).is_file():  # a sweep keeps one for all its jobs
        candidates.append(folder.path.parent / SNAPSHOT_FILE)
    return next((file for file in candidates if file.is_file()), None)


def write_snapshot(folder: Path, files: Mapping[str, str], run_format: int) -> None:
    write_text(folder / SNAPSHOT_FILE, to_json({"format": run_format, "files": dict(sorted(files.items()))}, indent=1))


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
