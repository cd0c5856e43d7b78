"""How much a score, or a difference of scores, depends on which rows happened to be held out."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from runner.analysis.records import Run
from runner.analysis.statistics import ALPHA
from runner.errors import UsageError
from runner.runs.folder import RunFolder
from runner.runs.row_metrics import RowMetric, read_row_metric


def interval_over_rows(metric: RowMetric) -> tuple[float, float] | None:
    """Return a 95% interval: Wilson's for a share of the rows, and otherwise the bootstrap's percentiles."""
    if metric.is_share_of_rows:  # the bootstrap would call a perfect score certain
        share, rows, z = metric.value(), metric.rows, float(ndtri(1 - ALPHA / 2))
        middle = share + z**2 / (2 * rows)
        half = z * math.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2))
        return max(0.0, (middle - half) / (1 + z**2 / rows)), min(1.0, (middle + half) / (1 + z**2 / rows))
    values = metric.resampled()
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return None
    low, high = np.quantile(values, [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


class RowBootstrap:
    """Resamples each run's rows once. Runs on the same split get the same draws, which pairs them."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._split, _, self._name = key.partition("/")
        self._resampled: dict[Run, np.ndarray] = {}
        self._seeds: dict[tuple, int] = {}
        self._counted_rows: dict[Run, int] = {}  # where the score is a share of the rows

    def variance(self, pairs: Sequence[tuple[Run, Run]]) -> float:
        """Return the variance over the rows of the mean difference between the pairs' scores."""
        differences = np.mean([self._of(one) - self._of(other) for one, other in pairs], axis=0)
        # Models that agree on every row would seem certainly equal, however few the rows. As in Bonett and Price's
        # interval, a share is given two more rows, on which they differ in opposite ways.
        rows = sum({one.repeat[1:]: self._counted_rows.get(one, 0) for one, _ in pairs}.values())
        return float(np.nanvar(differences, ddof=1)) + (2 / rows**2 if rows else 0.0)

    def _of(self, run: Run) -> np.ndarray:
        if run not in self._resampled:
            metric = read_row_metric(RunFolder(run.path).row_metrics_file(self._split), self._name)
            if metric is None:
                reason = "Try --metric test/loss" if RunFolder(run.path).rows_dir.is_dir() else "Train it again"
                raise UsageError(f"--rows: {run.path} holds no rows for {self.key}. {reason}, or leave out --rows.")
            self._counted_rows[run] = metric.rows if metric.is_share_of_rows else 0
            self._resampled[run] = metric.resampled(self._seeds.setdefault(run.repeat[1:], len(self._seeds)))
        return self._resampled[run]
