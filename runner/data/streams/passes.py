"""One pass over a source's training rows, from any place in it. The seed and the pass's number give its order."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.data.corpus import ID, SOURCE
from runner.data.files import DataFile
from runner.data.files.transport import Unreachable, Unreadable
from runner.data.streams.formats import Reader
from runner.errors import RunError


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


def content_hash(text: bytes, split_seed: int) -> int:
    return xxhash.xxh3_64_intdigest(text.strip(), split_seed)


def text_table(source: str, column: str, texts: Sequence[bytes], ids: Sequence[str]) -> pa.Table:
    cells = {column: texts, ID: ids, SOURCE: [source] * len(ids)}
    return pa.table({name: pa.array(values, pa.large_string()) for name, values in cells.items()})


def row_id(source: str, shard: DataFile, row: int) -> str:
    return f"{source}/{shard.name}:{row}"


class TablePasses:
    """Rows in memory, shuffled anew for each pass."""

    in_memory = True

    def __init__(self, rows: pa.Table, text: Sequence[str]) -> None:
        self._rows = rows.combine_chunks()  # `take` would join the chunks on every call
        self._sizes = sum((pc.binary_length(rows[name]).to_numpy() for name in text), np.zeros(len(rows), np.int64))

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]:
        for done, place in enumerate(order.permutation(len(self._rows))[row:], row + 1):
            yield Row(place, int(self._sizes[place]), 0, done)

    def table(self, items: Sequence[Any]) -> pa.Table:
        return self._rows.take(np.array(items, dtype=np.int64))


@dataclass(frozen=True)
class FilePasses:
    """Shards in a new order for each pass, each read from its start to its end."""

    reader: Reader
    shards: list[DataFile]
    column: str
    held_out: frozenset[int]  # content hashes
    split_seed: int

    in_memory = False

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]:
        blank = held_out = 0
        for at, number in enumerate(order.permutation(len(self.shards))[shard:].tolist(), shard):
            file, skip = self.shards[number], row if at == shard else 0
            try:
                with closing(self.reader.texts(file, skip)) as texts:
                    for done, text in enumerate(texts, skip + 1):
                        if not text:
                            blank += 1
                        elif content_hash(self.reader.split_by(text), self.split_seed) in self.held_out:
                            held_out += 1
                        else:
                            yield Row(
                                (text, row_id(self.reader.source, file, done)), len(text), at, done, blank, held_out
                            )
                            blank = held_out = 0
            except (Unreachable, Unreadable) as error:
                raise RunError(f"Source {self.reader.source}: cannot read {file}: {error.args[1]}.") from None

    def table(self, items: Sequence[Any]) -> pa.Table:
        return text_table(self.reader.source, self.column, [item[0] for item in items], [item[1] for item in items])
