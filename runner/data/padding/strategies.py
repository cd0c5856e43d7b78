"""The strategies that give each item a row of its own."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from runner.data.padding.base import MOST_WIDTH, BatchPlan, Length, Padding, refuse_over
from runner.errors import require

# Sorting by length alone would give long items, whose lengths all differ, the same batch mates in every epoch.
_JITTER = 0.02
_MOST_CANDIDATES = 1024  # boundaries are searched in quadratic time


@dataclass(kw_only=True)
class Longest(Padding):
    """Random batches, each as wide as its longest item."""


@dataclass(kw_only=True)
class Fixed(Padding):
    """Random batches, all max_length wide."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length is not None, "Fixed padding needs a padding.max_length.")

    @property
    def pads_to_max_length(self) -> bool:
        return True

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        return self.full_widths(lengths)


@dataclass(kw_only=True)
class Bucketed(Padding):
    """Batches of items of like length. Buckets divide the input that has the most tokens, and a decoder's answer."""

    buckets: int | list[Length] | None = None
    pad_to: Literal["bucket", "longest", "max_length"] = "bucket"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.buckets is None or self.buckets, "padding.buckets is a count of 1 or more, a list, or null.")
        require(not isinstance(self.buckets, int) or self.buckets >= 1, "padding.buckets must be 1 or more.")
        require(self.pad_to != "max_length" or self.max_length, "padding.pad_to=max_length needs padding.max_length.")
        refuse_over("buckets", self.buckets, MOST_WIDTH)
        if isinstance(self.buckets, list) and all(isinstance(boundary, int) for boundary in self.buckets):
            self._listed_boundaries(self.buckets, self.max_length if isinstance(self.max_length, int) else None)

    @property
    def pads_to_max_length(self) -> bool:
        return self.pad_to == "max_length"

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        return self.full_widths(lengths) if self.pad_to == "max_length" else self.rounded(lengths)

    def plan(self, lengths: np.ndarray, rng: np.random.Generator) -> list[BatchPlan]:
        widths, order = self.widths(lengths), rng.permutation(len(lengths))
        if self.buckets is None or not lengths.size:
            jitter = rng.uniform(1 - _JITTER, 1 + _JITTER, len(order))
            if self.plans_answer and lengths.size:
                order = order[self._by_both_lengths(lengths[order] * jitter[:, None])]
            else:
                order = order[np.argsort(lengths.sum(axis=1)[order] * jitter, kind="stable")]
            # The one short batch falls in a new place each epoch, which moves the cuts between the others.
            size = self.batch_size or 1
            restart = len(order) % size + size * int(rng.integers(len(order) // size + 1)) if self.batch_size else 0
            return self.cut(order[:restart], widths) + self.cut(order[restart:], widths)
        inputs = lengths[:, :-1] if self.plans_answer else lengths
        divided = [int(inputs.sum(axis=0).argmax())]
        if self.plans_answer and (isinstance(self.buckets, int) or self.truncates):  # a list for audio is in its steps
            divided.append(lengths.shape[1] - 1)
        bucket = np.zeros(len(lengths), dtype=np.int64)
        for field in divided:
            needed = self.rounded(lengths[:, field])
            boundaries = self._boundaries(self.buckets, needed, field)
            own = np.searchsorted(boundaries, needed)
            bucket = bucket * len(boundaries) + own
            if self.pad_to == "bucket":
                widths[:, field] = boundaries[own]
        return [batch for number in np.unique(bucket) for batch in self.cut(order[bucket[order] == number], widths)]

    def _by_both_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Sort into bands by the input's length, and each band by the answer's.

        A sum would put a long input with a short answer beside a short input with a long one. There are about as many
        bands as a band has batches, and they run in turns up and down, so a batch that spans two stays narrow.
        """
        batches = len(lengths) / self.batch_size if self.batch_size else lengths.sum() / (self.budget or 1)
        ranks = np.argsort(np.argsort(lengths[:, :-1].sum(axis=1), kind="stable"))
        band = ranks * max(1, round(batches**0.5)) // len(lengths)
        return np.lexsort((np.where(band % 2, -1, 1) * lengths[:, -1], band))

    def _boundaries(self, buckets: int | list[Length], needed: np.ndarray, field: int) -> np.ndarray:
        if isinstance(buckets, int):
            return least_wasteful_boundaries(needed, buckets)
        boundaries = self.rounded(self._listed_boundaries(buckets, int(self.limits[field])))
        if needed.max() > boundaries[-1]:
            last = needed.max() if self.max_length is None else self.rounded(self.limits)[field]
            boundaries = np.append(boundaries, last)
            boundaries = np.append(boundaries, np.unique(needed[needed > last]))  # held-out clips and answers
        return boundaries

    def _listed_boundaries(self, listed: list[Length], limit: int | None) -> np.ndarray:
        boundaries = np.array([self.in_steps("buckets", boundary) for boundary in listed])
        require((np.diff(boundaries) > 0).all(), f"padding.buckets={listed} must rise from one boundary to the next.")
        require(
            limit is None or boundaries[-1] <= limit,
            f"padding.buckets={listed} goes past padding.max_length={self.max_length}. Raise that, or drop the "
            "boundary.",
        )
        return boundaries


def least_wasteful_boundaries(lengths: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` widths such that padding each item to the next one adds the fewest positions."""
    candidates = np.unique(lengths)
    if len(candidates) > _MOST_CANDIDATES:
        candidates = np.unique(np.quantile(lengths, np.linspace(0, 1, _MOST_CANDIDATES), method="higher"))
    if len(candidates) <= count:
        return candidates
    items_up_to = np.searchsorted(np.sort(lengths), candidates, side="right")
    # added[i, j]: the positions in a bucket that ends at candidate j and follows one that ends at candidate i
    added = (items_up_to[None, :] - items_up_to[:, None]) * candidates[None, :].astype(float)
    added[np.tril_indices(len(candidates))] = np.inf
    least, previous = items_up_to * candidates.astype(float), []
    for _ in range(count - 1):
        totals = least[:, None] + added
        previous.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    chosen = [len(candidates) - 1]
    for before in reversed(previous):
        chosen.append(before[chosen[-1]])
    return candidates[chosen[::-1]]
