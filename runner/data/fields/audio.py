"""A column of paths to clips, as log-mel frames or as what a pretrained model's feature extractor makes."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.audio.clips import Clips
from runner.data.audio.effects import Clip
from runner.data.audio.features import Extracted, Features, LogMel, WhisperMel
from runner.data.audio.sound import measure_clips
from runner.data.cache import Cache
from runner.data.corpus import SECONDS, Corpus, Speech
from runner.data.fields.base import Field, Fitting, strings_from_python
from runner.data.items import Items
from runner.data.padding import Padding
from runner.errors import UsageError, require

_SAMPLE_RATE, _MEL_BINS = 16_000, 80
_FEATURES: dict[str, type[Features]] = {kind.__name__: kind for kind in (LogMel, Extracted, WhisperMel)}


@dataclass
class AudioField(Field):
    features: Features
    transcribed: bool  # the target is what is said

    batches_ahead: ClassVar[int] = 4  # padding a batch decodes its clips

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting, features: Features | None = None) -> Self:
        """`features` are those of a pretrained model, where its feature extractor does not make them."""
        speech, needs = as_speech(fitting.corpus), fitting.needs
        if needs.pretrained is None:
            sample_rate, bins = speech.sample_rate or _SAMPLE_RATE, speech.mel_bins or _MEL_BINS
            return cls(columns, LogMel.of(sample_rate, bins, needs.subsample), speech.transcribed)
        for key in ("sample_rate", "mel_bins"):
            require(getattr(speech, key) is None, f"data.{key} cannot apply: a pretrained model brings its own.")
        if not speech.transcribed and needs.config().model_type == "whisper":
            features = WhisperMel.of(needs.pretrained, needs.revision)
        adapter = needs.adapter if speech.transcribed else False
        return cls(columns, features or Extracted.of(needs.pretrained, needs.revision, adapter), speech.transcribed)

    @property
    def name(self) -> str:
        return self.columns[0]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Clips:
        cells = rows[self.name].to_pylist()
        lengths = self.features.lengths(self._seconds(rows) / np.array([Clip.of(cell).speed for cell in cells]))
        return Clips(np.array(cells, dtype=object), lengths, self.features, self.transcribed)

    def encode(self, rows: pa.Table, precomputed: Clips, items: Items) -> None:
        items.sequences[self.name] = precomputed

    def sequences(self) -> dict[str, float | None]:
        return {self.name: self.features.steps_per_second}

    @property
    def cuts_clips(self) -> bool:
        return not self.transcribed

    def check_padding(self, padding: Padding) -> None:
        require(padding.truncate == "head", "padding.truncate cannot apply to speech: a clip's start is never cut.")

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        """Leave out no row, but tell of clips that are scored or learned by their start alone."""
        # A training clip that is too long for its transcript is left out by the target's field.
        splits = {"held-out": (corpus.val, corpus.test), "training": () if self.transcribed else (corpus.train,)}
        for name, tables in splits.items():
            if count := sum(map(self._count_long, tables)):
                whole = ", which are scored against their whole transcripts" if self.transcribed else ""
                heard = f"the first {self.features.longest_s} s of {count:,} {name} clips"
                notice(f"Whisper hears only {heard}{whole}. Split them.")
        return {}

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        count = self._count_long(rows)
        return {f"Heard only in their first {self.features.longest_s} s": count} if count else {}

    def _count_long(self, rows: pa.Table) -> int:
        longest = self.features.longest_s
        return int((self._seconds(rows) > longest).sum()) if longest else 0

    def _seconds(self, rows: pa.Table) -> np.ndarray:
        if SECONDS in rows.column_names:
            return rows[SECONDS].to_numpy()
        return measure_clips([Clip.of(cell).path for cell in rows[self.name].to_pylist()])[0]

    def model_sizes(self) -> dict[str, Any]:
        return {"features": self.features}

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.name: rows[self.name].to_pylist()}

    def facts(self) -> dict[str, Any]:
        return {"audio/steps_per_second": self.features.steps_per_second}

    def from_python(self, cells: list[Any]) -> pa.Array | pa.ChunkedArray:
        return strings_from_python([os.path.expanduser(path or "") for path in cells])

    def state(self) -> dict[str, Any]:
        kind = type(self.features).__name__
        return dataclasses.asdict(self) | {"kind": kind}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["columns"], _FEATURES[state["kind"]](**state["features"]), state["transcribed"])


def as_speech(corpus: Corpus) -> Speech:
    if corpus.speech is None:
        raise UsageError(f"data.task={corpus.task} transcribes clips. Read them with data=audio.")
    return corpus.speech
