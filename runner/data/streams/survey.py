"""One bounded read of a split at the start. It takes in the whole of a small source, and a sample of a large one."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from runner.console import notice, progress
from runner.data.cache import Cache
from runner.data.files import DataFile
from runner.data.files.in_memory import LoadedRows
from runner.data.files.transport import Unreachable, Unreadable
from runner.data.rows.cells import Part
from runner.data.streams.passes import Streamed, Texts, row_id
from runner.errors import RunError, UsageError

MOST_BYTES_HASHED = 4 << 30  # of a source; a larger one is hashed in evenly spaced blocks that add up to this
_BLOCK_BYTES = 1 << 20
_SHARDS_AT_ONCE = 4
_TURN_BYTES = 512 << 10
ROW_OVERHEAD = 64  # bytes of id and hash, so that short rows are bounded too


@dataclass
class Survey(Part):
    """The usable rows that were read, in the files' order. They are parsed and split like those of a table's file."""

    source: Streamed
    split: int
    texts: list[bytes]
    ids: list[str]
    blank: int = 0
    whole: bool = True
    share_read: float | None = 1.0  # of the bytes; unknown for a remote source that was not read whole

    def chunks(self, typed: Sequence[str] = ()) -> Iterator[pa.Table]:
        yield self.source.rows_of(self.texts, self.ids)

    def locate(self, row: int) -> str:
        return self.ids[row]

    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        raise UsageError(f"A stream holds texts, so '{column}' cannot be read as numbers. Use data=table.")


def survey_files(source: Streamed, split: int, shards: list[DataFile], size: float, least_rows: int = 0) -> Survey:
    """Read about `size` bytes of text, in turns from shards far apart, since shards are often sorted by topic."""
    stride = -(-len(shards) // _SHARDS_AT_ONCE)
    waiting = deque(sorted(range(len(shards)), key=lambda number: number % stride))
    reading: deque[tuple[int, Texts, int]] = deque()  # shard, its texts, rows done
    found: list[tuple[int, list[bytes], list[str]]] = []  # of each turn: its shard, texts and ids
    blank = rows = finished_bytes = 0
    with ExitStack() as stack:
        while (waiting or reading) and (size > 0 or rows < least_rows):
            if waiting and len(reading) < _SHARDS_AT_ONCE:
                number, done = waiting.popleft(), 0
                texts = stack.enter_context(closing(Texts(source, shards[number])))
            else:
                number, texts, done = reading.popleft()
            turn, ended = read_turn(texts, _TURN_BYTES)
            ids = [row_id(source, shards[number], row) for row, text in enumerate(turn, done + 1) if text]
            found.append((number, list(filter(None, turn)), ids))
            rows, blank = rows + len(ids), blank + len(turn) - len(ids)
            size -= sum(map(len, turn)) + ROW_OVERHEAD * len(turn)
            if ended:
                finished_bytes += shards[number].size or 0
                texts.close()
            else:
                reading.append((number, texts, done + len(turn)))
        read = finished_bytes + sum(texts.bytes_read() for _, texts, _ in reading)
    found.sort(key=lambda turn: turn[0])
    all_texts, all_ids = [text for turn in found for text in turn[1]], [name for turn in found for name in turn[2]]
    whole, total = not (waiting or reading), sum(shard.size or 0 for shard in shards)
    return Survey(source, split, all_texts, all_ids, blank, whole, 1.0 if whole else read / total if total else None)


def without_copies(source: Streamed, shards: list[DataFile]) -> list[DataFile]:
    """Leave out a local file that starts with the same rows as one of another format, as an unpacked copy does."""
    kinds = [shard.name.rpartition(".")[2] for shard in shards]
    if len(set(kinds)) == 1 or shards[0].remote or isinstance(shards[0], LoadedRows):
        return shards
    first: dict[bytes, tuple[DataFile, str]] = {}
    kept = []
    for shard, kind in zip(shards, kinds, strict=True):
        with closing(Texts(source, shard)) as texts:
            start = xxhash.xxh3_128_digest(b"\0".join(read_turn(texts, 128 << 10)[0]))
        original, its_kind = first.setdefault(start, (shard, kind))
        if its_kind == kind:
            kept.append(shard)
        else:
            notice(source.context.named(f"{shard.name} is left out, as it starts with the rows of {original.name}."))
    return kept


def read_turn(texts: Texts, size: int) -> tuple[list[bytes], bool]:
    """Return the next rows, and whether they are the shard's last."""
    turn, context = [], texts.source.context
    try:
        for text in texts:
            turn.append(text)
            size -= len(text) + ROW_OVERHEAD
            if size <= 0:
                return turn, False
    except Unreadable as error:
        raise UsageError(
            context.named(f"cannot read {texts.file}: {error.args[1]}. Check {context.key}.path.")
        ) from None
    except Unreachable as error:
        raise RunError(context.named(f"cannot read {texts.file}: {error.args[1]}.")) from None
    return turn, True


def digest_of_texts(texts: Iterable[bytes]) -> bytes:
    digest = xxhash.xxh3_128()
    for text in texts:
        digest.update(text + b"\0")
    return digest.digest()


def fingerprint(shards: Sequence[DataFile], cache: Cache) -> bytes:
    """Hash local files, so that a resume notices an edit in the part that the survey does not read.

    The hash is cached until a file is touched or moved, so most launches read nothing.
    """
    paths = list(dict.fromkeys(shard.location for shard in shards if os.path.isfile(shard.location)))
    if not paths:
        return b""
    states = [(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) for found in map(os.stat, paths)]
    sizes = [state[1] for state in states]
    stride = _BLOCK_BYTES * max(1, -(-sum(sizes) // MOST_BYTES_HASHED))

    def build(folder: Path) -> None:
        digest, done = xxhash.xxh3_128(), 0
        with progress("Hashing the files", sum(sizes)) as update:
            for path, size in zip(paths, sizes, strict=True):
                with open(path, "rb") as file:
                    for start in range(0, size, stride):
                        file.seek(start)
                        digest.update(file.read(_BLOCK_BYTES))
                        update(done + start)
                done += size
        (folder / "digest").write_bytes(digest.digest())

    return (cache.entry("streams", [paths, states, stride], build) / "digest").read_bytes()
