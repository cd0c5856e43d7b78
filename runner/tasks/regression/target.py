"""Targets that are quantities. They are standardised, after log1p if `data.target_scale` asks for it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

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
        refuse_empty_columns(train, columns)
        fitted = cls(columns, list(fitting.corpus.labels), log=fitting.corpus.target_scale == "log")
        values = fitting.cache.scratch.array(map(fitted._on_scale, chunks(train)))
        known: Any = True
        if any(train[name].null_count for name in columns):
            known = fitting.cache.scratch.by_slice(len(values), lambda rows: ~np.isnan(values[rows]))
        mean = values.mean(axis=0, where=known)
        values -= mean  # in place, since `std` would hold a copy in memory
        deviations = np.sqrt(np.square(values, out=values).mean(axis=0, where=known))
        fitted.mean, fitted.scale = mean.tolist(), [deviation or 1.0 for deviation in deviations.tolist()]
        return fitted

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return what predictions are scored against, as float64 [rows, columns] in the file's units, or NaN."""
        return target_floats(rows, self.columns)

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            items.target = masked_target((self._on_scale(rows) - self.mean) / self.scale)

    def in_original_units(self, standardised: np.ndarray) -> np.ndarray:
        values = standardised * self.scale + self.mean
        return np.expm1(np.maximum(values, 0)) if self.log else values

    def check_transformed(self, rows: pa.Table) -> None:
        self.truth(rows)

    def _on_scale(self, rows: pa.Table) -> np.ndarray:
        return np.log1p(self.truth(rows)) if self.log else self.truth(rows)


def target_floats(rows: pa.Table, columns: list[str]) -> np.ndarray:
    """Return the columns as float64 [rows, columns], with NaN in an empty cell. Refuse a row that has no number."""
    values = np.stack([as_floats(rows[name]) for name in columns], axis=1)
    usable = np.isfinite(values).any(axis=1).all() and not np.isinf(values).any()
    require(usable, f"A transform left an item without a value for {columns[:20]}.")
    return values


def masked_target(values: np.ndarray) -> RowTarget:
    """Encode float64 [rows, columns], so that the loss leaves out the cells that are NaN."""
    known = ~np.isnan(values)
    return RowTarget(np.where(known, values, 0).astype(np.float32), None if known.all() else known)


def refuse_empty_columns(train: pa.Table, columns: list[str]) -> None:
    for name in columns:
        require(
            train[name].null_count < len(train),
            f"data.target: '{name}' has no value in any training row. Remove it from the list, or add rows.",
        )
