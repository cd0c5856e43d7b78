"""The one definition of each metric, as a function of its rows. It needs no model and no torch.

A score, its interval and `compare --rows` all come from here. Every formula takes `weights` of [resamples, rows], which
say how often each row was drawn. It returns [resamples], or [resamples, columns] for a metric that is the mean over
labels, with NaN where there is no value.
"""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from runner.errors import UsageError
from runner.runs.atomic import replacing

RESAMPLES = 1000
_GROUPS = "groups of "
_CELLS_AT_ONCE = 2_000_000  # of `weights`, which keeps the memory near 100 MB


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    """Average [resamples, columns] over the columns that have a value."""
    return _divide(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1))


def _total(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the weighted sum over the rows. A score is summed by numpy, whose result no BLAS library changes."""
    total: np.ndarray = weights @ values if len(weights) > 1 else (weights[0] * values.T).sum(axis=-1)[None]
    return total


def _ratio(weights: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return _divide(_total(weights, above), _total(weights, below))


def _exp_of_ratio(weights: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Above 700, `exp` would overflow."""
    return np.array([math.exp(ratio) if ratio < 700 else np.nan for ratio in _ratio(weights, above, below)])


def _ratio_or_zero(weights: np.ndarray, above: np.ndarray, below: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Count a share of nothing as 0 where `others` has something, as conlleval does for precision and recall."""
    above, below, others = (_total(weights, counts) for counts in (above, below, others))
    return np.where(below + others > 0, above / np.maximum(below, 1), np.nan)


def _macro_f1(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    size = int(max(truth.max(), predicted.max())) + 1

    def counts(classes: np.ndarray, of_rows: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(classes, drawn, size) for drawn in of_rows])

    hits = counts(truth, weights * (truth == predicted))
    return _divide(2 * hits, counts(truth, weights) + counts(predicted, weights))


def _mid_ranks(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the weight of the rows below it plus half the weight of those that tie with it."""
    order = np.argsort(values, kind="stable")
    up_to = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    below, through = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (up_to[:, below] + up_to[:, through]) / 2


def _auc(weights: np.ndarray, scores: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Compute the ROC AUC of each column. A flag is 1, 0, or -1 where the label is not known."""
    aucs = []
    for column, flag in zip(scores.T, flags.T, strict=True):
        positive, negative = weights[:, flag == 1], weights * (flag == 0)
        beaten = _mid_ranks(negative, column)[:, flag == 1]
        aucs.append(_divide((positive * beaten).sum(axis=1), positive.sum(axis=1) * negative.sum(axis=1)))
    return np.where(np.isnan(scores).any(axis=0), np.nan, np.stack(aucs, axis=1))


def _pearson(weights: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(axis=1, keepdims=True)
    one, other = (values - (shares * values).sum(axis=1, keepdims=True) for values in (one, other))
    spread = np.sqrt((shares * one**2).sum(axis=1) * (shares * other**2).sum(axis=1))
    return _divide((shares * one * other).sum(axis=1), spread)


def _correlation(weights: np.ndarray, predicted: np.ndarray, truth: np.ndarray, of_ranks: bool = False) -> np.ndarray:
    """Correlate each column over the rows whose truth is not NaN. One with a side that never varies has no value."""
    columns = []
    for ours, own in zip(np.atleast_2d(predicted.T), np.atleast_2d(truth.T), strict=True):
        known = ~np.isnan(own)
        drawn, sides = weights[:, known], [ours[known], own[known]]
        if not all(len(side) and np.ptp(side) > 0 for side in sides):
            columns.append(np.full(len(weights), np.nan))
            continue
        with np.errstate(invalid="ignore"):  # a resample may have drawn no known row
            columns.append(_pearson(drawn, *(_mid_ranks(drawn, side) if of_ranks else side for side in sides)))
    return np.clip(np.stack(columns, axis=1), -1, 1)


def _bleu(weights: np.ndarray, matches: np.ndarray, totals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Compute BLEU from each row's n-gram `matches` and `totals`, and the `lengths` of its output and reference."""
    from sacrebleu.metrics import BLEU

    sums = zip(*((weights @ counts).astype(int).tolist() for counts in (matches, totals, lengths)), strict=True)
    return np.array([BLEU.compute_bleu(hit, total, ours, theirs, "exp").score for hit, total, (ours, theirs) in sums])


def _chrf(weights: np.ndarray, matches: np.ndarray, written: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Compute chrF from counts of character n-grams [rows, orders], over the orders that both sides have."""
    matches, written, wanted = (weights @ counts for counts in (matches, written, wanted))
    both = (written > 0) & (wanted > 0)
    precision, recall = (_mean_of_defined(_divide(matches, total * both)) for total in (written, wanted))
    return 100 * np.nan_to_num(_divide(5 * precision * recall, 4 * precision + recall))  # F with a beta of 2


_FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "ratio": _ratio,
    "root_of_ratio": lambda *arguments: np.sqrt(_ratio(*arguments)),
    "exp_of_ratio": _exp_of_ratio,
    "ratio_or_zero": _ratio_or_zero,
    "macro_f1": _macro_f1,
    "auc": _auc,
    "pearson": _correlation,
    "spearman": partial(_correlation, of_ranks=True),
    "bleu": _bleu,
    "chrf": _chrf,
}


@dataclass(frozen=True)
class RowMetric:
    formula: str
    arrays: tuple[np.ndarray, ...]  # the formula's arguments, each with an entry for every row
    columns: tuple[str, ...] = ()  # their names, if the value of each column is reported too
    places: np.ndarray | None = None  # which of the split's rows it is of, if not all
    groups: np.ndarray | None = None  # for each row, its `data.group` as a number from 0; these are drawn whole

    @classmethod
    def of(cls, formula: str, *arrays: np.ndarray) -> "RowMetric":
        return cls(formula, tuple(map(np.asarray, arrays)))

    @classmethod
    def mean(cls, values: np.ndarray) -> "RowMetric":
        return cls.of("ratio", values, np.ones(len(values), dtype=bool))

    def with_columns(self, names: Sequence[str]) -> "RowMetric":
        return replace(self, columns=tuple(names))

    def at(self, places: np.ndarray) -> "RowMetric":
        return replace(self, places=places)

    def in_groups(self, groups: np.ndarray) -> "RowMetric":
        """Take a value for each row of the split, which is equal within a group. Rows that do not match get none."""
        own = groups if self.places is None else groups[self.places]
        return replace(self, groups=np.unique(own, return_inverse=True)[1]) if len(own) == self.rows else self

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    @property
    def independent_rows(self) -> float:
        """The number of rows, or of groups. Groups of unequal size count as fewer (Kish's effective number)."""
        return self.rows if self.groups is None else self.rows**2 / float(np.square(np.bincount(self.groups)).sum())

    @property
    def is_share_of_rows(self) -> bool:
        hits = self.arrays[0]
        return self.formula == "ratio" and hits.ndim == 1 and hits.dtype == bool and bool((self.arrays[1] == 1).all())

    def over_counted_rows(self) -> "RowMetric":
        """Return a share of some rows, such as the answered ones, as a metric of those rows alone."""
        if self.formula != "ratio" or any(array.dtype != bool or array.ndim > 1 for array in self.arrays):
            return self
        hits, counted = self.arrays
        alone = RowMetric.mean(hits[counted])
        return alone if self.groups is None else alone.in_groups(self.groups[counted])

    def value(self) -> float:
        """Return the metric on each row once, or NaN if it has no value there."""
        return float(_mean_of_defined(self._of_columns)[0])

    def by_column(self) -> dict[str, float]:
        return dict(zip(self.columns, self._of_columns[0].tolist(), strict=False))

    def resampled(self, seed: int = 0) -> np.ndarray:
        """Return the metric on bootstrap resamples. Equal rows or groups, and one seed, give the same draws."""
        draws = _draws(np.arange(self.rows) if self.groups is None else self.groups, seed)
        return np.concatenate([_mean_of_defined(self._weighted(weights)) for weights in draws])

    @cached_property
    def _of_columns(self) -> np.ndarray:
        return self._weighted(np.ones((1, self.rows))) if self.rows else np.full((1, 1), np.nan)

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        return _FORMULAS[self.formula](weights, *self.arrays).reshape(len(weights), -1)


def scores_of(metrics: Mapping[str, RowMetric]) -> dict[str, float | None]:
    """Return each metric's value, and then those of its named columns as `metric/column`. None stands for no value."""
    scores = {name: metric.value() for name, metric in metrics.items()}
    for name, metric in metrics.items():
        scores |= {f"{name}/{column}": value for column, value in metric.by_column().items()}
    return {name: None if math.isnan(value) else value for name, value in scores.items()}


def _draws(groups: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    rng, at_once, size = np.random.default_rng(seed), max(1, _CELLS_AT_ONCE // len(groups)), int(groups.max()) + 1
    for start in range(0, RESAMPLES, at_once):
        count = min(at_once, RESAMPLES - start)
        drawn = rng.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
        yield np.bincount(drawn.ravel(), minlength=count * size).reshape(count, size).take(groups, 1).astype(float)


def write_row_metrics(path: Path, metrics: Mapping[str, RowMetric]) -> None:
    arrays: dict = {
        f"{name}:{metric.formula}:{number}": array
        for name, metric in metrics.items()
        for number, array in enumerate(metric.arrays)
    }
    arrays |= {f"{_GROUPS}{name}": metric.groups for name, metric in metrics.items() if metric.groups is not None}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_row_metric(path: Path, name: str) -> RowMetric | None:
    """Return None if the run stored no such metric."""
    if not path.is_file():
        return None
    try:
        with np.load(path, allow_pickle=False) as stored:
            keys = [key for key in stored.files if key.rsplit(":", 2)[0] == name]
            formula = keys[0].rsplit(":", 2)[1] if keys else None
            arrays, groups = tuple(stored[key] for key in keys), stored.get(_GROUPS + name)
            return RowMetric(str(formula), arrays, groups=groups) if formula in _FORMULAS else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
