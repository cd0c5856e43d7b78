"""Hydra as runner uses it: its global state, the interpolations of conf/, and the `hydra` keys that cannot apply."""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra import version
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from omegaconf import DictConfig, OmegaConf

from runner.config.hydra_private import SourcesRegistry
from runner.config.overrides import override_key
from runner.config.search_path import SnapshotSource
from runner.errors import UsageError, require

_OF_SWEEPS = ("search.", "hydra.launcher", "hydra.sweeper", "hydra.sweep.subdir")
_WHY = "cannot apply: a run keeps its working folder and environment, and writes its own files. Remove it."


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


def set_up_hydra() -> None:
    """Do what `hydra.main` would do in each process, and add our resolvers and the reader of snapshots."""
    version.setbase("1.3")
    setup_globals()
    SourcesRegistry.instance().register(SnapshotSource)
    JobRuntime().set("name", "runner")
    OmegaConf.register_new_resolver("suggested", _suggested, replace=True)
    OmegaConf.register_new_resolver("when", _when, replace=True)
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(2), replace=True, use_cache=True)


@contextmanager
def hydra_left_as_found() -> Iterator[None]:
    """Restore Hydra's singletons and OmegaConf's resolvers afterwards, as Hydra's launchers carry them to a job."""
    state = Singleton.get_state()
    try:
        yield
    finally:
        Singleton.set_state(state)


def refuse_unused(hydra: DictConfig, given: Collection[str]) -> None:
    """Refuse Hydra's settings that a run ignores. `given` are the keys and groups that the user set."""
    in_effect = {
        "hydra.job.chdir": hydra.job.chdir,
        "hydra.job.env_copy": hydra.job.env_copy,
        "hydra.job.env_set": hydra.job.env_set,
        "hydra.verbose": hydra.verbose,
        "hydra.output_subdir": hydra.output_subdir,
    }
    for name in ("job_logging", "hydra_logging"):
        in_effect[f"hydra.{name}"] = hydra[name].get("root") or {"handlers", "loggers"} & set(hydra[name])
    for name in ("hydra.help", "hydra.hydra_help"):
        in_effect[name] = any(key.replace("/", ".").startswith(name) for key in given)
    for key, value in in_effect.items():
        require(not value, f"{key} {_WHY}")


def refuse_logging_option(text: str) -> None:
    """Look in a file's own text, since runner.yaml's choice of `none` wins over it and leaves no trace of it."""
    if match := re.search(r"^[^#\n]*hydra/(\w+_logging): *(?!none\b)\w", text, re.MULTILINE):
        raise UsageError(f"hydra.{match[1]} {_WHY}")


def refuse_keys_of_the_other_mode(overrides: Sequence[str], sweep: bool) -> None:
    """Refuse a sweep's keys on a single run's command line, and the reverse. A file may serve both."""
    keys = [override_key(line) for line in overrides]
    if not {"hydra.run.dir", "hydra.sweep.dir"} <= set(keys):  # a script may give both, to serve either mode
        require(not sweep or "hydra.run.dir" not in keys, "A sweep is placed with hydra.sweep.dir, not hydra.run.dir.")
        require(sweep or "hydra.sweep.dir" not in keys, "hydra.sweep.dir places a sweep. Add -m, or use hydra.run.dir.")
    for key in keys:
        dotted = key.replace("/", ".")
        is_for_sweeps = key in ("cluster", "search") or dotted.startswith(_OF_SWEEPS)
        require(sweep or not is_for_sweeps, f"{key} applies only with -m, also for a single job. Add -m.")
