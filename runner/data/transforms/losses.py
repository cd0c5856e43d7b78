"""Changing how often a row is seen, by its training loss."""

from typing import Annotated

import numpy as np
import pyarrow as pa

from runner.errors import Between, Share


def hard_examples(
    table: pa.Table,
    rng: np.random.Generator,
    loss: np.ndarray,
    share: Share = 0.5,
    power: Annotated[float, Between(0, 100)] = 2.0,
) -> pa.Table:
    """Draw as many items as there are rows: `share` of them by the rank of their loss, and the others evenly.

    A row's chance in that share goes by its rank to the `power`. Ranks have no unit, and keep a few wrongly labelled
    rows from taking over: by default the hardest row comes twice an epoch, and the easiest in every second epoch.
    A row that has no loss yet comes once.
    """
    copies, known = np.ones(len(table), dtype=np.int64), np.flatnonzero(~np.isnan(loss))
    if len(known):
        _, value_of_row, ties = np.unique(loss[known], return_inverse=True, return_counts=True)
        ranks = (np.cumsum(ties) - ties / 2)[value_of_row] / len(known)  # from 0 to 1, and equal for equal losses
        hardness = ranks**power
        copies[known] = _round_at_random(1 - share + share * hardness / hardness.mean(), rng)
    return table.take(np.repeat(np.arange(len(table)), copies))


def _round_at_random(expected: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round each number up or down so that it is right on average and the sum stays. This is systematic sampling."""
    order = rng.permutation(len(expected))
    rounded = np.empty(len(expected), dtype=np.int64)
    rounded[order] = np.diff(np.floor(np.cumsum(expected[order]) + rng.random()), prepend=0)
    return rounded
