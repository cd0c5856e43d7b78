"""From a planned batch to padded arrays. Each column pads itself."""

import numpy as np

from runner.data.batch import Batch
from runner.data.items import Items, Layout
from runner.data.padding.base import BatchPlan, Padding


def collate(items: Items, plan: BatchPlan, padding: Padding) -> Batch:
    chosen = items.take(plan.items)
    layouts = [
        Layout(width if plan.whole else limit, width, plan.lanes, padding.side, padding.truncate, padding.rounded)
        for limit, width in zip(padding.limits.tolist(), plan.widths.tolist(), strict=True)
    ]
    fields = {name: column.pad(layouts[number]) for number, (name, column) in enumerate(chosen.sequences.items())}
    weights = np.full(len(chosen), plan.weight, dtype=np.float32)
    batch = Batch(fields, chosen.dense, None, chosen.rows, weights, padding.mask)
    batch.items, batch.row_weights = plan.items, chosen.row_weights
    if chosen.target is not None:
        chosen.target.pad(batch, chosen.sequences, layouts)
    return batch
