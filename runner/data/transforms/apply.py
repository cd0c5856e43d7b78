"""Calling transforms: on each row or on a whole window, with seeded generators, in worker processes.

A transform is `function(row, rng, **settings)`. It gives None or [] (no item), a dict of the columns that change, a
string (the new text), or several of these. With its first parameter annotated as a pandas.DataFrame or a
pyarrow.Table, or named `df` or `table`, it takes and gives a whole window instead, and must keep the `_row` column.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import excerpt
from runner.data.background import Workers
from runner.data.corpus import ID, ROW, Columns, Corpus
from runner.data.seeds import Purpose, generator
from runner.errors import UsageError, nearest

# Rows that share a generator. It is fixed, so the items do not depend on how many workers there are.
_CHUNK_ROWS = 500


class TransformError(Exception):
    """An error in a transform's own code, which stays attached as the cause."""


@dataclass(frozen=True)
class Transform:
    function: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    @property
    def takes(self) -> str:
        first = next(iter(inspect.signature(self.function).parameters.values()))
        annotation = str(first.annotation)
        if "DataFrame" in annotation or "Table" in annotation:
            return "pandas" if "DataFrame" in annotation else "arrow"
        return {"df": "pandas", "frame": "pandas", "table": "arrow"}.get(first.name, "row")

    def bound(self, **offered: Any) -> Callable[[Any, np.random.Generator], Any]:
        """The function with its settings, and with those of `offered` that it has a parameter for."""
        parameters = inspect.signature(self.function).parameters
        arguments = {name: value for name, value in offered.items() if name in parameters} | dict(self.settings)
        return lambda first, rng: self.function(first, rng, **arguments)


def apply_transforms(
    transforms: Sequence[Transform], rows: pa.Table, corpus: Corpus, workers: Workers, seed: int, *position: int
) -> pa.Table:
    """The items, each with the place in `rows` that it came from under ROW."""
    items = rows.append_column(ROW, pa.array(np.arange(len(rows))))
    for number, transform in enumerate(transforms):
        if not len(items):
            break
        size = _CHUNK_ROWS if transform.takes == "row" else len(items)
        # `take` copies; a slice would be pickled with the whole window behind it.
        chunks = (items.take(np.arange(start, min(start + size, len(items)))) for start in range(0, len(items), size))
        jobs = (
            (
                transform,
                chunk,
                corpus.columns,
                corpus.task,
                generator(seed, Purpose.TRANSFORM, *position, number, index),
            )
            for index, chunk in enumerate(chunks)
        )
        items = pa.concat_tables(workers.map(_on_rows if transform.takes == "row" else _on_window, jobs))
    return items


def _on_rows(transform: Transform, rows: pa.Table, columns: Columns, task: str, rng: np.random.Generator) -> pa.Table:
    function, items = transform.bound(columns=columns, task=task), []
    for row in rows.to_pylist():
        visible = {name: value for name, value in row.items() if name != ROW}
        try:
            result = function(visible, rng)
            several = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            results = list(result) if several else [result]
        except UsageError:
            raise
        except Exception as error:
            hint = " A row holds the columns in use; data.extra adds others." * isinstance(error, KeyError)
            raise TransformError(f"{transform.name} failed on {_describe(row, columns)}: {error!r}.{hint}") from error
        for each in results:
            each = {columns.text[0]: each} if isinstance(each, str) and columns.text else each
            if each is None:
                continue
            if not isinstance(each, Mapping):
                raise UsageError(
                    f"The transform {transform.name} gave a {type(each).__name__} for {_describe(row, columns)}. "
                    "Give a dict, a string, None, or a list of these."
                )
            _refuse_new_columns(transform, each, rows)
            items.append({**row, **each})
    return _conform(transform, {name: [item[name] for item in items] for name in rows.column_names}, rows, columns)


def _on_window(transform: Transform, rows: pa.Table, columns: Columns, task: str, rng: np.random.Generator) -> pa.Table:
    try:
        result = transform.bound(columns=columns, task=task)(
            rows.to_pandas() if transform.takes == "pandas" else rows, rng
        )
    except UsageError:
        raise
    except Exception as error:
        first = _describe(rows.slice(0, 1).to_pylist()[0], columns)
        raise TransformError(f"{transform.name} failed on the window that starts with {first}: {error!r}") from error
    names = result.column_names if isinstance(result, pa.Table) else getattr(result, "columns", None)
    if names is None:
        raise UsageError(f"The transform {transform.name} gave a {type(result).__name__}. Give a table, as it got one.")
    for name in rows.column_names:
        if name not in names:
            raise UsageError(f"The transform {transform.name} dropped the column '{name}'. Keep every column it gets.")
    _refuse_new_columns(transform, names, rows)
    return _conform(transform, {name: result[name] for name in rows.column_names}, rows, columns)


def _refuse_new_columns(transform: Transform, names: Iterable[str], rows: pa.Table) -> None:
    for name in names:
        if name not in rows.column_names:
            known = [each for each in rows.column_names if not each.startswith("_")]
            raise UsageError(
                f"The transform {transform.name} gave a column '{name}' that nothing reads. {nearest(name, known)}"
            )


def _conform(transform: Transform, values: Mapping[str, Any], like: pa.Table, columns: Columns) -> pa.Table:
    arrays = {}
    for name, column in values.items():
        kind = like.schema.field(name).type
        try:
            array = column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
            arrays[name] = array.cast(kind)
        except pa.ArrowException as error:
            raise UsageError(f"The transform {transform.name} put a wrong kind of value in '{name}': {error}") from None
        if arrays[name].null_count and (name == ROW or name in (*columns.text, *columns.target)):
            raise UsageError(f"The transform {transform.name} left '{name}' empty. Give a value, or no item at all.")
    return pa.table(arrays)


def _describe(row: Mapping[str, Any], columns: Columns) -> str:
    return f"the row with id {row.get(ID)} ('{excerpt(row[columns.inputs[0]])}')"
