"""Student's t over repeated runs. scipy.special holds the distribution, and imports far faster than scipy.stats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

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
    row_variance: float | None = None  # Of the mean over the held-out rows, if the interval counts their luck too.


def estimate(values: Sequence[float]) -> Estimate:
    n = len(values)
    if n < 2:
        return Estimate(n, values[0] if values else None)
    mean, sd = fmean(values), stdev(values)
    margin = float(stdtrit(n - 1, 1 - ALPHA / 2)) * sd / math.sqrt(n)
    return Estimate(n, mean, sd, mean - margin, mean + margin)


def with_rows(over_repeats: Estimate, row_variance: float) -> Estimate:
    """Widen an interval by the luck of the held-out rows. One repeat is then enough to have one."""
    widened = replace(over_repeats, row_variance=row_variance)
    mean, half_width = over_repeats.mean or 0.0, _half_width(widened, ALPHA)
    return replace(widened, low=mean - half_width, high=mean + half_width)


def _half_width(value: Estimate, alpha: float) -> float:
    """Add the two parts in squares, each at its own quantile (Banerjee's interval, which errs on the wide side)."""
    of_repeats = float(stdtrit(value.n - 1, alpha / 2)) * value.sd / math.sqrt(value.n) if value.sd else 0.0
    return math.hypot(of_repeats, float(ndtri(alpha / 2)) * math.sqrt(value.row_variance or 0.0))


def p_value(difference: Estimate) -> float | None:
    """Test, on both sides, against a true mean of zero."""
    if difference.mean is None or difference.low is None:
        return None
    return _p_at_distance(difference, abs(difference.mean))


def p_beyond_margin(difference: Estimate, margin: float) -> float | None:
    """Test against a true difference of `margin` or more. It is below 0.05 when the 95% interval is inside that."""
    if difference.mean is None or difference.low is None:
        return None
    return _p_at_distance(difference, max(margin - abs(difference.mean), 0.0))


def _p_at_distance(value: Estimate, distance: float) -> float:
    """Return the level at which the interval reaches just as far as `distance` from its mean."""
    if not distance:
        return 1.0
    if not value.row_variance:
        return 2 * float(stdtr(value.n - 1, -distance / value.sd * math.sqrt(value.n))) if value.sd else 0.0
    low, high = -30.0, 0.0  # powers of ten
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _half_width(value, 10**middle) > distance else (low, middle)
    return 10**high


def holm(p_values: Sequence[float | None], families: int = 1) -> list[float | None]:
    """Correct p-values so that the chance of any false finding among them is at most alpha. None is no test.

    `families` such lists, one for each metric, share that chance equally.
    """
    ascending = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ascending):
        corrected[index] = floor = min(1.0, max(floor, p * (len(ascending) - rank) * families))
    return corrected


def repeats_needed(difference: Estimate, tests: int) -> int | None:
    """Return how many pairs in all would find a true difference of the size seen, or None if over MOST_REPEATS."""
    if not difference.mean or difference.sd is None:
        return None
    n = np.arange(difference.n + 1, MOST_REPEATS + 1)
    # At Holm's strictest level, since the other differences may all be null.
    t = stdtrit(n - 1, 1 - ALPHA / tests / 2) + stdtrit(n - 1, POWER)
    enough = n[abs(difference.mean) * np.sqrt(n) >= t * difference.sd]
    return int(enough[0]) if enough.size else None
