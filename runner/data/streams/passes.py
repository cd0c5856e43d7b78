"""One pass over a source's training rows, from any place in it. The seed and the pass's number give its order."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.context import Context
from runner.data.corpus import SOURCE
from runner.data.files import DataFile, TableReader
from runner.data.files.formats.base import EmptyFile
from runner.data.files.transport import ReadFailure, RetryPolicy, Unreachable, Unreadable
from runner.errors import RunError, UsageError


class Row(NamedTuple):
    item: Any  # what `table` needs
    size: int  # bytes of text
    shard: int  # with `row`, the place from which the pass goes on after this row
    row: int
    blank: int = 0  # rows skipped just before this one
    held_out: int = 0


class Passes(Protocol):
    @property
    def in_memory(self) -> bool:
        """Whether the source holds all its rows, so that a `Row.item` is that row's place among them."""

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]: ...

    def table(self, items: Sequence[Any]) -> pa.Table: ...


class Streamed(Protocol):
    """What reading a stream's files asks of its source. `Streamable` in stream.py says what each does."""

    context: Context
    retries: int
    retry_wait_s: float
    shuffle_gb: float

    def open_shard(self, file: DataFile) -> TableReader: ...

    def texts(self, reader: TableReader, skip: int) -> Iterator[str]: ...

    def rows_of(self, texts: Sequence[bytes], ids: Sequence[str]) -> pa.Table: ...

    def skipped(self, empty_texts: int) -> Counter[str]: ...

    def copy_hash(self, text: bytes) -> int: ...

    def streamed_hashes(self, rows: pa.Table) -> np.ndarray: ...

    def keys_of_reading(self) -> str: ...

    def tell_once(self, message: str) -> None: ...


def row_id(source: Streamed, shard: DataFile, row: int) -> str:
    return f"{source.context.member}/{shard.name}:{row}"


def with_source(rows: pa.Table, name: str | None) -> pa.Table:
    return rows.append_column(SOURCE, pa.repeat(pa.scalar(name, pa.large_string()), len(rows)))


def text_bytes(rows: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Count each row's bytes in those of these columns that hold strings."""
    strings = [rows[name] for name in columns if rows[name].type == pa.large_string()]
    return sum((pc.binary_length(cells).to_numpy() for cells in strings), np.zeros(len(rows), np.int64))


class TablePasses:
    """Rows in memory, shuffled anew for each pass. `sizes` has the bytes of text that each counts for in a window."""

    in_memory = True

    def __init__(self, rows: pa.Table, sizes: np.ndarray) -> None:
        self._rows = rows.combine_chunks()  # `take` would join the chunks on every call
        self._sizes = sizes

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]:
        for done, place in enumerate(order.permutation(len(self._rows))[row:], row + 1):
            yield Row(place, int(self._sizes[place]), 0, done)

    def table(self, items: Sequence[Any]) -> pa.Table:
        return self._rows.take(np.array(items, dtype=np.int64))


@dataclass(frozen=True)
class FilePasses:
    """Shards, or the parts of their shuffled copy, in a new order for each pass. Each is read from start to end."""

    source: Streamed
    shards: list[DataFile]
    held_out: frozenset[int]  # the `copy_hash` of each row that is not trained on
    columns: list[str]
    shuffled: Any = None  # the shuffled copy, if there is one: its `len` parts are `read` in place of the shards

    in_memory = False

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]:
        blank = held_out = 0
        read = self._read if self.shuffled is None else self.shuffled.read
        for at, number in enumerate(order.permutation(len(self.shuffled or self.shards))[shard:].tolist(), shard):
            skip = row if at == shard else 0
            with closing(read(number, skip)) as texts:
                for done, item in enumerate(texts, skip + 1):
                    if not item[0]:
                        blank += 1
                    elif self.source.copy_hash(item[0]) in self.held_out:
                        held_out += 1
                    else:
                        yield Row(item, len(item[0]), at, done, blank, held_out)
                        blank = held_out = 0

    def _read(self, number: int, skip: int) -> Generator[tuple[bytes, str], None, None]:
        file = self.shards[number]
        try:
            with closing(Texts(self.source, file, skip)) as texts:
                for done, text in enumerate(texts, skip + 1):
                    yield text, row_id(self.source, file, done)
        except (Unreachable, Unreadable) as error:
            raise RunError(self.source.context.named(f"cannot read {file}: {error.args[1]}.")) from None

    def table(self, items: Sequence[Any]) -> pa.Table:
        return with_source(self._cells(items).select(self.columns), self.source.context.member)

    def hashes(self, items: Sequence[Any]) -> np.ndarray:
        return self.source.streamed_hashes(self._cells(items))

    def _cells(self, items: Sequence[Any]) -> pa.Table:
        return self.source.rows_of([item[0] for item in items], [item[1] for item in items])


class Texts:
    """The rows of one file after the first `skip`, each as one UTF-8 text. That is empty where a row is of no use."""

    def __init__(self, source: Streamed, file: DataFile, skip: int = 0) -> None:
        self.source, self.file = source, replace(file, retry=RetryPolicy(source.retries, source.retry_wait_s))
        self._reader: TableReader | None = None
        self._texts = self._read(skip)

    def __iter__(self) -> Iterator[bytes]:
        return self._texts

    def bytes_read(self) -> float:
        """Say how much of the stored file the rows so far stand for."""
        return self._reader.bytes_read() if self._reader else 0

    def close(self) -> None:
        self._texts.close()
        for message in self._reader.notices if self._reader else ():
            self.source.tell_once(message)

    def _read(self, skip: int) -> Generator[bytes, None, None]:
        try:
            self._reader = self.source.open_shard(self.file)
            for text in self.source.texts(self._reader, skip):
                yield b"" if text.isspace() else text.encode(errors="replace")  # JSON can spell half a character
        except EmptyFile:
            return
        except ReadFailure:
            raise
        except UsageError as error:
            raise UsageError(self.source.context.named(str(error))) from None
