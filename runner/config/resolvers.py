"""The interpolations that conf/ uses, and the rest of what Hydra needs set up in each process."""

import secrets
from typing import Any

from hydra import version
from hydra.core.utils import JobRuntime, setup_globals
from omegaconf import DictConfig, OmegaConf

from runner.config.hydra_private import SourcesRegistry
from runner.config.snapshot import SnapshotSource


def _suggested(key: str, default: Any = None, *, _root_: DictConfig) -> Any:
    """Resolve ${suggested:lr,0.001} to what the model, or else the data, suggests for the other groups."""
    for group in ("model", "data"):
        published = OmegaConf.select(_root_, f"{group}.suggested")
        if published is not None and key in published:
            return published[key]
    return default


def _when(key: str, value: Any, then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """Resolve ${when:data.audio,null,512,null}, a default that depends on another key. A missing key is null."""
    return then if OmegaConf.select(_root_, key) == value else otherwise


def register_resolvers() -> None:
    version.setbase("1.3")
    setup_globals()
    SourcesRegistry.instance().register(SnapshotSource)
    JobRuntime().set("name", "runner")
    OmegaConf.register_new_resolver("suggested", _suggested, replace=True)
    OmegaConf.register_new_resolver("when", _when, replace=True)
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(2), replace=True, use_cache=True)
