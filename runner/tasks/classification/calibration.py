"""The `calibrate` section of a config, and the temperature and thresholds that it fits on the validation rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CLASS_KINDS = ("binary", "multiclass", "multilabel")
TEMPERATURES = (0.05, 20.0)  # the range that is searched
PLAIN_THRESHOLD = 0.5


@dataclass(frozen=True, kw_only=True)
class Calibrate:
    temperature: bool = False
    thresholds: bool = False


@dataclass(frozen=True)
class Calibration:
    """What was fitted. None stands for a temperature of 1, and for thresholds of 0.5."""

    temperature: float | None = None  # the logits are divided by it
    thresholds: dict[str, float] | None = None  # by label; a binary task has one, for its positive class

    def thresholds_of(self, labels: list[str]) -> np.ndarray:
        """Return, for each of these labels, the probability above which it is predicted."""
        return np.array([(self.thresholds or {}).get(label, PLAIN_THRESHOLD) for label in labels])

    def results(self) -> dict[str, Any]:
        """Return the `calibration/*` keys of results.json."""
        found = {"calibration/temperature": self.temperature} if self.temperature else {}
        return found | {f"calibration/threshold/{label}": cut for label, cut in (self.thresholds or {}).items()}


def best_temperature(loss_at: Callable[[float], float]) -> float:
    """Return the temperature with the lowest loss. A cross-entropy has one minimum in it, so a line search will do."""
    from scipy.optimize import minimize_scalar

    found = minimize_scalar(lambda log: loss_at(float(np.exp(log))), bounds=np.log(TEMPERATURES), method="bounded")
    return float(np.exp(found.x))


def best_threshold(probabilities: np.ndarray, positive: np.ndarray) -> float | None:
    """Return the threshold with the best F1, or None if the rows are of one class.

    It lies midway between two rows' probabilities. Of equally good ones, the nearest to 0.5 is taken.
    """
    if positive.all() or not positive.any():
        return None
    values, place = np.unique(probabilities, return_inverse=True)
    predicted = np.bincount(place)[::-1].cumsum()[::-1]  # rows at or above each value
    right = np.bincount(place, positive)[::-1].cumsum()[::-1]
    f1 = 2 * right / (predicted + positive.sum())
    below = np.append(0.0, values[:-1])
    cuts = np.minimum((below + values) / 2, np.nextafter(values, -1))[f1 == f1.max()]
    return float(cuts[np.abs(cuts - PLAIN_THRESHOLD).argmin()])
