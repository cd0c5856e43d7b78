"""One bounded read of a split at the start. It takes in the whole of a small source, and a sample of a large one."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.console import notice
from runner.data.files import DataFile
from runner.data.files.objects import LoadedRows
from runner.data.files.transport import Unreachable, Unreadable
from runner.data.split import choose_rows
from runner.data.streams.formats import Reader, Texts
from runner.data.streams.passes import content_hash, row_id, text_table
from runner.errors import RunError, UsageError

_SHARDS_AT_ONCE = 4
_TURN_BYTES = 512 << 10
_ROW_OVERHEAD = 64  # bytes of id and hash, so that short rows are bounded too


@dataclass(frozen=True)
class Survey:
    rows: pa.Table  # text, ID, SOURCE; usable rows in the files' order
    hashes: np.ndarray  # uint64 [rows]
    blank: int = 0
    whole: bool = True
    share_read: float | None = 1.0  # of the bytes; unknown for a remote source that was not read whole

    def take(self, places: np.ndarray) -> "Survey":
        return replace(self, rows=self.rows.take(places), hashes=self.hashes[places])

    def within(self, places: np.ndarray, rows: int | None, size: float) -> np.ndarray:
        """Return those of `places` that fit both caps, at least one, picked by hash and so evenly from all over."""
        by_hash = places[np.argsort(self.hashes[places].byteswap(), kind="stable")]
        sizes = pc.binary_length(self.rows[0]).to_numpy()[by_hash]
        return np.sort(by_hash[: max(np.searchsorted(np.cumsum(sizes), size, "right"), 1)][:rows])

    def limited(self, limit: int | None) -> "Survey":
        return self if limit is None else replace(self.take(choose_rows(self.hashes, limit)), whole=True)

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for batch in self.rows.to_batches(4096):
            digest.update("".join(text + "\0" for text in batch[0].to_pylist()).encode())
        return digest.digest()


def survey_texts(reader: Reader, column: str, texts: Sequence[bytes], ids: Sequence[str], split_seed: int) -> Survey:
    hashes = np.array([content_hash(reader.split_by(text), split_seed) for text in texts], dtype=np.uint64)
    return Survey(text_table(reader.source, column, texts, ids), hashes)


def survey_files(
    reader: Reader, shards: list[DataFile], column: str, split_seed: int, size: float, least_rows: int = 0
) -> Survey:
    """Reads about `size` bytes of text, in turns from shards far apart, since shards are often sorted by topic."""
    stride = -(-len(shards) // _SHARDS_AT_ONCE)
    waiting = deque(sorted(range(len(shards)), key=lambda number: number % stride))
    reading: deque[tuple[int, Texts, int]] = deque()  # shard, its texts, rows done
    found: list[tuple[int, list[bytes], list[str]]] = []  # of each turn: its shard, texts and ids
    blank = rows = finished_bytes = 0
    with ExitStack() as stack:
        while (waiting or reading) and (size > 0 or rows < least_rows):
            if waiting and len(reading) < _SHARDS_AT_ONCE:
                number, done = waiting.popleft(), 0
                texts = stack.enter_context(closing(reader.texts(shards[number])))
            else:
                number, texts, done = reading.popleft()
            turn, ended = _read(texts, reader, shards[number], _TURN_BYTES)
            ids = [row_id(reader.source, shards[number], row) for row, text in enumerate(turn, done + 1) if text]
            found.append((number, list(filter(None, turn)), ids))
            rows, blank = rows + len(ids), blank + len(turn) - len(ids)
            size -= sum(map(len, turn)) + _ROW_OVERHEAD * len(turn)
            if ended:
                finished_bytes += shards[number].size or 0
                texts.close()
            else:
                reading.append((number, texts, done + len(turn)))
        read = finished_bytes + sum(texts.bytes_read() for _, texts, _ in reading)
    found.sort(key=lambda turn: turn[0])
    all_texts, all_ids = [text for turn in found for text in turn[1]], [name for turn in found for name in turn[2]]
    whole, total = not (waiting or reading), sum(shard.size or 0 for shard in shards)
    share_read = 1.0 if whole else read / total if total else None
    survey = survey_texts(reader, column, all_texts, all_ids, split_seed)
    return replace(survey, blank=blank, whole=whole, share_read=share_read)


def without_copies(reader: Reader, shards: list[DataFile]) -> list[DataFile]:
    """Leaves out a local file that starts with the same rows as one of another format, as an unpacked copy does."""
    kinds = [shard.name.rpartition(".")[2] for shard in shards]
    if len(set(kinds)) == 1 or shards[0].remote or isinstance(shards[0], LoadedRows):
        return shards
    first: dict[bytes, tuple[DataFile, str]] = {}
    kept = []
    for shard, kind in zip(shards, kinds, strict=True):
        with closing(reader.texts(shard)) as texts:
            start = xxhash.xxh3_128_digest(b"\0".join(_read(texts, reader, shard, 128 << 10)[0]))
        original, its_kind = first.setdefault(start, (shard, kind))
        if its_kind == kind:
            kept.append(shard)
        else:
            notice(f"Source {reader.source}: {shard.name} is left out, as it starts with the rows of {original.name}.")
    return kept


def _read(texts: Texts, reader: Reader, shard: DataFile, size: int) -> tuple[list[bytes], bool]:
    """Return the next rows, and whether they are the shard's last."""
    turn = []
    try:
        for text in texts:
            turn.append(text)
            size -= len(text) + _ROW_OVERHEAD
            if size <= 0:
                return turn, False
    except Unreadable as error:
        raise UsageError(
            f"Source {reader.source}: cannot read {shard}: {error.args[1]}. Check {reader.key}.path."
        ) from None
    except Unreachable as error:
        raise RunError(f"Source {reader.source}: cannot read {shard}: {error.args[1]}.") from None
    return turn, True
