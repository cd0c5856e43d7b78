"""Cutting arrays of texts into tokens. Each function returns all tokens end to end, and how many each text has.

This file imports nothing of runner's, so that an export can copy it.
"""

import unicodedata
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Cut = tuple[pa.Array, np.ndarray]

_WORD = r"( ?(?:[\pL\pN\pM_\x{200C}\x{200D}]+|\S)|\n)| "  # a space with no token after it is dropped
_PART = 4  # characters
_MARK = "\t"  # free to mark the cuts, since all white space has become a space or a line break by then


def cut_around(pattern: str, texts: pa.Array) -> Cut:
    """Split at white space, with each match of the RE2 `pattern` as a token of its own."""
    return _end_to_end(pc.utf8_split_whitespace(pc.replace_substring_regex(texts, _suited(pattern, texts), r" \0 ")))


def characters_of(texts: pa.Array) -> Cut:
    # The same bytes as one string a character: a new offset at each byte that starts a UTF-8 sequence.
    data = b"".join(texts.cast(pa.large_binary()).to_pylist())
    offsets = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80), len(data))
    characters = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
    return characters, pc.utf8_length(texts).to_numpy()


def spaced_words(texts: pa.Array) -> Cut:
    """Cut into runs of letters and digits, single signs and line breaks. Each keeps the space before it."""
    words = pc.replace_substring_regex(texts, r"^[\s\v\pZ\x{85}]*|[\t\v\f\r\pZ\x{85}]+", " ")
    words = pc.replace_substring_regex(words, r" ?\n[\n ]*", "\n ")
    marked = pc.replace_substring_regex(words, _suited(_WORD, words), rf"\1{_MARK}")
    return _end_to_end(pc.split_pattern(marked, _MARK))


def parts_of(words: pa.Array) -> Cut:
    return _end_to_end(pc.split_pattern(pc.replace_substring_regex(words, f" ?.{{1,{_PART}}}", rf"\0{_MARK}"), _MARK))


def spelled_out(tokens: pa.Array, lengths: np.ndarray, are_known: Callable[[pa.Array], np.ndarray]) -> Cut:
    """Cut each word that the vocabulary lacks into parts, and each such part into characters."""
    for cut_finer in (parts_of, characters_of):
        unknown = ~are_known(tokens)
        if not unknown.any():
            break
        finer, finer_lengths = cut_finer(tokens.filter(unknown))
        widths = np.ones(len(tokens), np.int64)
        widths[unknown] = finer_lengths
        places = np.repeat(np.arange(len(tokens)), widths)
        places[np.repeat(unknown, widths)] = len(tokens) + np.arange(len(finer))
        tokens = pa.concat_arrays([tokens, finer]).take(places)
        lengths = np.diff(np.append(0, widths.cumsum())[np.append(0, lengths.cumsum())])
    return tokens, lengths


def _suited(pattern: str, texts: pa.Array) -> str:
    """Leave out Unicode's letters where the texts have none. Compiling them takes longer than answering a row."""
    return pattern.replace(r"\pL\pN\pM", "a-zA-Z0-9") if pc.all(pc.string_is_ascii(texts)).as_py() else pattern


def _end_to_end(lists: pa.Array) -> Cut:
    """Join lists of tokens, without the empty ones."""
    tokens = lists.flatten()
    real = pc.not_equal(tokens, "")
    return tokens.filter(real), np.bincount(pc.list_parent_indices(lists).filter(real), minlength=len(lists))


def normalized(texts: pa.Array | pa.ChunkedArray, form: Literal["NFC", "NFKC"] = "NFC") -> pa.Array | pa.ChunkedArray:
    """Compose accents. Arrow has a kernel for it, which in older versions such as 21 leaves them apart."""
    if isinstance(texts, pa.ChunkedArray):
        return pa.chunked_array([normalized(chunk, form) for chunk in texts.chunks], texts.type)
    beyond_ascii = pc.invert(pc.string_is_ascii(texts)).fill_null(False)
    given = texts.filter(beyond_ascii).to_pylist()
    composed = [unicodedata.normalize(form, text) for text in given]
    return texts if composed == given else pc.replace_with_mask(texts, beyond_ascii, pa.array(composed, texts.type))
