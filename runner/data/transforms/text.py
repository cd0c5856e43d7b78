"""Transforms of text. A token here is a word between spaces, or with `unit: char` a character, since the tokenizer
comes later. `column` names the text column; dropout and swap take all of them by default, the others the first."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import SECONDS, Columns
from runner.errors import Between, Count, Share, UsageError, nearest, require

Row = dict[str, Any]
Unit = Literal["word", "char"]


def _chosen(columns: Columns, column: str | None) -> tuple[str, ...]:
    require(columns.text, "A text transform cannot apply: the data has no text column. Remove it from refresh.")
    if column is not None and column not in columns.text:
        raise UsageError(f"A transform's column '{column}' is no text column. {nearest(column, columns.text)}")
    return columns.text if column is None else (column,)


def _split(text: str | list[str], unit: Unit) -> list[str]:
    if isinstance(text, list):
        raise UsageError(
            "A transform that drops, moves or cuts words cannot apply to tagging, since it would break up the tags. "
            "Use mask_tokens under refresh.batch_transforms, or a transform of your own that changes both lists."
        )
    return text.split() if unit == "word" else list(text)


def _join(tokens: list[str], unit: Unit) -> str:
    return (" " if unit == "word" else "").join(tokens)


def token_dropout(
    row: Row, rng: np.random.Generator, columns: Columns, p: Share = 0.1, unit: Unit = "word", column: str | None = None
) -> Row:
    """Delete each token with probability `p`, but never all of them."""
    for name in _chosen(columns, column):
        tokens = _split(row[name], unit)
        keeps = (rng.random(len(tokens)) >= p).tolist()
        if any(keeps) and not all(keeps):
            row[name] = _join([token for token, keep in zip(tokens, keeps, strict=True) if keep], unit)
    return row


def token_swap(
    row: Row,
    rng: np.random.Generator,
    columns: Columns,
    p: Share = 0.05,
    unit: Unit = "word",
    column: str | None = None,
) -> Row:
    """Swap each token with the next one with probability `p`."""
    for name in _chosen(columns, column):
        tokens = _split(row[name], unit)
        if places := np.flatnonzero(rng.random(max(len(tokens) - 1, 0)) < p).tolist():
            for place in places:
                tokens[place], tokens[place + 1] = tokens[place + 1], tokens[place]
            row[name] = _join(tokens, unit)
    return row


def random_crop(
    row: Row, rng: np.random.Generator, columns: Columns, length: Count, unit: Unit = "word", column: str | None = None
) -> Row:
    """Keep a random run of `length` tokens of a longer text."""
    name = _chosen(columns, column)[0]
    tokens = _split(row[name], unit)
    if len(tokens) > length:
        start = rng.integers(len(tokens) - length + 1)
        row[name] = _join(tokens[start : start + length], unit)
    return row


def chunks(
    row: Row,
    rng: np.random.Generator,
    columns: Columns,
    length: Count,
    overlap: Annotated[int, Between(0)] = 0,
    unit: Unit = "word",
    column: str | None = None,
) -> Iterator[Row]:
    """Cut a long text into items of at most `length` tokens, each with the row's other columns."""
    require(overlap < length, f"chunks: overlap={overlap} must be below length={length}.")
    name = _chosen(columns, column)[0]
    tokens = _split(row[name], unit)
    if len(tokens) <= length:
        yield row
        return
    for start in range(0, len(tokens) - overlap, length - overlap):
        yield {name: _join(tokens[start : start + length], unit)}


def filter_length(
    row: Row,
    rng: np.random.Generator,
    columns: Columns,
    shortest: Annotated[int, Between(0)] = 0,
    longest: Count | None = None,
    unit: Unit = "word",
    column: str | None = None,
) -> Row | None:
    """Keep the rows that have from `shortest` to `longest` tokens."""
    cell = row[_chosen(columns, column)[0]]
    length = len(_split(" ".join(cell) if isinstance(cell, list) else cell, unit))  # a list holds tagged words
    return row if shortest <= length and (longest is None or length <= longest) else None


def keep_shortest(
    table: pa.Table, rng: np.random.Generator, columns: Columns, share: Share = 0.5, column: str | None = None
) -> pa.Table:
    """Keep the `share` of a window's rows that have the fewest characters, or the shortest clips."""
    if columns.audio and column is None:
        lengths = table[SECONDS].to_numpy()
    else:
        texts = table[_chosen(columns, column)[0]]
        if pa.types.is_large_list(texts.type):  # the words of tagged sentences
            texts = pc.binary_join(texts, pa.scalar(" ", pa.large_string()))
        lengths = pc.utf8_length(texts).to_numpy()
    return table.filter(lengths <= np.quantile(lengths, share))
