"""The words of a cell: a list that was given, or raw text that is cut into words here."""

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Regex, pre_tokenizers

LISTS = pa.large_list(pa.large_string())
Offsets = list[tuple[int, int]]

# A web address, a Chinese character, a word with its inner marks (don't, 3.5, @name), or any other single sign.
_WORD = r"https?://\S+|\p{Han}|[@#]?[\w&&\P{Han}]+(?:['\x{2019}.\-][\w&&\P{Han}]+)*|\S"
_SPLITTER = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)

OUTSIDE = "O"
# L and U are BILOU's letters for E and S, and M is BMES's for I.
_SPAN_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.S)


def parse_word_list(cell: str) -> list[Any] | None:
    """Read a list that is written as JSON, or as Python prints it, which is how pandas saves one in a CSV file."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return parsed if isinstance(parsed, list) else None
    return None


def cut_words(text: str) -> Offsets:
    return [offsets for _, offsets in _SPLITTER.pre_tokenize_str(text)]


def words_and_offsets(cell: str | list[str]) -> tuple[str, list[str], Offsets]:
    """Return a text, its words, and where each word starts and ends in it. Given words are joined by spaces."""
    words = cell if isinstance(cell, list) else parse_word_list(cell)
    if isinstance(cell, str) and (words is None or not all(isinstance(word, str) for word in words)):
        found = cut_words(cell)
        return cell, [cell[start:end] for start, end in found], found
    assert words is not None
    offsets, start = [], 0
    for word in words:
        offsets.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(words), words, offsets


def word_lists(column: pa.ChunkedArray) -> pa.LargeListArray:
    """Return each row's words. A source gives lists; a row to predict is a written list or raw text."""
    if column.type == LISTS:
        return column.combine_chunks()
    return pa.array([words_and_offsets(cell)[1] for cell in column.to_pylist()], LISTS)


def split_sentence(word_starts: np.ndarray, room: int) -> list[slice]:
    """Cut a sentence's tokens into pieces of about equal length, so that no last word is left without context.

    A single word that is longer than the `room` keeps its first tokens.
    """
    word_ends = np.append(np.flatnonzero(word_starts)[1:], len(word_starts))
    pieces, start = [], 0
    while left := len(word_starts) - start:
        share = math.ceil(left / math.ceil(left / room))
        first, even, last = word_ends.searchsorted([start, start + share - 1, start + room], "right")
        end = word_ends[max(first, min(even, last - 1))]
        pieces.append(slice(start, min(end, start + room)))
        start = end
    return pieces


def is_span_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_SPAN_TAG.fullmatch(tag))


def are_spans(tags: Iterable[str]) -> bool:
    """Tell whether a whole set of tags is one of spans, and not of word classes."""
    distinct = set(tags)
    continued = any(tag == OUTSIDE or tag[:1] in "IME" for tag in distinct)
    return continued and all(map(is_span_tag, distinct))
