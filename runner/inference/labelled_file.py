"""A new labelled file, read by the run's own source so that its targets mean what they meant in training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pyarrow as pa

from runner.config.arguments import build
from runner.config.build import build_source
from runner.console import excerpt, muted, notice
from runner.data.answers.chat import KEYS_OF_STREAMS
from runner.data.corpus import SOURCE, Corpus
from runner.data.encoding import Encoding
from runner.data.files import ReadOptions
from runner.data.files.columns import with_column
from runner.data.files.locate.paths import find_texts
from runner.data.files.request import Unit
from runner.data.files.transport import RetryPolicy
from runner.data.sources.table import ColumnNames, Table, listed
from runner.data.split import TEST, TRAIN
from runner.data.streams.formats import Reader
from runner.data.streams.survey import survey_files
from runner.data.streams.tables import TableMix
from runner.data.streams.text import TextMix
from runner.errors import UsageError, nearest, require
from runner.inference.load import SavedModel
from runner.runs.folder import FORMAT

_OF_FILES = tuple(key.name for key in fields(ReadOptions))
_OF_COLUMNS = ("text", "pair", "audio", "categorical", "numeric", "target", "extra", "id")
READING_KEYS = (*_OF_COLUMNS, *_OF_FILES, "unit", "clips", "duration", "roles", "label_separator", "drop_labels")
# These say where the training data lies, or matter in training only. The new file need not have their columns.
_OF_TRAINING = (
    *("val_path", "test_path", "hub", "hub_files", "subset", "split", "revision", "fallback", "sample"),
    *("group", "row_weight", "order_by", "class_weights", "positive", "stream", "sources", *KEYS_OF_STREAMS),
)


@dataclass(kw_only=True)
class _TextKeys(ReadOptions):
    text: ColumnNames = None
    unit: Unit | None = None


@dataclass
class LabelledFile:
    """`given` holds the `data.*` keys that the user set. Of a mixture, the first source's keys serve for the others."""

    saved: SavedModel
    path: str
    given: Mapping[str, Any]
    _renames: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for key in self.given:
            require(key in READING_KEYS, f"data.{key} does not say how to read a file. {nearest(key, READING_KEYS)}")

    def read(self, encoding: Encoding, scratch: Path) -> pa.Table:
        """Return the rows under the model's names for its columns. They may lie in `scratch`."""
        config = self.saved.config | {"cache_dir": str(scratch)}
        source = build_source(config)
        data: dict[str, Any] = dict(self.saved.config["data"])
        has_own_path = isinstance(source, Table | TextMix) and data.get("path") and hasattr(source, "text")
        first: dict[str, Any] = {} if has_own_path else next(iter((data.get("sources") or {}).values()), {})
        data |= {key: value for key, value in first.items() if key in READING_KEYS and value not in (None, [])}
        if isinstance(source, TextMix):
            return self._texts(data, encoding)
        if isinstance(source, TableMix):
            self._renames = next(iter(source.sources.values())).renames()
            kept = {key: value for key, value in data.items() if key in (*READING_KEYS, "task", "target_scale")}
            data = kept | {"_target_": f"{Table.__module__}.Table"}
        elif not isinstance(source, Table):
            raise UsageError(f"evaluate cannot read a file for {data['_target_']}, which is no subclass of Table.")
        return self._table(config, data, encoding, scratch)

    def _texts(self, data: dict[str, Any], encoding: Encoding) -> pa.Table:
        keys = build(_TextKeys, {key: data.get(key) for key in (*_OF_FILES, "text", "unit")} | dict(self.given), "data")
        reader = Reader(
            "text", "data", tuple(listed(keys.text)), keys.unit, ReadOptions.of(keys), RetryPolicy(), FORMAT
        )
        rows = survey_files(reader, find_texts(self.path, "FILE").files, encoding.columns.text[0], 0, math.inf).rows
        require(len(rows), f"{self.path} has no text to score.")
        return rows.drop_columns(SOURCE) if data.get("sources") else rows

    def _table(self, config: dict[str, Any], data: dict[str, Any], encoding: Encoding, scratch: Path) -> pa.Table:
        data = {key: value for key, value in data.items() if key not in _OF_TRAINING}
        data |= {"path": self.path, "origin": "path", "task": data.get("task") or encoding.task}
        if not Path(self.path).expanduser().is_dir():  # in a folder, the ids may match a test file to its labels
            data["id"] = None
        if data["task"] == encoding.task:  # only a task of the user's own looks at further columns
            data["extra"] = None
        dropped = [*(data.get("drop_labels") or []), *listed(self.given.get("drop_labels"))]
        data |= dict(self.given) | {"drop_labels": dropped}

        def open_with(labels: list[str] | None) -> tuple[Corpus, pa.Table]:
            return self._open(config | {"data": data | {"labels": labels}}, scratch)

        labels = list(encoding.target.labels)
        if encoding.task in ("binary", "multiclass"):
            data["task"] = "multiclass" if self._renames and data["task"] == "binary" else data["task"]
            try:
                corpus, rows = open_with(list(dict.fromkeys([*labels, *self._renames])))
            except UsageError as unknown:
                if labels != ["0", "1"]:
                    raise
                try:  # it may be a column of probabilities
                    corpus, rows = open_with(None)
                except UsageError:
                    raise unknown from None
                if not pa.types.is_floating(rows[corpus.columns.target[0]].type):
                    raise
        else:
            corpus, rows = open_with(None if encoding.task == "multilabel" else data.get("labels"))
            if corpus.from_lists and set(corpus.labels) - set(labels):
                corpus, rows = open_with(labels)  # refuses the label with its line, unless it is among those dropped
        rows = _with_models_names(rows, corpus, encoding)
        if self._renames:
            (name,) = encoding.columns.target
            renamed = pa.array([self._renames.get(cell, cell) for cell in rows[name].to_pylist()], pa.large_string())
            rows = with_column(rows, name, renamed)
        if encoding.task == "tagging":
            tags = set(rows[encoding.columns.target[0]].combine_chunks().flatten().unique().to_pylist())
            if unseen := sorted(tags - set(labels)):
                notice(f"The model lacks these tags, so their words count as mistakes: {excerpt(unseen, 200)}.")
        return rows

    def _open(self, config: dict[str, Any], scratch: Path) -> tuple[Corpus, pa.Table]:
        source: Any = build_source(config)
        source = getattr(source, "speech", None) or source
        source.only_scored = True
        with muted():
            splits = source.files(scratch)[1].keys()
        require(
            TEST in splits or splits == {TRAIN}, f"{self.path} holds several splits, and no test split. Name one file."
        )
        try:
            corpus = source.open()
        except UsageError as error:
            raise UsageError(_for_a_trained_model(str(error), self.path)) from None
        require(
            TEST in splits or not len(corpus.val) + len(corpus.test),
            f"{config['data']['_target_']} holds rows out by itself, so evaluate would not score the whole file.",
        )
        rows = corpus.test if TEST in splits else corpus.train
        require(len(rows), f"The test split in {self.path} has no labelled rows to score. Name a file that has some.")
        return corpus, rows


