"""Several pieces to a row. No piece is split, so a language model scores the same tokens as under any strategy."""

import bisect
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from runner.data.padding.base import BatchPlan, Padding
from runner.errors import require


@dataclass(kw_only=True)
class Packed(Padding):
    packs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length is not None, "Packing needs a padding.max_length: the width of its rows.")
        require(self.mask, "padding.mask=false cannot apply to packing: pieces in a row would see each other.")

    def plan(self, lengths: np.ndarray, rng: np.random.Generator) -> list[BatchPlan]:
        widths = self.rounded(self.limits)
        lanes = _best_fit(lengths[:, 0], int(widths[0]), rng)
        lanes = [lanes[lane] for lane in rng.permutation(len(lanes))]
        height = self.batch_size or (self.budget or 0) // int(widths[0])
        batches = []
        for start in range(0, len(lanes), height):
            rows = lanes[start : start + height]
            lane_of_item = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
            batches.append(BatchPlan(np.concatenate(rows), widths, lane_of_item))
        return batches


def _best_fit(lengths: np.ndarray, width: int, rng: np.random.Generator) -> list[list[int]]:
    """Put each piece, longest first, into the fullest row that still has room for it."""
    order = rng.permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    lanes: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free positions, lane), sorted
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect.bisect_left(room, (length, 0))
        if place == len(room):
            lanes.append([])
        free, lane = room.pop(place) if place < len(room) else (width, len(lanes) - 1)
        lanes[lane].append(item)
        if free > length:
            bisect.insort(room, (free - length, lane))
    return lanes
