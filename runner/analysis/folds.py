"""Joins the test rows of a sweep over folds into out-of-fold predictions, and scores them as one set."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.analysis.records import Run, read_runs
from runner.analysis.variants import label, varying
from runner.console import notice
from runner.runs.folder import OUT_OF_FOLD, RunFolder
from runner.runs.row_metrics import RowMetric, read_row_metric
from runner.runs.spreadsheet import read_csv, write_csv


@dataclass(frozen=True)
class Pooled:
    """All folds of one variant, seed and split seed."""

    variant: str
    seed: str
    split_seed: str
    file: Path
    rows: int
    scores: dict[str, float]


def pool_folds(sweep: Path) -> list[Pooled]:
    """Write the predictions of each complete set of folds, and the pooled scores of all, into `out_of_fold/`."""
    runs = [run for run in read_runs([sweep])[0] if str(run.repeat[1]).isdecimal()]
    sets: dict[tuple, dict[int, Run]] = {}
    for run in runs:
        seed, fold, split_seed = run.repeat
        sets.setdefault((frozenset(run.settings.items()), run.data, seed, split_seed), {})[int(str(fold))] = run
    differing = varying(runs)
    keys = [key for key in differing if any(key in run.overridden for run in runs)] or differing
    pooled = []
    for (*_, seed, split_seed), by_fold in sets.items():
        folds = [run for _, run in sorted(by_fold.items())]
        variant, count = label(folds[0].settings, keys, runs), int(folds[0].settings["data.folds"])
        if len(folds) < count:
            notice(f"No out-of-fold score for {variant}, seed {seed}: {len(folds)} of {count} folds have finished.")
        elif all(RunFolder(run.path).row_metrics_file("test").is_file() for run in folds):  # older runs kept none
            file = sweep / OUT_OF_FOLD / f"{folds[0].path.name}.csv"
            pooled.append(Pooled(variant, seed, split_seed, file, _write_predictions(folds, file), _scores(folds)))
    if pooled:
        names = list(dict.fromkeys(name for result in pooled for name in result.scores))
        lines = (
            [one.variant, one.seed, one.split_seed, one.file.name, one.rows, *map(one.scores.get, names)]
            for one in pooled
        )
        write_csv(sweep / OUT_OF_FOLD / "scores.csv", ["variant", "seed", "split_seed", "file", "rows", *names], lines)
    return pooled


def _write_predictions(folds: list[Run], file: Path) -> int:
    """Join each fold's rows/test.csv with its predictions.csv, which has the same rows, and return their number."""
    records = []
    for number, run in enumerate(folds):
        folder = RunFolder(run.path)
        (header, *rows), (outputs, *values) = read_csv(folder.rows_dir / "test.csv"), read_csv(folder.predictions_file)
        names = [*header, *(f"model: {name}" for name in outputs[1:])]
        for row, own in zip(rows, values, strict=True):
            records.append({"id": row[0], "fold": number, **dict(zip(names, row + own[1:], strict=True))})
    columns = list(dict.fromkeys(name for record in records for name in record))
    write_csv(file, columns, ([record.get(name) for name in columns] for record in records))
    return len(records)


def _scores(folds: list[Run]) -> dict[str, float]:
    scores = {}
    for name in (key.removeprefix("test/") for key in folds[0].results if key.startswith("test/")):
        stored = (read_row_metric(RunFolder(run.path).row_metrics_file("test"), name) for run in folds)
        parts = [metric for metric in stored if metric is not None]
        if len(parts) == len(folds):
            arrays = zip(*(part.arrays for part in parts), strict=True)
            scores[name] = RowMetric.of(parts[0].formula, *map(np.concatenate, arrays)).value()
    return {name: value for name, value in scores.items() if math.isfinite(value)}
