"""A score, or a difference of scores, over the repeats of a design: its seeds, its split seeds and its folds."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from runner.analysis.records import Run
from runner.analysis.statistics import Estimate, estimate

# These move by any amount. Every other score of held-out rows is taken to move in steps, as a count does.
_SMOOTH = ("loss", "perplexity", "rmse", "rmsle", "mae", "pearson")
_SHARES_OF_ROWS = ("accuracy", "exact")


def over_repeats(key: str | None, repeats: Sequence[Sequence[Run]], weights: Sequence[float] = (1,)) -> Estimate:
    """Estimate a weighted sum of scores, such as a difference with (1, -1). A repeat has a run for each weight."""
    repeats = [runs for runs in repeats if all(run.number(key) is not None for run in runs)]
    if not repeats:
        return Estimate(0)
    scores = np.array([[run.number(key) for run in runs] for runs in repeats], dtype=float)
    values, firsts = (scores * weights).sum(axis=1), [runs[0] for runs in repeats]
    split, name, *_ = [*str(key).split("/"), ""]
    overlap = fmean(
        (run.number(f"data/{split}_rows") or 0) / (run.number("data/train_rows") or math.inf) for run in firsts
    )
    step = 0.0
    if len(weights) > 1 and split in ("val", "test") and name not in _SMOOTH:
        rows = min(run.number(f"{split}/decoded") or run.number(f"data/{split}_rows") or math.inf for run in firsts)
        step = max(1.0, float(np.abs(scores).max())) / rows
        if values[0] and np.ptp(values) < 1e-12 and not (name in _SHARES_OF_ROWS and step):
            # Equal differences show larger steps, as an F1 takes with a rare class. The scores' gaps bound them.
            step = max(step, float(min(np.diff(np.unique(scores.round(12))), default=0)))
    # A score in steps can differ equally in every repeat, and still carries the variance of rounding to a step.
    rounding = step**2 / 12 * float(np.square(weights).sum())
    return estimate(values.tolist(), [run.split for run in firsts], overlap, rounding)
