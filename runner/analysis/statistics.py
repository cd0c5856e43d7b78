"""Student's t over repeated runs. scipy.special holds the distribution, and imports far faster than scipy.stats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
MOST_REPEATS = 1000


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. One value has no spread, and none has no mean."""

    n: int
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None


def estimate(values: Sequence[float]) -> Estimate:
    n = len(values)
    if n < 2:
        return Estimate(n, values[0] if values else None)
    mean, sd = fmean(values), stdev(values)
    margin = float(stdtrit(n - 1, 1 - ALPHA / 2)) * sd / math.sqrt(n)
    return Estimate(n, mean, sd, mean - margin, mean + margin)


def p_value(difference: Estimate) -> float | None:
    """Two-sided, against a true mean of zero."""
    if difference.mean is None or difference.sd is None:
        return None
    if difference.sd == 0:
        return 0.0 if difference.mean else 1.0
    return 2 * float(stdtr(difference.n - 1, -abs(difference.mean) / difference.sd * math.sqrt(difference.n)))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected so that the chance of any false finding among them is at most alpha. None is no test."""
    ascending = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ascending):
        corrected[index] = floor = min(1.0, max(floor, p * (len(ascending) - rank)))
    return corrected


def repeats_needed(difference: Estimate, tests: int) -> int | None:
    """How many pairs in all would find a true difference of the size seen. None if more than MOST_REPEATS."""
    if not difference.mean or difference.sd is None:
        return None
    n = np.arange(difference.n + 1, MOST_REPEATS + 1)
    # At Holm's strictest level, since the other differences may all be null.
    t = stdtrit(n - 1, 1 - ALPHA / tests / 2) + stdtrit(n - 1, POWER)
    enough = n[abs(difference.mean) * np.sqrt(n) >= t * difference.sd]
    return int(enough[0]) if enough.size else None
