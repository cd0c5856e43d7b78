"""What a file format gives the reader.

To add a format, subclass RowFormat, write `recognizes`, `rows` and an `__init__` that sets `header`, and list the class
in reader.FORMATS. Every route then reads it.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from runner.data.files import limits
from runner.data.files.formats.blocks import DecodedFile
from runner.data.files.formats.class_labels import Classes
from runner.data.files.formats.layout import Layout, Row, is_blank
from runner.data.files.request import Request
from runner.data.files.strings import as_text, without_surrogates
from runner.errors import UsageError

CHUNK_ROWS = 65_536
CHUNK_BYTES = 16 * limits.MB


class EmptyFile(UsageError):
    """A table refuses an empty file, and a stream passes over it."""


class Format(ABC):
    header: list[str]
    hint = ""  # added to the message for a missing column
    has_types = False  # whether a list or an object can be told from a text that spells one
    raw_records = False  # whether `records` gives stored values and counts blank rows

    @classmethod
    @abstractmethod
    def recognizes(cls, request: Request) -> bool:
        """Say whether the file, by its start, is of this format."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.typed: set[int] = set()  # columns that hold real floats, whose point is a decimal point
        self.nested: set[int] = set()  # columns in which a list or an object has been found
        self.classes: dict[str, Classes] = {}  # by column, where the file says what its numbers stand for
        self.keep_types: set[int] = set()  # columns that `chunks` gives as they are stored, not as text
        self.bytes_read: Callable[[], float] = lambda: 0  # how much of the stored file the records so far stand for

    @abstractmethod
    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        """Give the cells at these positions of the header, as large_string columns."""

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        """Give one row's cells at a time, after `skip` rows. A format that can skip without parsing overrides this."""
        done = taken = 0
        self.bytes_read = lambda: self.request.stored.position * done / taken
        for arrays in self.chunks(columns):
            taken += len(arrays[0])
            if taken <= skip:
                done = taken
                continue
            for cells in zip(*(array.to_pylist() for array in arrays), strict=True):
                done += 1
                if done > skip:
                    yield cells

    def lines(self, longest: int) -> Iterator[str]:
        """Give the text's lines with their ends, cut after `longest` characters, and keep `bytes_read` true."""
        decoded = DecodedFile(self.request)
        self.bytes_read = decoded.bytes_read
        file = io.TextIOWrapper(io.BufferedReader(decoded), "utf-8")
        return iter(lambda: file.readline(longest), "")

    @abstractmethod
    def locate(self, row: int) -> str:
        """Say where a row is in the file: "line 17"."""

    def check_width(self, width: int) -> None:
        if width > limits.COLUMNS:
            raise UsageError(f"{self.request.file} has {width:,} columns, and the limit is {limits.COLUMNS:,}.")

    def empty(self) -> UsageError:
        skipped = self.request.options.skip_lines
        return EmptyFile(f"{self.request.file} is empty{f' after data.skip_lines={skipped}' if skipped else ''}.")


class RowFormat(Format):
    """A format that is parsed a row at a time."""

    unit = "line"

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Give each row that is not blank, with only the cells at these positions."""

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        batch, size = [], 0
        for _, cells in self.rows(columns):
            batch.append(cells)
            size += sum(map(len, map(str, cells) if self.keep_types else cells)) + 50 * len(cells)
            if len(batch) >= CHUNK_ROWS or size >= CHUNK_BYTES:
                yield self._arrays(batch, columns)
                batch, size = [], 0
        if batch:
            yield self._arrays(batch, columns)

    def _arrays(self, rows: list[list[Any]], columns: Sequence[int]) -> list[pa.Array]:
        if not self.keep_types:
            return self.transposed(rows)
        arrays = []
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
            array = typed_array(cells) if column in self.keep_types else None
            arrays += self.transposed([[as_text(cell)] for cell in cells]) if array is None else [array]
        return arrays

    def transposed(self, rows: list[list[str]]) -> list[pa.Array]:
        try:
            return [pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)]
        except UnicodeEncodeError:
            self.request.note("halves of characters (lone surrogates) are read as U+FFFD.")
            return self.transposed([list(map(without_surrogates, row)) for row in rows])

    def locate(self, row: int) -> str:
        dropped = self.request.dropped
        self.request.dropped = dropped.copy()  # this second pass must not count rows again
        try:
            found = next(islice(self.rows([]), row, None), None)
        finally:
            self.request.dropped = dropped
        return f"{self.unit} {found[0]}" if found else f"row {row + 1}"


def typed_array(cells: Sequence[Any]) -> pa.Array | None:
    """Give None for text, and for values that have no one type."""
    try:
        array = pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        return None
    return None if pa.types.is_string(array.type) else array


class GridFormat(RowFormat):
    """Rows of cells, below an optional title and header."""

    def adopt(self, layout: Layout) -> None:
        self.check_width(len(layout.first[1]))
        self.layout, columns = layout, layout.columns()
        self.places, self.header = list(columns), list(columns.values())
        self.header_cells = layout.header[1] if layout.header and len(columns) > 1 else None
        self.hint = f"The header is taken from {self.unit} {layout.first[0]}; see data.skip_lines and data.header."
        if layout.header is None:
            self.hint = "The file is read as having no header (data.header), so its columns go by position."
        layout.report(self.request, self.unit)

    def data_rows(self, rows: Iterable[Row], final: bool = True) -> Iterator[Row]:
        """Leave out blank rows, repeats of the header and, if these rows end the file, a row of totals."""
        header, filled = self.header_cells, (row for row in rows if not is_blank(row[1]))
        following = next(filled, None)
        while row := following:
            following, cells = next(filled, None), row[1]
            if header and cells[1:] == header[1:] and cells[0].removeprefix("\ufeff") == header[0]:
                self.request.dropped["repeated_header"] += 1
            elif final and following is None and self.layout.is_totals(row):
                self.request.dropped["totals_row"] += 1
                self.request.note(f"{self.unit} {row[0]} holds totals, and is left out.")
            else:
                yield row
