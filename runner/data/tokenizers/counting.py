"""Adds up token counts whose distinct tokens may be too many for memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from runner.data.scratch import Scratch

NO_COUNTS = pa.table({"token": pa.array([], pa.large_string()), "count": pa.array([], pa.int64())})
COUNTS_SUMMED_AT_ONCE = 1 << 19
_BUCKETS = 1024


def summed_counts(counts: Iterable[pa.Table], scratch: Scratch) -> Iterator[pa.Table]:
    """Yield tables of `token` and its total `count`. Each token is in exactly one of them.

    The given tables are sorted by a hash of the token, so that the same stretch of each can be summed by itself.
    """
    starts: list[np.ndarray] = []  # for each table, int [buckets + 1]: where each bucket begins

    def by_bucket(table: pa.Table) -> pa.Table:
        buckets = _buckets(table["token"].combine_chunks())
        starts.append(np.append(0, np.bincount(buckets, minlength=_BUCKETS).cumsum()).astype(np.int32))
        return table.take(np.argsort(buckets, kind="stable"))

    tables = scratch.tables(by_bucket(table) for table in counts if len(table))
    step = max(1, _BUCKETS * COUNTS_SUMMED_AT_ONCE // max(1, sum(map(len, tables))))
    for first in range(0, _BUCKETS, step):
        last = min(first + step, _BUCKETS)
        stretches = [table[start[first] : start[last]] for table, start in zip(tables, starts, strict=True)]
        joined = pa.concat_tables([NO_COUNTS, *stretches]).combine_chunks()
        sums = joined.group_by("token", use_threads=False).aggregate([("count", "sum")])
        yield pa.table({"token": sums["token"], "count": sums["count_sum"]})


def _buckets(tokens: pa.LargeStringArray) -> np.ndarray:
    """Hash each token by its length and three of its bytes. That is even enough, and Arrow offers no hash."""
    _, offset_buffer, data_buffer = tokens.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(tokens) + 1, 8 * tokens.offset)
    data, lengths = np.frombuffer(data_buffer or b"\0", np.uint8), np.diff(offsets)
    hashes = lengths
    for place in (0, lengths // 2, lengths - 1):
        hashes = hashes * 31 + data.take(offsets[:-1] + place, mode="clip") * (lengths > 0)
    return (hashes % _BUCKETS).astype(np.uint16)
