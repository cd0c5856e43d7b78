"""The target of a language model: each token of a text is predicted from those before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import IGNORED, TargetField
from runner.data.fields.text import count_empty, tokenize
from runner.data.items import Items, Tokens, steps_within
from runner.data.padding import Padding
from runner.data.rows.target_reader import TargetKeys
from runner.data.targets import StepTarget
from runner.errors import require


@dataclass
class NextTokenField(TargetField):
    """It has no target column, and makes both the input and the target from the column `text`."""

    text: str

    uses_tokenizer: ClassVar[bool] = True
    can_pack: ClassVar[bool] = True
    has_column = False
    splits_long_inputs = True
    takes_keys = ()
    takes_inputs = ("text",)
    takes_sections = ("samples",)

    @classmethod
    def check(cls, keys: TargetKeys, columns: Mapping[str, Sequence[Any]]) -> None:
        require(len(columns.get("text", ())) <= 1, "A language model takes one column under data.text.")
        super().check(keys, columns)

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
        """Shift the tokens by one. The end token is never an input, and the start token is never a target."""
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
        return self._in_pieces(items, int(padding.limits[0]))

    def _in_pieces(self, items: Items, limit: int) -> Items:
        counts = np.maximum(-(-items.sequences[self.text].lengths // limit), 1)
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

    def for_transformers(self) -> TargetField:
        unshifted = UnshiftedTokenField(self.columns, self.labels, self.text)
        unshifted.attach(self.tokenizer)
        return unshifted


@dataclass
class UnshiftedTokenField(NextTokenField):
    """The same targets for a model that shifts its labels itself, as the causal models of `transformers` do.

    Such a model can only learn tokens that are in its input. So each piece also holds its last target, which is the
    end token or the first token of the next piece.
    """

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        limit = int(padding.limits[0])
        require(limit > 1, "padding.max_length must be 2 or more, to hold a token and the one after it.")
        pieces = self._in_pieces(items, limit - 1)
        tokens = pieces.sequences[self.text]
        assert isinstance(tokens, Tokens)
        pieces.sequences[self.text] = replace(tokens, lengths=tokens.lengths + 1)
        pieces.target = StepTarget(self.text, tokens.values)
        return pieces

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        return unshifted_tensors(super().named_tensors(batch), batch, self.text)


def unshifted_tensors(named: dict[str, Any], batch: Batch, sequence: str) -> dict[str, Any]:
    """Complete the named tensors of a batch for a causal model of `transformers`, which shifts its labels itself."""
    padded = batch.fields[sequence]
    places = (padded.mask.cumsum(1) - 1).clamp(min=0) if padded.positions is None else padded.positions
    # The step before a piece's first token is padding or another document, and must not learn to predict it.
    named["labels"] = named["labels"].masked_fill(places == 0, IGNORED)
    if padded.segments is not None:
        # Positions that restart keep packed documents apart only with no attention mask and no cache.
        del named["attention_mask"]
        return named | {"position_ids": places, "use_cache": False}
    return named | ({"position_ids": places} if padded.side == "left" and batch.masked else {})
