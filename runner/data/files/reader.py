"""Reads the wanted columns of one table file, whatever its format."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from runner.data.files.columns import distinct_names, find_column
from runner.data.files.delimited import Delimited
from runner.data.files.excel import Excel
from runner.data.files.format import Format
from runner.data.files.json_rows import Json, is_json
from runner.data.files.numbers import Numbers, looks_numeric
from runner.data.files.parquet import Parquet
from runner.data.files.request import ReadOptions, Request, Wanted
from runner.data.files.smiles import Smiles, is_smiles_file
from runner.data.files.strings import as_strings
from runner.data.files.unpacking import ZIP_MAGIC, TableFile
from runner.errors import UsageError

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_NOT_TABLES = {
    rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": "a 7z, rar, zstd or tar archive. Unpack it first",
    rb"```\w*\r?\n": "in a Markdown code fence. Remove the lines with ```",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[ >]|\?xml )": "a web page or XML, perhaps a failed download",
    rb"%PDF-|SQLite format|ARROW1\0|\x80[\x02-\x05]": "a PDF, SQLite, Arrow or pickle file. Save it as CSV or Parquet",
}


class TableReader:
    """Making one reads only the file's start. `notices` and `dropped` are complete once `chunks` has ended."""

    def __init__(
        self,
        file: TableFile,
        wanted: Sequence[Wanted] | None,
        options: ReadOptions = ReadOptions(),  # noqa: B008
    ) -> None:
        self.file = file
        self._request = Request(file, wanted, options)
        self._format = _open(self._request)
        self.header = distinct_names(self._format.header)
        found: Sequence[int | None] = range(len(self.header))
        if wanted is not None:
            found = [find_column(self._request, each, self._format.header, self._format.hint) for each in wanted]
        self.names = [None if column is None else self.header[column] for column in found]
        self._columns = {self.header[column]: column for column in found if column is not None}
        self.notices = self._request.notices
        self.dropped: dict[str, int] = self._request.dropped
        semicolons = isinstance(self._format, Delimited) and self._format.separator == ";"
        self._numbers = Numbers(self._request, self.locate, comma_likely=semicolons)

    def chunks(self) -> Iterator[pa.Table]:
        """One large_string column for each distinct name found: cells as written, "" where there is none."""
        self.dropped.clear()
        for arrays in self._format.chunks(list(self._columns.values()) or [0]):
            yield pa.Table.from_arrays(arrays, list(self._columns) or [""]).select(range(len(self._columns)))

    def locate(self, row: int) -> str:
        """For messages: "reviews.csv, line 17". It reads the file again up to that row."""
        return f"{self.file}, {self._format.locate(int(row))}"

    @property
    def decimal(self) -> str | None:
        """The decimal mark that the file's numbers have shown so far."""
        return self._numbers.decimal

    def numbers(self, cells: pa.Array | pa.ChunkedArray, column: str, first_row: int = 0) -> np.ndarray:
        """float64, NaN where missing. `cells` are consecutive rows from `first_row`, so that errors name the line."""
        typed = self._columns.get(column) in self._format.typed
        cells = as_strings(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)
        return self._numbers.parse(cells, column, first_row, typed)

    def looks_numeric(self, cells: pa.Array | pa.ChunkedArray) -> bool:
        """Whether every cell that is not missing is some spelling of a number."""
        return looks_numeric(as_strings(cells))


def _open(request: Request) -> Format:
    with request.file.open() as stream:
        start = stream.read(512)
    if start.startswith(b"PAR1\x15"):
        return Parquet(request)
    if start.startswith((*ZIP_MAGIC, _OLD_EXCEL)):
        return Excel(request)
    for magic, what in _NOT_TABLES.items():
        if re.match(magic, start, re.S):
            raise UsageError(f"{request.file} is {what}.")
    if is_json(request):
        return Json(request)
    return Smiles(request) if is_smiles_file(request) else Delimited(request)
