"""Reads the files of a data set into `Cells`, under the column names of its first training file."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import ID
from runner.data.files import ReadOptions, TableReader, Wanted
from runner.data.files.formats.class_labels import Classes
from runner.data.files.locate.split_names import PATH_KEYS, TEST_LABELS
from runner.data.files.open import DataFile
from runner.data.files.strings import as_strings
from runner.data.rows.cells import Cells, Part
from runner.data.scratch import Scratch
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError, require

# Kaggle calls the one file's ids train_id, and the other's test_id.
_MAY_LACK = {TRAIN: (), VAL: ("data.row_weight",), TEST: ("data.row_weight", "data.target", "data.id")}
_ROWS_COMPARED = 20  # two files that start with this many equal rows are taken for copies


def open_reader(file: DataFile, wanted: Sequence[Wanted], options: ReadOptions) -> tuple[TableReader, str | None]:
    """Return a reader, and the file's name for its id column: the one under data.id, else one that is called `id`."""
    reader = TableReader(file, wanted, options)
    for asked, name in zip(wanted, reader.names, strict=True):
        if asked.key == "data.id" and name is not None:
            return reader, name
    for name in reader.header:
        if name.strip().lower() == "id":
            return TableReader(file, [*wanted, Wanted("data.id", name)], options), name
    return reader, None


