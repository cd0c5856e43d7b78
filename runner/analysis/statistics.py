"""Student's t over repeated runs. scipy.special holds the distribution, and imports far faster than scipy.stats."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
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
    # The standard error and the degrees of freedom of each kind of luck that the interval counts.
    errors: tuple[tuple[float, float], ...] = ()

    def widened(self, error: float, freedom: float) -> "Estimate":
        """Count one more kind of luck in the interval."""
        wider = replace(self, errors=(*self.errors, (error, freedom)))
        mean, half_width = self.mean or 0.0, _half_width(wider, ALPHA)
        return replace(wider, low=mean - half_width, high=mean + half_width)


def estimate(
    values: Sequence[float], splits: Sequence[Hashable] = (), overlap: float = 0.0, least_variance: float = 0.0
) -> Estimate:
    """Return the mean of some repeats, whose spread is taken to be at least `least_variance`.

    On several `splits`, the seeds of each count as one value. Splits share their rows, so more of them do not remove
    the luck of the data: Nadeau and Bengio (2003) add `overlap`, the held-out rows over the training rows, to 1/n.
    """
    n = len(values)
    if n < 2:
        return Estimate(n, values[0] if values else None)
    by_split: dict[Hashable, list[float]] = {}
    for split, value in zip(splits, values, strict=bool(splits)):
        by_split.setdefault(split, []).append(value)
    units, shared = ([*map(fmean, by_split.values())], overlap) if len(by_split) > 1 else (list(values), 0.0)
    error = math.sqrt(max(float(np.var(units, ddof=1)), least_variance) * (1 / len(units) + shared))
    return Estimate(n, fmean(values), stdev(values)).widened(error, len(units) - 1)


def _half_width(value: Estimate, alpha: float) -> float:
    """Add the parts in squares, each at its own quantile (Banerjee's interval, which errs on the wide side)."""
    return math.hypot(*(float(stdtrit(freedom, alpha / 2)) * error for error, freedom in value.errors))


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
    if len(value.errors) == 1:
        error, freedom = value.errors[0]
        return 2 * float(stdtr(freedom, -distance / error)) if error else 0.0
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
    """Return how many seeds in all would find a true difference of the size seen, or None if over MOST_REPEATS."""
    if not difference.mean or not difference.errors:
        return None
    spread = difference.errors[0][0] * math.sqrt(difference.n)
    n = np.arange(difference.n + 1, MOST_REPEATS + 1)
    # At Holm's strictest level, since the other differences may all be null.
    t = stdtrit(n - 1, 1 - ALPHA / tests / 2) + stdtrit(n - 1, POWER)
    enough = n[abs(difference.mean) * np.sqrt(n) >= t * spread]
    return int(enough[0]) if enough.size else None
