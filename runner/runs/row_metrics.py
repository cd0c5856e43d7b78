"""Metrics as functions of their rows, so that they can be computed again on resampled rows with no model and no torch.

Every formula takes `weights` of [resamples, rows], which say how often each row was drawn, and returns [resamples].
"""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.errors import UsageError
from runner.runs.atomic import replacing

RESAMPLES = 1000
_CELLS_AT_ONCE = 2_000_000  # of `weights`, which keeps the memory near 100 MB


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    """Average [resamples, columns] over the columns that have a value."""
    return _divide(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1))


def _ratio(weights: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Divide two sums over the rows. Arrays of [rows, columns] give the mean of each column's ratio."""
    return _mean_of_defined(_divide(weights @ above, weights @ below).reshape(len(weights), -1))


def _macro_f1(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    size = int(max(truth.max(), predicted.max())) + 1

    def counts(classes: np.ndarray, of_rows: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(classes, drawn, size) for drawn in of_rows])

    hits = counts(truth, weights * (truth == predicted))
    return _mean_of_defined(_divide(2 * hits, counts(truth, weights) + counts(predicted, weights)))


def _mid_ranks(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the weight of the rows below it plus half the weight of those that tie with it."""
    order = np.argsort(values, kind="stable")
    up_to = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    below, through = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (up_to[:, below] + up_to[:, through]) / 2


def _auc(weights: np.ndarray, scores: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Average the ROC AUC over the columns. A flag is 1, 0, or -1 where the label is not known."""
    aucs = []
    for column, flag in zip(scores.T, flags.T, strict=True):
        positive, negative = weights[:, flag == 1], weights * (flag == 0)
        beaten = _mid_ranks(negative, column)[:, flag == 1]
        aucs.append(_divide((positive * beaten).sum(axis=1), positive.sum(axis=1) * negative.sum(axis=1)))
    return _mean_of_defined(np.stack(aucs, axis=1))


def _pearson(weights: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(axis=1, keepdims=True)
    one, other = (values - (shares * values).sum(axis=1, keepdims=True) for values in (one, other))
    spread = np.sqrt((shares * one**2).sum(axis=1) * (shares * other**2).sum(axis=1))
    return _divide((shares * one * other).sum(axis=1), spread)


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
    "exp_of_ratio": lambda *arguments: np.exp(_ratio(*arguments)),
    "macro_f1": _macro_f1,
    "auc": _auc,
    "pearson": _pearson,
    "spearman": lambda weights, *sides: _pearson(weights, *(_mid_ranks(weights, side) for side in sides)),
    "bleu": _bleu,
    "chrf": _chrf,
}


@dataclass(frozen=True)
class RowMetric:
    formula: str
    arrays: tuple[np.ndarray, ...]  # the formula's arguments, each with an entry for every row

    @classmethod
    def of(cls, formula: str, *arrays: np.ndarray) -> "RowMetric":
        return cls(formula, tuple(map(np.asarray, arrays)))

    @classmethod
    def mean(cls, values: np.ndarray) -> "RowMetric":
        return cls.of("ratio", values, np.ones(len(values), dtype=bool))

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    @property
    def is_share_of_rows(self) -> bool:
        hits = self.arrays[0]
        return self.formula == "ratio" and hits.ndim == 1 and hits.dtype == bool and bool((self.arrays[1] == 1).all())

    def value(self) -> float:
        return float(_FORMULAS[self.formula](np.ones((1, self.rows)), *self.arrays)[0])

    def resampled(self, seed: int = 0) -> np.ndarray:
        """Return the metric on bootstrap resamples of the rows. Equally many rows and one seed give the same draws."""
        return np.concatenate([_FORMULAS[self.formula](weights, *self.arrays) for weights in _draws(self.rows, seed)])


def _draws(rows: int, seed: int) -> Iterator[np.ndarray]:
    rng, at_once = np.random.default_rng(seed), max(1, _CELLS_AT_ONCE // rows)
    for start in range(0, RESAMPLES, at_once):
        count = min(at_once, RESAMPLES - start)
        drawn = rng.integers(rows, size=(count, rows)) + rows * np.arange(count)[:, None]
        yield np.bincount(drawn.ravel(), minlength=count * rows).reshape(count, rows).astype(float)


def write_row_metrics(path: Path, metrics: Mapping[str, RowMetric]) -> None:
    arrays: dict = {
        f"{name}:{metric.formula}:{number}": array
        for name, metric in metrics.items()
        for number, array in enumerate(metric.arrays)
    }
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_row_metric(path: Path, name: str) -> RowMetric | None:
    """Return None if the run stored no such metric, as one of format 1 never did."""
    if not path.is_file():
        return None
    try:
        with np.load(path, allow_pickle=False) as stored:
            keys = [key for key in stored.files if key.rsplit(":", 2)[0] == name]
            formula = keys[0].rsplit(":", 2)[1] if keys else None
            return RowMetric(str(formula), tuple(stored[key] for key in keys)) if formula in _FORMULAS else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
