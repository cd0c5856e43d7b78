"""From a planned batch to padded arrays."""

import numpy as np

from runner.data.batch import Batch, Sequence
from runner.data.items import Frames, Items, Ragged, steps_within
from runner.data.padding.base import BatchPlan, Padding


def collate(items: Items, plan: BatchPlan, padding: Padding) -> Batch:
    chosen = items.take(plan.items)
    fields = {
        name: _field(column.loaded(), int(limit), int(width), plan.lanes, padding)
        for (name, column), limit, width in zip(chosen.sequences.items(), padding.limits, plan.widths, strict=True)
    }
    target: np.ndarray | Ragged | Sequence | None = chosen.target
    if isinstance(target, Ragged) and items.stepwise:
        target = _pad(target, target.lengths, int(plan.widths[0]), plan.lanes, padding, padding.side)
    elif isinstance(target, Ragged):
        target = _pad(target, target.lengths, int(target.lengths.max(initial=1)), None, padding, "right")
    weights = np.full(len(chosen), plan.weight, dtype=np.float32)
    return Batch(fields, chosen.dense, target, chosen.rows, weights, padding.mask)


def _field(column: Ragged, limit: int, width: int, lanes: np.ndarray | None, padding: Padding) -> Sequence:
    if not isinstance(column, Frames):
        return _pad(column, np.minimum(column.lengths, limit), width, lanes, padding, padding.side)
    if column.lengths.max() > width:  # a clip is longer than its header or a table said
        width = int(padding.rounded(column.lengths).max())
    sequence = _pad(column, column.lengths, width, lanes, padding, padding.side)
    sequence.intact, sequence.bins = column.intact, column.bins
    return sequence


def _pad(
    column: Ragged, kept: np.ndarray, width: int, lanes: np.ndarray | None, padding: Padding, side: str
) -> Sequence:
    filled = (kept if lanes is None else np.bincount(lanes, weights=kept))[:, None]
    mask = np.arange(width) < filled if side == "right" else np.arange(width) >= width - filled

    def spread(flat: np.ndarray, pad_value: float) -> np.ndarray:
        padded = np.full((*mask.shape, *flat.shape[1:]), pad_value, dtype=flat.dtype)
        padded[mask] = flat
        return padded

    sequence = Sequence(spread(column.gather(kept, padding.truncate), column.pad_value), mask, side=side)
    if lanes is not None:
        sequence.positions = spread(steps_within(kept), 0)
        sequence.segments = spread(np.repeat(np.arange(len(kept)), kept), -1)
    return sequence
