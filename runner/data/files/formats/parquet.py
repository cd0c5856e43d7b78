"""Parquet, a batch of the wanted columns at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.files import limits
from runner.data.files.formats.base import CHUNK_BYTES, CHUNK_ROWS
from runner.data.files.formats.columnar import Columnar, blank_in
from runner.data.files.request import Request
from runner.errors import UsageError


class Parquet(Columnar):
    @classmethod
    def recognizes(cls, request: Request) -> bool:
        return request.start.startswith(b"PAR1\x15")

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("Parquet")
        with self._open() as stream:
            file = pq.ParquetFile(stream)
            self._metadata = file.metadata
            self.adopt(file.schema_arrow)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        self.unpacked = 0
        with self.request.open(seekable=True) as stream:
            try:
                yield stream
            except (pa.ArrowException, OSError) as error:
                raise UsageError(f"{self.request.file} is damaged or cut short ({error}).") from None

    def _batches(self, stream: IO[bytes], group: int, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        repeating = _repeating_columns(self._metadata.row_group(group), names)
        # With a buffer and no reading ahead, pages are read one by one, however large their row group is.
        file = pq.ParquetFile(
            stream, metadata=self._metadata, read_dictionary=repeating, buffer_size=limits.MB, pre_buffer=False
        )
        yield from file.iter_batches(size, [group], names, use_threads=False)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        names = [self.header[column] for column in columns]
        named = list(zip(columns, names, strict=True))
        others = [name for name in self.header if name not in names]
        self.blank_rows, start = [], 0
        with self._open() as stream:
            for group in range(self._metadata.num_row_groups):
                about = self._metadata.row_group(group)
                self.request.file.check_unpacked(about.total_byte_size, self.request.stored)
                size = max(1, min(CHUNK_ROWS, CHUNK_BYTES * about.num_rows // max(about.total_byte_size, 1)))
                # Lazy: the other columns are read only to see whether a row with no wanted value is blank.
                rest = enumerate(self._batches(stream, group, others, size))
                for index, batch in enumerate(self._batches(stream, group, names, size)):
                    arrays = [self.column(batch, name, as_text=column not in self.keep_types) for column, name in named]
                    blank = self.blank(batch, names, arrays)
                    if others and blank.any():
                        beside = next(other for number, other in rest if number == index)
                        blank &= blank_in(beside.columns, len(batch))
                    if blank.any():
                        self.blank_rows += (start + np.flatnonzero(blank)).tolist()
                        arrays = [array.filter(~blank) for array in arrays]
                    start += len(batch)
                    if not blank.all():
                        yield arrays

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        names, done = [self.header[column] for column in columns], 0
        with self._open() as stream:
            self.bytes_read = lambda: (self.request.stored.size or 0) * done / self._metadata.num_rows
            for group in range(self._metadata.num_row_groups):
                if done + (rows := self._metadata.row_group(group).num_rows) <= skip:
                    done += rows
                    continue
                for batch in self._batches(stream, group, list(dict.fromkeys(names)), 256):
                    rest = batch.slice(min(max(skip - done, 0), len(batch)))
                    done += len(batch)
                    yield from zip(*(self.column(rest, name).to_pylist() for name in names), strict=True)


def _repeating_columns(group: pq.RowGroupMetaData, names: Sequence[str]) -> list[str]:
    """Give those of the text columns whose rows are only positions in a dictionary, at under 4 bytes a row."""
    found = []
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in names and chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            dictionary_bytes = chunk.data_page_offset - chunk.dictionary_page_offset
            if chunk.total_compressed_size - dictionary_bytes < 4 * chunk.num_values:
                found.append(chunk.path_in_schema)
    return found
