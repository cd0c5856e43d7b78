"""A trained model with all that it needs to answer: what `runner.load` gives, and what `predict` uses."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from runner.data.fields.base import strings_from_python
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.errors import UsageError, nearest, require
from runner.models.base import Model
from runner.tasks.base import Scored, Task
from runner.tasks.language_model import LanguageModel
from runner.tasks.tagging import Tagging

_ROWS_AT_ONCE = 50_000
_CELLS_AT_ONCE = 1_000_000  # rows times labels; each costs about 60 bytes on its way to the output
_LONGEST_SAMPLE = 256


@dataclass
class Predictor:
    model: Model
    task: Task
    padding: Padding

    @property
    def labels(self) -> list[str]:
        return list(self.task.target.labels)

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        """Return {label: probability}, or the one prediction, for each input.

        `inputs` is a list or Series of texts or paths of clips, a list of dicts, or a table: a DataFrame, an Arrow
        table, a Dataset or a dict of columns.
        """
        rows = self._table(_listed(inputs, self.task.encoding.columns.inputs))
        answers = []
        for part in self.parts(rows):
            scored = self.score(part)
            if unread := self.task.unanswered(scored, part):
                raise UsageError(
                    f"{unread[0]} is missing, empty or corrupt. Give the path of a WAV, FLAC, MP3 or Ogg file."
                )
            header, values = self.answer_table(scored, part)
            answers += [
                each[0] if header == ["prediction"] else dict(zip(header, each, strict=True)) for each in values
            ]
        return answers

    def answer_table(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows that `predict` gives. A tagger's answers repeat the words of its input."""
        return self.task.answer_table(scored, rows) if isinstance(self.task, Tagging) else self.task.table(scored)

    def sample(self, count: int, temperature: float = 1.0, max_length: int | None = None, seed: int = 0) -> list[str]:
        """Texts that a language model writes from nothing, of at most padding.max_length tokens."""
        if not isinstance(self.task, LanguageModel):
            raise UsageError(f"Only a language model can write samples, and this is a {self.task.kind} model.")
        require(count >= 1 and temperature > 0, "The number of samples and the temperature must be above 0.")
        length = min(max_length or _LONGEST_SAMPLE, int(self.padding.limits[0]))
        return self.task.sample(self.model.eval(), count, length, temperature, seed)

    def parts(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Cut rows into parts to `score`, so that memory grows neither with the rows nor with the labels."""
        size = max(1, min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // max(1, len(self.labels))))
        return (rows.slice(start, size) for start in range(0, len(rows), size))

    @torch.no_grad()
    def score(self, rows: pa.Table) -> Scored:
        device = next(self.model.eval().parameters()).device
        batches = (
            batch.tensors().map(lambda each: each.to(device))
            for batch in HeldOut.of(rows, self.task.encoding, self.padding).batches()
        )
        return self.task.join([self.task.score(self.model(batch), batch) for batch in batches])

    def _table(self, inputs: list[Any]) -> pa.Table:
        columns = self.task.encoding.columns
        rows = []
        for number, each in enumerate(inputs):
            if not isinstance(each, Mapping):
                require(
                    len(columns.inputs) == 1, f"This model reads {', '.join(columns.inputs)}. Give a dict for each row."
                )
                each = {columns.inputs[0]: each}
            for name in columns.inputs:
                if name not in each:
                    raise UsageError(
                        f"Input {number} has no '{name}'; give None where it is missing. {nearest(name, each)}"
                    )
            rows.append(each)
        readers = {name: field.from_python for field in self.task.encoding.fields for name in field.columns}
        table = {}
        for name in columns.inputs:
            try:
                table[name] = readers.get(name, strings_from_python)([row[name] for row in rows])
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(f"The values of '{name}' are not all numbers, or not all text: {error}") from None
        return pa.table(table)


def _listed(inputs: Any, wanted: Sequence[str]) -> list[Any]:
    """Return an entry for each row. Iterating over most kinds of table would give their columns instead."""
    single = "predict takes a list. Put a single input in one: predict([text])."
    is_many = isinstance(inputs, Iterable) or hasattr(inputs, "__len__")
    require(is_many and not isinstance(inputs, str | bytes | os.PathLike), single)
    if isinstance(inputs, pa.Array | pa.ChunkedArray):
        return list(inputs.to_pylist())
    if hasattr(inputs, "features"):  # a Dataset or an IterableDataset; a DataFrame only if it has such a column
        import datasets

        if isinstance(inputs, datasets.Dataset | datasets.IterableDataset):
            return _rows_of_dataset(inputs, wanted)
    names = inputs if isinstance(inputs, Mapping) else getattr(inputs, "column_names", getattr(inputs, "columns", None))
    if names is None:
        return list(inputs)
    _require_columns(wanted, list(names))
    columns = [_listed(inputs[name], ()) for name in wanted]
    require(len(set(map(len, columns))) == 1, f"The columns {', '.join(wanted)} must have the same length.")
    return [dict(zip(wanted, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _rows_of_dataset(dataset: Any, wanted: Sequence[str]) -> list[Any]:
    """Training reads a ClassLabel column by its names, so the numbers in it are turned into those."""
    features = dataset.features or {}  # those of a stream may be unknown
    if features:
        _require_columns(wanted, features)
        dataset = dataset.select_columns(list(wanted))
    rows = list(dataset.with_format(None))
    for name in wanted:
        if classes := getattr(features.get(name), "names", None):
            for row in rows:
                row[name] = None if row[name] is None or row[name] < 0 else classes[row[name]]
    return rows


def _require_columns(wanted: Sequence[str], names: Collection[Any]) -> None:
    for name in wanted:
        require(name in names, f"The table has no '{name}', which this model reads. {nearest(name, names)}")
