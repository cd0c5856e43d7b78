"""What a run leaves in its folder: model/, the predictions, each held-out row, and the task's files."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch

from runner.analysis.resampling import interval_over_rows
from runner.console import excerpt, notice
from runner.data.corpus import ID, Corpus
from runner.models.base import Model
from runner.models.pretrained.base import PretrainedModel
from runner.models.pretrained.example import example_outputs
from runner.models.weights import weights_to_store
from runner.runs.atomic import replacing
from runner.runs.folder import MODEL_FACTS, MODEL_WEIGHTS, RunFolder, to_json, write_yaml
from runner.runs.hub_commits import commits_used_by
from runner.runs.migrate import stamped
from runner.runs.own_code import own_code
from runner.runs.row_metrics import RowMetric, write_row_metrics
from runner.runs.spreadsheet import write_csv
from runner.tasks.base import Findings, Scored, Task
from runner.tasks.running import evaluating
from runner.training.experiment import Prepared
from runner.training.loggers import Loggers

_NAME_THE_RUN = ("run_id", "name", "command", "parent/run_id", "parent/name", "parent/step")
_WORST_ROWS = 20
_ROWS_AT_ONCE = 1000
# Resampling 100,000 cells takes a few seconds. The score that picks the checkpoint is worth the longer wait.
_MOST_CELLS, _MOST_CELLS_OF_THE_MONITOR = 50_000, 500_000


def write_model(
    prepared: Prepared, task: Task, model: Model, precision: str, config: Mapping[str, Any], folder: RunFolder
) -> None:
    sizes = prepared.sizes(task)
    with replacing(folder.model_dir) as draft:
        draft.mkdir()
        write_yaml(draft / "config.yaml", config)
        facts = stamped({"data/digest": prepared.corpus.digest, **own_code(config), **commits_used_by(config)})
        facts |= {key: value for key, value in folder.results().items() if key in _NAME_THE_RUN}
        facts |= {"precision": precision, "calibration": task.calibration}
        if isinstance(model, PretrainedModel):
            with evaluating(model):
                facts["example_outputs"] = example_outputs(model.network, sizes)
        (draft / MODEL_FACTS).write_text(
            to_json(facts | {"sizes": {"max_length": sizes.max_length, "packed": sizes.packed}})
        )
        prepared.encoding.save(draft)
        model.save_extras(draft)
        safetensors.torch.save_file(weights_to_store(model), draft / MODEL_WEIGHTS)
    prepared.experiment.logger.log_model(folder.model_dir)


def write_test(prepared: Prepared, task: Task, scored: Scored, monitor: str, folder: RunFolder) -> dict[str, Any]:
    """Write all that follows from the scored test rows, and return what it adds to results.json."""
    rows = prepared.corpus.test
    _write_predictions(prepared, task, scored, rows, folder)
    metrics = write_rows(task, scored, rows, "test", folder, prepared.corpus.groups("test"))
    intervals = _intervals(metrics, {task.monitor, monitor.removeprefix("val/")})
    return intervals | write_findings(task.after_test(scored, rows), prepared.experiment.logger, folder)


def write_findings(findings: Findings, logger: Loggers, folder: RunFolder) -> dict[str, Any]:
    """Write and log a task's own files, and return its results."""
    for file in findings.files:
        file.write(folder.path)
        if file.logged:
            logger.log_table(file.stem, file.header, file.logged)
    return findings.results


