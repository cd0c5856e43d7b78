"""The fields of an encoder-decoder: the text that it reads, and an answer that is a sequence of its own."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.corpus import Columns, Corpus
from runner.data.fields.audio import AudioField
from runner.data.fields.base import Field, Fitting, chunks
from runner.data.fields.target import TargetField
from runner.data.fields.text import TextField, tokenize
from runner.data.items import Items, Tokens
from runner.data.padding import Padding
from runner.data.padding.base import NO_LIMIT
from runner.data.pretrained import load_pretrained
from runner.data.targets import SequenceTarget
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import UsageError, require

_TOO_LONG = (
    "are longer than padding.max_length or the model allows, and an answer or a clip is never cut. Raise "
    "padding.max_length if the model has room"
)
_WINDOWS_TOLD = 3
_MOST_UNWRITABLE = 0.01  # of the training rows; so few are left out, and more stop the run


@dataclass
class SourceField(TextField):
    """What the encoder reads. Several columns become one text, with a line `name: cell` for each."""

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        if len(self.columns) == 1:
            return [rows[self.name]]
        parts: list[Any] = []
        for name in self.columns:
            parts += [pa.scalar(("\n" if parts else "") + f"{name}: ", pa.large_string()), rows[name]]
        return [pc.binary_join_element_wise(*parts, pa.scalar("", pa.large_string()))]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        before, after = self.tokenizer.frame()
        # With an end token, the decoder can see where the input stops, and an empty one gives it a step to attend to.
        return tokenize(self.tokenizer, self.texts(rows)[0], (before, after or [self.tokenizer.end_id]), cache)

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.name: self.texts(rows)[0].to_pylist()}


@dataclass
class DecoderField(TargetField):
    """The answer and its end token. It is never cut: a row whose answer cannot fit stays out of the loss."""

    start: list[int] | None = None  # what the decoder reads before the answer; None: the tokenizer's start token
    positions: int = NO_LIMIT  # the most tokens of an answer that the model has positions for
    special: list[int] = field(default_factory=list)  # a pretrained tokenizer's tokens that are not text
    normalizer: dict[str, Any] | None = None  # for speech: how both sides are normalised for the WER
    unchecked: bool = field(default=False, kw_only=True)  # answers that the tokenizer cannot write are trained on

    uses_tokenizer: ClassVar[bool] = True
    plans_answer: ClassVar[bool] = True
    takes_sections = ("generate",)

    def __post_init__(self) -> None:
        self._windows_told = 0  # it belongs to the run, and is not saved

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        columns = fitting.corpus.columns
        return [AudioField.fit(list(columns.audio), fitting) if columns.audio else SourceField(list(columns.text))]

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        name = fitting.needs.pretrained
        if name is None:
            return cls(columns, [], normalizer=normalizer_of(fitting.corpus))
        config = fitting.needs.config()
        require(config.model_type != "whisper", f"model.name: {name} hears speech. Name the clips with data.audio.")
        ours = fitting.tokenizer
        if not isinstance(ours, Pretrained):
            raise UsageError(f"model.name: {name} writes with its own vocabulary. Set tokenizer=pretrained.")
        tokenizer = load_pretrained("AutoTokenizer", str(ours.name), revision=ours.revision)
        require(
            not hasattr(tokenizer, "src_lang"),
            f"model.name: {name} has to be told its languages by special tokens, which is not supported. Name a model "
            "of the T5 or BART family, such as google/mt5-small.",
        )
        decoder = config.get_text_config(decoder=True)
        # Where the config names no start token, T5Gemma's decoder takes that of any text, and T5's the pad token.
        starts = [(config, "decoder_start_token_id"), (decoder, "bos_token_id"), (config, "pad_token_id")]
        start = next(token for part, name in starts if (token := getattr(part, name, None)) is not None)
        positions = getattr(decoder, "max_position_embeddings", None) or NO_LIMIT
        return cls(columns, [], [start], positions, sorted(tokenizer.all_special_ids))

    @property
    def start_ids(self) -> list[int]:
        return self.start or [self.tokenizer.start_id]

    @property
    def stop_ids(self) -> list[int]:
        return self._frame()[1][-1:]

    def _frame(self) -> tuple[list[int], list[int]]:
        """Return the special tokens around an answer. They count in the loss, as in the labels of `transformers`."""
        return self.tokenizer.frame() if self.start else ([], [self.tokenizer.end_id])

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.special])

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[self.columns[0]]]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens:
        if self.is_labelled(rows):
            return tokenize(self.tokenizer, self.texts(rows)[0], self._frame(), cache)
        return Tokens.end_to_end(np.zeros(0, np.int32), np.zeros(len(rows), np.int64), self.tokenizer.pad_id, (0, 0))

    def encode(self, rows: pa.Table, precomputed: Tokens, items: Items) -> None:
        items.target = SequenceTarget(precomputed, planned=True)

    def sequences(self) -> dict[str, float | None]:
        return {self.columns[0]: None}

    def check_padding(self, padding: Padding) -> None:
        require(not padding.packs, "An encoder-decoder cannot take packed rows. Use padding=bucketed.")

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Leave the items that do not fit out of training. A held-out answer beyond the positions leaves the loss."""
        if not held_out:
            unfit = np.any(list(self._unfit(items, padding).values()), axis=0)
            if not unfit.any():
                return items
            if self._windows_told < _WINDOWS_TOLD:
                self._windows_told += 1
                notice(f"{unfit.sum():,} of {len(items):,} items sit out this epoch, since they {_TOO_LONG}.")
            return items.take(np.flatnonzero(~unfit))
        assert isinstance(items.target, SequenceTarget)
        tokens = items.target.tokens
        lengths = np.where(tokens.lengths > self.positions, 0, tokens.lengths)
        return replace(items, target=replace(items.target, tokens=replace(tokens, lengths=lengths)))

    def _unfit(self, items: Items, padding: Padding) -> dict[str, np.ndarray]:
        inputs, answers = items.lengths.T
        unfit = {"answer_too_long": answers > min(int(padding.limits[1]), self.positions)}
        if not padding.truncates:  # a clip that is cut no longer matches its text
            unfit["over_max_length"] = inputs > self._longest_clip(padding)
        return unfit

    def _longest_clip(self, padding: Padding) -> int:
        return padding.longest_whole

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        if corpus.streamed:  # its training rows are only a sample, and `apply_limits` deals with each window
            return {}
        parts, unknown = [], []
        for items in map(encode, chunks(corpus.train)):
            unknown.append(self._has_unknown(items))
            stages = [self._unfit(items, padding) for padding in paddings]
            parts.append({reason: np.all([stage[reason] for stage in stages], axis=0) for reason in stages[0]})
        unusable = {reason: np.concatenate([part[reason] for part in parts]) for reason in parts[0]}
        count = int(np.any(list(unusable.values()), axis=0).sum())
        require(count < len(corpus.train), f"No row is left to train on: all {count:,} {_TOO_LONG}.")
        if count:
            notice(f"Left out of training: {count:,} of {len(corpus.train):,} rows {_TOO_LONG}.")
        breaks = pc.sum(pc.match_substring(corpus.train[self.columns[0]], "\n")).as_py()
        ids, _ = self.tokenizer.encode_chunk(pa.array(["a\nb"], pa.large_string()))
        if breaks and "\n" not in self.decode(ids.tolist()):
            notice(f"The tokenizer writes no line breaks, so the model learns {breaks:,} answers without theirs.")
        if (unwritable := np.concatenate(unknown)).any():
            self._tell_of_unwritable(corpus.train[self.columns[0]], unwritable)
            unusable["answer_not_in_vocabulary"] = unwritable & ~np.any(list(unusable.values()), axis=0)
        return unusable

    def _has_unknown(self, items: Items) -> np.ndarray:
        """Mark the answers in which a pretrained tokenizer has found something that it has no token for."""
        assert isinstance(items.target, SequenceTarget)
        tokens, is_checked = items.target.tokens, self.start is not None and not self.unchecked
        rows = np.repeat(np.arange(len(items)), tokens.lengths)[tokens.flat() == self.tokenizer.unknown_id]
        return np.isin(np.arange(len(items)), rows) & is_checked

    def _tell_of_unwritable(self, answers: pa.ChunkedArray, unwritable: np.ndarray) -> None:
        signs = sorted(set("".join(answers.filter(unwritable)[:1000].to_pylist())))
        tokens = tokenize(self.tokenizer, pa.chunked_array([signs], pa.large_string()), ([], []), None)
        lacked = [
            sign for n, sign in enumerate(signs) if self.tokenizer.unknown_id in tokens.take(np.array([n])).flat()
        ]
        problem = (
            f"The model's tokenizer has no token for {excerpt(' '.join(lacked) or 'some words', 80)}, so it cannot "
            f"write {unwritable.sum():,} of the {len(unwritable):,} training answers."
        )
        require(
            unwritable.mean() <= _MOST_UNWRITABLE,
            f"{problem} Name a model that can write any text, such as facebook/bart-base or a causal one, or replace "
            "these characters in the data.",
        )
        notice(f"{problem} Those rows are left out.")

    def joined_columns(self, columns: Columns) -> tuple[str, ...]:
        return columns.text if len(columns.text) > 1 else ()

    def model_sizes(self) -> dict[str, Any]:
        return {"decoder": self}

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        named = super().named_tensors(batch)
        if len(self.start_ids) > 1:  # `transformers` adds the first start token itself, and finds the others here
            import torch

            prefix = named["labels"].new_tensor(self.start_ids[1:]).expand(len(batch.rows), -1)
            named["labels"] = torch.cat([prefix, named["labels"]], dim=1)
        return named

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.columns[0]: rows[self.columns[0]].to_pylist()}

    def format_item(self, item: Any) -> str:
        return " -> ".join(map(super().format_item, item.values()))


def normalizer_of(corpus: Corpus) -> dict[str, Any] | None:
    return asdict(corpus.speech.normalizer) if corpus.speech else None
