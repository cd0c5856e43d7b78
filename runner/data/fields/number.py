"""The numeric input columns, as ranks among the training values."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from runner.data.batch import Batch
from runner.data.fields.base import Field, Fitting, chunks
from runner.data.items import Items

_KNOTS = 257


@dataclass
class NumberField(Field):
    """Each column gives two features: where the value lies among the training values, and whether it is missing.

    Ranks, scaled to unit variance, are unmoved by the units and by the outliers of prices and counts.
    """

    knots: dict[str, list[list[float]]]  # for each column: some values, and their ranks from 0 to 1

    is_vocabulary = True

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        return cls(columns, {name: _knots(fitting, name) for name in columns})

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        features = []
        for name, (marks, ranks) in self.knots.items():
            values = as_floats(rows[name])
            missing = np.isnan(values)
            features += [np.where(missing, 0, (np.interp(values, marks, ranks) - 0.5) * 12**0.5), missing]
        items.dense["numeric"] = np.stack(features, axis=1).astype(np.float32)

    def model_sizes(self) -> dict[str, Any]:
        return {"num_numeric": 2 * len(self.knots)}

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        return {"numeric": batch.dense["numeric"]}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        return {f"Missing '{name}'": rows[name].null_count for name in self.columns}

    def export_settings(self) -> dict[str, Any]:
        return {"read": "numbers", "knots": list(self.knots.values())}

    def from_python(self, cells: list[Any]) -> pa.Array:
        return pa.array(cells, from_pandas=True).cast(pa.float64())


def as_floats(column: pa.ChunkedArray) -> np.ndarray:
    """Return the column as float64, with NaN for null."""
    return column.cast(pa.float64()).to_numpy()


def _knots(fitting: Fitting, column: str) -> list[list[float]]:
    """Find exact quantiles of the column and their ranks, by sorting a scratch copy of it."""
    parts = (as_floats(rows[column]) for rows in chunks(fitting.corpus.train))
    values = fitting.cache.scratch.array(part[np.isfinite(part)] for part in parts)
    if not len(values):
        values = np.zeros(1)
    values.sort()
    marks = np.unique(values[np.around((len(values) - 1) * np.linspace(0, 1, _KNOTS)).astype(np.int64)])
    ranks = (np.searchsorted(values, marks) + np.searchsorted(values, marks, side="right")) / (2 * len(values))
    return [marks.tolist(), ranks.tolist()]
