"""A column of clips. Its lengths come from headers, and it is decoded a batch at a time."""

from dataclasses import dataclass, replace

import numpy as np

from runner.data.audio.effects import Clip
from runner.data.audio.features import Features
from runner.data.audio.sound import BadClip
from runner.data.items import Frames, Ragged, Truncate


@dataclass
class Clips(Ragged):
    cells: np.ndarray
    lengths: np.ndarray  # as planned: an MP3 file or a table of durations can be off by some hundredths of a second
    features: Features

    costly = True

    def take(self, places: np.ndarray) -> "Clips":
        return replace(self, cells=self.cells[places], lengths=self.lengths[places])

    def loaded(self) -> Frames:
        """A clip that fails only now becomes a moment of silence, and is marked, so that the task can leave it out."""
        steps, intact = [], np.ones(len(self.cells), dtype=bool)
        for place, cell in enumerate(self.cells):
            try:
                samples = Clip.of(cell).samples(self.features.sample_rate)
            except BadClip:
                samples, intact[place] = np.zeros(0, np.float32), False
            steps.append(self.features(samples))
        return Frames(steps, intact, self.features.pad_value, self.features.bins)

    def gather(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        return self.loaded().gather(kept, truncate)
