"""Predicting a file with a saved model: which rows are read, and the table of predictions, a chunk at a time."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from runner.config.arguments import build
from runner.config.build import build_source
from runner.config.compose import compose, with_values
from runner.config.trust import refuse_foreign_code
from runner.console import notice
from runner.data.corpus import ID
from runner.data.files.strings import as_text
from runner.data.new_rows import NewRows
from runner.data.source import listed
from runner.errors import UsageError, require, some_names
from runner.inference.lineage import record_at_start
from runner.inference.load import SavedModel, load_predictor
from runner.runs.folder import RunFolder
from runner.runs.hub_commits import pinning, stored_commits
from runner.tasks.decisions import Decisions, checked_decisions

if TYPE_CHECKING:
    from runner.tasks.predictor import Predictor

OutputRows = Iterator[Sequence[Any]]  # the header, and then one row for each row that was read


@dataclass
class Predictions:
    """What one model predicts, or the mean of several."""

    rows: OutputRows
    kind: str  # of the task
    labels: list[str]
    decisions: Decisions | None  # None unless the rows hold a probability for each label
    averages: bool  # the mean of several models' rows is a prediction too

    def as_labels(self) -> OutputRows:
        decisions = checked_decisions(self.decisions, "--labels")
        abstains = decisions.least_confidence is not None
        yield [next(self.rows)[0], "labels" if decisions.several else "label", *["confidence"] * abstains]
        for row_id, *probabilities in self.rows:
            label = decisions.label(probabilities)
            cell = as_text(label) if isinstance(label, list) else label or ""
            yield [row_id, cell, *([float(decisions.confidence(probabilities))] if abstains else [])]

    def top(self, count: int) -> OutputRows:
        decisions = checked_decisions(self.decisions, "--top-k", count)
        names = [f"{name}_{rank + 1}" for rank in range(count) for name in ("label", "probability")]
        yield [next(self.rows)[0], *names]
        for row_id, *probabilities in self.rows:
            yield [row_id, *(cell for pair in decisions.top(probabilities, count).items() for cell in pair)]


@dataclass(kw_only=True)
class Request:
    """What to predict, and how: the files that the user named, or else the test rows of each model's own data.

    Making one checks the overrides, before torch is imported.
    """

    paths: list[str]
    overrides: Sequence[str] = ()  # `data.*` keys that say how to read the files, and `padding.*` keys
    id_name: str | None = None  # the column of a sample submission's ids, which is read if the files have it
    decoding: dict[str, Any] = field(default_factory=dict)  # keywords of `Predictor.decoding`
    labels_for: str | None = None  # the flag, if any, that needs a probability for each label
    top_k: int | None = None
    trust_code: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        given = with_values({}, self.overrides)
        self._keys: dict[str, Any] = given.get("data", {})
        self._padding: dict[str, Any] = given.get("padding", {})
        self._moved_data: dict[str, Any] = {}
        if not self.paths and "path" in self._keys:
            self._moved_data = {"path": self._keys.pop("path"), "origin": None}
        self._reading = build(NewRows, self._keys, "data")

    @property
    def inputs(self) -> list[str]:
        """The paths that are read beside the models' own data."""
        return [str(self._moved_data["path"])] if self._moved_data else self.paths

    @contextlib.contextmanager
    def predictions(self, saved: SavedModel) -> Iterator[Predictions]:
        """Load a model, and yield its predictions, which are made as their rows are read."""
        saved = saved.with_padding(self._padding)
        with load_predictor(saved, self.trust_code, self.device) as loaded, pinning(stored_commits(saved.facts)):
            predictor = loaded.decoding(**self.decoding) if self.decoding else loaded
            task, data = predictor.task, saved.config["data"] | self._moved_data
            rows = self._of_files(predictor, data) if self.paths else self._of_test_rows(predictor, data, saved)
            predictions = Predictions(rows, task.kind, predictor.labels, task.decisions(), task.averages)
            if self.labels_for:
                checked_decisions(predictions.decisions, self.labels_for, self.top_k)
            yield predictions

    def _with_id(self, data: dict[str, Any]) -> dict[str, Any]:
        return data | ({"id": [self.id_name, *listed(data.get("id"))]} if self.id_name else {})

    def _of_files(self, predictor: "Predictor", data: dict[str, Any]) -> OutputRows:
        columns = predictor.task.encoding.columns
        return _output_rows(predictor, self._reading.read(self.paths, columns, self._with_id(data)))

    def _of_test_rows(self, predictor: "Predictor", data: dict[str, Any], saved: SavedModel) -> OutputRows:
        """Predict the data's own test rows, under its own names for the id and the target, as Kaggle wants them."""
        source, columns = own_source(saved, data, self.trust_code), predictor.task.encoding.columns
        with tempfile.TemporaryDirectory() as scratch:
            if test_file := self._reading.test_file(source, columns, self._with_id(data), Path(scratch)):
                chunks, id_name = test_file
                yield from _output_rows(predictor, chunks, id_name, named_target=True)
                return
        if self._keys:
            key = next(iter(self._keys))
            raise UsageError(f"data.{key} cannot apply: the data has no test file. Give a FILE to predict.")
        corpus = source.open()
        require(
            corpus.digest == saved.facts["data/digest"],
            "The data has changed since the run, so its test rows are lost. Give a FILE.",
        )
        require(len(corpus.test), "This data has no test rows. Give a FILE to predict.")
        notice("The data has no test file, so these are the rows that the run held out for testing.")
        yield from _output_rows(predictor, [corpus.test], corpus.id_name, named_target=True)

    def answer(self, saved: SavedModel, prompt: str) -> str:
        """Return the model's answer to one text, or a language model's next words."""
        with load_predictor(saved, self.trust_code, self.device) as predictor:
            inputs = predictor.task.encoding.columns.inputs
            require(len(inputs) == 1, f"--prompt is one text, and this model reads {', '.join(inputs)}. Give a FILE.")
            return str(predictor.decoding(**self.decoding).predict([prompt])[0])

    def samples(self, saved: SavedModel, count: int) -> list[str]:
        """Return texts that a language model writes from nothing, by default as its run did."""
        settings = saved.config["samples"] | {"seed": 0} | self.decoding
        with load_predictor(saved, self.trust_code, self.device) as predictor:
            return predictor.sample(count, settings["temperature"], settings["max_length"], settings["seed"])


