"""Typed values as the text that a CSV file would hold, so that every format gives the same cells."""

import ast
import datetime
import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.tokenizers.cutting import normalized

_EXACT_INTEGERS = 2.0**53


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_INTEGERS:
        return str(int(value))
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell spells, in JSON or as pandas writes one to a CSV file, or else the cell."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # a numpy array has no commas
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell


def without_surrogates(text: str) -> str:
    """Replace halves of characters by U+FFFD. JSON can spell half an emoji, and tweets that were cut off often do."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_strings(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a large_string column without nulls: 3.0 is "3", True is "true", null and NaN are ""."""
    text, kind = pa.large_string(), column.type
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([as_strings(chunk) for chunk in column.chunks], text)
    if pa.types.is_dictionary(kind):
        strings = as_strings(column.dictionary).take(column.indices)
    elif pa.types.is_floating(kind):
        wide = column.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less_equal(pc.abs(wide), _EXACT_INTEGERS))
        integers = pc.if_else(whole, wide, None).cast(pa.int64()).cast(text)
        strings = pc.if_else(pc.is_nan(wide), None, pc.coalesce(integers, column.cast(text)))
    elif pa.types.is_nested(kind) or pa.types.is_temporal(kind) or isinstance(kind, pa.BaseExtensionType):
        strings = pa.array([as_text(value) for value in column.to_pylist()], text)
    else:
        strings = column.cast(text)
    return strings.fill_null("") if strings.null_count else strings


def tidy_names(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Make labels and categories that look the same equal: no spaces around them, one spelling of each accent."""
    return normalized(pc.utf8_trim_whitespace(cells))


def one_spelling(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spell equal values alike: pandas writes True and 1.0, Excel TRUE and 1, and typed values arrive as true and 1."""
    distinct = pc.unique(values)
    spelled = pc.replace_substring_regex(distinct, r"^(-?\d+)\.0$", r"\1")
    is_boolean = pc.match_substring_regex(spelled, "^(True|TRUE|False|FALSE)$")
    spelled = pc.if_else(is_boolean, pc.utf8_lower(spelled), spelled)
    return values if spelled.equals(distinct) else pc.take(spelled, pc.index_in(values, distinct))
