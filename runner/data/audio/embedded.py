"""Tables that hold their clips as bytes, as hub data sets do. Each clip becomes a file named after its content."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from runner.data.files import DataFile
from runner.data.files.formats.arrow import ARROW_MAGIC, open_arrow
from runner.data.files.in_memory import LoadedRows, as_file
from runner.errors import UsageError
from runner.runs.atomic import replacing

ROWS_AT_ONCE = 64


def audio_columns(schema: pa.Schema) -> list[str]:
    structs = [column for column in schema if pa.types.is_struct(column.type)]
    return [column.name for column in structs if column.type.get_field_index("bytes") >= 0]


def unpack_file(file: DataFile, clips: Path, scratch: Path) -> DataFile:
    """Turn a table with clips in it into a table of their paths. Any other file is given back as it is."""
    with file.open() as stream:
        start = stream.read(8)
    if isinstance(file, LoadedRows) or start.startswith(ARROW_MAGIC):
        return _unpack_arrow(file, clips)
    if not start.startswith(b"PAR1"):
        return file
    with file.open(seekable=True) as stream:
        try:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            if not audio_columns(parquet.schema_arrow):
                return file
            folder = scratch / xxhash.xxh3_64_hexdigest(str(file).encode())  # two files may have one name
            folder.mkdir(exist_ok=True)
            return unpack(parquet.iter_batches(ROWS_AT_ONCE), parquet.schema_arrow, clips, folder / file.base_name)
        except pa.ArrowException as error:
            raise UsageError(f"{file} is damaged or cut short ({error}).") from None


def unpack(batches: Iterable[pa.RecordBatch | pa.Table], schema: pa.Schema, clips: Path, table: Path) -> DataFile:
    """Write the clips under `clips`, and to `table` the same rows with their paths from there."""
    with pq.ParquetWriter(table, _with_paths(schema.empty_table(), schema, clips).schema) as writer:
        for batch in batches:
            writer.write_table(_with_paths(batch, schema, clips))
    return DataFile(str(table))


def _unpack_arrow(file: DataFile, clips: Path) -> DataFile:
    with open_arrow(file) as (schema, tables):
        if not audio_columns(schema):
            return file
        batches = (batch for table in tables for batch in table.to_batches(ROWS_AT_ONCE))
        unpacked = [_with_paths(batch, schema, clips) for batch in chain([schema.empty_table()], batches)]
    return as_file(pa.concat_tables(unpacked), f"{file.name} (unpacked)", str(file))


def _with_paths(batch: pa.RecordBatch | pa.Table, schema: pa.Schema, clips: Path) -> pa.Table:
    audio = audio_columns(schema)
    plain = pa.schema([(column.name, pa.string() if column.name in audio else column.type) for column in schema])
    paths = {name: [_store(cell or {}, clips) for cell in batch[name].to_pylist()] for name in audio}
    return pa.table({name: paths.get(name, batch[name]) for name in plain.names}, plain)


def _store(cell: dict[str, Any], clips: Path) -> str:
    content, given = cell.get("bytes"), cell.get("path") or ""
    if content is None:
        return given
    digest = xxhash.xxh3_64_hexdigest(content)
    name = f"{digest[:2]}/{digest[2:]}_{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(given).name)[-80:]}"
    path = clips / name
    if not path.is_file() or path.stat().st_size != len(content):
        with replacing(path) as draft:
            draft.write_bytes(content)
    return name
