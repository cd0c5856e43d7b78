"""The cells of a data set's files as one table of strings, each row still knowing its file, line and split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import ID
from runner.data.files import ReadOptions, TableFile, TableReader, Wanted
from runner.data.files.splits import TEST_LABELS
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError

_TEST_MAY_LACK = ("data.target", "data.id")  # Kaggle calls the one file's ids train_id, and the other's test_id


def open_reader(file: TableFile, wanted: Sequence[Wanted], options: ReadOptions) -> tuple[TableReader, str | None]:
    """A reader, and the file's name for its id column: the one under data.id, else one that is called `id`."""
    reader = TableReader(file, wanted, options)
    for each, name in zip(wanted, reader.names, strict=True):
        if each.key == "data.id" and name is not None:
            return reader, name
    for name in reader.header:
        if name.strip().lower() == "id":
            return TableReader(file, [*wanted, Wanted("data.id", name)], options), name
    return reader, None


def _tell(reader: TableReader) -> None:
    while reader.notices:
        notice(reader.notices.pop(0))


def tidy_names(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Labels and categories that look the same are the same: no spaces around them, one spelling of each accent."""
    return pc.utf8_normalize(pc.utf8_trim_whitespace(cells), "NFC")


@dataclass
class _Part:
    reader: TableReader
    names: dict[str, str]  # the first file's name of a column -> this file's
    start: int
    stop: int


class Cells:
    """`table` has the wanted columns under the names that the first file gives them, and ID."""

    def __init__(self, files: dict[int, list[TableFile]], wanted: Sequence[Wanted], options: ReadOptions) -> None:
        self._wanted, self._options = wanted, options
        self._parts: list[_Part] = []
        self.dropped: Counter[str] = Counter()
        self._first, self.id_name = open_reader(files[TRAIN][0], wanted, options)
        self._names = [str(name) for name in self._first.names[: len(wanted)]]
        tables, splits = [], []
        for split in (TRAIN, VAL, TEST):
            rows_before = 0
            for file in files.get(split, []):
                table = self._read(file, split, files.get(TEST_LABELS, []), rows_before)
                if table is not None:
                    rows_before += len(table)
                    tables.append(table)
                    splits.append(np.full(len(table), split, dtype=np.int8))
        self.table = pa.concat_tables(tables)
        self.official_split = np.concatenate(splits)

    def names(self, key: str) -> tuple[str, ...]:
        """The columns that a config key named."""
        return tuple(name for each, name in zip(self._wanted, self._names, strict=True) if each.key == key)

    def locate(self, row: int) -> str:
        part = next(part for part in self._parts if row < part.stop)
        return part.reader.locate(int(row) - part.start)

    def looks_numeric(self, cells: pa.Array | pa.ChunkedArray) -> bool:
        return self._parts[0].reader.looks_numeric(cells)

    def numbers(self, column: str, cells: pa.ChunkedArray | None = None) -> np.ndarray:
        """float64, NaN where missing. Each file has its own decimal mark. `cells` stands in for the column's own."""
        cells = self.table[column] if cells is None else cells
        numbers = []
        for part in self._parts:
            numbers.append(part.reader.numbers(cells[part.start : part.stop], part.names.get(column, column)))
            _tell(part.reader)
        return np.concatenate(numbers)

    def _read(self, file: TableFile, split: int, label_files: list[TableFile], rows_before: int) -> pa.Table | None:
        # A position means the first file's column: a Kaggle test file, without targets, has others in its place.
        by_name = self._parts and self._parts[0].reader.header[:1] != ["0"]
        wanted = [
            replace(
                each, column=name if by_name else each.column, optional=split == TEST and each.key in _TEST_MAY_LACK
            )
            for each, name in zip(self._wanted, self._names, strict=True)
        ]
        reader, id_name = open_reader(file, wanted, self._options) if self._parts else (self._first, self.id_name)
        names = {ours: theirs for ours, theirs in zip(self._names, reader.names, strict=False) if theirs is not None}
        missing = [name for name in self.names("data.target") if name not in names]
        if missing and not label_files:
            notice(f"{file} has no column '{missing[0]}', so it serves `predict` only; test rows are held out instead.")
            return None
        for name in set(self.names("data.id")) - set(names):
            raise UsageError(
                f"data.id: {file} has no column '{name}'. Name it alike in all files, or set data.id=null."
            )
        read = self._whole(reader)
        columns = {ours: read[theirs] for ours, theirs in names.items()}
        numbered = pa.array(np.arange(len(read)) + rows_before).cast(pa.large_string())
        columns[ID] = read[id_name] if id_name else numbered
        if missing:
            columns |= self._labels_by_id(label_files[0], missing, columns[ID], id_name)
        start = self._parts[-1].stop if self._parts else 0
        self._parts.append(_Part(reader, names, start, start + len(read)))
        self.dropped.update(reader.dropped)
        return pa.table({name: columns[name] for name in [*self._names, ID]})

    def _labels_by_id(
        self, file: TableFile, targets: list[str], ids: pa.ChunkedArray, id_name: str | None
    ) -> dict[str, pa.ChunkedArray]:
        if id_name is None:
            raise UsageError(f"{file} is matched to the test rows by id, and they have none. Set data.id.")
        wanted = [Wanted("data.id", id_name), *(Wanted("data.target", name) for name in targets)]
        reader = TableReader(file, wanted, self._options)
        labels = self._whole(reader)
        label_ids = labels[reader.names[0]].combine_chunks()
        if len(pc.unique(label_ids)) < len(label_ids):
            raise UsageError(f"{file} has an id twice, so it cannot be matched to the test rows. Keep one row an id.")
        places = pc.index_in(ids, value_set=label_ids)
        return {
            ours: pc.fill_null(labels[theirs].take(places), "")
            for ours, theirs in zip(targets, reader.names[1:], strict=True)
        }

    @staticmethod
    def _whole(reader: TableReader) -> pa.Table:
        chunks = list(reader.chunks())
        _tell(reader)
        empty = {name: pa.array([], pa.large_string()) for name in reader.names if name is not None}
        return pa.concat_tables(chunks) if chunks else pa.table(empty)
