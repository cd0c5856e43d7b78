"""Files that a saved model is given: rows to predict, and labelled rows to score. The run's parser reads them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import muted, notice
from runner.data.answers.messages import Role
from runner.data.corpus import ID, Columns, Corpus
from runner.data.encoding import Encoding
from runner.data.files import ReadOptions, TableReader, Wanted, find_files
from runner.data.files.locate.paths import find_texts
from runner.data.files.request import Unit
from runner.data.parsers.chat import Chat
from runner.data.parsers.clips import Audio, clips_at
from runner.data.parsers.table import Table
from runner.data.parsers.tagged import TaggedSentences
from runner.data.parsers.text import Text
from runner.data.seen import SPLIT, RowHashes, file_mark
from runner.data.source import ColumnNames, Label, Source, listed
from runner.data.split import TEST, TRAIN
from runner.data.streams.passes import with_source
from runner.data.streams.survey import survey_files
from runner.data.streams.tables import hashes_with_names, with_names
from runner.errors import require

# These say where the training data lies, or matter in training only. A new file need not have their columns.
_KEYS_OF_TRAINING = (
    *("val_path", "test_path", "files", "hub", "hub_files", "subset", "split", "revision", "fallback", "sample"),
    *("group", "row_weight", "order_by", "class_weights", "positive", "weight", "mix_by", "on_end", "window_scale"),
    *("stream", "eval_rows", "eval_mb", "retries", "retry_wait_s", "split_by", "hash_files", "shuffle_gb"),
    *("split_column", "exclude"),
)


@dataclass(kw_only=True)
class NewRows(ReadOptions):
    """The keys of `predict`: how to read the file, and its names for the columns where they are not the run's.

    `trained_on` is the run's `data` section.
    """

    text: ColumnNames = None
    pair: ColumnNames = None
    audio: str | int | None = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    id: str | int | None = None
    clips: str | None = None

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def read(self, paths: Sequence[str], columns: Columns, trained_on: Mapping[str, Any]) -> Iterator[pa.Table]:
        """Yield the input columns and the ids, a chunk at a time."""
        require(
            not (columns.audio and self.given() and all(map(clips_at, paths))),
            "data.* keys say how to read a table, and only clips were given. Remove them.",
        )
        return self._parser(columns, trained_on, {}).read_new(paths, columns, self._ids(trained_on))

    def test_file(
        self, source: object, columns: Columns, trained_on: Mapping[str, Any], scratch: Path
    ) -> tuple[Iterator[pa.Table], str | None] | None:
        """Return the rows of the data's own test files, with or without labels, and the name of their id column."""
        if not isinstance(source, Source) or source.sources or source.is_streamed:
            return None
        if not (files := source.locate(scratch)[1].get(TEST)):
            return None
        notice(f"Predicting {', '.join(map(str, files[:3]))}")
        parser, ids = self._parser(columns, trained_on, vars(source.read_options())), self._ids(trained_on)
        chunks = (source.for_predicting(rows, columns) for rows in parser.read_inputs(files, columns, ids))
        return chunks, parser.open_inputs(files[0], ids)[1]

    def _parser(self, columns: Columns, trained_on: Mapping[str, Any], options: Mapping[str, Any]) -> Source:
        """Return the built-in parser for the model's inputs. A user's subclass is not imported to read a file."""
        parser: Source
        options = {"class_names": trained_on.get("class_names"), **options}  # it says what the model's inputs mean
        if "roles" in trained_on:
            parser = Chat(text=trained_on.get("text"), roles=dict(trained_on["roles"] or {}))
            return replace(parser, name="chat").with_keys(**{**options, **self.given()})
        is_tagged = str(trained_on.get("_target_")).endswith(f".{TaggedSentences.__name__}")
        parser = Audio() if columns.audio else TaggedSentences() if is_tagged else Table()
        require(columns.audio or self.clips is None, "data.clips cannot apply: this model takes no audio.")
        keys = {**options, **self.given()}
        for role in Audio.input_keys:
            names = columns.text[len(columns.pair) :] if role == "text" else getattr(columns, role)
            # A file without a header had its columns named after their positions.
            by_position = [str(name) for name in listed(trained_on.get(role)) if isinstance(name, int)]
            chosen = listed(keys.pop(role, [int(name) if name in by_position else name for name in names]))
            require(
                len(chosen) == len(names), f"data.{role}: the model reads {len(names)} such columns: {list(names)}."
            )
            keys |= {role: chosen} if chosen else {}
        return parser.with_keys(**keys)

    def _ids(self, trained_on: Mapping[str, Any]) -> list[Wanted]:
        if self.id is not None:
            return [Wanted("data.id", self.id)]
        # Kaggle calls the ids of a training file train_id, and those of its test file test_id.
        names = list(listed(trained_on.get("id")))
        names += [name.replace("train", "test") for name in names if isinstance(name, str) and "train" in name]
        return [Wanted("data.id", name, optional=True) for name in names]


