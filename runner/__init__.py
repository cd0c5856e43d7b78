"""A configuration-driven experiment runner for sequence models. docs/python.md lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

from runner.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from runner.launch.results import Run
    from runner.tasks.predictor import Predictor
    from runner.training.user_datamodule import PlainDataModule

# Imported on first use: most of them bring numpy or torch, and the command line must start without.
_HOMES = {
    "UsageError": "runner.errors",
    "Padding": "runner.data.padding",
    "Batch": "runner.data.batch",
    "Task": "runner.tasks.base",
    "TargetField": "runner.data.fields.target",
    "NoTarget": "runner.data.fields.target",
    "RowMetric": "runner.runs.row_metrics",
    "RowTarget": "runner.data.targets",
}


def train(overrides: "Sequence[str]", data: Any = None, callbacks: "Sequence[Any] | None" = None) -> "Run":
    """Train and test as `python -m runner OVERRIDES` does, and return the run with its `results` and `folder`.

    `data` stands in for data.path: a DataFrame, an Arrow table, a Dataset, or a dict of them by split. `callbacks` are
    Lightning's. A second call with the same hydra.run.dir goes on where the first one stopped.
    """
    from runner.launch import python

    return python.train(overrides, data, callbacks)


def datamodule(overrides: "Sequence[str]", data: Any = None) -> "PlainDataModule":
    """Return the data that these overrides describe as a LightningDataModule, for your own model and Trainer."""
    from runner.launch import python

    return python.datamodule(overrides, data)


def load(folder: "Path | str", trust_code: bool = False) -> "Predictor":
    """Return the model of a run, or of its model/ folder, with `predict`, `sample` and `labels`."""
    from runner.inference.load import SavedModel, load_predictor

    return load_predictor(SavedModel.read(folder), trust_code)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
