"""The user's Lightning callbacks: which can take part in a run, and where they write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
from pytorch_lightning import callbacks as stock

from runner.errors import UsageError, require
from runner.runs.folder import RunFolder
from runner.training.settings import require_lightning_object

# These would change what the run has planned in advance, or be overruled by it.
_INSTEAD = {
    stock.BatchSizeFinder: "Set padding.batch_size: a run tries its largest batch before the first step.",
    stock.LearningRateFinder: "Sweep the rate instead: -m optim.lr=1e-4,1e-3,1e-2.",
    stock.GradientAccumulationScheduler: "Set trainer.accumulate_grad_batches, or padding in refresh.stages.",
    stock.StochasticWeightAveraging: "Use callbacks=ema, or pytorch_lightning.callbacks.WeightAveraging.",
    stock.OnExceptionCheckpoint: "The run saves and resumes by itself. See checkpoint.every_n_minutes.",
    stock.BaseFinetuning: "Give parts of the model their own rates with optim.groups.",
}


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