def _write_predictions(prepared: Prepared, task: Task, scored: Scored, rows: pa.Table, folder: RunFolder) -> None:
    ids = rows[ID].to_pylist()
    places = np.argsort(-task.badness(scored, rows), kind="stable")[:_WORST_ROWS]
    header, worst_predictions = task.table(scored.take(places))
    # A table of Python numbers takes four times the memory of its array, so it is made a part at a time.
    parts = np.split(np.arange(len(ids)), range(_ROWS_AT_ONCE, len(ids), _ROWS_AT_ONCE))
    predictions = (values for part in parts for values in task.table(scored.take(part))[1])
    predicted = ([row_id, *values] for row_id, values in zip(ids, predictions, strict=True))
    if changed := write_csv(folder.predictions_file, ["id", *header], predicted):
        notice(
            f"Cells of predictions.csv that got a leading apostrophe, since a spreadsheet would run them as formulas: "
            f"{changed:,}. For a file without: python -m runner predict {shlex.quote(str(folder.path))} --raw"
        )

    if as_scored := task.as_scored(scored, rows):
        lines = ([row_id, *values] for row_id, values in zip(ids, as_scored[1], strict=True))
        write_csv(folder.path / "scored.csv", ["id", *as_scored[0]], lines)

    columns, worst_rows = prepared.corpus.columns, rows.take(places)

    def cells(role: str, names: Sequence[str]) -> dict[str, list[Any]]:
        return {f"{role}: {name}": [excerpt(cell, 500) for cell in worst_rows[name].to_pylist()] for name in names}

    # What a reader looks at comes first: the text, the truth and the prediction.
    main_inputs = columns.text + columns.audio or columns.inputs
    outputs = {f"model: {name}": list(column) for name, *column in zip(header, *worst_predictions, strict=True)}
    table = cells("input", main_inputs) | cells("true", columns.target)
    if columns.target and "model: prediction" not in outputs:
        table["predicted"] = task.row_answers(scored.take(places), worst_rows)[1]
    table |= outputs | cells("input", columns.inputs) | {"id": worst_rows[ID].to_pylist()}
    worst_header, worst = list(table), [list(row) for row in zip(*table.values(), strict=True)]
    if as_scored:
        worst_header += as_scored[0]
        worst = [row + as_scored[1][place] for row, place in zip(worst, places, strict=True)]
    write_csv(folder.path / "worst.csv", worst_header, worst)
    prepared.experiment.logger.log_table("worst", worst_header, worst)


def write_split(corpus: Corpus, folder: RunFolder) -> None:
    """Write a split's rows. A stream's training rows are not listed, since they are not known beforehand."""
    splits = {"val": corpus.val, "test": corpus.test} | ({} if corpus.streamed else {"train": corpus.train})
    chunks = ((name, chunk) for name, rows in splits.items() for chunk in rows.select([ID]).to_batches(65_536))
    lines = ([row_id, name] for name, chunk in chunks for row_id in chunk[0].to_pylist())
    write_csv(folder.rows_dir / "split.csv", ["id", "split"], lines)


def write_rows(
    task: Task, scored: Scored, rows: pa.Table, split: str, folder: RunFolder, groups: np.ndarray | None
) -> dict[str, RowMetric]:
    """Write each row's truth, prediction and loss, and return the metrics that can be resampled."""
    losses = [
        loss / count if count else ""
        for loss, count in zip(scored.losses.tolist(), scored.counts.tolist(), strict=True)
    ]
    lines = zip(rows[ID].to_pylist(), *task.row_answers(scored, rows), losses, strict=True)
    write_csv(folder.rows_dir / f"{split}.csv", ["id", "truth", "predicted", "loss"], lines)
    metrics = task.resampled_metrics(scored, rows)
    if groups is not None:  # a metric whose rows cannot be put in their groups is not resampled
        grouped = {name: metric.in_groups(groups) for name, metric in metrics.items() if len(groups) == len(rows)}
        metrics = {name: metric for name, metric in grouped.items() if metric.groups is not None}
    write_row_metrics(folder.row_metrics_file(split), metrics)
    return metrics


def _intervals(metrics: Mapping[str, RowMetric], monitors: set[str]) -> dict[str, float]:
    """Return the `interval/test/*` keys of results.json."""
    keys: dict[str, float] = {}
    for name, metric in metrics.items():
        metric = metric.over_counted_rows()
        affordable = np.size(metric.arrays[0]) <= (_MOST_CELLS_OF_THE_MONITOR if name in monitors else _MOST_CELLS)
        if (affordable or metric.is_share_of_rows) and (interval := interval_over_rows(metric)):
            keys |= dict(zip((f"interval/test/{name}/low", f"interval/test/{name}/high"), interval, strict=True))
    return keys
