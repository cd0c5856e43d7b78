"""Targets that are labels: one class for each row, or a flag for each of several columns."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.fields.base import Fitting, chunks
from runner.data.fields.target import TargetField
from runner.data.items import Items
from runner.data.targets import RowTarget
from runner.errors import UsageError, nearest, require
from runner.tasks.regression.target import masked_target, refuse_empty_columns, target_floats


@dataclass
class LabelField(TargetField):
    rates: list[float] = field(default_factory=list)  # the share of each label among the training rows that say
    class_weights: list[float] | None = None

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        corpus = fitting.corpus
        fitted = cls(columns, list(corpus.labels))
        refuse_empty_columns(corpus.train, columns)
        known = np.array([len(corpus.train) - corpus.train[name].null_count for name in columns])
        rates = np.sum([fitted._positives(rows) for rows in chunks(corpus.train)], axis=0) / known
        fitted.rates = rates.tolist()
        if isinstance(corpus.class_weights, dict):
            fitted.class_weights = _listed_weights(corpus.class_weights, fitted.labels)
        elif corpus.class_weights is not None:
            even = fitted._balanced_rates(rates)
            fitted.class_weights = np.divide(even, rates, out=np.ones_like(rates), where=rates > 0).tolist()
        return fitted

    @abstractmethod
    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return what predictions are scored against."""

    @abstractmethod
    def _positives(self, rows: pa.Table) -> np.ndarray:
        """Count the rows that have each label."""

    @abstractmethod
    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        """Return the share of the loss that each label's rows get under `data.class_weights=balanced`."""

    def check_transformed(self, rows: pa.Table) -> None:
        self.truth(rows)

    def count_labels(self, rows: pa.Table) -> dict[str, int]:
        return dict(zip(self.labels, map(int, self._positives(rows)), strict=True))

    def model_sizes(self) -> dict[str, Any]:
        return {"label_rates": self.rates}


@dataclass
class ClassField(LabelField):
    """One column of class names, which become numbers from 0, or of soft labels: the second class's probability."""

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return the class numbers, as int64 [rows]. A soft label of 0.5 or more counts as the second class."""
        if self._is_soft(rows):
            return (self._probabilities(rows)[:, 1] >= 0.5).astype(np.int64)
        names = rows[self.columns[0]]
        numbers = pc.index_in(names, pa.array(self.labels, pa.large_string()))
        if numbers.null_count:
            odd = names.filter(pc.is_null(numbers))[0].as_py()
            raise UsageError(f"An item has the label '{odd}', and labels never change. {nearest(odd, self.labels)}")
        return numbers.to_numpy().astype(np.int64)

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            soft = self._is_soft(rows)
            items.target = RowTarget(self._probabilities(rows).astype(np.float32) if soft else self.truth(rows))

    def _is_soft(self, rows: pa.Table) -> bool:
        return pa.types.is_floating(rows[self.columns[0]].type)

    def _probabilities(self, rows: pa.Table) -> np.ndarray:
        second = _from_0_to_1(target_floats(rows, self.columns))
        return np.concatenate([1 - second, second], axis=1)

    def model_sizes(self) -> dict[str, Any]:
        return super().model_sizes() | {"num_classes": len(self.labels)}

    def _positives(self, rows: pa.Table) -> np.ndarray:
        if self._is_soft(rows):
            return self._probabilities(rows).sum(axis=0)
        return np.bincount(self.truth(rows), minlength=len(self.labels))

    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        return np.full_like(rates, 1 / len(rates))


@dataclass
class FlagsField(LabelField):
    """A column for each label, of 0 and 1 or of probabilities. The loss leaves out an empty cell."""

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return the flags, as float64 [rows, labels], with NaN in an empty cell."""
        return _from_0_to_1(target_floats(rows, self.columns))

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            items.target = masked_target(self.truth(rows))

    def _positives(self, rows: pa.Table) -> np.ndarray:
        return np.array([pc.sum(rows[name], min_count=0).as_py() for name in self.columns])

    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        return 1 - rates


def _from_0_to_1(labels: np.ndarray) -> np.ndarray:
    require(not ((labels < 0) | (labels > 1)).any(), "A transform gave a label below 0 or above 1. Keep it between.")
    return labels


def _listed_weights(weights: dict[str, float], labels: list[str]) -> list[float]:
    for label, weight in weights.items():
        require(label in labels, f"data.class_weights: no label '{label}'. {nearest(label, labels)}")
        require(weight >= 0, f"data.class_weights: the weight of '{label}' must be 0 or more.")
    return [float(weights.get(label, 1)) for label in labels]