def _for_a_trained_model(message: str, path: str) -> str:
    """Reword the advice of a refusal, since a trained model cannot be given more labels."""
    if message.startswith("No rows are left to train on"):
        return f"{path} has no labelled rows to score."
    for for_training, instead in {
        "is not among data.labels": "is not one of the model's labels",
        ", leave such rows out": ", or leave such rows out",
        ", or add it there": "",
        ", or set data.task=regression": "",
        "Add it there, or": "Correct it, or",
    }.items():
        message = message.replace(for_training, instead)
    return message


def _with_models_names(rows: pa.Table, corpus: Corpus, encoding: Encoding) -> pa.Table:
    """Match columns by name where the file has the model's names, and else by their order in the key."""
    columns = {name: rows[name] for name in rows.column_names if name not in corpus.columns.used}
    for role in ("text", "audio", "categorical", "numeric", "target"):
        theirs, ours = getattr(corpus.columns, role), getattr(encoding.columns, role)
        if role == "target" and corpus.from_lists:  # a label that no list names is 0 in every row
            found = dict(zip(corpus.labels, theirs, strict=True))
            for label, name in zip(encoding.target.labels, ours, strict=True):
                columns[name] = rows[found[label]] if label in found else pa.repeat(0.0, len(rows))
            continue
        require(len(theirs) == len(ours), f"data.{role}: the model has {len(ours)} such columns: {list(ours)}.")
        columns |= {name: rows[own] for name, own in zip(ours, ours if {*ours} == {*theirs} else theirs, strict=True)}
    return pa.table(columns)
