"""A shard's rows as UTF-8 texts, empty where a row is null or blank. The content tells the format, not the name.

Only the mapped columns are looked at, so the others may change type or appear late.
"""

import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa

from runner.console import excerpt, notice
from runner.data.files import ReadOptions, TableReader, Wanted
from runner.data.files.decoding import utf8_blocks
from runner.data.files.request import Request
from runner.data.streams.shards import Shard
from runner.data.streams.transport import Patience
from runner.data.streams.unpacking import Blocks, Unpacked
from runner.errors import UsageError, nearest

Unit = Literal["line", "paragraph", "file"]

_LONGEST_TEXT = 100_000  # characters; plain text is cut there, so a file without line ends is never held whole
_LONGEST_RECORD = 64 << 20
_ROWS_TO_FIND_A_COLUMN = 1000
_NOT_TEXT = {
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "an archive. Unpack it first",
    rb"%PDF-": "a PDF. Save its text first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
}
_JSON_LINE = re.compile(rb'\s*\{ *("[^"\n]*" *:|\})')
_JSON_VALUE = re.compile(rb"\s*[\[{]")
_JSON_NAME = re.compile(r".*\.(nd)?jsonl?(\.(gz|bz2|xz|zst))?", re.I)
_TABLE_NAME = re.compile(r".*\.(csv|tsv|xls[xmb]?|ods)(\.(gz|bz2|xz|zst))?", re.I)


@dataclass(frozen=True)
class Reader:
    """How one source's files are read."""

    source: str
    key: str  # of the source in the config, for messages
    columns: tuple[str | int, ...]  # joined by line ends; none given: `text`, or the only one
    unit: Unit | None
    encoding: str | None
    patience: Patience
    said: set[str] = field(default_factory=set)  # notices, so that each pass does not repeat them


