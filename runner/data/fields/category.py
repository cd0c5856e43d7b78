"""The categorical input columns, as one id a column."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.batch import Batch
from runner.data.fields.base import Field, Fitting, chunks, strings_from_python
from runner.data.files.strings import one_spelling, tidy_names
from runner.data.items import Items


@dataclass
class CategoryField(Field):
    """Id 0 stands for every value that training saw less than twice, so it is trained too. An empty cell is a value."""

    values: dict[str, list[str]]

    is_vocabulary = True

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        values = {}
        for name in columns:
            counts: Counter[str] = Counter()
            for rows in chunks(fitting.corpus.train):
                found = pc.value_counts(one_spelling(rows[name]))
                counts.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
            values[name] = sorted(value for value, count in counts.items() if count > 1)
        return cls(columns, values)

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        items.dense["categorical"] = self._ids(rows)

    def model_sizes(self) -> dict[str, Any]:
        return {"categorical_sizes": tuple(len(known) + 1 for known in self.values.values())}

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        return {"categorical": batch.dense["categorical"]}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        unknown = (self._ids(rows) == 0).sum(axis=0).tolist()
        return {f"A '{name}' that training hardly saw": n for name, n in zip(self.columns, unknown, strict=True)}

    def from_python(self, cells: list[Any]) -> pa.ChunkedArray:
        return tidy_names(strings_from_python(cells))

    def export_settings(self) -> dict[str, Any]:
        return {"read": "categories", "values": list(self.values.values())}

    def _ids(self, rows: pa.Table) -> np.ndarray:
        ids = np.empty((len(rows), len(self.values)), dtype=np.int64)
        for number, (name, known) in enumerate(self.values.items()):
            places = pc.index_in(one_spelling(rows[name]), pa.array(known, pa.large_string()))
            ids[:, number] = pc.fill_null(places, -1).to_numpy() + 1
        return ids
