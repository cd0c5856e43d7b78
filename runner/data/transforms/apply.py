"""Calling transforms: on each row or on a whole window, with seeded generators, in worker processes.

A transform is `function(row, rng, **settings)`. It gives None or [] (no item), a dict of the columns that change, a
string (the new text), or several of these. With its first parameter annotated as a pandas.DataFrame or a
pyarrow.Table, or named `df` or `table`, it takes and gives a whole window instead, and must keep the `_row` column.

It may ask for `epoch`, `scores` and `loss`. The last is its row's, or None, and for a window an array that holds NaN
for the rows without one. A window's may also ask for `model`, and add rows, whose `_row` it leaves empty.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import excerpt, notice
from runner.data.background import Workers
from runner.data.corpus import ID, ROW, WEIGHT, Columns, Corpus
from runner.data.feedback import ADDED, FEEDBACK_NAMES, Feedback, hint_for
from runner.data.seeds import Purpose, generator
from runner.data.transforms.cell_types import own_types, restored, text_types, with_types
from runner.errors import UsageError, nearest

# Rows that share a generator. It is fixed, so the items do not depend on how many workers there are.
OFFERED = ("columns", "task", "has_classes")  # of the corpus: a transform gets those that it has a parameter for
_CHUNK_ROWS = 500
_NO_FEEDBACK = Feedback()
_OF_ADDED_ROWS = {ROW: ADDED, ID: "added", WEIGHT: 1.0}


class TransformError(Exception):
    """An error in a transform's own code, which stays attached as the cause."""


@dataclass(frozen=True)
class Transform:
    function: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    typed: bool | None = None  # does it get the columns' own types? None: the user has not said, and it gets text
    asks: tuple[str, ...] = ()  # the feedback that it is handed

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

    def bound(self, **offered: Any) -> Callable[..., Any]:
        """Bind the function to its settings, and to those of `offered` that it has a parameter for."""
        parameters = inspect.signature(self.function).parameters
        arguments = {name: value for name, value in offered.items() if name in parameters} | dict(self.settings)
        return lambda first, rng, **feedback: self.function(first, rng, **arguments, **feedback)


def apply_transforms(
    transforms: Sequence[Transform],
    rows: pa.Table,
    corpus: Corpus,
    workers: Workers,
    seed: int,
    *position: int,
    feedback: Feedback = _NO_FEEDBACK,
) -> pa.Table:
    """Return the items, each with the place in `rows` that it came from under ROW. `feedback.losses` are of `rows`."""
    items = rows.append_column(ROW, pa.array(np.arange(len(rows))))
    for number, transform in enumerate(transforms):
        items = _apply(transform, items, corpus, workers, feedback, seed, *position, number)
    return items


def try_transforms(transforms: Sequence[Transform], rows: pa.Table, corpus: Corpus, workers: Workers) -> pa.Table:
    """Apply the transforms to some rows before training, and tell of any that seems not to do what it was meant to."""
    items = rows.append_column(ROW, pa.array(np.arange(len(rows))))
    for number, transform in enumerate(transforms):
        before, items = items, _apply(transform, items, corpus, workers, _NO_FEEDBACK, 0, number)
        if len(before) and items.equals(before) and not transform.asks:
            notice(f"The transform {transform.name} changed nothing in the {len(before):,} rows that it was tried on.")
        _tell_of_own_defaults(transform)
        is_ours = getattr(transform.function, "__module__", "").startswith("runner.")
        if transform.typed is not None or is_ours or not (types := own_types(corpus)):
            continue
        try:
            typed = _apply(replace(transform, typed=True), before, corpus, workers, _NO_FEEDBACK, 0, number)
        except (TransformError, UsageError):  # it was written for text
            continue
        if not typed.equals(items):
            notice(
                f"The transform {transform.name} gets {', '.join(map(repr, types))} as text, such as '1', and would "
                "give other items for numbers or booleans. Beside its _target_, add `typed: true` if it was written "
                "for those, or `typed: false` if it was written for text."
            )
    return items


def _tell_of_own_defaults(transform: Transform) -> None:
    for name, parameter in list(inspect.signature(transform.function).parameters.items())[2:]:
        is_on_offer = name in FEEDBACK_NAMES and (name != "model" or transform.takes != "row")
        if is_on_offer and name not in transform.asks and name not in transform.settings:
            notice(
                f"The transform {transform.name} keeps its default {name}={parameter.default!r}. To be handed the "
                f"run's own `{name}`, remove that default. To keep it, set {name} beside the _target_."
            )


