"""Every private name of Hydra that runner uses. tests/config/test_hydra.py fails when one of them moves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

__all__ = [
    "BasicSweeper",
    "Callbacks",
    "HookedLoader",
    "Hydra",
    "SourcesRegistry",
    "create_config_search_path",
    "get_overrides_dirname",
]


class HookedLoader(ConfigLoaderImpl):
    """Hydra's loader, with public names for the steps that a subclass takes part in."""

    def files_to_merge(self, defaults: list[ResultDefault]) -> list[ResultDefault]:
        return defaults

    def load_file(self, default: ResultDefault, load: Callable[[], ConfigResult]) -> ConfigResult:
        return load()

    def check_file(self, file: Path) -> None:
        """Look at a YAML file before Hydra parses it."""

    def search(self, config_name: str | None, overrides: list[str]) -> Any:
        """Return the repository of all the files in reach, with those of hydra.searchpath."""
        return self._parse_overrides_and_create_caching_repo(config_name, overrides)[1]

    def completions(self, config_name: str, line: str) -> list[str]:
        return DefaultCompletionPlugin(self)._query(config_name, line)

    def _process_config_searchpath(self, config_name: str | None, parsed_overrides: Any, repo: Any) -> None:
        load = repo.delegate.load_config  # `repo` is new for each config, and asks this once for each file

        def checked_load(config_path: str) -> Any:
            for source in repo.get_sources():
                file = Path(source.path, f"{config_path.removesuffix('.yaml')}.yaml")
                if source.scheme() == "file" and file.is_file():
                    self.check_file(file)
                    break
            return load(config_path=config_path)

        repo.delegate.load_config = checked_load
        super()._process_config_searchpath(config_name, parsed_overrides, repo)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        return super()._compose_config_from_defaults_list(self.files_to_merge(defaults), repo)

    def _load_single_config(self, default: ResultDefault, repo: Any) -> ConfigResult:
        return self.load_file(default, lambda: ConfigLoaderImpl._load_single_config(self, default, repo))
