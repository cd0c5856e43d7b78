"""Gives a file's rows as the UTF-8 texts that a stream trains on. A text is empty where its row is null or blank."""

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from runner.console import excerpt, notice
from runner.data.files import DataFile, ReadOptions, TableReader, Wanted
from runner.data.files.formats.base import EmptyFile
from runner.data.files.request import Unit
from runner.data.files.strings import as_text
from runner.data.files.transport import ReadFailure, RetryPolicy
from runner.errors import UsageError

_READING_KEY = re.compile(rf"\bdata\.(?=(unit|{'|'.join(key.name for key in fields(ReadOptions))})\b)")


@dataclass(frozen=True)
class Reader:
    """How one source's files are read."""

    source: str
    key: str  # of the source in the config, for messages
    columns: tuple[str | int, ...]  # joined by line ends; none given: `text`, or the only one
    unit: Unit | None
    options: ReadOptions
    retry: RetryPolicy
    format: int  # of the run
    said: set[str] = field(default_factory=set)  # notices, so that each pass does not repeat them

    def texts(self, file: DataFile, skip: int = 0) -> "Texts":
        return Texts(self, file, skip)

    def split_by(self, text: bytes) -> bytes:
        """Return what decides a text's split. Texts that are equal in it stay in one."""
        return text


class Texts:
    """The texts of one file, after the first `skip` rows."""

    def __init__(self, reader: Reader, file: DataFile, skip: int = 0) -> None:
        self._reader, self._skip = reader, skip
        self._file = replace(file, retry=reader.retry, bounded=reader.format > 1)
        self._table: TableReader | None = None
        self._texts = self._read()

    def __iter__(self) -> Iterator[bytes]:
        return self._texts

    def bytes_read(self) -> float:
        """Say how much of the stored file the rows so far stand for."""
        return self._table.bytes_read() if self._table else 0

    def close(self) -> None:
        self._texts.close()
        if self._table is None:
            return
        for message in self._table.notices:
            if message not in self._reader.said:
                self._reader.said.add(message)
                notice(self._in_own_keys(message))

    def _read(self) -> Generator[bytes, None, None]:
        try:
            self._table = self._open_table()
            for text in self._texts_of(self._table):
                yield b"" if text.isspace() else text.encode(errors="replace")  # JSON can spell half a character
        except EmptyFile:
            return
        except ReadFailure:
            raise
        except UsageError as error:
            raise UsageError(f"Source {self._reader.source}: {self._in_own_keys(str(error))}") from None

    def _open_table(self) -> TableReader:
        return self._open(self._reader.columns) if self._reader.columns else self._open_default_column()

    def _texts_of(self, table: TableReader) -> Iterator[str]:
        for cells in table.records(self._skip):
            yield cells if type(cells) is str else "\n".join(map(self._as_text, cells)).strip("\n")

    def _open(self, columns: Sequence[str | int], optional: bool = False) -> TableReader:
        reader = self._reader
        wanted = [Wanted(f"{reader.key}.text", column, optional) for column in columns]
        return TableReader(self._file, wanted or None, reader.options, reader.format, documents=True, unit=reader.unit)

    def _open_default_column(self) -> TableReader:
        table = self._open(["text"], optional=True)
        if self._reader.format == 1 and not table.raw_records:  # it took the first row of one column for a header
            header = self._open([]).header
            return self._open(header if len(header) == 1 else ["text"])
        if table.names != [None]:
            return table
        return self._open([0 if len(table.header) == 1 else "text"])

    def _as_text(self, cell: Any) -> str:
        if type(cell) is not str:
            if isinstance(cell, dict | list):
                raise UsageError(
                    f"{self._file}: the column holds {excerpt(cell)}, not text. Set {self._reader.key}.text."
                )
            if self._reader.format == 1 and cell is not None and cell == cell:  # it spelled 3.0 and True as Python does
                cell = str(cell)
            cell = as_text(cell)
        return cell.replace("\r\n", "\n").replace("\r", "\n")

    def _in_own_keys(self, message: str) -> str:
        return _READING_KEY.sub(f"{self._reader.key}.", message)
