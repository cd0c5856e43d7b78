"""A column of clips. Its lengths come from headers, and it is decoded a batch at a time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.data.audio.effects import Clip
from runner.data.audio.features import Features
from runner.data.audio.sound import BadClip
from runner.data.batch import Padded
from runner.data.items import Layout, Ragged
from runner.errors import require


@dataclass
class Clips(Ragged):
    cells: np.ndarray
    lengths: np.ndarray  # as planned: an MP3 file or a table of durations can be off by some hundredths of a second
    features: Features
    transcribed: bool

    def take(self, places: np.ndarray) -> Self:
        return replace(self, cells=self.cells[places], lengths=self.lengths[places])

    def pad(self, layout: Layout) -> Padded:
        """Decode the clips. One that is transcribed is padded whole, or it would no longer match its transcript.

        If such a clip fails only now, it becomes a moment of silence, and is marked for the task to leave out.
        """
        steps, intact = [], np.ones(len(self.cells), dtype=bool)
        for place, clip in enumerate(map(Clip.of, self.cells)):
            try:
                samples = clip.samples(self.features.sample_rate)
            except BadClip:
                require(self.transcribed, f"{clip.path} is missing, empty or corrupt. Replace it, or remove its row.")
                samples, intact[place] = np.zeros(0, np.float32), False
            steps.append(self.features(samples)[: None if self.transcribed else layout.limit])
        lengths = np.array([len(clip) for clip in steps], dtype=np.int64)
        if lengths.max() > layout.width:  # a clip is longer than its header or a table said
            layout = replace(layout, width=int(layout.rounded(lengths).max()))
        padded = layout.spread(np.concatenate(steps), lengths, self.features.pad_value)
        return replace(padded, intact=intact, bins=self.features.bins)
