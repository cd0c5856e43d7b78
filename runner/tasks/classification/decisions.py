"""From a row's probabilities to its label, its labels, or its likeliest few."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from runner.errors import require
from runner.tasks.classification.calibration import CLASS_KINDS

if TYPE_CHECKING:
    from runner.tasks.base import Task


@dataclass(frozen=True)
class Decisions:
    kind: str
    labels: list[str]
    thresholds: np.ndarray  # one for each label; those of a binary task add up to 1

    @classmethod
    def of(cls, task: "Task") -> "Decisions | None":
        """Return None for a task that does not answer with a probability for each label."""
        if task.kind not in CLASS_KINDS or task.target_field is not None:
            return None
        labels = list(task.target.labels)
        thresholds = task.calibration.thresholds_of(labels)
        if task.kind == "binary":
            thresholds[0] = 1 - thresholds[1]
        return cls(task.kind, labels, thresholds)

    @property
    def several(self) -> bool:
        return self.kind == "multilabel"

    def chosen(self, probabilities: Sequence[float]) -> list[str]:
        """Return the labels that the metrics count as predicted: exactly one, unless a row may have several."""
        if self.kind == "multiclass":
            return [self.labels[int(np.argmax(probabilities))]]
        above = np.asarray(probabilities) > self.thresholds
        return [self.labels[place] for place in (np.flatnonzero(above) if self.several else [int(above[1])])]

    def label(self, probabilities: Sequence[float]) -> str | list[str]:
        return self.chosen(probabilities) if self.several else self.chosen(probabilities)[0]

    def top(self, probabilities: Sequence[float], count: int) -> dict[str, float]:
        """Return the likeliest labels in order. Of two classes, the one that the threshold picks comes first."""
        order = np.argsort(-np.asarray(probabilities), kind="stable").tolist()
        if self.kind == "binary":
            order = [0, 1] if self.chosen(probabilities) == self.labels[:1] else [1, 0]
        return {self.labels[place]: probabilities[place] for place in order[:count]}


def checked_decisions(decisions: Decisions | None, asked: str, top_k: int | None = None) -> Decisions:
    """Refuse what was `asked` for if the model has no labels, or too few."""
    require(decisions is not None, f"{asked} cannot apply: this model does not give a probability for each label.")
    assert decisions is not None
    count = len(decisions.labels)
    require(top_k is None or 1 <= top_k <= count, f"{asked} must be from 1 to {count}, the number of labels.")
    return decisions
