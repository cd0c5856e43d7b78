"""Parquet, a batch of the wanted columns at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from runner.data.files import limits
from runner.data.files.format import CHUNK_BYTES, CHUNK_ROWS, Format
from runner.data.files.request import Request
from runner.data.files.strings import as_strings
from runner.errors import UsageError


class Parquet(Format):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("Parquet")
        with self._open() as file:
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
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self.request.file.open(seekable=True) as stream:
            try:
                yield pq.ParquetFile(stream, buffer_size=limits.MB, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise UsageError(f"{self.request.file} is damaged or cut short ({error}).") from None

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        names = [self.header[column] for column in columns]
        others = [name for name in self.header if name not in names]
        self._blank_rows, start = [], 0
        with self._open() as file:
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                self.request.file.check_unpacked(about.total_byte_size)
                size = max(1, min(CHUNK_ROWS, CHUNK_BYTES * about.num_rows // max(about.total_byte_size, 1)))
                # Lazy: the other columns are read only to see whether a row with no wanted value is blank.
                rest = enumerate(file.iter_batches(size, [group], others, use_threads=False))
                for index, batch in enumerate(file.iter_batches(size, [group], names, use_threads=False)):
                    arrays = [self._strings(batch, name) for name in names]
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

    def _strings(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        try:
            return as_strings(batch[name])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, ValueError, OverflowError):
            kind = batch[name].type
            raise UsageError(
                f"{self.request.file}: column '{name}' holds {kind}, which is not text or numbers."
            ) from None

    def locate(self, row: int) -> str:
        for blank in self._blank_rows:
            row += blank <= row
        return f"row {row + 1}"


def _blank(columns: list[pa.Array], rows: int) -> np.ndarray:
    blank = np.ones(rows, bool)
    for column in columns:
        if column.type in (pa.string(), pa.large_string()):
            empty = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)
        else:
            empty = column.is_null(nan_is_null=True)
        blank &= empty.to_numpy(zero_copy_only=False)
    return blank
