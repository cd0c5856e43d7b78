"""What a transform sees of classes, categories and extra columns: their text, or with `typed` their own types."""

import json
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import ID, NEGATIVES, SOURCE, Corpus
from runner.data.files import as_strings
from runner.data.files.columns import with_column
from runner.data.scratch import slices
from runner.errors import UsageError

_WHOLE = r"-?(0|[1-9]\d{0,14})"  # 007 is a code, and a longer number would lose digits in pandas
_PATTERNS = {
    pa.bool_(): "(?i:true|false)",
    pa.int64(): _WHOLE,
    pa.float64(): rf"{_WHOLE}(\.\d+)?([eE][-+]?\d{{1,2}})?",
}


def own_types(corpus: Corpus) -> dict[str, pa.DataType]:
    """Find the columns of text in which every cell is a boolean, a whole number or a number."""
    if corpus.own_types is None:
        corpus.own_types = _find_own_types(corpus)
    return corpus.own_types


def _find_own_types(corpus: Corpus) -> dict[str, pa.DataType]:
    types = {}
    for name in corpus.train.column_names:
        is_class = name in corpus.columns.target and corpus.named_classes
        free = name in corpus.columns.categorical or name not in (*corpus.columns.used, ID, SOURCE)
        if corpus.train[name].type != pa.large_string() or not (is_class or free):
            continue
        splits = [rows[name] for rows in (corpus.train, corpus.val) if name in rows.column_names]
        for kind, pattern in _PATTERNS.items():
            matches = (
                pc.match_substring_regex(pc.unique(cells[part]), f"^({pattern})?$")
                for cells in splits
                for part in slices(len(cells))
            )
            if not any(match.false_count for match in matches):
                types[name] = kind
                break
    return types


def text_types(corpus: Corpus) -> dict[str, pa.DataType]:
    """Find the lists and objects under data.extra, which a transform without `typed` gets as JSON text."""
    nested = (field.name for field in corpus.train.schema if pa.types.is_nested(field.type))
    return {name: pa.large_string() for name in nested if name not in (*corpus.columns.used, NEGATIVES)}


def with_types(rows: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    for name, kind in types.items():
        rows = with_column(rows, name, _converted(rows[name], kind))
    return rows


def restored(items: pa.Table, rows: pa.Table, types: Mapping[str, pa.DataType], corpus: Corpus) -> pa.Table:
    """Undo `with_types` on the items made of `rows`. A value gets back its spelling, so True is the class "True"."""
    for name, kind in types.items():
        text, stored = as_strings(items[name]), rows[name].type
        if stored == pa.large_string():
            known = pa.array(corpus.labels, stored) if name in corpus.columns.target else pc.unique(rows[name])
            places = pc.index_in(text, as_strings(_converted(known, kind)))
            column = pc.coalesce(known.take(places), text)
        else:
            try:
                column = pa.array([json.loads(cell) if cell else None for cell in text.to_pylist()], stored)
            except (ValueError, pa.ArrowException) as error:
                raise UsageError(
                    f"A transform changed '{name}' to a text that is not JSON of that column's shape: {error}"
                ) from None
        items = with_column(items, name, column)
    return items


def _converted(cells: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if kind == pa.large_string():
        return as_strings(cells)
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, cells.type), cells).cast(kind)
