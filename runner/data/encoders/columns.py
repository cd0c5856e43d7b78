"""Categorical and numeric input columns. Each state is plain JSON, saved with the model."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def as_floats(column: pa.ChunkedArray) -> np.ndarray:
    """float64, NaN where null."""
    return column.cast(pa.float64()).to_numpy()


def _one_spelling(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """pandas writes True and 1.0, Excel TRUE and 1, and typed values arrive as true and 1."""
    distinct = pc.unique(values)
    spelled = pc.replace_substring_regex(distinct, r"^(-?\d+)\.0$", r"\1")
    spelled = pc.if_else(
        pc.match_substring_regex(spelled, "^(True|TRUE|False|FALSE)$"), pc.utf8_lower(spelled), spelled
    )
    return values if spelled.equals(distinct) else pc.take(spelled, pc.index_in(values, distinct))


@dataclass
class Categories:
    """0 is a value that training did not see twice, so that id is itself trained. An empty cell is a category."""

    values: dict[str, list[str]]

    @classmethod
    def fit(cls, rows: pa.Table, columns: tuple[str, ...]) -> "Categories":
        counts = {name: pc.value_counts(_one_spelling(rows[name])).to_pylist() for name in columns}
        return cls({name: sorted(c["values"] for c in each if c["counts"] > 1) for name, each in counts.items()})

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(known) + 1 for known in self.values.values())

    def encode(self, rows: pa.Table) -> np.ndarray:
        places = [
            pc.index_in(_one_spelling(rows[name]), pa.array(known, pa.large_string()))
            for name, known in self.values.items()
        ]
        return np.stack([pc.fill_null(each, -1).to_numpy() + 1 for each in places], axis=1).astype(np.int64)


@dataclass
class Quantiles:
    """Two features a column: where the value lies among the training values, and whether it is missing.

    Ranks, scaled to unit variance, are unmoved by the units and by the outliers of prices and counts.
    """

    knots: dict[str, tuple[list[float], list[float]]]  # values, and their ranks from 0 to 1

    @classmethod
    def fit(cls, rows: pa.Table, columns: tuple[str, ...]) -> "Quantiles":
        knots = {}
        for name in columns:
            values = as_floats(rows[name])
            values = np.sort(values[np.isfinite(values)]) if np.isfinite(values).any() else np.zeros(1)
            marks = np.unique(np.quantile(values, np.linspace(0, 1, 257), method="nearest"))
            ranks = (np.searchsorted(values, marks) + np.searchsorted(values, marks, side="right")) / (2 * len(values))
            knots[name] = (marks.tolist(), ranks.tolist())
        return cls(knots)

    @property
    def width(self) -> int:
        return 2 * len(self.knots)

    def encode(self, rows: pa.Table) -> np.ndarray:
        features = []
        for name, (marks, ranks) in self.knots.items():
            values = as_floats(rows[name])
            missing = np.isnan(values)
            features += [np.where(missing, 0, (np.interp(values, marks, ranks) - 0.5) * 12**0.5), missing]
        return np.stack(features, axis=1).astype(np.float32)
