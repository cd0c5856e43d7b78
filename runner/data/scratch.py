"""Temporary arrays and tables that may be larger than memory.

They are made a chunk at a time. A small result stays in memory. A large one is written to a file without a name and
mapped from there, so the system can drop its pages at any time, and frees the file when the last reference to it goes.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from runner.errors import UsageError
from runner.runs.atomic import WriteError, writing

SLICE_ROWS = 1 << 18
MOST_BYTES_IN_MEMORY = 8 << 20


def slices(rows: int, size: int | None = None) -> Iterator[slice]:
    """Cover `rows` rows with consecutive slices. No rows give one empty slice, so that a result still has a type."""
    size = size or SLICE_ROWS
    return (slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size))


@dataclass(frozen=True)
class Scratch:
    folder: Path  # under the cache, since the system's temporary folder often lies in memory

    def array(self, chunks: Iterable[np.ndarray]) -> np.ndarray:
        """Join one or more arrays of one type, as `np.concatenate` does. The result may be changed in place."""
        chunks = iter(chunks)
        first, is_all = _take_what_fits(chunks)
        if is_all:
            return np.concatenate(first)
        with self._file() as file:
            for chunk in chain(first, chunks):
                file.write(np.ascontiguousarray(chunk, first[0].dtype).data)
            return np.frombuffer(_mapped(file), first[0].dtype).reshape(-1, *first[0].shape[1:])

    def by_slice(self, rows: int, compute: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Join what `compute` gives for each slice of `rows` rows."""
        return self.array(map(compute, slices(rows)))

    def select(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return a copy of `values[mask]`."""
        return self.by_slice(len(values), lambda part: values[part][mask[part]])

    def tables(self, chunks: Iterable[pa.Table]) -> list[pa.Table]:
        """Keep these tables, whose schemas may differ."""
        chunks = iter(chunks)
        first, is_all = _take_what_fits(chunks)
        if is_all:
            return first
        with self._file() as file:
            for chunk in chain(first, chunks):
                with pa.ipc.new_stream(file, chunk.schema) as writer:
                    writer.write_table(chunk)
            written = pa.BufferReader(pa.py_buffer(_mapped(file)))
        tables = []
        while written.tell() < written.size():
            tables.append(pa.ipc.open_stream(written).read_all())
        return tables

    def column(self, chunks: Iterable[pa.Array | pa.ChunkedArray]) -> pa.ChunkedArray:
        """Join one or more Arrow arrays of one type."""
        return pa.concat_tables(self.tables(pa.table({"cells": chunk}) for chunk in chunks))["cells"]

    def map(self, compute: Callable[[pa.ChunkedArray], Any], column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Apply a function of each cell, such as one of `pyarrow.compute`, to a slice of the column at a time."""
        return self.column(compute(column[part]) for part in slices(len(column)))

    @contextmanager
    def _file(self) -> Iterator[IO[bytes]]:
        try:
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    yield file
        except WriteError as error:
            raise UsageError(f"{error} Or put the cache elsewhere, with cache_dir.") from None


def _take_what_fits(chunks: Iterator[Any]) -> tuple[list[Any], bool]:
    """Return the first chunks, up to the one that passes the limit, and whether they are all."""
    taken, size = [], 0
    for chunk in chunks:
        taken.append(chunk)
        size += chunk.nbytes
        if size > MOST_BYTES_IN_MEMORY:
            return taken, False
    return taken, True


def _mapped(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    return mmap.mmap(file.fileno(), 0)
