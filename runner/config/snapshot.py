"""The files of conf/ as they were when a run or a sweep began, so that later changes of default never reach it.

A snapshot is one JSON file: {"format": ..., "files": {"model/gru.yaml": "its text", ...}}. A run or a sweep writes one
into its folder. A config that is composed from it has its format, until runs/migrate.py has brought that up to date.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.runs.aliases import refuse_alias_nest
from runner.runs.atomic import write_text
from runner.runs.folder import SNAPSHOT_FILE, RunFolder, read_versioned, to_json
from runner.runs.migrate import stamped


def find_snapshot(path: Path) -> Path | None:
    return RunFolder(path).snapshot()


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
