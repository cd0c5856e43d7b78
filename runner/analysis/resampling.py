"""How much a score, or a difference of scores, depends on which rows happened to be held out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from runner.analysis.records import Run
from runner.analysis.statistics import ALPHA
from runner.errors import UsageError
from runner.runs.folder import RunFolder
from runner.runs.row_metrics import RowMetric, read_row_metric

_FEWEST_GROUPS = 5  # The resamples of fewer say too little about other groups.


def interval_over_rows(metric: RowMetric) -> tuple[float, float] | None:
    """Return a 95% interval: Wilson's for a share of the rows, and otherwise the bootstrap's percentiles.

    With groups, it reaches as far as Student's t would for their number, since resamples of a few spread too little.
    """
    reach = usual_reach = float(ndtri(1 - ALPHA / 2))
    units = metric.independent_rows
    if metric.groups is not None:
        if units < _FEWEST_GROUPS:
            return None
        reach = float(stdtrit(units - 1, 1 - ALPHA / 2)) * math.sqrt(units / (units - 1))
    if metric.is_share_of_rows:  # the bootstrap would call a perfect score certain
        share, rows = metric.value(), units
        if metric.groups is not None and 0 < share < 1:  # as many independent rows as would vary so much
            misses = np.bincount(metric.groups, metric.arrays[0] - share) / metric.rows
            rows = share * (1 - share) / max(float(np.square(misses).sum()), share * (1 - share) / metric.rows)
        middle, scale = share + reach**2 / (2 * rows), 1 + reach**2 / rows
        half = reach * math.sqrt(share * (1 - share) / rows + reach**2 / (4 * rows**2))
        return max(0.0, (middle - half) / scale), min(1.0, (middle + half) / scale)
    values = metric.resampled()
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return None
    ends = np.quantile(values, [ALPHA / 2, 1 - ALPHA / 2])
    low, high = ends + (ends - np.median(values)) * (reach / usual_reach - 1)
    for bound in (-1, 0, 1):  # where scores end, so an interval crosses none that no resample does
        low = max(low, bound) if values.min() >= bound else low
        high = min(high, bound) if values.max() <= bound else high
    return float(low), float(high)


class RowBootstrap:
    """Resamples the held-out rows, or their groups. Runs on the same split get the same draws, which pairs them."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._split, _, self._name = key.partition("/")
        self._metrics: dict[Run, RowMetric] = {}
        self._resampled: dict[tuple[Run, Run], np.ndarray] = {}  # by the run, and the one whose groups were drawn
        self._seeds: dict[tuple, int] = {}

    def obstacle(self, pairs: Sequence[tuple[Run, Run]]) -> str | None:
        """Return the reason why the luck of these runs' rows cannot be told, if there is one."""
        for pair in pairs:
            grouped = any(run.settings.get("data.group", "null") != "null" for run in pair)
            if grouped and self._metric(self._coarser(pair)).groups is None:
                return "the runs did not store their rows' groups, so train them again"
        has_groups = any(self._metric(run).groups is not None for pair in pairs for run in pair)
        if self._units(pairs) < (_FEWEST_GROUPS if has_groups else 2):
            return f"too few held-out {'groups' if has_groups else 'rows'}"
        return None

    def error(self, pairs: Sequence[tuple[Run, Run]]) -> tuple[float, float]:
        """Return the standard error of the pairs' mean difference over the rows, and its degrees of freedom."""
        differences = np.mean([np.subtract(*(self._of(run, self._coarser(pair)) for run in pair)) for pair in pairs], 0)
        units, metric = self._units(pairs), self._metric(pairs[0][0])
        # Models that agree on every row would seem certainly equal, however few the rows. As in Bonett and Price's
        # interval, a count of right answers is given two more rows, on which they differ in opposite ways.
        unseen = 2 / units**2 if metric.is_share_of_rows or metric.formula == "macro_f1" else 0.0
        return math.sqrt(float(np.nanvar(differences, ddof=1)) * units / (units - 1) + unseen), units - 1

    def _units(self, pairs: Sequence[tuple[Run, Run]]) -> float:
        return sum({pair[0].split: self._metric(self._coarser(pair)).independent_rows for pair in pairs}.values())

    def _coarser(self, pair: tuple[Run, Run]) -> Run:
        """Rows that belong together for either run do so for the pair."""
        return min(pair, key=lambda run: (self._metric(run).independent_rows, self._metric(run).groups is None))

    def _metric(self, run: Run) -> RowMetric:
        if run not in self._metrics:
            metric = read_row_metric(RunFolder(run.path).row_metrics_file(self._split), self._name)
            if metric is None:
                reason = "Try --metric test/loss" if RunFolder(run.path).rows_dir.is_dir() else "Train it again"
                raise UsageError(f"--rows: {run.path} holds no rows for {self.key}. {reason}, or leave out --rows.")
            self._metrics[run] = metric
        return self._metrics[run]

    def _of(self, run: Run, leader: Run) -> np.ndarray:
        own, groups = self._metric(run), self._metric(leader).groups
        key = run, run if np.array_equal(own.groups, groups) else leader  # type: ignore[arg-type]
        if key not in self._resampled:
            seed = self._seeds.setdefault(run.split, len(self._seeds))
            self._resampled[key] = replace(own, groups=groups).resampled(seed)
        return self._resampled[key]