@dataclass
class _File(Part):
    reader: TableReader
    names: dict[str, str]  # the first file's name of a column -> this file's
    split: int
    earlier: Sequence["_File"] = ()  # the split's files before this one: rows without ids are numbered across them
    labels: "_File | None" = None  # has the target columns that this file lacks, matched by id
    flags: tuple[str, Classes] | None = None  # a target of lists of classes, which becomes a column for each class
    blank: Sequence[str] = ()  # columns that this file may lack, and whose cells are then empty
    rows: int = 0
    _start: int | None = None  # a hash of the first rows
    _told: set[str] = field(default_factory=set)

    def chunks(self, typed: Sequence[str] = ()) -> Iterator[pa.Table]:
        labels = self.labels.rows_with_unique_ids(typed) if self.labels else None
        rows_before, self.rows = sum(file.rows for file in self.earlier), 0
        for chunk in self._read([*typed, self.flags[0]] if self.flags else typed):
            columns = {ours: chunk[theirs] for ours, theirs in self.names.items()}
            if not self.rows:
                self._look_for_a_copy([cells for name, cells in columns.items() if name != ID])
            columns |= {name: pa.repeat("", len(chunk)) for name in self.blank if name not in columns}
            if ID not in columns:
                columns[ID] = pa.array(np.arange(len(chunk)) + rows_before + self.rows)
            if labels is not None:
                matched = labels.take(pc.index_in(columns[ID], value_set=labels[ID]))
                columns |= {name: matched[name] for name in labels.column_names if name != ID}
            if self.flags:
                columns |= self._as_flags(columns.pop(self.flags[0]), *self.flags)
            self.rows += len(chunk)
            yield pa.table(dict(sorted(columns.items())))
        self.dropped = dict(self.reader.dropped)
        self._print_notices()

    def _look_for_a_copy(self, columns: Sequence[pa.ChunkedArray]) -> None:
        """Find the same rows under an unrelated name. Files of one format may be meant as a pool, so they stay."""
        start = (as_strings(cells[:_ROWS_COMPARED].combine_chunks()).to_pylist() for cells in columns)
        rows = tuple(zip(*start, strict=True))
        self._start = hash(rows) if len(rows) == _ROWS_COMPARED and len(set(rows)) > 1 else None
        twin = next((part.reader.file for part in self.earlier if part._start == self._start), None)
        if self._start is None or twin is None:
            return
        file, pick = self.reader.file, shlex.quote(f"data.{PATH_KEYS[self.split]}={twin}")
        same = f"{file.name} starts with the same {_ROWS_COMPARED} rows as {twin.name}"
        if os.path.splitext(file.base_name)[1].lower() != os.path.splitext(twin.base_name)[1].lower():
            raise UsageError(f"{same}, so they look like two copies of the same data. Pick one, as in {pick}")
        self.reader.notices.append(f"{same}, and both are read. If one is a copy, pick the other, as in {pick}")

    def _as_flags(self, lists: pa.ChunkedArray, column: str, classes: Classes) -> dict[str, pa.Array]:
        """Make a 0/1 column for each class. A row whose list is null, or holds a negative number, has no flags."""
        flags, missing = np.zeros((len(classes.names), len(lists)), np.int8), lists.is_null().to_numpy()
        if not missing.all():
            where = f"{self.reader.file}: column '{column}'"
            has_lists = pa.types.is_nested(lists.type) and not pa.types.is_struct(lists.type)
            require(has_lists, f"{where} does not hold lists, as it does in training. Save all splits alike.")
            rows, names = pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists)
            if pa.types.is_integer(names.type):
                names = self.reader.classes.get(self.names.get(column, column), classes).named(names, where)
            places = pc.index_in(names.cast(pa.large_string()), pa.array(classes.names, pa.large_string()))
            require(places.null_count == names.null_count, f"{where} has a class that training lacks. Remove it.")
            known = places.is_valid().to_numpy()
            flags[places.drop_null().to_numpy(), rows[known]] = 1
            missing = missing | np.isin(np.arange(len(lists)), rows[~known])
        return {name: pa.array(own, mask=missing) for name, own in zip(classes.names, flags, strict=True)}

    def _read(self, typed: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the reader's chunks, or an empty one if the file has no rows."""
        chunks = self.reader.chunks([self.names[name] for name in typed if name in self.names])
        yield next(chunks, pa.table({name: pa.array([], pa.large_string()) for name in self.names.values()}))
        yield from chunks

    def rows_with_unique_ids(self, typed: Sequence[str]) -> pa.Table:
        rows = pa.concat_tables(self.chunks(typed), promote_options="permissive").combine_chunks()
        if len(pc.unique(rows[ID])) < len(rows):
            raise UsageError(
                f"{self.reader.file} has an id twice, so it cannot be matched to the test rows. Remove the repeat."
            )
        return rows

    def holds_lists(self, column: str) -> bool | None:
        if column not in self.names:
            return self.labels.holds_lists(column) if self.labels else False
        return self.reader.holds_lists(self.names[column])

    def locate(self, row: int) -> str:
        return self.reader.locate(row)

    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        numbers = self.reader.numbers(cells, self.names.get(column, column), first_row)
        self._print_notices()
        return numbers

    def _print_notices(self) -> None:
        for message in self.reader.notices:
            if message not in self._told:
                self._told.add(message)
                notice(message)


def read_files(
    files: Mapping[int, Sequence[DataFile]],
    wanted: Sequence[Wanted],
    options: ReadOptions,
    scratch: Scratch,
    lists_as_flags: bool = False,
) -> Cells:
    """Read the files of every split.

    With `lists_as_flags`, one target column of lists of classes becomes a column of 0 and 1 for each class.
    """
    first, first_id = open_reader(files[TRAIN][0], wanted, options)
    present = [(asked, name) for asked, name in zip(wanted, first.names, strict=False) if name is not None]
    wanted, names = [asked for asked, _ in present], [name for _, name in present]
    by_key: dict[str, list[str]] = {}
    for column, name in zip(wanted, names, strict=True):
        by_key.setdefault(column.key, []).append(name)
    # A position means the first file's column: a Kaggle test file, without targets, has others in its place.
    if first.header[:1] != ["0"]:
        wanted = [replace(asked, column=name) for asked, name in zip(wanted, names, strict=True)]

    targets = by_key.get("data.target", [])
    declared = {name: first.classes[name] for name in targets if name in first.classes}
    flags = next((item for item in declared.items() if item[1].several and lists_as_flags and len(targets) == 1), None)
    if flags and (taken := sorted(set(flags[1].names) & {*names, ID} - {flags[0]})):
        raise UsageError(f"data.target: the class '{taken[0]}' has the name of a column in use. Rename the column.")

    parts: list[_File] = []
    for split in (TRAIN, VAL, TEST):
        asked = [replace(column, optional=column.optional or column.key in _MAY_LACK[split]) for column in wanted]
        for file in files.get(split, []):
            reader, id_name = open_reader(file, asked, options) if parts else (first, first_id)
            found = {ours: theirs for ours, theirs in zip(names, reader.names, strict=False) if theirs is not None}
            missing = [name for name in targets if name not in found]
            if missing and not files.get(TEST_LABELS):
                notice(
                    f"{file} has no column '{missing[0]}', so it serves `predict` only; test rows are held out instead."
                )
                continue
            if lacking := [name for name in by_key.get("data.id", []) if name not in found]:
                raise UsageError(
                    f"data.id: {file} has no column '{lacking[0]}'. Name it alike in all files, or set data.id=null."
                )
            labels = _label_file(files[TEST_LABELS][0], missing, id_name, options) if missing else None
            earlier = [part for part in parts if part.split == split]
            found |= {ID: id_name} if id_name else {}
            blank = [name for own, name in present if own.optional or own.key == "data.row_weight"]
            parts.append(_File(reader, found, split, earlier, labels, flags, blank))
    classes = {name: own.names for name, own in declared.items() if not own.several}
    if flags:
        by_key["data.target"] = list(flags[1].names)
    return Cells(parts, by_key, first_id, scratch, classes)


def _label_file(file: DataFile, targets: list[str], id_name: str | None, options: ReadOptions) -> _File:
    if id_name is None:
        raise UsageError(f"{file} is matched to the test rows by id, and they have none. Set data.id.")
    reader = TableReader(
        file, [Wanted("data.id", id_name), *(Wanted("data.target", name) for name in targets)], options
    )
    return _File(reader, dict(zip([ID, *targets], map(str, reader.names), strict=True)), TEST)
