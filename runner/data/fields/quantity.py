"""Targets that are quantities. They are standardised, after log1p if `data.target_scale` asks for it."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.data.fields.base import Fitting, chunks
from runner.data.fields.number import as_floats
from runner.data.fields.target import TargetField
from runner.data.items import Items
from runner.data.targets import RowTarget
from runner.errors import require


@dataclass
class QuantityField(TargetField):
    log: bool = False
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    class_weights: ClassVar[None] = None  # a task that serves several kinds can ask any table's target for them

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        train = fitting.corpus.train
        fitted = cls(columns, list(fitting.corpus.labels), log=fitting.corpus.target_scale == "log")
        values = fitting.cache.scratch.array(map(fitted._on_scale, chunks(train)))
        mean = values.mean(axis=0)
        values -= mean  # in place, since `std` would hold a copy in memory
        deviations = np.sqrt(np.square(values, out=values).mean(axis=0))
        fitted.mean, fitted.scale = mean.tolist(), [deviation or 1.0 for deviation in deviations.tolist()]
        return fitted

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return what predictions are scored against, as float64 [rows, columns] in the file's units."""
        return filled_floats(rows, self.columns)

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            items.target = RowTarget(((self._on_scale(rows) - self.mean) / self.scale).astype(np.float32))

    def in_original_units(self, standardised: np.ndarray) -> np.ndarray:
        values = standardised * self.scale + self.mean
        return np.expm1(np.maximum(values, 0)) if self.log else values

    def check_transformed(self, rows: pa.Table) -> None:
        self.truth(rows)

    def _on_scale(self, rows: pa.Table) -> np.ndarray:
        return np.log1p(self.truth(rows)) if self.log else self.truth(rows)


def filled_floats(rows: pa.Table, columns: list[str]) -> np.ndarray:
    """Return the columns as float64 [rows, columns], and refuse a cell that has no number."""
    values = np.stack([as_floats(rows[name]) for name in columns], axis=1)
    require(np.isfinite(values).all(), f"A transform left an item without a value for {columns}.")
    return values