def own_source(saved: SavedModel, data: dict[str, Any], trust_code: bool) -> Any:
    """Return the source that gives the model's held-out rows, with this `data` section."""
    cache_dir = compose([]).config["cache_dir"]  # this user's, and not the one that the model names
    config = saved.config | {"data": data, "cache_dir": cache_dir}
    if not trust_code:
        refuse_foreign_code(config, ("data",))
    config["data"] = data | {key: None for key in data if key == "exclude"}  # it changes no held-out row
    earlier = record_at_start(config, RunFolder(saved.folder.resolve().parent))
    return build_source(config, earlier=earlier)


def _output_rows(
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
            names = (named_target and header == ["prediction"] and task.encoding.columns.target) or header
            yield [id_name or "id", *names]
        for row_id, row in zip(rows[ID].to_pylist(), values, strict=True):
            yield [row_id, *(as_text(cell) if isinstance(cell, list) else cell for cell in row)]
        count += len(rows)
    require(count, "The file has no rows to predict.")
    require(len(unread) < count, f"No clip could be read: {some_names(unread, 10)}. Check the files, and data.clips.")
    if unread:
        notice(f"Left blank, being missing, empty or corrupt: {some_names(unread, 10)}")
    predictor.tell_of_cuts()
    for what, rows_like_that in (+unfamiliar).items():
        notice(f"{what}: {rows_like_that:,} of {count:,} rows.")
    notice(f"Rows predicted: {count - len(unread):,}.")
