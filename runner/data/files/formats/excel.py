"""Excel and OpenDocument workbooks. A sheet loads whole."""

import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

from runner.data.files import limits
from runner.data.files.columns import count_found, fold
from runner.data.files.formats.base import GridFormat
from runner.data.files.formats.error_cells import column_number, error_cells
from runner.data.files.formats.layout import HEAD_ROWS, Layout, Row, find_layout, is_blank
from runner.data.files.open import ZIP_MAGIC
from runner.data.files.request import Request
from runner.data.files.strings import as_text
from runner.errors import UsageError, nearest

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_ZIP_OR_DAMAGED = "If it is an archive, unpack it first; otherwise save it again."
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')


class Excel(GridFormat):
    @classmethod
    def recognizes(cls, request: Request) -> bool:
        return request.start.startswith((*ZIP_MAGIC, _OLD_EXCEL))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("a workbook", "header", "sheet", "skip_lines")
        with request.open(seekable=True) as stream:
            self._check_size(stream)
            stream.seek(0)
            try:
                with CalamineWorkbook.from_filelike(stream) as book:
                    layout = self._choose_sheet(book)
                    if not request.options.lenient:
                        self._show_errors(stream, book.sheet_names.index(self._sheet))
            except PasswordError:
                raise UsageError(f"{request.file} is protected by a password. Save a copy without one.") from None
            except CalamineError as error:
                raise UsageError(f"{request.file} is not a readable workbook ({error}). {_ZIP_OR_DAMAGED}") from None
        self.unit = f"sheet '{self._sheet}', row"
        self.adopt(layout)
        self._start = layout.first[0] + (layout.header is not None)

    def _check_size(self, stream: IO[bytes]) -> None:
        """Refuse a workbook that is too large.

        Calamine allocates the whole rectangle around a sheet's cells, and aborts the process if it cannot.
        """
        file = self.request.file
        if not zipfile.is_zipfile(stream):
            return
        with zipfile.ZipFile(stream) as archive:
            size = sum(info.file_size for info in archive.infolist())
            file.check_unpacked(size)
            if size > limits.WHOLE_BYTES:
                raise UsageError(f"{file} unpacks to over {limits.WHOLE_BYTES // limits.MB} MB. Save it as CSV.")
            for name in archive.namelist():
                if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                    with archive.open(name) as sheet:
                        height, width = _extent(sheet)
                    if height * width > limits.SHEET_CELLS:
                        raise UsageError(
                            f"{file} has a sheet of {height:,} rows by {width:,} columns, and the limit is "
                            f"{limits.SHEET_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
                        )

    def _choose_sheet(self, book: CalamineWorkbook) -> Layout:
        """Pick the first visible sheet with the most of the wanted columns."""
        names, sheets = self.request.names(required=True), self._candidates(book)
        columns = self.request.columns(required=True)
        best: tuple[int, str, list[list[Any]], Layout] | None = None
        for sheet in sheets:
            self._values: list[list[Any]] = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
            rows = (row for row in self._grid(1 + (self.request.options.skip_lines or 0)) if not is_blank(row[1]))
            if head := list(islice(rows, HEAD_ROWS)):
                layout = find_layout(self.request, head)
                width = len(layout.columns())
                found = count_found(names, layout.first[1]) + sum(column in range(width) for column in columns)
                score = 2 * found + (len(head) > 1)
                if best is None or score > best[0]:
                    best = score, sheet, self._values, layout
                if score > 2 * len(columns):
                    break
        if best is None:
            raise self.empty()
        _, self._sheet, self._values, layout = best
        if len(sheets) > 1:
            self.request.note(f"reading sheet '{self._sheet}' of {', '.join(sheets)}. data.sheet picks another.")
        return layout

    def _show_errors(self, stream: IO[bytes], sheet: int) -> None:
        """Give a cell such as #DIV/0! the text that it has in a CSV file. Calamine may even leave out its row."""
        values, width = self._values, len(self._values[0])
        try:
            for row, column, text in error_cells(stream, sheet):
                if column < width and row * width < limits.SHEET_CELLS:
                    values += [[""] * width for _ in range(row + 1 - len(values))]
                    values[row][column] = text
        except (LookupError, ValueError, RuntimeError, struct.error, ParseError) as error:
            raise CalamineError(str(error)) from None

    def _candidates(self, book: CalamineWorkbook) -> list[str]:
        given, names = self.request.options.sheet, book.sheet_names
        if given is None:
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        if isinstance(given, int) and 0 <= given < len(names):
            return [names[given]]
        found = [name for name in names if name == given] or [name for name in names if fold(name) == fold(str(given))]
        if not found:
            raise UsageError(f"data.sheet: {self.request.file} has no sheet {given!r}. {nearest(given, names)}")
        return found[:1]

    def _grid(self, start: int) -> Iterator[Row]:
        for number, values in enumerate(islice(self._values, start - 1, None), start):
            yield number, [as_text(value) for value in values]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        places = [self.places[column] for column in columns]
        for column, place in zip(columns, places, strict=True):
            if any(isinstance(values[place], float) and not values[place].is_integer() for values in self._values):
                self.typed.add(column)
        for number, cells in self.data_rows(self._grid(self._start)):
            row: list[Any] = list(cells)
            for column in self.keep_types:
                value = self._values[number - 1][self.places[column]]
                row[self.places[column]] = None if value == "" else value
            yield number, [row[place] for place in places]


def _extent(sheet: IO[bytes]) -> tuple[int, int]:
    """Count the rows and columns up to the last filled cell.

    The extent that a sheet states is only a bound, since it counts formatted cells too.
    """
    block = sheet.read(limits.MB)
    stated = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d+)"', block[:4096])
    if stated and int(stated[2]) * column_number(stated[1]) <= limits.SHEET_CELLS:
        return int(stated[2]), column_number(stated[1])
    height = width = 0
    while block:
        if cells := _FILLED_CELL.findall(block):
            height = max(height, int(cells[-1][1]))
            width = max(width, *map(column_number, {letters for letters, _ in cells}))
        more = sheet.read(limits.MB)
        block = more and block[-200:] + more
    return height, width
