"""What training tells the data. A function asks for `epoch`, `scores`, `loss` or `model` by a parameter's name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FROM_TRAINING = ("scores", "loss")  # `epoch` is known in advance, so it makes no epoch wait for the one before
FEEDBACK_NAMES = ("epoch", *FROM_TRAINING, "model")
ADDED = -1  # the ROW of an item that a transform has added, and that came from no row


@dataclass(frozen=True)
class Feedback:
    """What was known when `epoch` began."""

    epoch: int = 0
    scores: Mapping[str, Any] = field(default_factory=dict)  # of the last validation, keyed as in results.json
    losses: np.ndarray | None = None  # float32 [rows]: NaN for a row that has not been trained on, or None for all
    model: Any = None  # a Predictor, only while the weights stand still between two epochs

    def losses_of(self, rows: np.ndarray) -> np.ndarray:
        unknown = np.full(len(rows), np.nan, dtype=np.float32)
        return unknown if self.losses is None else np.where(rows == ADDED, unknown, self.losses[rows])

    def arguments(self, asks: Collection[str], loss: Any = None) -> dict[str, Any]:
        """Return the keyword arguments that a function asks for. The caller gives `loss` the shape that it needs."""
        known = {"epoch": self.epoch, "scores": dict(self.scores), "loss": loss, "model": self.model}
        return {name: known[name] for name in asks}


def asked_for(function: Callable[..., Any], given: Collection[str]) -> tuple[str, ...]:
    """Name the feedback that a function asks for. `given` are its parameters that get their value in another way.

    A default that means something, as in `loss="mse"`, shows that the parameter is one of the function's own settings.
    For `model`, any default does.
    """
    parameters = inspect.signature(function).parameters
    names = [name for name in FEEDBACK_NAMES if name in parameters and name not in given]
    return tuple(name for name in names if _is_blank(parameters[name].default, name))


def _is_blank(default: Any, name: str) -> bool:
    if name == "model":
        return default is inspect.Parameter.empty
    if isinstance(default, int | float | Mapping):
        return not default
    return default is None or default is inspect.Parameter.empty


def hint_for(asks: Collection[str]) -> str:
    """Return a sentence for the error of a function that may have forgotten that feedback starts out empty."""
    empty = {
        "scores": " `scores` is empty until the first validation.",
        "loss": " `loss` is None, or NaN in an array, for a row that has not been trained on.",
    }
    return "".join(empty.get(name, "") for name in asks)
