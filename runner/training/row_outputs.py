"""What a run keeps of each held-out row, and what follows from that: intervals, and scores for each class."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from runner.analysis.resampling import interval_over_rows
from runner.data.corpus import ID, Corpus
from runner.runs.folder import RunFolder
from runner.runs.row_metrics import RowMetric, write_row_metrics
from runner.runs.spreadsheet import write_csv
from runner.tasks.base import Scored, Task
from runner.training.loggers import Loggers

# Resampling 100,000 cells takes a few seconds. The score that picks the checkpoint is worth the longer wait.
_MOST_CELLS, _MOST_CELLS_OF_THE_MONITOR = 50_000, 500_000
_ROWS_LOGGED = 1000


def write_split(corpus: Corpus, folder: RunFolder) -> None:
    """Write a split's rows. A stream's training rows are not listed, since they are not known beforehand."""
    splits = {"val": corpus.val, "test": corpus.test} | ({} if corpus.streamed else {"train": corpus.train})
    chunks = ((name, chunk) for name, rows in splits.items() for chunk in rows.select([ID]).to_batches(65_536))
    lines = ([row_id, name] for name, chunk in chunks for row_id in chunk[0].to_pylist())
    write_csv(folder.rows_dir / "split.csv", ["id", "split"], lines)


def write_rows(
    task: Task, scored: Scored, rows: pa.Table, scores: Mapping[str, Any], split: str, folder: RunFolder
) -> dict[str, RowMetric]:
    """Write each row's truth, prediction and loss, and return the metrics that can be resampled."""
    losses = [
        loss / count if count else ""
        for loss, count in zip(scored.losses.tolist(), scored.counts.tolist(), strict=True)
    ]
    lines = zip(rows[ID].to_pylist(), *task.row_answers(scored, rows), losses, strict=True)
    write_csv(folder.rows_dir / f"{split}.csv", ["id", "truth", "predicted", "loss"], lines)
    # A subclass may compute another metric under a built-in name, and must not get that one's interval.
    metrics = {
        name: metric
        for name, metric in task.row_metrics(scored, rows).items()
        if metric.rows and _is_close(metric.value(), scores.get(f"{split}/{name}"))
    }
    write_row_metrics(folder.row_metrics_file(split), metrics)
    return metrics


def _is_close(value: float, reported: Any) -> bool:
    return isinstance(reported, int | float) and math.isclose(value, reported, rel_tol=1e-5, abs_tol=1e-6)


def intervals(metrics: Mapping[str, RowMetric], monitors: set[str]) -> dict[str, float]:
    """Return the `interval/test/*` keys of results.json."""
    keys: dict[str, float] = {}
    for name, metric in metrics.items():
        affordable = np.size(metric.arrays[0]) <= (_MOST_CELLS_OF_THE_MONITOR if name in monitors else _MOST_CELLS)
        if (affordable or metric.is_share_of_rows) and (interval := interval_over_rows(metric)):
            keys |= dict(zip((f"interval/test/{name}/low", f"interval/test/{name}/high"), interval, strict=True))
    return keys


def write_classes(task: Task, scored: Scored, rows: pa.Table, folder: RunFolder, logger: Loggers) -> None:
    if (counts := task.class_counts(scored, rows)) is None:
        return
    tables = {folder.classes_file: counts.by_class(), folder.confusions_file: counts.commonest_confusions()}
    for file, (header, lines) in tables.items():
        if lines:
            write_csv(file, header, lines)
            logged = [[None if cell == "" else cell for cell in line] for line in lines[:_ROWS_LOGGED]]
            logger.log_table(file.stem, header, logged)
