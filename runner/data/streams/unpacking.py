"""A shard in the shape that the table reader expects, so that its rules for encodings and dialects hold here too."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow as pa

from runner.data.files import TableFile
from runner.data.streams.shards import Shard
from runner.data.streams.transport import Patience, ShardFile

_BUFFER = 64 << 10
_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}


@dataclass(frozen=True, kw_only=True)
class Unpacked(TableFile):
    shard: Shard
    patience: Patience
    at_hand: list[Any] = field(default_factory=list, compare=False)  # an unread stream: saves a request
    opened: list[ShardFile] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        return self.shard.shown

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[Any]:
        if self.at_hand:
            yield self.at_hand.pop()
            return
        with ShardFile(self.shard, self.patience) as raw:
            self.opened[:] = [raw]
            file: Any = io.BufferedReader(raw, _BUFFER)
            for magic, decompress in _COMPRESSED.items():
                if re.match(magic, file.peek()):
                    file = io.BufferedReader(decompress(file), _BUFFER)
            yield file

    def fetched(self) -> int:
        """Bytes of the file as stored, since it was last opened."""
        return self.opened[0].tell()


class Blocks(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self.block = next(self._blocks, b"")
        self._rest: IO[bytes] = io.BytesIO(self.block)
        self.served, self.taken = 0, len(self.block)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.served == self.taken:
            self.block = next(self._blocks, b"")
            self._rest, self.taken = io.BytesIO(self.block), self.taken + len(self.block)
        data = self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self.served += len(data)
        return len(data)
