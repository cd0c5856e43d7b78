"""Lets rows that are already loaded stand in for a file: a DataFrame, an Arrow table, a Dataset or an IterableDataset.

`TableReader` reads such rows like an Arrow file, so every source takes them, and parses them as it parses any file.
"""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import pyarrow as pa

from runner.data.files.open import DataFile
from runner.data.files.strings import as_text, without_surrogates
from runner.data.files.transport import ResumingFile
from runner.errors import UsageError, require

_ROWS_AT_ONCE = 8192
_STREAMED_ROWS_AT_ONCE = 256
_ROWS_IN_SHARD = 50_000


@dataclass(frozen=True)
class LoadedRows(DataFile):
    """`location` is what messages call the rows, and `size` counts them. An IterableDataset has no size."""

    rows: Any = field(default=None, compare=False, repr=False)  # an Arrow table, or a data set in the Arrow format
    schema: pa.Schema = field(default=None, compare=False, repr=False)  # with the features in its metadata
    first_row: int = 0
    stored_in: tuple[str, ...] = ()  # the Arrow files that hold exactly these rows, if that is known

    @property
    def base_name(self) -> str:
        return self.name

    @contextmanager
    def open(self, seekable: bool = False, stored: ResumingFile | None = None) -> Iterator[IO[bytes]]:
        yield io.BytesIO()

    def check_unpacked(self, size: int, stored: ResumingFile | None = None) -> None:
        """Refuse nothing, since the limit is for packed files."""

    def tables(self, skip: int = 0) -> Iterator[pa.Table]:
        """Yield the rows after the first `skip`, in order. Only a stream has to read those that it skips."""
        if self.size is None:
            for table in self.rows.iter(_STREAMED_ROWS_AT_ONCE):
                if skip < len(table):
                    yield table.slice(skip)
                skip = max(0, skip - len(table))
            return
        end = self.first_row + self.size
        for start in range(self.first_row + skip, end, _ROWS_AT_ONCE):
            yield self.rows[start : min(start + _ROWS_AT_ONCE, end)]

    def shards(self) -> list[DataFile]:
        """Cut many rows into shards, which a stream samples from and shuffles as it does with files."""
        if (size := self.size or 0) <= _ROWS_IN_SHARD:
            return [self]
        return [
            replace(self, name=f"{self.name}/{start}", first_row=start, size=min(_ROWS_IN_SHARD, size - start))
            for start in range(0, size, _ROWS_IN_SHARD)
        ]


def as_splits(data: Any) -> dict[str, LoadedRows]:
    """Give the splits of what was passed as `data=`, by name. Anything but a dict is the training split."""
    if not isinstance(data, Mapping):
        return {"train": as_file(data, "train")}
    require(data, "data= is an empty dict. Give it a 'train' split.")
    return {str(name): as_file(rows, str(name), f"data[{str(name)!r}]") for name, rows in data.items()}


def as_file(rows: Any, name: str, shown_as: str | None = None) -> LoadedRows:
    """Wrap rows without changing the caller's object. Only a DataFrame is copied."""
    shown_as = shown_as or f"the {type(rows).__name__}"
    if _is_a(rows, "pandas", "DataFrame"):
        rows = _frame_as_table(rows)
    if isinstance(rows, pa.Table):
        return LoadedRows(shown_as, name, len(rows), rows=rows, schema=rows.schema)
    if _is_a(rows, "datasets", "Dataset"):
        require(
            rows.format["type"] != "custom",
            f"The transform that is set on {shown_as} would not be applied. Apply it with .map(), or remove it with "
            ".with_format(None).",
        )
        # Slicing in the Arrow format follows a shuffle or a selection, and decodes nothing.
        return LoadedRows(shown_as, name, len(rows), rows=rows.with_format("arrow"), schema=rows.features.arrow_schema)
    if _is_a(rows, "datasets", "IterableDataset"):
        rows = rows.with_format("arrow")
        schema = rows.features.arrow_schema if rows.features else None
        if schema is None:
            schema = next(rows.iter(_STREAMED_ROWS_AT_ONCE), pa.table({})).schema
        return LoadedRows(shown_as, name, rows=rows, schema=schema)
    raise UsageError(
        f"data= takes a pandas DataFrame, an Arrow table, a Dataset, an IterableDataset, or a dict of these by split, "
        f"and not a {type(rows).__name__}. Wrap columns or records in pandas.DataFrame(...); a file goes in data.path."
    )


def _is_a(value: Any, library: str, kind: str) -> bool:
    """Tell whether the value is of this class without importing its library, which it would have needed."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _frame_as_table(frame: Any) -> pa.Table:
    """Convert a DataFrame. An index that has a name is a column too, as it is in the frame's CSV file."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    return pa.table([_series_as_array(cells) for _, cells in frame.items()], list(map(str, frame.columns)))


def _series_as_array(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):  # values of mixed types, or half an emoji
        texts = map(as_text, cells.astype(object).where(cells.notna(), None))
        return pa.array(map(without_surrogates, texts), pa.large_string())
