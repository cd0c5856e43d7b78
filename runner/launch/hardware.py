"""A run that goes on with other ranks, or on another device, precision or number of threads.

Its config.yaml stays as it began, and so do the rows of each step. results.json says what has changed since.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.console import notice
from runner.data.background import cores
from runner.launch.spec import RunSpec
from runner.runs.own_code import PREFIX
from runner.runs.same_run import HARDWARE, ranks_of
from runner.training.settings import TrainerSettings

_CHANGED = "resume/trainer."
_DECIDE_THE_BITS = ("device", "precision", "ranks", "threads", "version/runner", "version/torch")


def with_steps_as_begun(spec: RunSpec, begun: Mapping[str, Any] | None) -> RunSpec:
    """Return a run that takes the steps of the config that it has `begun` with, on the hardware of `spec`."""
    if begun is None:
        return spec
    then = {key: begun["trainer"][key] for key in (*HARDWARE, "accumulate_grad_batches") if key in begun["trainer"]}
    trainer = replace(spec.experiment.trainer, accumulate_grad_batches=then["accumulate_grad_batches"])
    trainer.planned_ranks = ranks_of(begun)
    if trainer.strategy == "fsdp" and trainer.ranks == 1:
        trainer.strategy = "auto"
    option = {group: name for group, name in begun["choice"].items() if group == "trainer"}
    composed = spec.composed.with_settings("trainer", then).with_settings("choice", option)
    return RunSpec(composed, replace(spec.experiment, trainer=trainer))


def with_latest_hardware(config: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's config with the hardware on which it ran last."""
    changed = {key.removeprefix(_CHANGED): value for key, value in results.items() if key.startswith(_CHANGED)}
    return {**config, "trainer": config["trainer"] | changed}


def threads_to_keep(earlier: Mapping[str, Any], ranks: int) -> int | None:
    """Return the threads that the run had, if it can have them again. With others, sums round differently."""
    can_keep = "OMP_NUM_THREADS" not in os.environ and earlier.get("ranks") == ranks
    return earlier["threads"] if can_keep and earlier.get("threads", 0) in range(1, cores() + 1) else None


def resume_facts(
    asked: Mapping[str, Any], spec: RunSpec, earlier: Mapping[str, Any], facts: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `resume/*` results, and say what differs. `asked` is this launch's config, and `facts` its results."""
    if not earlier:
        return {"resume/exact": True}
    then, now, settings = spec.config["trainer"], asked["trainer"], spec.experiment.trainer
    changes = [
        f"{key} {facts.get(key)} in place of {value}"
        for key, value in earlier.items()
        if (key in _DECIDE_THE_BITS or key.startswith(PREFIX)) and facts.get(key) != value
    ]
    if then["strategy"] != now["strategy"] and any(one["strategy"] not in ("auto", "ddp") for one in (then, now)):
        changes.append(f"strategy {now['strategy']} in place of {then['strategy']}")
    if changes:
        notice(f"Going on with {', '.join(changes)}, so the weights may differ from those of a run that never stopped.")
    if settings.ranks != settings.planned_ranks:
        _tell_of_steps(settings)
    can_repeat = (facts["device"] == "cpu" or settings.deterministic is True) and settings.max_time is None
    exact = earlier.get("resume/exact", True) and can_repeat and not changes
    return {"resume/exact": exact} | {_CHANGED + key: now[key] for key in HARDWARE if now.get(key) != then.get(key)}


def _tell_of_steps(settings: TrainerSettings) -> None:
    planned, taken = settings.batches_a_step, settings.ranks * settings.batches_a_rank
    split = f", for which its {planned} batch(es) are split into {taken}" if taken != planned else ""
    notice(f"Each step keeps its rows: {settings.ranks} rank(s) take {settings.batches_a_rank} batch(es) each{split}.")
