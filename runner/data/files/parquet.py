"""Parquet, a batch of the wanted columns at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from runner.data.files import limits
from runner.data.files.format import CHUNK_BYTES, CHUNK_ROWS, Format
from runner.data.files.request import Request
from runner.data.files.strings import as_strings
from runner.errors import UsageError

_BYTE_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class Parquet(Format):
    raw_records = True

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        return request.start.startswith(b"PAR1\x15")

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("Parquet")
        self._metadata: pq.FileMetaData | None = None
        self._unpacked = 0
        with self._open() as file:
            self._metadata = file.metadata
            fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
        self.header = [field.name for field in fields]
        self.check_width(len(fields))
        if len(set(self.header)) < len(self.header):
            raise UsageError(f"{request.file} has two columns of the same name. Rename one.")
        for column, field in enumerate(fields):
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
                self.typed.add(column)
        self._blank_rows: list[int] = []

    @contextmanager
    def _open(self, names: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
        self._unpacked = 0
        with self.request.open(seekable=True) as stream:
            try:
                # With a buffer and no reading ahead, pages are read one by one, however large their row group is.
                yield pq.ParquetFile(
                    stream,
                    metadata=self._metadata,
                    read_dictionary=_repeating_columns(self._metadata, names) if names else None,
                    buffer_size=limits.MB,
                    pre_buffer=False,
                )
            except (pa.ArrowException, OSError) as error:
                raise UsageError(f"{self.request.file} is damaged or cut short ({error}).") from None

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        names = [self.header[column] for column in columns]
        named = list(zip(columns, names, strict=True))
        others = [name for name in self.header if name not in names]
        self._blank_rows, start = [], 0
        with self._open(self.header) as file:
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                self.request.file.check_unpacked(about.total_byte_size, self.request.stored)
                size = max(1, min(CHUNK_ROWS, CHUNK_BYTES * about.num_rows // max(about.total_byte_size, 1)))
                # Lazy: the other columns are read only to see whether a row with no wanted value is blank.
                rest = enumerate(file.iter_batches(size, [group], others, use_threads=False))
                for index, batch in enumerate(file.iter_batches(size, [group], names, use_threads=False)):
                    arrays = [
                        self._column(batch, name, as_text=column not in self.keep_types) for column, name in named
                    ]
                    blank = _blank(arrays, len(batch))
                    if others and blank.any():
                        beside = next(other for number, other in rest if number == index)
                        blank &= _blank(beside.columns, len(batch))
                    if blank.any():
                        self._blank_rows += (start + np.flatnonzero(blank)).tolist()
                        arrays = [array.filter(~blank) for array in arrays]
                    start += len(batch)
                    if not blank.all():
                        yield arrays

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        names, done = [self.header[column] for column in columns], 0
        with self._open(names) as file:
            self.bytes_read = lambda: (self.request.stored.size or 0) * done / file.metadata.num_rows
            for group in range(file.num_row_groups):
                if done + (rows := file.metadata.row_group(group).num_rows) <= skip:
                    done += rows
                    continue
                for batch in file.iter_batches(256, [group], list(dict.fromkeys(names)), use_threads=False):
                    rest = batch.slice(min(max(skip - done, 0), len(batch)))
                    done += len(batch)
                    yield from zip(*(self._column(rest, name).to_pylist() for name in names), strict=True)

    def _column(self, batch: pa.RecordBatch, name: str, as_text: bool = False) -> pa.Array:
        column = batch[name]
        try:
            if pa.types.is_dictionary(column.type) and column.type.value_type in _BYTE_TYPES:
                # A text that is stored once can stand for gigabytes, so it is measured before it is repeated.
                self._unpacked += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
                self.request.file.check_unpacked(self._unpacked, self.request.stored)
                column = column.dictionary.cast(pa.large_string()).take(column.indices)
            if as_text:
                return as_strings(column)
            return column.cast(pa.large_string()) if column.type in _BYTE_TYPES else column
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, ValueError, OverflowError):
            kind = batch[name].type
            raise UsageError(
                f"{self.request.file}: column '{name}' holds {kind}, which is not text or numbers."
            ) from None

    def locate(self, row: int) -> str:
        for blank in self._blank_rows:
            row += blank <= row
        return f"row {row + 1}"


def _repeating_columns(metadata: pq.FileMetaData, names: Sequence[str]) -> list[str]:
    """Give those of the text columns whose rows are only positions in a dictionary, in some row group."""
    found = set()
    for place in range(metadata.num_columns):
        column = metadata.schema.column(place)
        if column.path in names and column.physical_type == "BYTE_ARRAY":
            for group in range(metadata.num_row_groups):
                chunk = metadata.row_group(group).column(place)
                if chunk.has_dictionary_page:
                    dictionary_bytes = chunk.data_page_offset - chunk.dictionary_page_offset
                    if chunk.total_compressed_size - dictionary_bytes < 4 * chunk.num_values:
                        found.add(column.path)
    return sorted(found)


def _blank(columns: list[pa.Array], rows: int) -> np.ndarray:
    blank = np.ones(rows, bool)
    for column in columns:
        if pa.types.is_dictionary(column.type):
            empty = pa.array(_blank([column.dictionary], len(column.dictionary))).take(column.indices).fill_null(True)
        elif column.type in (pa.string(), pa.large_string()):
            empty = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)
        else:
            empty = column.is_null(nan_is_null=True)
        blank &= empty.to_numpy(zero_copy_only=False)
    return blank
