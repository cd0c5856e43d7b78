"""The target of CTC: what is said in a clip, normalised and tokenized."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.console import excerpt, notice
from runner.data.audio.alphabet import Alphabet
from runner.data.audio.clips import Clips
from runner.data.audio.faults import Faults
from runner.data.audio.normalize import Normalizer
from runner.data.cache import Cache
from runner.data.corpus import Corpus
from runner.data.fields.audio import as_speech
from runner.data.fields.base import Fitting
from runner.data.fields.target import Skipped, TargetField
from runner.data.fields.text import tokenize
from runner.data.items import Items, Tokens
from runner.data.padding import Padding
from runner.data.rows.cells import Cells
from runner.data.rows.target_reader import TargetKeys, Targets, TargetText, is_empty, one_column
from runner.data.targets import SequenceTarget
from runner.errors import require, some_names

TOO_LONG_REMEDY = "Check the transcripts, have the model subsample less (model.subsample, model.adapter=false)"
NOT_IN_LOSS = "in WER and CER but not in the loss (transcript too long)"
_WINDOWS_TOLD = 3


@dataclass
class TranscriptField(TargetField):
    normalizer: Normalizer

    uses_tokenizer: ClassVar[bool] = True
    takes_keys = ()
    takes_inputs = ("audio",)
    reads_text = True

    def __post_init__(self) -> None:
        # These two belong to the run, and are not saved.
        self._faults = Faults()
        self._windows_told = 0

    @classmethod
    def check(cls, keys: TargetKeys, columns: Mapping[str, Sequence[Any]]) -> None:
        require(columns.get("audio"), f"data.task={keys.task} transcribes clips. Read them with data=audio.")
        require(not columns.get("text"), "data.text cannot apply to speech. Name the transcripts with data.target.")
        super().check(keys, columns)

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        _, transcripts = one_column(text, keys.task)
        return Targets(str(keys.task), (), dict(text), {"missing_target": is_empty(transcripts)})

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        normalizer = as_speech(fitting.corpus).normalizer
        if normalizer.case == "auto":
            capitals = isinstance(fitting.tokenizer, Alphabet) and fitting.tokenizer.writes_capitals()
            normalizer = replace(normalizer, case="upper" if capitals else "lower")
        return cls(columns, [], normalizer)

    def truth(self, rows: pa.Table) -> list[str]:
        """Return the transcripts as they are trained on and scored."""
        return [self.normalizer(text) for text in rows[self.columns[0]].to_pylist()]

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [pa.chunked_array([self.truth(rows)], pa.large_string())]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Tokens | None:
        return tokenize(self.tokenizer, self.texts(rows)[0], ([], []), None) if self.is_labelled(rows) else None

    def encode(self, rows: pa.Table, precomputed: Tokens | None, items: Items) -> None:
        if precomputed is not None:
            items.target = SequenceTarget(precomputed)

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Leave out of this window the clips that a change of speed or a stage's limit made too short or too long."""
        if held_out:
            return items
        unfit = _unalignable(items) | (_clips(items).lengths > padding.longest_whole)
        if not unfit.any():
            return items
        if self._windows_told < _WINDOWS_TOLD:
            self._windows_told += 1
            notice(
                f"{unfit.sum():,} of {len(items):,} items sit out an epoch, being over the padding's limit or too "
                f"fast for their transcripts: {some_names(_clips(items).cells[unfit], 10)}"
                + (". This is not repeated for later epochs." if self._windows_told == _WINDOWS_TOLD else "")
            )
        return items.take(np.flatnonzero(~unfit))

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        # A copy, since the jobs of a sweep share the corpus, and their models subsample differently.
        known = as_speech(corpus).faults
        self._faults = replace(known, paths=set(known.paths))
        items = encode(corpus.train)
        clips, unalignable = _clips(items), _unalignable(items)
        self._tell_of_unknown_characters(_tokens(items).values)
        problem = "left out of training (transcript too long for its frames)"
        self._faults.add(clips.cells[unalignable].tolist(), problem, TOO_LONG_REMEDY)
        for held_out in map(encode, (corpus.val, corpus.test)):
            self._faults.add(_clips(held_out).cells[_unalignable(held_out)].tolist(), NOT_IN_LOSS, TOO_LONG_REMEDY)

        limit = max(padding.longest_whole for padding in paddings)
        over = (clips.lengths > limit) & ~unalignable
        about = f"longer than the padding's limit of {limit / clips.features.steps_per_second:.4g} s"
        require(
            not (over | unalignable).all(),
            f"No clip is left to train on: {over.sum():,} are {about}, and audio is never cut. Raise "
            "padding.max_length or padding.batch_tokens; write seconds as in 15s."
            if over.any()
            else f"No clip is left to train on: every transcript is too long for its frames. {TOO_LONG_REMEDY}.",
        )
        if over.any():
            named = some_names(clips.cells[over], 10)
            notice(f"Left out {over.sum():,} of {len(over):,} training clips ({about}): {named}")
        return {"transcript_too_long": unalignable, "over_max_length": over}

    def report_skipped(self, skipped: Skipped) -> None:
        """Name each clip once, and stop the run when there are more than `data.max_unusable` allows."""
        self._faults.add(*skipped)

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.columns[0]: self.truth(rows)}

    def format_item(self, item: Any) -> str:
        clip, transcript = item.values()
        return f"{os.path.basename(clip)}: {excerpt(transcript, 110)}"

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["columns"], state["labels"], Normalizer(**state["normalizer"]))

    def _tell_of_unknown_characters(self, ids: np.ndarray) -> None:
        tokenizer = self.tokenizer
        if isinstance(tokenizer, Alphabet) and (unknown := ids == tokenizer.unknown_id).any():
            notice(
                f"{unknown.sum():,} of the training transcripts' {len(unknown):,} characters are not in the vocabulary "
                f"of {tokenizer.name}, which cannot write them. tokenizer=char fits a new one, with a new head."
            )


def _clips(items: Items) -> Clips:
    (clips,) = items.sequences.values()
    assert isinstance(clips, Clips)
    return clips


def _tokens(items: Items) -> Tokens:
    assert isinstance(items.target, SequenceTarget)
    return items.target.tokens


def _unalignable(items: Items) -> np.ndarray:
    """Mark the items with too few steps. CTC needs one for each token, and one more between two that are equal."""
    clips, tokens = _clips(items), _tokens(items)
    ids, item = tokens.flat(), np.repeat(np.arange(len(items)), tokens.lengths)
    repeats = np.bincount(item[1:][(ids[1:] == ids[:-1]) & (item[1:] == item[:-1])], minlength=len(items))
    return np.asarray(tokens.lengths + repeats > clips.features.output_lengths(clips.lengths))
