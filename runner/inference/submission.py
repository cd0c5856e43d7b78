"""Predictions in the shape of a sample submission: its columns, its rows, and labels or probabilities as it shows."""

import contextlib
import json
import re
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from runner.console import excerpt, notice
from runner.data.files import TableReader, as_strings, find_files
from runner.errors import UsageError, require
from runner.inference.predict import OutputRows, Predictions
from runner.runs.spreadsheet import NUMBER
from runner.tasks.decisions import Decisions

CellMaker = Callable[[Sequence[Any]], Sequence[Any]]  # from what the model gave for a row, to the cells after its id
_ROWS_LOOKED_AT = 1000


class Submission:
    """The first column holds the ids. `form` is "labels" or "probabilities", or None to go by the sample's cells."""

    def __init__(self, path: str, form: str | None, top_k: int | None) -> None:
        files = find_files(path, "--submission")
        require(len(files) == 1, f"--submission {path} holds {len(files)} tables. Name one file.")
        self.file, self.form, self.top_k = files[0], form, top_k
        reader = TableReader(self.file, None)
        self.id_name, *self.columns = reader.header
        require(self.columns, f"--submission {path} has one column. It needs the ids, and then the columns to fill.")
        start = next(reader.chunks(), None)
        if start is None or not len(start):
            raise UsageError(f"--submission {path} has no rows. It needs a row for each id.")
        start = start.slice(0, _ROWS_LOOKED_AT)
        self.shown = {cell.strip() for name in self.columns for cell in as_strings(start[name]).to_pylist()} - {""}

    def filled(self, predictions: Predictions) -> OutputRows:
        """Yield the sample's rows, filled in.

        The predictions wait in a database on disk until their ids come up, so that memory stays flat.
        """
        header = list(next(predictions.rows))[1:]
        cells = self._of_labels(predictions.decisions) if predictions.decisions else self._as_they_are(header)
        with contextlib.closing(sqlite3.connect("")) as store:
            store.execute("CREATE TABLE answers (id TEXT PRIMARY KEY, cells TEXT)")
            for row_id, *values in predictions.rows:
                try:
                    store.execute("INSERT INTO answers VALUES (?, ?)", (row_id.strip(), json.dumps(cells(values))))
                except sqlite3.IntegrityError:
                    raise UsageError(
                        f"The id '{excerpt(row_id)}' was predicted twice, so it cannot be matched to {self.file}. "
                        "Keep one row for each id, or name another column with data.id."
                    ) from None
            yield [self.id_name, *self.columns]
            reader, row = TableReader(self.file, None), 0
            for chunk in reader.chunks():
                for row_id in as_strings(chunk[self.id_name]).to_pylist():
                    found = store.execute("SELECT cells FROM answers WHERE id = ?", (row_id.strip(),)).fetchone()
                    if found is None:
                        raise UsageError(
                            f"{reader.locate(row)}: no predicted row has the id '{excerpt(row_id)}'. Give the FILE "
                            "that has these rows, and name its ids with data.id."
                        )
                    row += 1
                    yield [row_id, *json.loads(found[0])]
            if (spare := store.execute("SELECT COUNT(*) FROM answers").fetchone()[0] - row) > 0:
                notice(f"Predicted rows that are left out, since {self.file} lacks their ids: {spare:,}.")

    def _as_they_are(self, header: list[str]) -> CellMaker:
        if len(header) == len(self.columns) == 1:
            return lambda values: values
        places = self._places_in(header)
        return lambda values: [values[place] for place in places]

    def _places_in(self, names: list[str]) -> list[int]:
        if unknown := [name for name in self.columns if name not in names]:
            raise UsageError(
                f"{self.file} has the column '{excerpt(unknown[0])}', and the model gives {excerpt(names, 200)}. "
                "Rename or remove that column."
            )
        return [names.index(name) for name in self.columns]

    def _of_labels(self, decisions: Decisions) -> CellMaker:
        labels = decisions.labels
        has_fractions = any(NUMBER.fullmatch(cell) and not re.fullmatch(r"-?\d+", cell) for cell in self.shown)
        if len(self.columns) > 1 or (self.columns[0] in labels and not self.shown & {*labels}):
            require(self.top_k is None, f"--top-k cannot apply: {self.file} has a column for each label. Remove it.")
            places = self._places_in(labels)
            shows_flags = bool(self.shown) and not has_fractions and (decisions.several or len(places) == 1)
            if self._gives_labels(shows_flags):
                return lambda values: _flags(self.columns, decisions.chosen(values))
            return lambda values: [values[place] for place in places]

        are_labels = self.shown <= {*labels}
        words = [cell.split() for cell in self.shown]
        if decisions.has_positive and self.top_k is None:
            is_known = are_labels or all(map(NUMBER.fullmatch, self.shown))
            require(self.form or is_known, self._not_labels(labels))
            if not self._gives_labels(are_labels or not has_fractions):
                notice(f"The probability is that of '{excerpt(labels[1])}'.")
                return lambda values: values[1:]
            if not are_labels and self.shown <= {"0", "1"}:
                notice(f"1 stands for '{excerpt(labels[1])}', and 0 for '{excerpt(labels[0])}'.")
                return lambda values: _flags(labels[1:], decisions.chosen(values))
            return decisions.chosen
        require(self.form != "probabilities", f"--probabilities cannot apply: {self.file} has one column for them all.")
        are_lists = all(word in labels for cell in words for word in cell)
        require(self.form or self.top_k or are_labels or are_lists, self._not_labels(labels))
        ranks = not decisions.several and are_lists and not are_labels
        count = self.top_k or (max(map(len, words)) if ranks and not self.form else None)
        if decisions.several or (count or 1) > 1:
            spaced = [label for label in labels if len(label.split()) > 1]
            require(not spaced, f"Labels are joined by spaces in {self.file}, and these hold one: {excerpt(spaced)}.")
        return lambda values: [" ".join(decisions.top(values, count) if count else decisions.chosen(values))]

    def _gives_labels(self, as_shown: bool) -> bool:
        if self.form is None:
            ours, other = ("labels", "probabilities") if as_shown else ("probabilities", "labels")
            notice(f"Writing {ours}, going by the cells of {self.file}. For {other}, add --{other}.")
        return as_shown if self.form is None else self.form == "labels"

    def _not_labels(self, labels: list[str]) -> str:
        return (
            f"{self.file} shows {excerpt(sorted(self.shown))}, and the model's labels are {excerpt(labels, 200)}. "
            "To write those all the same, add --labels."
        )


def _flags(labels: Sequence[str], chosen: list[str]) -> list[int]:
    return [int(label in chosen) for label in labels]
