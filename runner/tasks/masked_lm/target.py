"""The target of a masked language model: some tokens of a text are hidden, and are predicted from the others."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.fields.target import TargetField
from runner.data.fields.text import tokenize
from runner.data.items import Items, Tokens, steps_within
from runner.data.padding import Padding
from runner.data.targets import StepTarget
from runner.data.tokenizers.base import SPECIAL_TOKENS, Tokenizer, framed
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import require
from runner.tasks.language_model.target import NextTokenField

_RATE = 0.15  # of the tokens, as in BERT
_MASKED, _REPLACED = 0.8, 0.1  # of those: shown as the mask token, and as a random one. The rest stay as they are.


@dataclass
class MaskedTokenField(NextTokenField):
    """A text's masks follow from its tokens and `Items.seed`, and so from neither its batch nor its place."""

    draws: ClassVar[str] = "masks"
    takes_sections = ()  # type: ignore[assignment]

    def attach(self, tokenizer: Tokenizer) -> None:
        super().attach(tokenizer)
        # Our own vocabularies have no mask token. Their start token serves, since only next-token models read it.
        self.mask_id, special = tokenizer.start_id, set(range(len(SPECIAL_TOKENS)))
        if isinstance(tokenizer, Pretrained):
            self.mask_id, special = tokenizer.loaded.mask_token_id, tokenizer.added_ids
            require(
                self.mask_id is not None,
                "data.task=masked_lm needs a mask token, and this tokenizer has none. Name an encoder, such as BERT.",
            )
        self._ordinary_ids = np.delete(np.arange(tokenizer.size), sorted(special))
        require(
            len(self._ordinary_ids), "The vocabulary is empty, so nothing can be masked. Set tokenizer.min_count=1."
        )

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        return tokenize(self.tokenizer, rows[self.text], ([], []), cache)

    def encode(self, rows: pa.Table, precomputed: Tokens, items: Items) -> None:
        items.sequences[self.text] = precomputed

    def check_padding(self, padding: Padding) -> None:
        super().check_padding(padding)
        special = sum(map(len, self.tokenizer.frame()))
        require(padding.limits[0] > special, f"padding.max_length must exceed the {special} special tokens.")

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Mask each text, cut it into pieces, and put the tokenizer's special tokens around each piece."""
        texts, frame = items.sequences[self.text], self.tokenizer.frame()
        assert isinstance(texts, Tokens)
        ids = texts.flat()
        shown, chosen = self._masked(ids, texts.lengths, items.seed)
        pieces = self._in_pieces(items, int(padding.limits[0]) - sum(map(len, frame)))
        inner, never = pieces.sequences[self.text].lengths, ([0] * len(frame[0]), [0] * len(frame[1]))
        shown, lengths = framed(shown, inner, frame)
        inputs = Tokens.end_to_end(shown, lengths, self.tokenizer.pad_id, (len(frame[0]), len(frame[1])))
        target = StepTarget(self.text, framed(ids, inner, frame)[0], framed(chosen, inner, never)[0].astype(bool))
        return replace(pieces, sequences={self.text: inputs}, target=target)

    def _masked(self, ids: np.ndarray, lengths: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens that the model is shown, and which of them it has to predict: at least one a text."""
        owners, places = np.repeat(np.arange(len(lengths)), lengths), steps_within(lengths).astype(np.uint64)
        of_text = np.full(len(lengths), seed, np.uint64)
        np.add.at(of_text, owners, _scrambled(places << np.uint64(32) | ids.astype(np.uint64)))
        first = _scrambled(_scrambled(of_text)[owners] + places)
        second = _scrambled(first)
        chance, way, lowest = first / 2.0**64, second / 2.0**64, np.ones(len(lengths))
        np.minimum.at(lowest, owners, chance)
        chosen = chance <= np.maximum(lowest, _RATE)[owners]
        others = self._ordinary_ids[_scrambled(second) % np.uint64(len(self._ordinary_ids))]
        hidden = np.select([way < _MASKED, way < _MASKED + _REPLACED], [self.mask_id, others], ids)
        return np.where(chosen, hidden, ids), chosen

    def model_sizes(self) -> dict[str, Any]:
        return {"fills_masks": True}

    def for_transformers(self) -> TargetField:
        return self

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        require(
            batch.fields[self.text].segments is None,
            "An encoder of transformers would let packed texts see each other. Use padding=bucketed.",
        )
        return super().named_tensors(batch)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Take one step of SplitMix64 from each uint64, which gives a generator for every text at the speed of arrays."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(31)
