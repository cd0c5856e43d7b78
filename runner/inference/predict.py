"""Predicting with a saved model: which rows are read, and the table of predictions, a chunk at a time."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from runner.config.arguments import build
from runner.config.build import build_source
from runner.config.compose import compose, with_values
from runner.console import notice
from runner.data.audio.new_clips import read_clips
from runner.data.corpus import ID
from runner.data.files.strings import as_text
from runner.data.sources.new_rows import NewRows
from runner.data.sources.table import Table, listed
from runner.data.split import TEST
from runner.errors import UsageError, require, some_names
from runner.inference.saved import SavedModel, refuse_foreign_code
from runner.tasks.classification.decisions import Decisions, checked_decisions

if TYPE_CHECKING:
    from runner.inference.predictor import Predictor

OutputRows = Iterator[Sequence[Any]]  # the header, and then one row for each row that was read


@dataclass
class Answers:
    """What one model predicts, or the mean of several."""

    rows: OutputRows
    kind: str
    labels: list[str]
    decisions: Decisions | None  # None unless the rows hold a probability for each label

    def as_labels(self) -> OutputRows:
        decisions = checked_decisions(self.decisions, "--labels")
        yield [next(self.rows)[0], "labels" if decisions.several else "label"]
        for row_id, *probabilities in self.rows:
            label = decisions.label(probabilities)
            yield [row_id, as_text(label) if decisions.several else label]

    def top(self, count: int) -> OutputRows:
        decisions = checked_decisions(self.decisions, "--top-k", count)
        names = [f"{name}_{rank + 1}" for rank in range(count) for name in ("label", "probability")]
        yield [next(self.rows)[0], *names]
        for row_id, *probabilities in self.rows:
            yield [row_id, *(cell for pair in decisions.top(probabilities, count).items() for cell in pair)]


class PredictionInput:
    """The files that the user named, or else the test rows of the model's own data.

    `overrides` are `data.*` keys that say how to read them. They are checked here, before torch is imported.
    `id_name` is the column that a sample submission has its ids in. It is read if the files have it.
    """

    def __init__(
        self, saved: SavedModel, paths: list[str], overrides: Sequence[str], id_name: str | None = None
    ) -> None:
        self.saved, self.paths, self.id_name = saved, paths, id_name
        self.given: dict[str, Any] = with_values({}, overrides).get("data", {})
        self.data: dict[str, Any] = saved.config["data"]
        self.inputs = list(paths)  # what is read beside the model's own data
        if not paths and "path" in self.given:
            self.inputs = [str(self.given["path"])]
            self.data = self.data | {"path": self.given.pop("path"), "origin": None}
        self.reading = build(NewRows, self.given, "data")

    @property
    def trained_on(self) -> dict[str, Any]:
        return self.data | ({"id": [self.id_name, *listed(self.data.get("id"))]} if self.id_name else {})

    def answers(self, predictor: "Predictor", trust_code: bool) -> Answers:
        task = predictor.task
        return Answers(self.predict(predictor, trust_code), task.kind, predictor.labels, Decisions.of(task))

    def predict(self, predictor: "Predictor", trust_code: bool) -> OutputRows:
        if not self.paths:
            return self._predict_test_rows(predictor, trust_code)
        columns = predictor.task.encoding.columns
        if columns.audio:
            return _predictions(predictor, read_clips(self.paths, self.reading, columns, self.trained_on))
        return _predictions(predictor, self.reading.read(self.paths, columns, self.trained_on))

    def _predict_test_rows(self, predictor: "Predictor", trust_code: bool) -> OutputRows:
        """Predict the data's own test rows, under its own names for the id and the target, as Kaggle wants them."""
        cache_dir = compose([]).config["cache_dir"]  # this user's, and not the one that the model names
        config = self.saved.config | {"data": self.data, "cache_dir": cache_dir}
        if not trust_code:
            refuse_foreign_code(config, ("data",))
        source, columns = build_source(config), predictor.task.encoding.columns
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(source, Table) and (files := source.files(Path(scratch))[1].get(TEST)):
                notice(f"Predicting {', '.join(map(str, files[:3]))}")
                reading = build(NewRows, vars(source.read_options()) | self.given, "data")
                chunks = (
                    source.for_predicting(rows, columns) for rows in reading.read_files(files, columns, self.trained_on)
                )
                yield from _predictions(predictor, chunks, reading.id_name(files[0], self.data), named_target=True)
                return
        if self.given:
            key = next(iter(self.given))
            raise UsageError(f"data.{key} cannot apply: the data has no test file. Give a FILE to predict.")
        corpus = source.open()
        require(
            corpus.digest == self.saved.facts["data/digest"],
            "The data has changed since the run, so its test rows are lost. Give a FILE.",
        )
        require(len(corpus.test), "This data has no test rows. Give a FILE to predict.")
        notice("The data has no test file, so these are the rows that the run held out for testing.")
        yield from _predictions(predictor, [corpus.test], corpus.id_name, named_target=True)


def _predictions(
    predictor: "Predictor", chunks: Iterable[pa.Table], id_name: str | None = None, named_target: bool = False
) -> OutputRows:
    task, count = predictor.task, 0
    unread: list[str] = []
    unfamiliar = Counter[str]()
    for rows in (part for chunk in chunks for part in predictor.parts(chunk)):
        scored = predictor.score(rows)
        header, values = predictor.answer_table(scored, rows)
        unfamiliar.update(task.encoding.unfamiliar(rows))
        unread += task.unanswered(scored, rows)
        if not count:
            names = task.encoding.columns.target if named_target and header == ["prediction"] else header
            yield [id_name or "id", *names]
        for row_id, row in zip(rows[ID].to_pylist(), values, strict=True):
            yield [row_id, *(as_text(cell) if isinstance(cell, list) else cell for cell in row)]
        count += len(rows)
    require(count, "The file has no rows to predict.")
    require(len(unread) < count, f"No clip could be read: {some_names(unread, 10)}. Check the files, and data.clips.")
    if unread:
        notice(f"Left blank, being missing, empty or corrupt: {some_names(unread, 10)}")
    for what, rows_like_that in (+unfamiliar).items():
        notice(f"{what}: {rows_like_that:,} of {count:,} rows.")
    notice(f"Rows predicted: {count - len(unread):,}.")
