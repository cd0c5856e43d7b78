"""`runner.train` and `runner.datamodule`: the command line's work, inside a process that belongs to the user."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from runner.config.compose import Composed, compose
from runner.config.hydra_setup import hydra_left_as_found, refuse_keys_of_the_other_mode
from runner.config.overrides import override_key, quote_overrides
from runner.config.secrets import refuse_secret_arguments
from runner.errors import Interrupted, UsageError, require
from runner.launch.open_data import OpenData
from runner.launch.results import Run
from runner.launch.run import run
from runner.launch.spec import RunSpec
from runner.launch.start import Launch
from runner.training.experiment import Prepared
from runner.training.memory import free_gpu_memory
from runner.training.process import left_as_found

if TYPE_CHECKING:
    from runner.training.user_datamodule import PlainDataModule

_DATA_SECTIONS = ("data", "tokenizer", "padding", "refresh", "seed", "cache_dir", "experiment")
# A pretrained model brings its tokenizer or its audio features.
_MODEL_KEYS_THAT_SHAPE_DATA = ("model", "model.name", "model.revision", "model.subsample", "model.adapter")


def train(overrides: Sequence[str], data: Any, callbacks: Sequence[Any] | None) -> Run:
    require(isinstance(callbacks, Sequence | None), "callbacks takes a list. Put a single one in it: callbacks=[mine].")
    try:
        with left_as_found(), hydra_left_as_found():
            composed = _compose(overrides)
            command = f"runner.train({list(overrides)!r}{'' if data is None else ', data=...'})"
            launch = Launch(command, data=OpenData(data), callbacks=tuple(callbacks or ()))
            return run(composed, launch)
    except Interrupted as interruption:
        # The run has saved. The signal goes on to the caller's handler, which for Ctrl-C raises KeyboardInterrupt.
        signal.raise_signal(interruption.signal_number)
        raise
    finally:
        free_gpu_memory()


def datamodule(overrides: Sequence[str], data: Any) -> "PlainDataModule":
    with left_as_found(), hydra_left_as_found():
        composed, opener = _compose(overrides), OpenData(data)
        spec, corpus = opener.open(RunSpec.build(composed))
        model_shapes_data = bool(corpus.columns.audio) or not spec.experiment.tokenizer.learns
        _refuse_keys_of_training(overrides, spec.config, model_shapes_data)
        reasons = spec.experiment.refresh.depends_on_training
        require(
            not reasons,
            f"{' and '.join(reasons)}, but runner.datamodule does not see your model, losses or scores. Use "
            "runner.train, or a refresh that asks only for `epoch`.",
        )
        counts_from_end = any(stage.epoch < 0 for stage in spec.experiment.refresh.stages)
        is_fixed = counts_from_end or "trainer.max_epochs" in composed.given
        max_epochs = spec.experiment.epochs(corpus) if is_fixed else None

        from runner.training.user_datamodule import PlainDataModule

        settings = replace(spec.composed, source=None)  # Hydra's own objects do not pickle for spawned ranks
        return PlainDataModule(partial(_prepare, settings, opener), max_epochs)


def _prepare(composed: Composed, opener: OpenData) -> Prepared:
    with left_as_found():
        spec, corpus = opener.open(RunSpec.build(composed))
        return Prepared(spec.experiment, corpus)


def _compose(overrides: Sequence[str]) -> Composed:
    require(
        isinstance(overrides, Sequence)
        and not isinstance(overrides, str)
        and all(isinstance(line, str) for line in overrides),
        'The overrides are a list of texts, as in ["data=toxic", "padding=fixed"].',
    )
    refuse_secret_arguments(list(overrides))
    refuse_keys_of_the_other_mode(overrides, sweep=False)
    composed = compose(quote_overrides(overrides, sweep=False))
    require(not composed.asks_for_sweep, "hydra.mode=MULTIRUN cannot apply: a call makes one run. Call it in a loop.")
    return composed


def _refuse_keys_of_training(overrides: Sequence[str], config: dict[str, Any], model_shapes_data: bool) -> None:
    allowed = ("trainer.max_epochs", *(_MODEL_KEYS_THAT_SHAPE_DATA if model_shapes_data else ()))
    for key in (override_key(line) for line in overrides):
        section = key.partition(".")[0]
        require(
            key in allowed or section in _DATA_SECTIONS,
            f"{key} cannot apply: runner.datamodule only makes batches. Set it on your own model, optimizer or "
            "Trainer, or use runner.train.",
        )
    require(
        config["data"].get("class_weights") is None,
        "data.class_weights cannot apply: with runner.datamodule the loss is your own. Weight the classes there.",
    )
    task = config["data"].get("task")
    settings = [name for name in task if name != "_target_"] if isinstance(task, Mapping) else []
    if settings:
        raise UsageError(f"data.task.{settings[0]} cannot apply: with runner.datamodule the loss is your own.")
