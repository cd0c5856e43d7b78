"""The mean of several models' predictions. One model is in memory at a time, and the sums so far lie in a file."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from runner.analysis.records import read_runs
from runner.console import excerpt, muted, notice
from runner.errors import require
from runner.inference.load import SavedModel
from runner.inference.predict import OutputRows, Predictions, Request
from runner.runs.folder import MODEL_FACTS, SEARCH_FILE, SWEEP_FILE, read_versioned

_OTHER_ROWS = "These models have different test rows, so their predictions cannot be averaged. Give a FILE to predict."


def holds_models(path: str) -> bool:
    """Tell a run, a model/ or a sweep from a folder of data."""
    folder = Path(path).expanduser()
    is_run = (folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir()
    return is_run or any((folder / name).is_file() for name in (MODEL_FACTS, f"model/{MODEL_FACTS}", SWEEP_FILE))


def find_models(paths: Sequence[str]) -> list[SavedModel]:
    """Read the models at these paths. A model that is named twice counts once.

    A sweep stands for its finished runs, and a search for its best trial.
    """
    folders: list[Path | str] = []
    for path in paths:
        if not (Path(path).expanduser() / SWEEP_FILE).is_file():
            folders.append(path)
            continue
        if (search := Path(path).expanduser() / SEARCH_FILE).is_file():
            best = read_versioned(search).get("best_trial")
            require(
                best is not None, f"The search in {path} has no best trial yet. Run: python -m runner resume {path}"
            )
            folders.append(search.parent / str(best))
            continue
        runs, left_out = read_runs([Path(path)])
        require(runs, f"The sweep in {path} has no finished run. Run: python -m runner resume {path}")
        for run in left_out:
            notice(f"Left out of the mean: {run.path} ({run.status}).")
        folders += [run.path for run in runs]
    return list({saved.folder.resolve(): saved for saved in map(SavedModel.read, folders)}.values())


@dataclass
class _Sums:
    file: Path  # a line of JSON for each row: its id, and the sums
    first: Predictions
    header: list[str]
    count: int = 0

    def add(self, rows: OutputRows, order: list[int]) -> None:
        draft = self.file.with_suffix(".new")
        with self.file.open() as earlier, draft.open("w") as out:
            for row, line in zip_longest(rows, earlier):
                require(row is not None and (line is not None or not self.count), _OTHER_ROWS)
                row_id, sums = json.loads(line) if line else (row[0], [0.0] * len(order))
                require(row_id == row[0], _OTHER_ROWS)
                sums = [total + row[1 + place] for total, place in zip(sums, order, strict=True)]
                print(json.dumps([row_id, sums]), file=out)
        draft.replace(self.file)
        self.count += 1

    def means(self) -> OutputRows:
        yield self.header
        with self.file.open() as lines:
            for row_id, sums in map(json.loads, lines):
                yield [row_id, *(total / self.count for total in sums)]


@contextlib.contextmanager
def mean_predictions(models: Sequence[SavedModel], request: Request) -> Iterator[Predictions]:
    """Yield the mean of the models' predictions, in the first model's columns. The others are matched by label."""
    if len(models) == 1:
        with request.predictions(models[0]) as predictions:
            yield predictions
        return
    require(
        request.inputs or len({saved.facts["data/digest"] for saved in models}) == 1,
        "These models were trained on different data, so they have no test rows in common. Give a FILE.",
    )
    sums, thresholds = None, []
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        for saved in models:
            # The first model has told of the file's faults.
            with muted(sums is not None), request.predictions(saved) as predictions:
                require(
                    predictions.averages,
                    f"{saved.folder} is a {predictions.kind} model, and only probabilities and quantities can be "
                    "averaged. Name one run.",
                )
                require(
                    request.labels_for != "--labels" or not getattr(predictions.decisions, "least_confidence", None),
                    f"--labels: {saved.folder} answers only from the confidence that calibrate.precision fitted, which "
                    "does not hold for a mean of models. Name one run, or use --top-k 1.",
                )
                first = sums.first if sums else predictions
                _require_alike(first, predictions, models[0].folder, saved.folder)
                header = list(next(predictions.rows))
                if sums is None:
                    sums = _Sums(Path(scratch, "sums"), replace(predictions, rows=iter(())), header)
                    sums.file.touch()
                order = [predictions.labels.index(label) for label in first.labels]
                require(len(header) == 1 + len(order), f"{saved.folder} does not give one number for each label.")
                sums.add(predictions.rows, order)
                thresholds += [predictions.decisions.thresholds[order]] if predictions.decisions else []
            del predictions  # its rows hold the model
        assert sums is not None
        notice(f"This is the mean of {sums.count} models.")
        decisions = sums.first.decisions
        if decisions:
            decisions = replace(decisions, thresholds=np.mean(thresholds, axis=0))
        yield replace(sums.first, rows=sums.means(), decisions=decisions)


def _require_alike(first: Predictions, other: Predictions, first_folder: Path, folder: Path) -> None:
    require(
        first.kind == other.kind,
        f"{first_folder} is a {first.kind} model and {folder} a {other.kind} model, so they cannot be averaged.",
    )
    require(
        set(first.labels) == set(other.labels),
        f"{first_folder} and {folder} cannot be averaged, since only one of them has the labels "
        f"{excerpt(sorted(set(first.labels) ^ set(other.labels)), 200)}. Name runs that predict the same labels.",
    )