@dataclass(kw_only=True)
class LabelledRows(NewRows):
    """The keys of `evaluate`. Of a mixture, the first source's keys serve for those that are not given."""

    target: ColumnNames = None
    extra: ColumnNames = None
    unit: Unit | None = None
    duration: str | int | None = None
    roles: dict[str, Role] | None = None
    label_separator: str | None = None
    drop_labels: Label | list[Label] | None = None

    def read_labelled(
        self, source: object, path: str, encoding: Encoding, trained_on: Mapping[str, Any], scratch: Path
    ) -> tuple[pa.Table, RowHashes]:
        """Read a file with the run's own `source`, so that its targets mean what they meant in training.

        The rows and their hashes come under the model's names for its columns, and may lie in `scratch`.
        """
        name = trained_on.get("_target_")
        require(isinstance(source, Source), f"evaluate cannot read a file for {name}, which is no subclass of Source.")
        assert isinstance(source, Source)
        member, first = next(iter(source.members().items())) if source.sources else (None, source)
        if isinstance(first, Text):
            return self._texts(first, path, encoding.columns, is_mixed=bool(source.sources))

        renames = source.sources[member].renames() if member in source.sources else {}
        labels = list(dict.fromkeys([*encoding.target.labels, *renames]))
        context = replace(source.context, only_scored=True, trained_labels=labels)
        keys = first.defaults(_KEYS_OF_TRAINING) | {"path": path, "origin": "path", "context": context}
        # Before they are renamed, a source's classes may be more than the task allows.
        keys |= {"task": None, "labels": labels} if renames else {"task": first.task or encoding.task}
        # In a folder, the ids may match a test file to its labels. Rows without text are known again by their ids.
        if not Path(path).expanduser().is_dir() and (encoding.columns.text or not _has_ids(first, path)):
            keys["id"] = None
        if trained_on.get("task") in (None, encoding.task):  # only a task of the user's own looks at further columns
            keys["extra"] = None
        dropped = [*first.drop_labels, *listed(self.drop_labels)]
        corpus, split, files = _open_whole(
            first.with_keys(**keys | self.given() | {"drop_labels": dropped}), path, scratch
        )
        for role in (*Audio.input_keys, "target"):
            theirs, ours = getattr(corpus.columns, role), getattr(encoding.columns, role)
            require(len(theirs) == len(ours), f"data.{role}: the model has {len(ours)} such columns: {list(ours)}.")
        assert corpus.hashes is not None
        hashes = hashes_with_names(corpus.hashes, corpus.columns, encoding.columns)
        hashes = replace(hashes, table=hashes.table.filter(hashes[SPLIT] == split), streamed=files)
        return with_names(
            corpus.test if split == TEST else corpus.train, corpus.columns, encoding.columns, renames
        ), hashes

    def _texts(self, source: Text, path: str, columns: Columns, is_mixed: bool) -> tuple[pa.Table, RowHashes]:
        context = replace(source.context, member="text", key="data")
        source = source.with_keys(**self.given(), context=context)
        files = find_texts(path, "FILE").files
        survey = survey_files(source, TEST, files, math.inf)
        require(survey.texts, f"{path} has no text to score.")
        rows = source.rows_of(survey.texts, survey.ids).rename_columns([*columns.text, ID])
        hashes = source.row_hashes(rows, columns, np.ones(len(rows), bool), context.cache.scratch)
        hashes = replace(hashes, streamed=[*map(file_mark, files)])
        return rows if is_mixed else with_source(rows, context.member), hashes


def _has_ids(source: Source, path: str) -> bool:
    if not isinstance(source.id, str):
        return False
    wanted = [Wanted("data.id", source.id, optional=True)]
    return all(TableReader(file, wanted, source.read_options()).names != [None] for file in find_files(path))


def _open_whole(source: Source, path: str, scratch: Path) -> tuple[Corpus, int, list[str]]:
    """Return the corpus at `path`, the split to score, and the marks of its files. Without splits, all is TRAIN."""
    with muted():
        files = source.locate(scratch)[1]
    splits, marks = files.keys(), [file_mark(file) for file in files.get(TEST) or files[TRAIN]]
    require(TEST in splits or splits == {TRAIN}, f"{path} holds several splits, and no test split. Name one file.")
    corpus = source.open()
    if TEST in splits:
        require(len(corpus.test), f"The test split in {path} has no labelled rows to score. Name a file that has some.")
        return corpus, TEST, marks
    require(
        not len(corpus.val) + len(corpus.test),
        f"{type(source).__name__} holds rows out by itself, so evaluate would not score the whole file.",
    )
    require(len(corpus.train), f"{path} has no labelled rows to score.")
    return corpus, TRAIN, marks
