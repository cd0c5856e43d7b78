"""A column of clips. Its lengths come from headers, and it is decoded a batch at a time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.data.audio.effects import Clip
from runner.data.audio.features import Features
from runner.data.audio.sound import BadClip
from runner.data.batch import Padded
from runner.data.items import Layout, Ragged


@dataclass
class Clips(Ragged):
    cells: np.ndarray
    lengths: np.ndarray  # as planned: an MP3 file or a table of durations can be off by some hundredths of a second
    features: Features

    def take(self, places: np.ndarray) -> Self:
        return replace(self, cells=self.cells[places], lengths=self.lengths[places])

    def pad(self, layout: Layout) -> Padded:
        """Decode the clips and pad them whole, since a truncated clip would no longer match its transcript.

        A clip that fails only now becomes a moment of silence, and is marked, so that the task can leave it out.
        """
        steps, intact = [], np.ones(len(self.cells), dtype=bool)
        for place, cell in enumerate(self.cells):
            try:
                samples = Clip.of(cell).samples(self.features.sample_rate)
            except BadClip:
                samples, intact[place] = np.zeros(0, np.float32), False
            steps.append(self.features(samples))
        lengths = np.array([len(clip) for clip in steps], dtype=np.int64)
        if lengths.max() > layout.width:  # a clip is longer than its header or a table said
            layout = replace(layout, width=int(layout.rounded(lengths).max()))
        padded = layout.spread(np.concatenate(steps), lengths, self.features.pad_value)
        return replace(padded, intact=intact, bins=self.features.bins)
