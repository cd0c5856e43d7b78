"""Which of a run's settings the user has changed from their defaults."""

import functools
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from runner.config.compose import Composed
from runner.config.loader import Loader
from runner.config.search_path import ROOT_CONFIG
from runner.errors import UsageError
from runner.runs.folder import flatten


def changed_keys(composed: Composed, options: tuple[str, ...]) -> list[str]:
    """Return the keys and groups that were given, but for those to which `options` alone lead as well."""
    try:
        defaults = _config_of(options, Path.cwd())
    except UsageError:  # an option is in a folder that only this run's command named
        return sorted(composed.given)

    def is_changed(key: str) -> bool:
        if key in composed.config["choice"]:
            return bool(composed.config["choice"][key] != defaults.hydra.runtime.choices.get(key))
        return key not in own or bool(own[key] != OmegaConf.select(defaults, key, throw_on_resolution_failure=False))

    own = flatten(composed.config)
    return sorted(filter(is_changed, composed.given))


@functools.lru_cache(64)  # a sweep's jobs share theirs
def _config_of(options: tuple[str, ...], working_folder: Path) -> Any:
    return Loader().load_configuration(ROOT_CONFIG, list(options), RunMode.RUN)
