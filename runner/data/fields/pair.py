"""Two columns of text as one sequence, so that a model reads each in the light of the other."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.data.cache import Cache
from runner.data.fields.base import Field, Fitting
from runner.data.fields.text import count_empty, tokenize
from runner.data.items import Items, Tokens, Truncate, steps_within
from runner.data.padding import Padding
from runner.data.tokenizers.base import Tokenizer
from runner.data.tokenizers.template import PairTemplate, pair_template
from runner.errors import require


@dataclass
class BothTexts:
    """The tokens of each column, with the template's special tokens around the first and after the second."""

    first: Tokens
    second: Tokens

    def take(self, places: np.ndarray) -> "BothTexts":
        return BothTexts(self.first.take(places), self.second.take(places))


@dataclass
class PairTokens(Tokens):
    """Pairs that lie end to end. One that is too long loses tokens from its longer text first."""

    first_lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # with its special tokens
    between: int = 0  # how many special tokens separate the texts

    def take(self, places: np.ndarray) -> Self:
        return replace(super().take(places), first_lengths=self.first_lengths[places])

    def locate(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        before, after = self.frame
        first = self.first_lengths - before - self.between
        second = self.lengths - self.first_lengths - after
        room = kept - before - self.between - after
        # The shorter text stays whole if it fits half of the room. Of two equal texts, the second counts as longer.
        shorter = np.minimum(np.minimum(first, second), room // 2)
        first_kept = np.where(first <= second, shorter, room - shorter)

        def parts(special: tuple[int, int, int], one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return np.stack(np.broadcast_arrays(special[0], one, special[1], other, special[2]), axis=1)

        special = before, self.between, after
        whole = parts(special, first, second)
        starts = self.starts[:, None] + whole.cumsum(1) - whole
        pieces = Tokens(self.values, starts.ravel(), whole.ravel())
        return pieces.locate(parts(special, first_kept, room - first_kept).ravel(), truncate)


@dataclass
class PairField(Field):
    uses_tokenizer: ClassVar[bool] = True

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        return cls(columns)

    def attach(self, tokenizer: Tokenizer) -> None:
        super().attach(tokenizer)
        self.template = pair_template(tokenizer)

    @property
    def name(self) -> str:
        return "+".join(self.columns)

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[column] for column in self.columns]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> BothTexts:
        template, (first, second) = self.template, self.texts(rows)
        return BothTexts(
            tokenize(self.tokenizer, first, (template.before, template.between), cache),
            tokenize(self.tokenizer, second, ([], template.after), cache),
        )

    def encode(self, rows: pa.Table, precomputed: BothTexts, items: Items) -> None:
        template, first, second = self.template, precomputed.first, precomputed.second
        lengths = first.lengths + second.lengths
        in_second = steps_within(lengths) >= np.repeat(first.lengths, lengths)
        values = np.empty(len(in_second), np.int32)
        values[~in_second], values[in_second] = first.flat(), second.flat()
        pairs = PairTokens.end_to_end(values, lengths, self.tokenizer.pad_id, (first.frame[0], second.frame[1]))
        pairs.first_lengths, pairs.between = first.lengths, len(template.between)
        if template.types is not None:
            pairs.extras["token_type_ids"] = _type_ids(template, first.lengths, second.lengths)
        items.sequences[self.name] = pairs

    def sequences(self) -> dict[str, float | None]:
        return {self.name: None}

    def check_padding(self, padding: Padding) -> None:
        template = self.template
        special = len(template.before + template.between + template.after)
        require(
            padding.limits[0] >= special + 2,  # a pair is always the first sequence
            f"padding.max_length must be {special + 2} or more: a pair has {special} special tokens and two texts.",
        )

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {column: rows[column].to_pylist() for column in self.columns}

    def export_settings(self) -> dict[str, Any]:
        return {"read": "pair", **asdict(self.template)}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        return count_empty(rows, self.columns[0]) | count_empty(rows, self.columns[1])


def _type_ids(template: PairTemplate, first_lengths: np.ndarray, second_lengths: np.ndarray) -> np.ndarray:
    """Repeat the type ids of the template, in which each text is one token, to the lengths of these texts."""
    before, between, after = map(len, (template.before, template.between, template.after))
    types = np.tile(np.array(template.types, np.int64), (len(first_lengths), 1))
    counts = np.ones_like(types)
    counts[:, before] = first_lengths - before - between
    counts[:, before + 1 + between] = second_lengths - after
    return np.repeat(types.ravel(), counts.ravel())
