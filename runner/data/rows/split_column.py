"""A column of the training files that names each row's split."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.files import TableReader
from runner.data.files.locate.split_names import SPLIT_WORDS, TRAIN
from runner.data.rows.cells import Cells
from runner.errors import UsageError, require

AUTO = "auto"
_KEY = "data.split_column"
_NO_SPLIT = -1


def take_split_column(cells: Cells, column: str | int) -> None:
    """Give the rows of the training files the splits that this column names, as if each had come in its own file."""
    readers, rows = cells.readers(TRAIN), cells.file_split == TRAIN
    if column != AUTO:
        require(readers, f"{_KEY} cannot apply: this data is no table. Remove it.")
        splits = _read(readers, column)
        require(len(splits) == rows.sum(), f"{_KEY} cannot apply: this data's rows are not those of its file.")
        if (unnamed := splits == _NO_SPLIT).any():
            raise UsageError(
                f"{cells.locate(int(unnamed.argmax()))}: '{column}' names no split. In every row, {_KEY} takes one of "
                f"{', '.join(SPLIT_WORDS)}. Correct the cell."
            )
        require((splits == TRAIN).any(), f"{_KEY}: no row of '{column}' says train. Name another column.")
    elif found := _split_columns(readers, int(rows.sum())):
        column, splits = next(iter(found.items()))
        require(
            all(np.array_equal(splits, other) for other in found.values()),
            f"The columns {excerpt(', '.join(found), 200)} each name a split for every row. Pick one with {_KEY}=NAME, "
            f"or set {_KEY}=null.",
        )
        notice(f"The column '{column}' holds only split names, so it gives each row's split. {_KEY}=null ignores it.")
    else:
        return
    cells.official_split = cells.file_split.copy()
    cells.official_split[rows] = splits


def _split_columns(readers: Sequence[TableReader], rows: int) -> dict[str, np.ndarray]:
    """Find the unused columns that divide the rows. Only one that starts with split names is read to its end."""
    unused = [name for name in readers[0].header if name not in readers[0].names] if readers else []
    start = pa.table({})
    with suppress(UsageError):  # a column that the run does not use may be unreadable, as one of images is
        start = next(readers[0].with_columns(_KEY, unused).chunks(), start)[:20] if unused else start
    found = {}
    for name in set(unused) & set(start.column_names):
        if (_splits(start[name]) == _NO_SPLIT).any() or any(name not in reader.header for reader in readers):
            continue
        splits = _read(readers, name)
        if len(splits) != rows or not (splits == TRAIN).any() or not (splits > TRAIN).any():
            continue
        if (splits == _NO_SPLIT).any():
            notice(f"The column '{name}' names the split of only some rows, so it is not used. See {_KEY}.")
        else:
            found[name] = splits
    return dict(sorted(found.items()))


def _read(readers: Sequence[TableReader], column: str | int) -> np.ndarray:
    own = (reader.with_columns(_KEY, [column]) for reader in readers)
    splits = [_splits(chunk[reader.names[-1]]) for reader in own for chunk in reader.chunks()]
    return np.concatenate([np.zeros(0, np.int8), *splits])


def _splits(cells: pa.ChunkedArray) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(SPLIT_WORDS, pa.large_string()))
    return np.array([*SPLIT_WORDS.values(), _NO_SPLIT], np.int8)[pc.fill_null(places, -1).to_numpy()]
