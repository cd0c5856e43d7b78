"""A column of text, as token ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.cache import Cache, digest_texts
from runner.data.fields.base import Field, Fitting
from runner.data.items import Items, Tokens
from runner.data.padding import Padding
from runner.data.tokenizers.base import Tokenizer
from runner.errors import require

Frame = tuple[list[int], list[int]]  # the special tokens before and after each text
_FILES = {"ids.int32": np.int32, "starts.int64": np.int64, "lengths.int64": np.int64}


@dataclass
class TextField(Field):
    uses_tokenizer: ClassVar[bool] = True

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        return cls(columns)

    @property
    def name(self) -> str:
        return self.columns[0]

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[self.name]]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        return tokenize(self.tokenizer, rows[self.name], self.tokenizer.frame(), cache)

    def encode(self, rows: pa.Table, precomputed: Tokens, items: Items) -> None:
        items.sequences[self.name] = precomputed

    def sequences(self) -> dict[str, float | None]:
        return {self.name: None}

    def check_padding(self, padding: Padding) -> None:
        special = sum(map(len, self.tokenizer.frame()))
        require((padding.limits > special).all(), f"padding.max_length must exceed the {special} special tokens.")

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.name: rows[self.name].to_pylist()}

    def export_settings(self) -> dict[str, Any]:
        return {"read": "text", "frame": self.tokenizer.frame()}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        return count_empty(rows, self.name)


def count_empty(rows: pa.Table, column: str) -> dict[str, int]:
    return {f"Empty '{column}'": pc.sum(pc.equal(rows[column], "")).as_py()}


def tokenize(tokenizer: Tokenizer, texts: pa.ChunkedArray, frame: Frame, cache: Cache | None) -> Tokens:
    """Encode the texts. With a cache, they are written a chunk at a time and mapped, so memory does not grow."""
    special = len(frame[0]), len(frame[1])
    if not len(texts):
        return Tokens.end_to_end(np.zeros(0, np.int32), np.zeros(0, np.int64), tokenizer.pad_id, special)
    if cache is None:
        ids, lengths = map(np.concatenate, zip(*tokenizer.encode(texts, frame), strict=True))
        return Tokens.end_to_end(ids, lengths, tokenizer.pad_id, special)

    def parts() -> Iterator[tuple[np.ndarray, ...]]:
        written = 0
        for ids, lengths in tokenizer.encode(texts, frame, "Encoding"):
            yield ids, written + np.cumsum(lengths) - lengths, lengths
            written += len(ids)

    ingredients = [tokenizer.identity(), tokenizer.checksums, frame, digest_texts([texts]), list(_FILES)]
    ids, starts, lengths = cache.arrays(ingredients, _FILES, parts())
    return Tokens(ids, starts, lengths, tokenizer.pad_id, special)