def _apply(
    transform: Transform, rows: pa.Table, corpus: Corpus, workers: Workers, feedback: Feedback, seed: int, *key: int
) -> pa.Table:
    if not len(rows) or ("model" in transform.asks and feedback.model is None):  # as in fitting, and in `inspect`
        return rows
    workers = Workers(0) if "model" in transform.asks else workers  # the model stays in this process
    types = own_types(corpus) if transform.typed else text_types(corpus)
    shown, size = with_types(rows, types), _CHUNK_ROWS if transform.takes == "row" else len(rows)
    # `take` copies; a slice would be pickled with the whole window behind it.
    chunks = (shown.take(np.arange(start, min(start + size, len(rows)))) for start in range(0, len(rows), size))

    offered = {name: getattr(corpus, name) for name in OFFERED}

    def job(index: int, chunk: pa.Table) -> tuple[Any, ...]:
        losses = feedback.losses_of(chunk[ROW].to_numpy()) if "loss" in transform.asks else None
        rng = generator(seed, Purpose.TRANSFORM, *key, index)
        return transform, chunk, offered, rng, feedback.arguments(transform.asks, losses)

    jobs = (job(index, chunk) for index, chunk in enumerate(chunks))
    items = pa.concat_tables(workers.map(_on_rows if transform.takes == "row" else _on_window, jobs))
    return restored(items, rows, types, corpus)


def _on_rows(
    transform: Transform, rows: pa.Table, offered: dict[str, Any], rng: np.random.Generator, asked: dict[str, Any]
) -> pa.Table:
    columns: Columns = offered["columns"]
    function, items, losses = transform.bound(**offered), [], asked.get("loss")
    for place, row in enumerate(rows.to_pylist()):
        if losses is not None:
            asked["loss"] = None if math.isnan(losses[place]) else float(losses[place])
        visible = {name: value for name, value in row.items() if name != ROW}
        try:
            result = function(visible, rng, **asked)
            several = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            results = list(result) if several else [result]
        except UsageError:
            raise
        except Exception as error:
            hint = _hint(transform, error)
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


def _on_window(
    transform: Transform, rows: pa.Table, offered: dict[str, Any], rng: np.random.Generator, asked: dict[str, Any]
) -> pa.Table:
    columns: Columns = offered["columns"]
    try:
        result = transform.bound(**offered)(rows.to_pandas() if transform.takes == "pandas" else rows, rng, **asked)
    except UsageError:
        raise
    except Exception as error:
        first = _describe(rows.slice(0, 1).to_pylist()[0], columns)
        raise TransformError(
            f"{transform.name} failed on the window that starts with {first}: {error!r}.{_hint(transform, error)}"
        ) from error
    names = result.column_names if isinstance(result, pa.Table) else getattr(result, "columns", None)
    if names is None:
        raise UsageError(f"The transform {transform.name} gave a {type(result).__name__}. Give a table, as it got one.")
    for name in rows.column_names:
        if name not in names:
            raise UsageError(f"The transform {transform.name} dropped the column '{name}'. Keep every column it gets.")
    _refuse_new_columns(transform, names, rows)
    return _conform(transform, {name: result[name] for name in rows.column_names}, rows, columns)


def _hint(transform: Transform, error: Exception) -> str:
    return hint_for(transform.asks) + _hint_at_cells(transform, error)


def _hint_at_cells(transform: Transform, error: Exception) -> str:
    if isinstance(error, KeyError):
        return " A row holds the columns in use; data.extra adds others."
    if isinstance(error, TypeError) and not transform.typed:
        return " Classes, categories and extra columns come as text. For their own types, add `typed: true` to it."
    return ""


def _refuse_new_columns(transform: Transform, names: Iterable[str], rows: pa.Table) -> None:
    for name in names:
        if name not in rows.column_names:
            known = [column for column in rows.column_names if not column.startswith("_")]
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
            if name in _OF_ADDED_ROWS and arrays[name].null_count and transform.takes != "row":
                arrays[name] = arrays[name].fill_null(_OF_ADDED_ROWS[name])
        except pa.ArrowException as error:
            raise UsageError(f"The transform {transform.name} put a wrong kind of value in '{name}': {error}") from None
        required = (ROW, WEIGHT, *columns.text, *(columns.target if len(columns.target) == 1 else ()))
        if arrays[name].null_count and name in required:
            raise UsageError(f"The transform {transform.name} left '{name}' empty. Give a value, or no item at all.")
    return pa.table(arrays)


def _describe(row: Mapping[str, Any], columns: Columns) -> str:
    return f"the row with id {row.get(ID)} ('{excerpt(row[columns.inputs[0]])}')"
