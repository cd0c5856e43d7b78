"""From a row's probabilities to its label, its labels, or its likeliest few."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.errors import require

PLAIN_THRESHOLD = 0.5


@dataclass(frozen=True)
class Decisions:
    labels: list[str]
    thresholds: np.ndarray  # one for each label; with `has_positive` they add up to 1
    several: bool = False  # a row may have any number of labels
    has_positive: bool = False  # there are two classes, and the second is chosen above its threshold
    least_confidence: float | None = None  # below it, `label` gives no answer

    def chosen(self, probabilities: Sequence[float]) -> list[str]:
        """Return the labels that the metrics count as predicted: exactly one, unless a row may have several."""
        if not self.several and not self.has_positive:
            return [self.labels[int(np.argmax(probabilities))]]
        above = np.asarray(probabilities) > self.thresholds
        return [self.labels[place] for place in (np.flatnonzero(above) if self.several else [int(above[1])])]

    def confidence(self, probabilities: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the model's probability that all of its answer is right, for one row or for [rows, labels]."""
        own = np.asarray(probabilities)
        if self.several:
            return np.where(own > self.thresholds, own, 1 - own).prod(axis=-1)
        if self.has_positive:
            return np.where(own[..., 1] > self.thresholds[1], own[..., 1], own[..., 0])
        return own.max(axis=-1)

    def label(self, probabilities: Sequence[float]) -> str | list[str] | None:
        if self.least_confidence is not None and self.confidence(probabilities) < self.least_confidence:
            return None
        return self.chosen(probabilities) if self.several else self.chosen(probabilities)[0]

    def top(self, probabilities: Sequence[float], count: int) -> dict[str, float]:
        """Return the likeliest labels in order. Of two classes, the one that the threshold picks comes first."""
        order = np.argsort(-np.asarray(probabilities), kind="stable").tolist()
        if self.has_positive:
            order = [0, 1] if self.chosen(probabilities) == self.labels[:1] else [1, 0]
        return {self.labels[place]: probabilities[place] for place in order[:count]}


def checked_decisions(decisions: Decisions | None, asked: str, top_k: int | None = None) -> Decisions:
    """Refuse what was `asked` for if the model has no labels, or too few."""
    require(decisions is not None, f"{asked} cannot apply: this model does not give a probability for each label.")
    assert decisions is not None
    count = len(decisions.labels)
    require(top_k is None or 1 <= top_k <= count, f"{asked} must be from 1 to {count}, the number of labels.")
    return decisions
