"""Reads the wanted columns of one file, whatever its format. Every route reads its files through TableReader."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.files.columns import distinct_names, find_column
from runner.data.files.formats.arrow import Arrow
from runner.data.files.formats.base import Format
from runner.data.files.formats.conll import Conll, ConllU, RawSentences
from runner.data.files.formats.delimited import Delimited
from runner.data.files.formats.excel import Excel
from runner.data.files.formats.json_rows import Json
from runner.data.files.formats.lines import CoarseAndFine, FastText, Smiles
from runner.data.files.formats.parquet import Parquet
from runner.data.files.formats.plain_text import PlainText
from runner.data.files.numbers import Numbers, looks_numeric
from runner.data.files.open import DataFile
from runner.data.files.request import ReadOptions, Request, Unit, Wanted
from runner.data.files.strings import as_strings
from runner.errors import UsageError

# The first format that recognizes a file reads it.
BINARY_FORMATS: tuple[type[Format], ...] = (Arrow, Parquet, Excel)
WORD_FORMATS: tuple[type[Format], ...] = (ConllU, Conll, RawSentences)
FORMATS: tuple[type[Format], ...] = (*WORD_FORMATS, Json, FastText, CoarseAndFine, PlainText, Smiles, Delimited)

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
        found: Sequence[int | None] = range(len(self.header))
        if wanted is not None:
            found = [find_column(self._request, asked, self._format.header, self._format.hint) for asked in wanted]
        self.names = [None if column is None else self.header[column] for column in found]
        self._columns = {self.header[column]: column for column in found if column is not None}
        self.raw_records = self._format.raw_records
        self.classes = self._format.classes
        self.notices = self._request.notices
        self.dropped: dict[str, int] = self._request.dropped
        semicolons = isinstance(self._format, Delimited) and self._format.separator == ";"
        self._numbers = Numbers(self._request, self.locate, comma_likely=semicolons)

    def chunks(self, typed: Collection[str] = ()) -> Iterator[pa.Table]:
        """Give one large_string column for each distinct name found: cells as written, "" where there is none.

        A column of one class a row, as `classes` has it, gives the names of the classes.

        The columns named in `typed` keep their stored types and nulls instead, lists included. In JSON and workbooks
        each chunk has the type of its own values, and values of mixed types are given as text.
        """
        self.dropped.clear()
        self._format.keep_types = {self._columns[name] for name in typed}
        for arrays in self._format.chunks(list(self._columns.values()) or [0]):
            yield pa.Table.from_arrays(arrays, list(self._columns) or [""]).select(range(len(self._columns)))

    def records(self, skip: int = 0) -> Iterator[Any]:
        """Give a row at a time, after `skip` rows: its cells in the wanted order, or the string of a plain text.

        Where `raw_records` is true, cells are stored values and blank rows count, so that skipping parses nothing.
        """
        return self._format.records([self._columns[name] for name in self.names if name is not None], skip)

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
