"""From a strategy's batches to optimizer steps, and what they cost in padding and truncation."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from runner.data.padding.base import BatchPlan, Padding


def plan_steps(
    padding: Padding, lengths: np.ndarray, batches_a_step: int, rng: np.random.Generator
) -> list[list[BatchPlan]]:
    """Plan steps in random order, each of `batches_a_step` (ranks x accumulation) batches of like cost."""
    if not len(lengths):
        return []
    batches = padding.plan(padding.kept(lengths), rng)
    planned = np.sort(np.concatenate([batch.items for batch in batches]))
    if not np.array_equal(planned, np.arange(len(lengths))):
        raise ValueError(f"{type(padding).__name__}.plan must put each of the {len(lengths)} items in one batch.")
    batches = evened(sorted(batches, key=lambda batch: -batch.positions), batches_a_step)
    starts = rng.permutation(len(batches) // batches_a_step) * batches_a_step
    return [batches[start : start + batches_a_step] for start in starts]


def evened(batches: list[BatchPlan], multiple: int) -> list[BatchPlan]:
    """Add weightless batches, since a rank without one would leave the others waiting."""
    if not batches:
        return batches
    last = batches[-1]
    kept = slice(2 if last.lanes is None else 1)  # batch normalisation refuses a single row
    filler = replace(last, items=last.items[kept], lanes=None if last.lanes is None else last.lanes[kept], weight=0.0)
    return batches + [filler] * (-len(batches) % multiple)


def without_fillers(batches: list[BatchPlan]) -> list[BatchPlan]:
    """Replace each weightless batch by half of the tallest one, for a training loop that knows nothing of weights.

    A filler stays only if every batch is down to a single row.
    """
    batches = list(batches)
    for place in [place for place, batch in enumerate(batches) if not batch.weight]:
        tallest = int(np.argmax([batch.height * batch.weight for batch in batches]))
        whole = batches[tallest]
        if half := whole.height // 2:
            lanes = np.arange(whole.height) if whole.lanes is None else whole.lanes
            for target, chosen, first_lane in ((tallest, lanes < half, 0), (place, lanes >= half, half)):
                own_lanes = None if whole.lanes is None else lanes[chosen] - first_lane
                batches[target] = replace(whole, items=whole.items[chosen], lanes=own_lanes)
    return batches


def count_positions(
    batches: Iterable[BatchPlan], lengths: np.ndarray, padding: Padding, lost_before: np.ndarray | None = None
) -> Counter[str]:
    """Count a plan's real, padded and lost positions. `lost_before` is `Items.lost`."""
    counts: Counter[str] = Counter()
    for batch in batches:
        if batch.weight:
            whole = lengths[batch.items]
            kept = whole if batch.whole else padding.kept(whole)
            lost = (whole - kept).sum(axis=1) + (0 if lost_before is None else lost_before[batch.items])
            counts["items"] += len(whole)
            counts["truncated_items"] += int(np.count_nonzero(lost))
            counts["lost_tokens"] += int(lost.sum())
            counts["real_tokens"] += int(kept.sum())
            counts["positions"] += batch.positions
    return counts


def padding_shares(counts: Mapping[str, int]) -> dict[str, float | None]:
    """Return the `padding/*` keys: null where nothing was counted."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    count = Counter(counts)
    return {
        "padding/share": share(count["positions"] - count["real_tokens"], count["positions"]),
        "padding/truncated_share": share(count["truncated_items"], count["items"]),
        "padding/lost_token_share": share(count["lost_tokens"], count["lost_tokens"] + count["real_tokens"]),
    }
