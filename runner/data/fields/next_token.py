"""The target of a language model: each token of a text is predicted from those before it."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.data.cache import Cache
from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import TargetField
from runner.data.fields.text import count_empty, tokenize
from runner.data.items import Items, Tokens, steps_within
from runner.data.padding import Padding
from runner.data.targets import StepTarget
from runner.errors import require


@dataclass
class NextTokenField(TargetField):
    """It has no target column, and makes both the input and the target from the column `text`."""

    text: str

    uses_tokenizer: ClassVar[bool] = True
    can_pack: ClassVar[bool] = True

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        return []

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        (text,) = fitting.corpus.columns.text
        return cls(columns=[], labels=[], text=text)

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[self.text]]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        return tokenize(self.tokenizer, rows[self.text], ([self.tokenizer.start_id], [self.tokenizer.end_id]), cache)

    def encode(self, rows: pa.Table, precomputed: Tokens, items: Items) -> None:
        """The end token is never an input, and the start token is never a target."""
        items.sequences[self.text] = replace(precomputed, lengths=precomputed.lengths - 1, frame=(0, 0))
        items.target = StepTarget(self.text, precomputed.values[1:])

    def sequences(self) -> dict[str, float | None]:
        return {self.text: None}

    def check_padding(self, padding: Padding) -> None:
        require(
            padding.truncate == "head",
            "padding.truncate cannot apply to a language model: long texts are cut into pieces, and none is lost.",
        )

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Split each document into pieces of at most max_length steps, so that every token is a target exactly once."""
        limit = int(padding.limits[0])
        counts = -(-items.sequences[self.text].lengths // limit)
        pieces = items.take(np.repeat(np.arange(len(items)), counts))
        whole, offsets = pieces.sequences[self.text], steps_within(counts) * limit
        assert isinstance(whole, Tokens)
        lengths = np.minimum(whole.lengths - offsets, limit)
        pieces.sequences[self.text] = replace(whole, starts=whole.starts + offsets, lengths=lengths)
        return pieces

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.text: rows[self.text].to_pylist()}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        return count_empty(rows, self.text)
