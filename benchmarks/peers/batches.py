"""Choosing a few batches that stand for a whole epoch of the Trainer's, and watching them go in."""

from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.meter import feed


def typical_batches(
    lengths: np.ndarray, size: int, count: int, rng: np.random.Generator, grouped: bool = False
) -> tuple[np.ndarray, float]:
    """Return `count` batches of an epoch, at even quantiles of their real tokens, and the epoch's share of padding.

    A few batches taken at random could hold half or twice the epoch's padding. The epoch is shuffled, or `grouped`
    by length as the Trainer does it.
    """
    order = rng.permutation(len(lengths))
    if grouped:
        generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
        order = np.array(get_length_grouped_indices(lengths.tolist(), size, generator=generator))
    batches = order[: len(lengths) // size * size].reshape(-1, size)
    tokens, positions = lengths[batches].sum(axis=1), size * lengths[batches].max(axis=1)
    places = ((np.arange(count) + 0.5) / count * len(batches)).astype(int)
    return batches[np.argsort(tokens)[places]], float(1 - tokens.sum() / positions.sum())


def in_order(rows: Any, batches: np.ndarray) -> Any:
    """Return the rows of these batches, after those of a first step, which is not timed."""
    return rows.select([*batches[0], *batches.ravel()])


def feed_the_meter(model: torch.nn.Module) -> None:
    def watch(module: Any, positional: Any, named: dict[str, Any]) -> None:
        feed(named["attention_mask"])

    model.register_forward_pre_hook(watch, with_kwargs=True)
