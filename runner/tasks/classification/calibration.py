"""Fitting a classifier's temperature and thresholds. They are given the validation rows, and never see others."""

import math
from collections.abc import Callable

import numpy as np

from runner.console import excerpt, notice
from runner.tasks.decisions import PLAIN_THRESHOLD

_TEMPERATURES = (0.05, 20.0)  # the range that is searched
_RISK = 0.05  # that validation rows look good enough, though the precision is below the one asked for
_NEVER = 2.0  # a confidence that no answer reaches


def fit_temperature(loss_at: Callable[[float], float], rows: int) -> float:
    """Return the temperature with the lowest loss. A cross-entropy has one minimum in it, so a line search will do."""
    from scipy.optimize import minimize_scalar

    found = minimize_scalar(lambda log: loss_at(float(np.exp(log))), bounds=np.log(_TEMPERATURES), method="bounded")
    temperature = float(np.exp(found.x))
    notice(f"Fitted on {rows:,} validation rows: a temperature of {temperature:.3g}.")
    if loss_at(_TEMPERATURES[0]) <= loss_at(temperature):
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


def rows_to_show(precision: float) -> int:
    """Return how many answers show this precision if none of them is wrong."""
    return math.ceil(math.log(_RISK) / math.log(precision))


def fit_least_confidence(confidence: np.ndarray, right: np.ndarray, precision: float) -> float:
    """Return the lowest confidence from which the answers' precision has a lower bound of `precision` or more.

    The bound is Clopper and Pearson's, so the fewer the rows, the further their precision has to exceed it.
    """
    from scipy.special import betaincinv

    values, place = np.unique(confidence, return_inverse=True)
    answered, hits = (np.bincount(place, weights)[::-1].cumsum()[::-1] for weights in (None, right))
    enough = np.flatnonzero((hits > 0) & (betaincinv(np.maximum(hits, 1), answered - hits + 1, _RISK) >= precision))
    if not len(enough):
        notice(
            f"No confidence gives a precision of {precision:g} on the {len(right):,} validation rows, so "
            "`predict --labels` will answer none. Lower calibrate.precision, or raise data.val_size."
        )
        return _NEVER
    first = enough[0]
    notice(
        f"Fitted on {len(right):,} validation rows: from a confidence of {values[first]:.3g}, the model answers "
        f"{answered[first] / len(right):.1%} of them, and is right on {hits[first] / answered[first]:.1%}."
    )
    return float(values[first])
