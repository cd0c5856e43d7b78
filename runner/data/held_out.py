"""Rows to score or predict, as batches that depend on neither the seed, the stage nor the number of ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.encoding import Encoding
from runner.data.items import Items
from runner.data.padding import BatchPlan, Padding
from runner.data.padding.collate import collate
from runner.data.padding.steps import count_positions, evened, plan_steps
from runner.data.seeds import Purpose, generator


@dataclass
class HeldOut:
    table: pa.Table
    items: Items
    padding: Padding
    plans: list[BatchPlan]

    @classmethod
    def of(cls, table: pa.Table, encoding: Encoding, padding: Padding, cache: Cache | None = None) -> "HeldOut":
        items = encoding.apply_limits(encoding.encode(table, cache), padding, held_out=True)
        if cache is not None:  # a large table's held-out rows are many too, and are kept for the whole run
            dense = {name: cache.scratch.array([values]) for name, values in items.dense.items()}
            items = replace(items, dense=dense, rows=cache.scratch.array([items.rows]))
            pa.default_memory_pool().release_unused()
        plans = _plans(items.lengths, padding, encoding.target.whole_when_held_out)
        return cls(table, items, padding, sorted(plans, key=lambda plan: -plan.positions))

    def batches(self, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        for plan in evened(self.plans, ranks)[rank::ranks]:
            yield collate(self.items, plan, self.padding)

    def counts(self) -> Counter[str]:
        return count_positions(self.plans, self.items.lengths, self.padding, self.items.lost)


def _plans(lengths: np.ndarray, padding: Padding, keep_whole: bool) -> list[BatchPlan]:
    """Plan the batches. With `keep_whole`, an item over the padding's limits gets its own, as wide as it needs."""
    if keep_whole and (over := (lengths > padding.limits).any(axis=1)).any():
        within = np.flatnonzero(~over)
        plans = [replace(plan, items=within[plan.items]) for plan in _plans(lengths[within], padding, False)]
        return plans + [BatchPlan(np.array([item]), lengths[item], whole=True) for item in np.flatnonzero(over)]
    return [step[0] for step in plan_steps(padding, lengths, 1, generator(0, Purpose.PLAN))]
