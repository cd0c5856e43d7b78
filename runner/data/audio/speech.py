"""The part of an Encoding that only speech has: how clips become steps, and transcripts text."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.audio.clips import Clips
from runner.data.audio.effects import Clip
from runner.data.audio.faults import Faults, some_of
from runner.data.audio.features import Extracted, Features, LogMel
from runner.data.audio.normalize import Normalizer
from runner.data.audio.sound import survey
from runner.data.corpus import SECONDS
from runner.data.items import Items, Tokens
from runner.data.padding import Padding

TOO_LONG_REMEDY = "Check the transcripts, have the model subsample less (model.subsample, model.adapter=false)"
_FEATURES: dict[str, type[Features]] = {each.__name__: each for each in (LogMel, Extracted)}
_WINDOWS_TOLD = 3


@dataclass
class Speech:
    features: Features
    normalizer: Normalizer
    faults: Faults = field(default_factory=Faults)  # of this run, and not saved
    _windows_told: int = 0

    def state(self) -> dict[str, Any]:
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("features", "normalizer")}
        return {"kind": type(self.features).__name__, **parts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Speech":
        return cls(_FEATURES[state["kind"]](**state["features"]), Normalizer(**state["normalizer"]))

    def clips(self, rows: pa.Table, column: str) -> Clips:
        cells = rows[column].to_pylist()
        clips = [Clip.of(cell) for cell in cells]
        known = SECONDS in rows.column_names
        seconds = rows[SECONDS].to_numpy() if known else survey([clip.path for clip in clips])[0]
        lengths = self.features.lengths(seconds / np.array([clip.speed for clip in clips]))
        return Clips(np.array(cells, dtype=object), lengths, self.features)

    def transcripts(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        return pa.chunked_array([[self.normalizer(each) for each in cells.to_pylist()]], pa.large_string())

    def unalignable(self, items: Items) -> np.ndarray:
        """bool [items]: CTC needs a step for each token, and one more between two that are equal."""
        target = items.target
        assert isinstance(target, Tokens)
        ids, item = target.gather(target.lengths, "head"), np.repeat(np.arange(len(items)), target.lengths)
        repeats = np.bincount(item[1:][(ids[1:] == ids[:-1]) & (item[1:] == item[:-1])], minlength=len(items))
        return target.lengths + repeats > self.features.output_lengths(items.lengths[:, 0])

    def trainable(self, items: Items, padding: Padding) -> Items:
        """Without those that a change of speed or a stage's limit has made too short or too long, for this window."""
        unfit = self.unalignable(items) | (items.lengths[:, 0] > padding.longest_whole)
        if not unfit.any():
            return items
        if self._windows_told < _WINDOWS_TOLD:
            self._windows_told += 1
            (clips,) = items.sequences.values()
            assert isinstance(clips, Clips)
            notice(
                f"{unfit.sum():,} of {len(items):,} items sit out an epoch, being over the padding's limit or too "
                f"fast for their transcripts: {some_of(clips.cells[unfit].tolist())}"
                + (". Later epochs do the same without a word." if self._windows_told == _WINDOWS_TOLD else "")
            )
        return items.take(np.flatnonzero(~unfit))
