"""A copy of a large source's texts in the cache, which is read in parts that each sample the whole source evenly.

One read from start to end makes it, so it serves every format, packed or not.
"""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.console import notice, progress
from runner.data.files import DataFile
from runner.data.files.in_memory import LoadedRows
from runner.data.files.locate.split_names import SPLIT_NAMES
from runner.data.rows.parsed import code_version
from runner.data.streams.passes import Streamed, Texts, row_id
from runner.data.streams.survey import ROW_OVERHEAD, Survey, digest_of_texts, fingerprint, read_turn

PART_BYTES = 256 << 10  # a window then holds 16 parts
_TURN_BYTES = 4 << 20


@dataclass(frozen=True)
class Shuffled:
    """Of n parts, part k holds the rows k, k + n, k + 2n and so on, counted across the shards."""

    source: Streamed
    shards: list[DataFile]
    folder: Path  # `texts` has them end to end, and `ends` where each ends, after a 0
    rows: list[int]  # of each shard, with those that are of no use
    blank: int
    skipped: dict[str, int]  # the same rows, by reason

    def __len__(self) -> int:
        size = (self.folder / "texts").stat().st_size + ROW_OVERHEAD * sum(self.rows)
        return min(-(-size // PART_BYTES), sum(self.rows))

    def read(self, part: int, skip: int = 0) -> Generator[tuple[bytes, str], None, None]:
        """Yield each text of a part with its id."""
        places, starts = np.arange(part, sum(self.rows), len(self))[skip:], np.cumsum([0, *self.rows])
        shards = np.searchsorted(starts, places, "right") - 1
        with (self.folder / "texts").open("rb") as texts, (self.folder / "ends").open("rb") as ends:
            for place, shard, row in np.stack([places, shards, places - starts[shards] + 1], 1).tolist():
                start, end = memoryview(os.pread(ends.fileno(), 16, 8 * place)).cast("q")
                yield os.pread(texts.fileno(), end - start, start), row_id(self.source, self.shards[shard], row)

    def survey(self, split: int, size: float, least_rows: int) -> Survey:
        """Read whole parts, in an order that no key changes, up to about `size` bytes of text."""
        found: list[tuple[bytes, str]] = []
        for part in np.random.default_rng(0).permutation(len(self)).tolist():
            if size <= 0 and len(found) >= least_rows:
                break
            rows = [row for row in self.read(part) if row[0]]
            size -= sum(len(text) + ROW_OVERHEAD for text, _ in rows)
            found += rows
        share = len(found) / max(sum(self.rows) - self.blank, 1)
        texts, ids = [text for text, _ in found], [name for _, name in found]
        return Survey(self.source, split, texts, ids, self.blank, share == 1, share)


def shuffled_copy(source: Streamed, shards: list[DataFile], start: Survey) -> Shuffled | None:
    """Return the copy of shards that were too large for the survey `start`, or say why there can be none."""
    if not source.shuffle_gb:
        return None
    is_local = all(not shard.remote and (shard.size or not isinstance(shard, LoadedRows)) for shard in shards)
    size = sum(map(len, start.texts)) / (start.share_read or 1) / 2**30
    if not is_local or size > source.shuffle_gb:
        why = f"hold about {size:.3g} GB of text, which is over data.shuffle_gb" if is_local else "are not local files"
        notice(
            f"Source {source.context.member}: its {SPLIT_NAMES[start.split]} rows {why}, so they are sampled from the "
            "files' starts and shuffled only within a window. If they are sorted, as by topic, shuffle them first."
        )
        return None

    def turns() -> Iterator[tuple[int, list[bytes]]]:
        with progress(f"Shuffling source {source.context.member}", len(shards)) as update:
            for number, shard in enumerate(shards):
                with closing(Texts(source, shard)) as texts:
                    ended = False
                    while not ended:
                        turn, ended = read_turn(texts, _TURN_BYTES)
                        update(number + (min(texts.bytes_read() / shard.size, 1) if shard.size else 0))
                        yield number, turn

    def build(folder: Path) -> None:
        rows, blank = [0] * len(shards), 0
        with (folder / "texts").open("wb") as texts, (folder / "ends").open("wb") as ends:
            ends.write(bytes(8))
            for number, turn in turns():
                ends.write((texts.tell() + np.cumsum([*map(len, turn)], dtype=np.int64)).tobytes())
                texts.write(b"".join(turn))
                rows[number], blank = rows[number] + len(turn), blank + turn.count(b"")
        (folder / "about.json").write_text(json.dumps({"rows": rows, "blank": blank, "skipped": source.skipped(blank)}))

    cache = source.context.cache
    content = fingerprint(shards, cache) or digest_of_texts(text for _, turn in turns() for text in turn)
    reading = [type(source).__qualname__, source.keys_of_reading(), [(shard.name, shard.members) for shard in shards]]
    folder = cache.entry("streams", [reading, content.hex(), digest_of_texts(start.texts).hex(), code_version()], build)
    return Shuffled(source, shards, folder, **json.loads((folder / "about.json").read_text()))
