"""A configuration-driven experiment runner for sequence models. docs/python.md lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path

__version__ = "0.1.0"

# Imported on first use: most of them bring numpy or torch, and the command line must start without.
_HOMES = {
    "UsageError": "runner.errors",
    "Padding": "runner.data.padding",
    "Batch": "runner.data.batch",
    "Task": "runner.tasks.base",
    "TargetField": "runner.data.fields.target",
    "RowTarget": "runner.data.targets",
}


def load(folder: "Path | str", trust_code: bool = False) -> Any:
    """The model of a run, or of its model/ folder, with `predict`, `sample` and `labels`."""
    saved = importlib.import_module("runner.config.saved")
    return saved.load_predictor(saved.SavedModel.read(folder), trust_code)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
