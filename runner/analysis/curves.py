"""Learning curves: each run's own, and their mean and spread on a common axis."""

from collections.abc import Sequence

import numpy as np

from runner.analysis.records import Run, as_number
from runner.console import notice
from runner.runs.folder import AXIS, RunFolder

_MOST_POINTS = 100


def read_curves(run: Run, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a [2, points] array of epochs and values for each key that the run logged."""
    folder = RunFolder(run.path)
    try:
        points = [point for point in folder.metrics() if as_number(point.get(AXIS)) is not None]
    except (OSError, ValueError, AttributeError) as error:
        notice(f"The learning curves leave out {folder.metrics_file}, which cannot be read: {error}")
        return {}
    curves = {}
    for key in keys:
        # A resumed run may log an epoch again; the later value is the one that it went on from.
        values = {point[AXIS]: point[key] for point in points if as_number(point.get(key)) is not None}
        if values:
            blocks = np.array_split(np.array(sorted(values.items()), dtype=float), min(len(values), _MOST_POINTS))
            curves[key] = np.stack([block.mean(axis=0) for block in blocks], axis=1)
    return curves


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return epochs, mean and standard deviation where every run has points: a mean of fewer runs would jump."""
    epochs = np.unique(np.concatenate([curve[0] for curve in curves]))
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    epochs = epochs[(epochs >= first) & (epochs <= last)]
    if len(epochs) > _MOST_POINTS:
        epochs = np.linspace(epochs[0], epochs[-1], _MOST_POINTS)
    values = np.stack([np.interp(epochs, *curve) for curve in curves])
    return epochs, values.mean(axis=0), values.std(axis=0, ddof=min(1, len(curves) - 1))
