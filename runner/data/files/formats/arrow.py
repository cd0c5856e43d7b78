"""Arrow: the shards that `datasets` saves, Feather files, and rows that are already loaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from runner.data.files.formats.base import CHUNK_ROWS
from runner.data.files.formats.columnar import Columnar, blank_in
from runner.data.files.in_memory import LoadedRows
from runner.data.files.open import DataFile
from runner.data.files.request import Request
from runner.errors import UsageError

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1\0\0", b"\xff\xff\xff\xff"
ARROW_MAGIC = (_FILE_MAGIC, _STREAM_MAGIC)
_RECORDS_AT_ONCE = 256


@contextmanager
def open_arrow(file: DataFile) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
    """Give the schema and the rows. A local file that is not packed is mapped, so unused columns are never read."""
    if isinstance(file, LoadedRows):
        yield file.schema, file.tables()
        return
    with file.open() as stream:
        start = stream.read(len(_FILE_MAGIC))
    with ExitStack() as stack:
        source = None if file.remote else pa.memory_map(file.location)
        if source is None or source.read_at(len(start), 0) != start:
            source = stack.enter_context(file.open(seekable=start == _FILE_MAGIC))
        else:
            source.seek(0)
        try:
            if start == _FILE_MAGIC:
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(source)
            yield reader.schema, _within_limit(file, batches)
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{file} is damaged or cut short ({error}). Download or save it again.") from None


def _within_limit(file: DataFile, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    for batch in batches:
        batch.validate()
        file.check_unpacked(batch.nbytes)
        yield pa.Table.from_batches([batch])


class Arrow(Columnar):
    @classmethod
    def recognizes(cls, request: Request) -> bool:
        return isinstance(request.file, LoadedRows) or request.start.startswith(ARROW_MAGIC)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("already loaded" if isinstance(request.file, LoadedRows) else "Arrow")
        with open_arrow(request.file) as (schema, _):
            self.adopt(schema)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        names = [self.header[column] for column in columns]
        typed = {self.header[column] for column in self.keep_types}
        self.blank_rows, self.unpacked, start = [], 0, 0
        with open_arrow(self.request.file) as (_, tables):
            for table in tables:
                offset = 0
                for batch in self._batches(table, names, CHUNK_ROWS):
                    arrays = [self.column(batch, name, as_text=name not in typed) for name in names]
                    blank = self.blank(batch, names, arrays)
                    if blank.any():
                        beside = table.slice(offset, len(batch)).to_batches()
                        kept = [name for name in self.header if name in table.column_names]
                        blank &= np.concatenate([blank_in(rows.select(kept).columns, len(rows)) for rows in beside])
                        self.blank_rows += (start + offset + np.flatnonzero(blank)).tolist()
                        arrays = [array.filter(~blank) for array in arrays]
                    offset += len(batch)
                    if not blank.all():
                        yield arrays
                start += len(table)

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        file, names = self.request.file, [self.header[column] for column in columns]
        done = 0.0  # in the unit of the file's size: rows if they are loaded, and else bytes
        self.bytes_read = lambda: min(done, file.size or 0)
        with open_arrow(file) as (_, tables):
            if isinstance(file, LoadedRows):
                tables, done, skip = file.tables(skip), skip, 0
            for table in tables:
                row_size = 1 if isinstance(file, LoadedRows) else table.nbytes / max(len(table), 1)
                skipped = min(skip, len(table))
                skip, done = skip - skipped, done + skipped * row_size
                for batch in self._batches(table.slice(skipped), names, _RECORDS_AT_ONCE):
                    done += len(batch) * row_size
                    self.unpacked = 0  # a stream holds one batch at a time
                    yield from zip(*(self.column(batch, name).to_pylist() for name in names), strict=True)

    def _batches(self, table: pa.Table, names: list[str], size: int) -> list[pa.RecordBatch]:
        """Give only these columns. An IterableDataset without features may lack one in some of its rows."""
        present = table.column_names
        wanted = pa.table({name: table[name] if name in present else pa.nulls(len(table)) for name in names})
        if not isinstance(self.request.file, LoadedRows):
            wanted.validate(full=True)  # damaged offsets would otherwise be followed out of the file
        # A shuffled Dataset gives one chunk for each row.
        return [batch for batch in wanted.combine_chunks().to_batches(size) if len(batch)]
