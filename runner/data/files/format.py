"""What a file format gives the reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa

from runner.data.files import limits
from runner.data.files.layout import Layout, Row, is_blank
from runner.data.files.request import Request
from runner.errors import UsageError

CHUNK_ROWS = 65_536
CHUNK_BYTES = 16 * limits.MB


class Format(ABC):
    header: list[str]
    hint = ""  # added to the message for a missing column

    def __init__(self, request: Request) -> None:
        self.request = request
        self.typed: set[int] = set()  # columns that hold real floats, whose point is a decimal point

    @abstractmethod
    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        """The cells at these positions of the header, as large_string columns."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a row is in the file: "line 17"."""

    def check_width(self, width: int) -> None:
        if width > limits.COLUMNS:
            raise UsageError(f"{self.request.file} has {width:,} columns, and the limit is {limits.COLUMNS:,}.")

    def empty(self) -> UsageError:
        skipped = self.request.options.skip_lines
        return UsageError(f"{self.request.file} is empty{f' after data.skip_lines={skipped}' if skipped else ''}.")


class RowFormat(Format):
    """A format that is parsed a row at a time."""

    unit = "line"

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Each row that is not blank, with only the cells at these positions."""

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        batch, size = [], 0
        for _, cells in self.rows(columns):
            batch.append(cells)
            size += sum(map(len, cells)) + 50 * len(cells)
            if len(batch) >= CHUNK_ROWS or size >= CHUNK_BYTES:
                yield self.transposed(batch)
                batch, size = [], 0
        if batch:
            yield self.transposed(batch)

    def transposed(self, rows: list[list[str]]) -> list[pa.Array]:
        try:
            return [pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)]
        except UnicodeEncodeError:  # JSON can spell half an emoji, and cut-off tweets often do
            self.request.note("halves of characters (lone surrogates) are read as U+FFFD.")
            whole = [
                [cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for cell in row] for row in rows
            ]
            return self.transposed(whole)

    def locate(self, row: int) -> str:
        dropped = self.request.dropped
        self.request.dropped = dropped.copy()  # this second pass must not count rows again
        try:
            found = next(islice(self.rows([]), row, None), None)
        finally:
            self.request.dropped = dropped
        return f"{self.unit} {found[0]}" if found else f"row {row + 1}"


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
        """Without blank rows, the header again (files joined end to end) and, if these rows end the file, totals."""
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
