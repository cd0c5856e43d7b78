"""What is refused, or warned of, before the first step: in the model, the monitor, the limits and the callbacks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as lightning
import torch
from pytorch_lightning import callbacks as stock

from runner.console import notice
from runner.data.corpus import SOURCE
from runner.data.epoch import Window
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.data.seeds import Purpose, generator
from runner.errors import UsageError, require
from runner.models.base import Model
from runner.runs.folder import RunFolder
from runner.tasks.base import Task
from runner.tasks.checks import check_class_weights, check_model
from runner.training.experiment import Prepared
from runner.training.settings import Monitor, require_lightning_object

_ROWS_TO_TRY = 3
_FEW_VALIDATION_ROWS = 200
_SHARE_WORTH_TELLING = 0.01  # of the tokens, if a limit cuts them off
# These callbacks would change what the run has planned in advance, or be overruled by it.
_INSTEAD = {
    stock.BatchSizeFinder: "Set padding.batch_size: a run tries its largest batch before the first step.",
    stock.LearningRateFinder: "Sweep the rate instead: -m optim.lr=1e-4,1e-3,1e-2.",
    stock.GradientAccumulationScheduler: "Set trainer.accumulate_grad_batches, or padding in refresh.stages.",
    stock.StochasticWeightAveraging: "Use callbacks=ema, or pytorch_lightning.callbacks.WeightAveraging.",
    stock.OnExceptionCheckpoint: "The run saves and resumes by itself. See checkpoint.every_n_minutes.",
    stock.BaseFinetuning: "Give parts of the model their own rates with optim.groups.",
}


def try_first_rows(prepared: Prepared, model: Model, task: Task) -> list[str]:
    """Put a few training rows through every part of the run, and return the names of the metrics that come of it."""
    corpus, pipeline = prepared.corpus, prepared.pipeline
    task.check_data(corpus)
    rows = corpus.train.slice(0, _ROWS_TO_TRY)
    first, *others = (batch.tensors() for batch in HeldOut.of(rows, prepared.encoding, prepared.eval_padding).batches())
    for stage in pipeline.refresh.stages:
        for transform in stage.batch_transforms:
            transform.check(first.map(torch.clone), generator(0, Purpose.BATCH_TRANSFORM), **pipeline.offered)
    parts = [check_model(model, task, first, prepared.sizes(task).packed)]
    if corpus.class_weights is not None:
        check_class_weights(model, prepared.experiment.make_task, prepared.encoding, first)
    require(
        any(parameter.requires_grad for parameter in model.parameters()),
        "The model has no parameters to train. Assign its layers to attributes in __init__.",
    )
    prepared.experiment.optim.build(model)
    if not task.causal:  # a row that was split can be scored only with all its items, unless its score is a sum
        parts += [check_model(model, task, batch, False) for batch in others]
    scored = task.join(parts)
    return ["loss", *task.metrics(scored, rows.take(scored.rows))]


def check_validation(prepared: Prepared, task: Task, metrics: list[str]) -> Monitor:
    """Return the monitor, with a metric that validation will give and its direction."""
    experiment, val = prepared.experiment, prepared.corpus.val
    if SOURCE in val.column_names:
        metrics = metrics + [f"{metric}/{source}" for metric in metrics for source in val[SOURCE].unique().to_pylist()]
        for key in metrics:
            require(
                metrics.count(key) == 1, f"val/{key} would be both a label's score and a source's. Rename that source."
            )
    if experiment.trainer.fast_dev_run:
        notice("trainer.fast_dev_run scores only the first held-out rows. Do not report its results.")
    suggested = Monitor(), Monitor(metric="val/loss")  # by the defaults, or by a data set
    idle = replace(experiment.monitor, min_rows=0) in suggested
    require(len(val) or idle, "monitor.* cannot apply: there are no validation rows.")
    if "val" in prepared.pipeline.refresh.splits:
        notice(
            "The validation rows are redrawn too, so their scores move with each refresh and not only with the model."
        )
    monitor = experiment.monitor.settled(task.monitor, metrics, task.all_directions)
    noise = task.noise(str(monitor.metric).removeprefix("val/"), max(len(val), 1))
    if (least := monitor.min_rows) == "auto":
        least = _FEW_VALIDATION_ROWS if experiment.model_needs.pretrained and not experiment.monitor.metric else 0
    else:
        require(noise or not least, "monitor.min_rows cannot apply: it is for a classifier's accuracy, AUC or F1.")
    monitor.noise = noise if len(val) < least else 0.0
    return monitor


def tell_of_lost_tokens(prepared: Prepared, window: Window | None) -> None:
    """Warn if a limit keeps a real share of the text from the model: in a training `window`, or else in scoring."""
    if window and _tell_of_truncation(window.lengths, window.stage.padding, "training items", "padding"):
        return
    padding, held_out = prepared.eval_padding, prepared.test if len(prepared.corpus.test) else prepared.plain_val
    section = "padding.eval" if (padding.limits != prepared.paddings[0].limits).any() else "padding"
    _tell_of_truncation(held_out.items.lengths, padding, "held-out rows", section)


def _tell_of_truncation(lengths: np.ndarray, padding: Padding, rows: str, section: str) -> bool:
    """Return whether there was any to tell. `lengths` is [items, fields], before truncation."""
    key = f"{section}.max_length"
    lost = lengths - padding.kept(lengths)
    if lost.sum() <= _SHARE_WORTH_TELLING * lengths.sum():
        return False
    notice(
        f"{key} cuts off {lost.sum() / lengths.sum():.0%} of the tokens of the {rows}, and shortens "
        f"{lost.any(axis=1).mean():.0%} of them. To keep all, set {key}={lengths.max()}."
    )
    return True


def check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        require_lightning_object(callback, lightning.Callback, "callbacks")
        for kind, instead in _INSTEAD.items():
            require(not isinstance(callback, kind), f"callbacks: {type(callback).__name__} cannot apply. {instead}")


def place_model_checkpoints(callbacks: Sequence[lightning.Callback], folder: RunFolder) -> None:
    """Give each ModelCheckpoint a folder other than the run's, whose last.ckpt it would overwrite or delete."""
    ours = folder.last_checkpoint.parent.resolve()
    for callback in callbacks:
        if isinstance(callback, stock.ModelCheckpoint):
            callback.dirpath = callback.dirpath or str(ours / "lightning")
            require(
                Path(callback.dirpath).resolve() != ours,
                f"callbacks: {ours} holds the run's own checkpoints. Give ModelCheckpoint another dirpath, or none.",
            )


def class_names(callbacks: Sequence[lightning.Callback]) -> list[str]:
    return sorted(type(callback).__name__ for callback in callbacks)


def refuse_other_callbacks(saved: list[str], callbacks: Sequence[lightning.Callback], folder: RunFolder) -> None:
    """Refuse a resume without the callbacks that were passed from Python, which the config does not hold."""
    given = class_names(callbacks)
    if saved != given:
        raise UsageError(
            f"The run in {folder.path} began with the callbacks [{', '.join(saved)}], and would go on with "
            f"[{', '.join(given)}]. Call runner.train again with the same callbacks= and hydra.run.dir."
        )
