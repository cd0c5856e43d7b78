"""The `calibrate` section of a config, and the temperature and thresholds that it fits on the validation rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runner.console import excerpt, notice
from runner.tasks.settings import Calibrate as Calibrate

CLASS_KINDS = ("binary", "multiclass", "multilabel")
TEMPERATURES = (0.05, 20.0)  # the range that is searched
PLAIN_THRESHOLD = 0.5


class Calibration(dict):
    def __init__(self, temperature: Any = None, thresholds: Any = None) -> None:
        super().__init__(temperature=temperature, thresholds=thresholds)
        self.__dict__ = self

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


def fit_temperature(loss_at: Callable[[float], float], rows: int) -> float:
    temperature = best_temperature(loss_at)
    notice(f"Fitted on {rows:,} validation rows: a temperature of {temperature:.3g}.")
    if loss_at(TEMPERATURES[0]) <= loss_at(temperature):
        notice("The validation rows hold too few mistakes to fit a temperature, so the model may be overconfident.")
    return temperature


def fit_thresholds(labels: list[str], probabilities: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Fit a threshold for each label. Both arrays are [rows, labels], and `truth` has NaN in an empty cell."""
    thresholds = {}
    for label, flags, of_label in zip(labels, truth.T, probabilities.T, strict=True):
        known = ~np.isnan(flags)
        if (threshold := best_threshold(of_label[known], flags[known] >= 0.5)) is not None:
            thresholds[label] = threshold
    if thresholds:
        shown = ", ".join(f"{excerpt(label, 30)} {threshold:.3g}" for label, threshold in thresholds.items())
        notice(f"Fitted on {len(truth):,} validation rows, the thresholds with the best F1: {excerpt(shown, 300)}.")
    if unfitted := [label for label in labels if label not in thresholds]:
        notice(f"These labels keep a threshold of 0.5, as all validation rows or none have them: {excerpt(unfitted)}.")
    return thresholds
