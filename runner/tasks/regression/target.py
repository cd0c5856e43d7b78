"""Targets that are quantities. They are standardised, after log1p if `data.target_scale` asks for it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.fields.base import Fitting, chunks
from runner.data.fields.number import as_floats
from runner.data.fields.target import Scaling, TargetField
from runner.data.items import Items
from runner.data.rows.cells import Cells
from runner.data.rows.target_reader import TargetKeys, Targets, TargetText, with_class_numbers
from runner.data.split import TRAIN
from runner.data.targets import RowTarget
from runner.errors import UsageError, require

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class QuantityField(TargetField):
    log: bool = False
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    class_weights: ClassVar[None] = None  # a task that serves several kinds can ask any table's target for them
    takes_keys = ("drop_labels", "target_scale")
    problem_type = "regression"
    can_average = True

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        targets = read_numbers(cells, with_class_numbers(cells, text), "regression")
        for name, values in targets.values.items() if keys.target_scale == "log" else ():
            if (negative := values.to_numpy(zero_copy_only=False) < 0).any():
                place = cells.locate(negative.argmax())
                raise UsageError(f"{place}: '{name}' is negative. Set data.target_scale=linear.")
        return targets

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

    def scaling(self) -> Scaling:
        return Scaling(self.mean, self.scale, self.log)

    def as_published(self, labels: list[str]) -> TargetField:
        """A checkpoint's head answers in the data's own units."""
        return replace(self, labels=labels, log=False, mean=[0.0] * len(labels), scale=[1.0] * len(labels))

    def copy_outputs(self, ours: "Tensor", theirs: "Tensor", earlier: TargetField) -> bool:
        """Convert the rows to this run's units, since each run standardises its targets by its own mean and scale."""
        if not isinstance(earlier, QuantityField) or earlier.log != self.log or len(theirs) != len(earlier.labels):
            return False
        converted = theirs.clone()
        for row, label, mean, scale in zip(converted, earlier.labels, earlier.mean, earlier.scale, strict=True):
            if label in self.labels:
                place = self.labels.index(label)
                row.mul_(scale).add_(mean - self.mean[place] if theirs.dim() == 1 else 0).div_(self.scale[place])
        return super().copy_outputs(ours, converted, earlier)

    def _on_scale(self, rows: pa.Table) -> np.ndarray:
        return np.log1p(self.truth(rows)) if self.log else self.truth(rows)


def read_numbers(cells: Cells, text: TargetText, task: str) -> Targets:
    """Read numbers, with null in an empty cell. Drop a row whose cells are all empty."""
    values, any_empty = {}, np.zeros(len(cells.table), dtype=bool)
    all_empty = ~any_empty
    for column, cells_of_column in text.items():
        numbers = cells.numbers(column, cells_of_column)
        empty = ~np.isfinite(numbers)
        require(
            len(text) == 1 or not empty[cells.official_split == TRAIN].all(),
            f"data.target: '{column}' has no value in any training row. Remove it from the list.",
        )
        any_empty |= empty
        all_empty &= empty
        values[column] = pa.array(numbers, mask=empty if empty.any() else None)
    if partial := int((any_empty & ~all_empty).sum()):
        notice(f"{partial:,} rows lack some of their targets. Those cells are left out of the loss and the metrics.")
    return Targets(task, tuple(text), values, {"missing_target": all_empty})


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
