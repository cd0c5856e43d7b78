"""Reads the wanted columns of one file, whatever its format. Every route reads its files through TableReader."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.files.columns import distinct_names, find_column
from runner.data.files.formats.arrow import Arrow
from runner.data.files.formats.base import Format, typed_array
from runner.data.files.formats.conll import Conll, ConllU, RawSentences
from runner.data.files.formats.delimited import Delimited
from runner.data.files.formats.excel import Excel
from runner.data.files.formats.json_rows import Json
from runner.data.files.formats.lines import CoarseAndFine, FastText, Smiles
from runner.data.files.formats.parallel import Parallel
from runner.data.files.formats.parquet import Parquet
from runner.data.files.formats.plain_text import PlainText
from runner.data.files.nested import paths_in, value_at
from runner.data.files.numbers import Numbers, looks_numeric
from runner.data.files.open import DataFile
from runner.data.files.request import ReadOptions, Request, Unit, Wanted
from runner.data.files.strings import as_strings, as_text, parsed, without_surrogates
from runner.errors import UsageError, nearest

# The first format that recognizes a file reads it.
BINARY_FORMATS: tuple[type[Format], ...] = (Arrow, Parquet, Excel)
WORD_FORMATS: tuple[type[Format], ...] = (ConllU, Conll, RawSentences)
FORMATS: tuple[type[Format], ...] = (
    Parallel,
    *WORD_FORMATS,
    Json,
    FastText,
    CoarseAndFine,
    PlainText,
    Smiles,
    Delimited,
)

_ROWS_SEARCHED = 100_000  # for a key within a column
_NOT_DATA = {
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "a 7z, rar or tar archive. Unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
    rb"%PDF-|SQLite format 3\0|\x80[\x02-\x05]": "a PDF, SQLite or pickle file. Save it as CSV",
}
_NOT_TABLES = {
    rb"```\w*\r?\n": "in a Markdown code fence. Remove the lines with ```",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[ >]|\?xml )": "a web page or XML, perhaps a failed download",
}


class TableReader:
    """Making one reads only the file's start. `notices` and `dropped` are complete once `chunks` has ended.

    With `documents`, a file that is not clearly a table is plain text, with a row a `unit`.
    """

    def __init__(
        self,
        file: DataFile,
        wanted: Sequence[Wanted] | None,
        options: ReadOptions = ReadOptions(),  # noqa: B008
        *,
        documents: bool = False,
        unit: Unit | None = None,
    ) -> None:
        self.file = file
        self._request = Request(file, wanted, options, documents, unit)
        self._format = _open(self._request)
        self.header = distinct_names(self._format.header)
        self._columns: dict[str, int] = {} if wanted is not None else {name: n for n, name in enumerate(self.header)}
        self._keys: dict[str, list[str]] = {}  # of a name such as a.b: those within its column
        self._inner_lists: set[str] = set()  # such names under which a list or an object has been found
        self.names: list[str | None] = [*self.header] if wanted is None else [self._find(asked) for asked in wanted]
        self.raw_records = self._format.raw_records
        self.classes = self._format.classes
        self.pads_objects = isinstance(self._format, Arrow | Parquet)  # each has all keys of its column, some as null
        self.notices = self._request.notices
        self.dropped: dict[str, int] = self._request.dropped
        semicolons = isinstance(self._format, Delimited) and self._format.separator == ";"
        self._numbers = Numbers(self._request, self.locate, comma_likely=semicolons)

    def _find(self, wanted: Wanted) -> str | None:
        """Note where a wanted column is, and return this file's name for it."""
        header, (outer, *keys) = self._format.header, str(wanted.column).split(".")
        if keys and find_column(self._request, replace(wanted, optional=True), header) is None:
            column = find_column(self._request, Wanted(wanted.key, outer, optional=True), header)
            if column is not None:
                return self._find_within(wanted, column, keys)
        if (column := find_column(self._request, wanted, header, self._format.hint)) is not None:
            self._columns[self.header[column]] = column
        return None if column is None else self.header[column]

    def _find_within(self, wanted: Wanted, column: int, keys: list[str]) -> str | None:
        name, known = ".".join([self.header[column], *keys]), dict[str, None]()
        for (cell,) in islice(self._format.records([column], 0), _ROWS_SEARCHED):
            if value_at(cell, keys) not in (None, []):
                self._columns[name], self._keys[name] = column, keys
                return name
            known = known or dict.fromkeys(paths_in(parsed(cell), self.header[column]))
        if wanted.optional:
            return None
        raise UsageError(f"{wanted.key}: {self.file} has nothing under '{name}'. {nearest(name, known or self.header)}")

    def holds_lists(self, name: str) -> bool | None:
        """Tell whether the rows so far had lists or objects in a column. It is None for a file of texts alone."""
        if name in self._keys:
            return name in self._inner_lists
        return self._columns[name] in self._format.nested if self._format.has_types else None

    def _within(self, name: str, cells: pa.Array | pa.ChunkedArray, typed: bool) -> pa.Array:
        values = [value_at(cell, self._keys[name]) for cell in cells.to_pylist()]
        if any(isinstance(value, list | dict) for value in values):
            self._inner_lists.add(name)
        array = typed_array(values) if typed else None
        return pa.array(map(without_surrogates, map(as_text, values)), pa.large_string()) if array is None else array

    def with_columns(self, key: str, columns: Sequence[str | int]) -> "TableReader":
        """Return a reader of the same rows with these columns too. Their `names` come last."""
        request = self._request
        return TableReader(
            self.file, [*(request.wanted or ()), *(Wanted(key, name) for name in columns)], request.options
        )

    def chunks(self, typed: Collection[str] = ()) -> Iterator[pa.Table]:
        """Give one large_string column for each distinct name found: cells as written, "" where there is none.

        A column of one class a row, as `classes` has it, gives the names of the classes.

        The columns named in `typed` keep their stored types and nulls instead, lists included. In JSON and workbooks
        each chunk has the type of its own values, and values of mixed types are given as text.
        """
        self.dropped.clear()
        self._format.keep_types = {self._columns[name] for name in typed if name not in self._keys}
        columns = list(dict.fromkeys(self._columns.values())) or [0]
        for arrays in self._format.chunks(columns):
            own = {name: arrays[columns.index(column)] for name, column in self._columns.items()}
            own |= {name: self._within(name, own[name], name in typed) for name in self._keys}
            yield pa.table(own or {"": arrays[0]}).select(range(len(own)))

    def records(self, skip: int = 0) -> Iterator[Any]:
        """Give a row at a time, after `skip` rows: its cells in the wanted order, or the string of a plain text.

        Where `raw_records` is true, cells are stored values and blank rows count, so that skipping parses nothing.
        """
        names = [name for name in self.names if name is not None]
        records = self._format.records([self._columns[name] for name in names], skip)
        if not self._keys:
            return records
        return (
            [value_at(cell, self._keys.get(name, ())) for name, cell in zip(names, own, strict=True)] for own in records
        )

    def tell_when_predicting(self) -> None:
        """Print the notices, and how many rows get no prediction."""
        for message in self.notices + [f"Not predicted: {n} ({why})" for why, n in self.dropped.items() if n]:
            notice(message)

    def bytes_read(self) -> float:
        """Say how much of the stored file the records so far stand for."""
        return self._format.bytes_read()

    def locate(self, row: int) -> str:
        """Name a row in a message, as in "reviews.csv, line 17". This reads the file again up to that row."""
        return f"{self.file}, {self._format.locate(int(row))}"

    @property
    def decimal(self) -> str | None:
        """The decimal mark that the file's numbers have shown so far."""
        return self._numbers.decimal

    def numbers(self, cells: pa.Array | pa.ChunkedArray, column: str, first_row: int = 0) -> np.ndarray:
        """Parse cells as float64, with NaN where one is missing.

        They are consecutive rows from `first_row`, so that an error can name the line.
        """
        typed = self._columns.get(column) in self._format.typed
        cells = as_strings(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)
        return self._numbers.parse(cells, column, first_row, typed)

    def looks_numeric(self, cells: pa.Array | pa.ChunkedArray) -> bool:
        """Tell whether every cell that is not missing is some spelling of a number."""
        return looks_numeric(as_strings(cells))


def _open(request: Request) -> Format:
    for binary in BINARY_FORMATS:
        if binary.recognizes(request):
            return binary(request)
    _refuse(request, _NOT_DATA)
    if PlainText.is_demanded(request):
        return PlainText(request)
    chosen = next(candidate for candidate in FORMATS if candidate.recognizes(request))
    if chosen is not PlainText:
        _refuse(request, _NOT_TABLES)
    return chosen(request)


def _refuse(request: Request, signs: dict[bytes, str]) -> None:
    for magic, what in signs.items():
        if re.match(magic, request.start[:512], re.S):
            raise UsageError(f"{request.file} is {what}.")
