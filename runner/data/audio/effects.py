"""An audio cell: the path of a clip, and after it what is done to the clip when it is decoded.

    /clips/a.wav | speed 1.073 | noise 21.4 dB seed 8812

So an augmented epoch is a column of short strings, which is hashed, shown and resumed like any other.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from runner.data.audio.sound import decode, resample

_LAST_EFFECT = re.compile(r" \| (?:speed (\d+\.\d+)|noise (-?\d+\.\d+) dB seed (\d+))$")


def with_speed(cell: str, factor: float) -> str:
    return f"{cell} | speed {factor:.3f}"


def with_noise(cell: str, snr_db: float, seed: int) -> str:
    return f"{cell} | noise {snr_db:.1f} dB seed {seed}"


@dataclass(frozen=True)
class Clip:
    path: str
    speed: float = 1.0
    noises: tuple[tuple[float, int], ...] = ()  # signal-to-noise ratios in dB, and seeds

    @classmethod
    def of(cls, cell: str) -> "Clip":
        speeds, noises = [], []
        while effect := _LAST_EFFECT.search(cell):
            cell = cell[: effect.start()]
            if effect[1]:
                speeds.append(float(effect[1]))
            else:
                noises.append((float(effect[2]), int(effect[3])))
        return cls(cell, math.prod(speeds), tuple(noises))

    def samples(self, rate: int) -> np.ndarray:
        """Decode the clip and apply its effects: speed moves the pitch, as on a tape, and the noise is white."""
        samples, own_rate = decode(self.path)
        samples = resample(samples, own_rate * self.speed, rate)
        loudness = float(np.sqrt(np.square(samples).mean())) if self.noises and len(samples) else 0.0
        for snr_db, seed in self.noises:
            noise = np.random.default_rng(seed).standard_normal(len(samples), dtype=np.float32)
            samples = samples + noise * (loudness * 10 ** (-snr_db / 20))
        return samples
