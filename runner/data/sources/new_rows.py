"""Rows to predict: the input columns of any table, a chunk at a time. No row is left out, and no target is needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from runner.data.corpus import ID, Columns
from runner.data.files import DataFile, ReadOptions, Wanted, as_strings, find_files
from runner.data.sources.cells import tidy_names
from runner.data.sources.file_cells import open_reader
from runner.data.sources.new_conversations import read_prompts
from runner.data.sources.table import ColumnNames, listed
from runner.errors import require
from runner.runs.folder import FORMAT

_ROLES = ("pair", "text", "audio", "categorical", "numeric")


@dataclass(kw_only=True)
class NewRows(ReadOptions):
    """How to read the file, and its names for the columns where they are not those of the training data."""

    text: ColumnNames = None
    pair: ColumnNames = None
    audio: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    id: str | int | None = None
    clips: str | None = None  # the folder that the paths of an audio column start from

    def read(
        self, paths: Sequence[str], columns: Columns, trained_on: Mapping[str, Any], format: int = FORMAT
    ) -> Iterator[pa.Table]:
        require(self.clips is None, "data.clips cannot apply: this model takes no audio.")
        return self.read_files([file for path in paths for file in find_files(path)], columns, trained_on, format)

    def read_files(
        self, files: Sequence[DataFile], columns: Columns, trained_on: Mapping[str, Any], format: int = FORMAT
    ) -> Iterator[pa.Table]:
        """Yield the input columns and the ids. `trained_on` is the run's `data` section, and `format` is the run's."""
        if "roles" in trained_on:  # data=chat, whatever its task
            text, roles = listed(trained_on.get("text") if self.text is None else self.text), trained_on["roles"]
            yield from read_prompts(files, text, self._wanted_id(trained_on), self._options, roles)
            return
        wanted, done = self._wanted(columns, trained_on), 0
        for file in files:
            reader, id_name = open_reader(file, wanted + self._wanted_id(trained_on), self._options)
            first_row = 0
            as_numbers = [name for name in reader.classes if format == 1 and name in reader.names]  # as it was trained
            names = dict(zip(columns.inputs, map(str, reader.names), strict=False))  # the model's -> the file's
            for chunk in reader.chunks(as_numbers):
                rows = {ours: as_strings(chunk[theirs]) for ours, theirs in names.items()}
                for name in columns.categorical:
                    rows[name] = tidy_names(rows[name])
                for name in columns.numeric:
                    rows[name] = pa.array(reader.numbers(rows[name], names[name], first_row), from_pandas=True)
                rows[ID] = as_strings(chunk[id_name] if id_name else pa.array(np.arange(len(chunk)) + done))
                first_row, done = first_row + len(chunk), done + len(chunk)
                if len(chunk):
                    yield pa.table(rows)
            reader.tell_when_predicting()

    def id_name(self, file: DataFile, trained_on: Mapping[str, Any]) -> str | None:
        wanted = self._wanted_id(trained_on) or [Wanted("data.id", "id", optional=True)]
        if _reads_words(trained_on):  # the file's format is told by the column of words
            wanted.append(
                Wanted("data.text", listed(trained_on["text"] if self.text is None else self.text)[0], per_word=True)
            )
        return open_reader(file, wanted, self._options)[1]

    @property
    def _options(self) -> ReadOptions:
        return ReadOptions.of(self)

    def _wanted(self, columns: Columns, trained_on: Mapping[str, Any]) -> list[Wanted]:
        wanted = []
        for role in _ROLES:
            names = columns.text[len(columns.pair) :] if role == "text" else getattr(columns, role)
            # A file without a header had its columns named after their positions.
            saved = [
                int(name) if name.isdigit() and int(name) in listed(trained_on.get(role)) else name for name in names
            ]
            chosen = saved if getattr(self, role) is None else listed(getattr(self, role))
            require(
                len(chosen) == len(names), f"data.{role}: the model reads {len(names)} such columns: {list(names)}."
            )
            wanted += [Wanted(f"data.{role}", column, per_word=_reads_words(trained_on)) for column in chosen]
        return wanted

    def _wanted_id(self, trained_on: Mapping[str, Any]) -> list[Wanted]:
        if self.id is not None:
            return [Wanted("data.id", self.id)]
        # Kaggle calls the ids of a training file train_id, and those of its test file test_id.
        names = listed(trained_on.get("id"))
        names += [name.replace("train", "test") for name in names if isinstance(name, str) and "train" in name]
        return [Wanted("data.id", name, optional=True) for name in names]


def _reads_words(trained_on: Mapping[str, Any]) -> bool:
    return trained_on.get("task") == "tagging" or str(trained_on.get("_target_")).endswith(".TaggedSentences")
