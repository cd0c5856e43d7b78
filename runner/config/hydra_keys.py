"""Refusing the keys under `hydra` that would have no effect on a run."""

import re
from collections.abc import Collection, Sequence

from omegaconf import DictConfig

from runner.config.overrides import override_key
from runner.errors import UsageError, require

_WHY = "cannot apply: a run keeps its working folder and environment, and writes its own files. Remove it."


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
        is_for_sweeps = key == "cluster" or dotted.startswith(("hydra.launcher", "hydra.sweeper", "hydra.sweep.subdir"))
        require(sweep or not is_for_sweeps, f"{key} applies only with -m, also for a single job. Add -m.")