class Texts:
    """The rows of one shard, after the first `skip`."""

    def __init__(self, reader: Reader, shard: Shard, skip: int = 0) -> None:
        self._reader, self._shard, self._skip = reader, shard, skip
        self._file = Unpacked(Path(shard.name), shard=shard, patience=reader.patience)
        self._options = ReadOptions(encoding=reader.encoding)
        self._notices: list[str] = []
        self._texts = self._read()
        # How much of the stored file the rows so far stand for; every format reads ahead in its own way.
        self.bytes_read: Callable[[], float] = self._file.fetched

    def __iter__(self) -> Iterator[bytes]:
        return self._texts

    def close(self) -> None:
        self._texts.close()
        for message in self._notices:
            if message not in self._reader.said:
                self._reader.said.add(message)
                notice(self._in_own_keys(message))

    def _read(self) -> Generator[bytes, None, None]:
        try:
            for cells in self._rows():
                text = cells if type(cells) is str else "\n".join(map(self._as_text, cells)).strip("\n")
                yield b"" if text.isspace() else text.encode(errors="replace")  # JSON can spell half a character
        except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            damage = self._refusal(f"it is damaged or cut short ({excerpt(error)}). Get the file again.")
            raise UsageError(f"Source {self._reader.source}: {damage}") from None
        except UsageError as error:
            raise UsageError(f"Source {self._reader.source}: {self._in_own_keys(str(error))}") from None

    def _rows(self) -> Iterator[Any]:
        with self._file.open() as file:
            start = file.peek()
            if start.startswith(b"PAR1\x15"):
                yield from self._parquet(file)
                return
            if _TABLE_NAME.fullmatch(self._shard.name) and not _JSON_LINE.match(start):
                yield from self._table()
                return
            for magic, what in _NOT_TEXT.items():
                if re.match(magic, start, re.S):
                    raise self._refusal(f"it is {what}.")
            request = Request(replace(self._file, at_hand=[file]), None, self._options, self._notices)
            yield from self._decoded(Blocks(utf8_blocks(request)))

    def _decoded(self, blocks: Blocks) -> Iterator[Any]:
        def bytes_read() -> float:
            fetched = self._file.fetched()
            undecoded = len(blocks.block) if fetched != self._shard.size else 0  # the decoder is a block ahead
            return fetched * blocks.served / (blocks.taken + undecoded)

        self.bytes_read = bytes_read
        file = io.TextIOWrapper(io.BufferedReader(blocks), "utf-8")
        start, named_json = blocks.block, bool(_JSON_NAME.fullmatch(self._shard.name))
        if not start:
            return iter(())
        # By its name too, or one stray first line would have a model trained on the JSON around the texts.
        if _JSON_LINE.match(start) or (named_json and not _JSON_VALUE.match(start)):
            return self._json_lines(file)
        if named_json or self._reader.columns not in ((), ("text",), (0,)):
            return self._table()
        return itertools.islice(self._plain(file), self._skip, None)

    def _plain(self, file: IO[str]) -> Iterator[str]:
        lines, unit = iter(lambda: file.readline(_LONGEST_TEXT), ""), self._reader.unit or "line"
        if unit == "line":
            yield from (line.rstrip("\n") for line in lines)
            return
        held: list[str] = []
        size = 0
        for line in lines:
            held.append(line)
            size += len(line)
            if size >= _LONGEST_TEXT or (unit == "paragraph" and line.isspace()):
                if text := "".join(held).rstrip():
                    yield text
                held, size = [], 0
        if held:
            yield "".join(held).rstrip()

    def _json_lines(self, file: IO[str]) -> Iterator[Sequence[Any]]:
        self._refuse_unit()
        lines = enumerate(iter(lambda: file.readline(_LONGEST_RECORD), ""), 1)
        known: dict[str, None] = {}
        # The first rows settle the columns, also on a resume, when most of them are then skipped.
        first = []
        for number, line in lines:
            first.append((number, line))
            known |= dict.fromkeys(self._record(number, line))
            if number == _ROWS_TO_FIND_A_COLUMN or (known and known.keys() >= set(self._reader.columns or ["text"])):
                break
        columns = self._mapped(list(known))
        for number, line in itertools.islice(itertools.chain(first, lines), self._skip, None):
            record = self._record(number, line)
            yield [record.get(column) for column in columns]

    def _record(self, number: int, line: str) -> dict[str, Any]:
        try:
            record = {} if line.isspace() else json.loads(line.lstrip("\ufeff"), strict=False)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise self._refusal(f"line {number} is not one JSON object: {excerpt(line)}. Mend or remove that line.")
        return record

    def _parquet(self, file: IO[bytes]) -> Iterator[Sequence[Any]]:
        import pyarrow.parquet as pq

        self._refuse_unit()
        # With a buffer and no reading ahead, pages are read one by one, however large their row group is.
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns, done = self._mapped(parquet.schema_arrow.names), 0
        self.bytes_read = lambda: (self._shard.size or 0) * done / parquet.metadata.num_rows
        for group in range(parquet.num_row_groups):
            if done + (rows := parquet.metadata.row_group(group).num_rows) <= self._skip:
                done += rows
                continue
            for batch in parquet.iter_batches(256, [group], list(dict.fromkeys(columns)), use_threads=False):
                wanted = batch.slice(min(max(self._skip - done, 0), len(batch)))
                done += len(batch)
                yield from zip(*(wanted[column].to_pylist() for column in columns), strict=True)

    def _table(self) -> Iterator[Sequence[Any]]:
        self._refuse_unit()
        columns = self._reader.columns or self._mapped(TableReader(self._file, None, self._options).header)
        table = TableReader(self._file, [Wanted(f"{self._reader.key}.text", each) for each in columns], self._options)
        self._notices, done, taken = table.notices, 0, 0
        self.bytes_read = lambda: self._file.fetched() * done / taken
        for chunk in table.chunks():
            taken += len(chunk)
            for cells in zip(*(chunk[name].to_pylist() for name in table.names), strict=True):
                done += 1
                if done > self._skip:
                    yield cells

    def _mapped(self, names: Iterable[str]) -> list[str]:
        known = list(names)
        columns = self._reader.columns or (known if len(known) == 1 else ["text"])
        for column in columns:
            if column not in (known if isinstance(column, str) else range(len(known))):
                raise self._refusal(
                    f"there is no column {column!r}. {nearest(column, known)} Set {self._reader.key}.text."
                )
        return [column if isinstance(column, str) else known[column] for column in columns]

    def _as_text(self, cell: Any) -> str:
        if isinstance(cell, dict | list):
            raise self._refusal(f"the mapped column holds {excerpt(cell)}, not text. Set {self._reader.key}.text.")
        text = "" if cell is None or cell != cell else cell.decode() if isinstance(cell, bytes) else str(cell)
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _refuse_unit(self) -> None:
        if self._reader.unit:
            raise self._refusal(f"it has rows of its own, and {self._reader.key}.unit is for plain text. Remove it.")

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"{self._shard.shown}: {why}")

    def _in_own_keys(self, message: str) -> str:
        return message.replace("data.encoding", f"{self._reader.key}.encoding")
