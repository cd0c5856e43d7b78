"""The rows of a data set as one table, in which each row still knows its split and where it came from.

Whatever can give its rows as `Part`s, as a file or a stream's survey does, is parsed and split in the same way.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import ID
from runner.data.files import TableReader, as_strings
from runner.data.files.columns import with_column
from runner.data.files.numbers import looks_numeric
from runner.data.files.strings import tidy_names
from runner.data.scratch import Scratch, slices
from runner.errors import UsageError

_NUMBERS_AT_ONCE = 1 << 20  # a column's decimal mark is settled on the first slice that shows one


class Part(ABC):
    """Consecutive rows of one split, such as those of one file."""

    split: int
    dropped: Mapping[str, int] = {}  # rows that `chunks` left out, by reason

    @abstractmethod
    def chunks(self, typed: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yield one or more tables of the columns in use and ID.

        The columns named in `typed` have their stored types. The others have either those, or their cells' text.
        """

    def holds_lists(self, column: str) -> bool | None:
        """Tell whether a column is stored as lists or objects. It is None where only texts can be stored."""
        return False

    @abstractmethod
    def locate(self, row: int) -> str:
        """Name a row in a message, as in "reviews.csv, line 17"."""

    @abstractmethod
    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        """Read the text of consecutive cells as float64, with NaN where a value is missing."""


@dataclass
class _Spread(Part):
    """A part with a row for each value that `spread` finds in a cell of one column. Further rows get the id `ID#2`."""

    part: Part
    column: str
    spread: Callable[[str], list[str]]

    def __post_init__(self) -> None:
        self.split = self.part.split

    def chunks(self, typed: Sequence[str] = ()) -> Iterator[pa.Table]:
        self._origins: list[int] = []  # of each row, in `part`
        done = 0
        for chunk in self.part.chunks(typed):
            values = [self.spread(cell) for cell in as_strings(chunk[self.column]).to_pylist()]
            places = np.repeat(np.arange(len(chunk)), list(map(len, values)))
            names = as_strings(chunk[ID]).to_pylist()
            ids = [
                f"{name}#{n + 1}" if n else name
                for name, own in zip(names, values, strict=True)
                for n in range(len(own))
            ]
            self._origins, done = self._origins + (places + done).tolist(), done + len(chunk)
            rows = with_column(chunk.take(places), ID, pa.array(ids, pa.large_string()))
            yield with_column(rows, self.column, pa.array(chain.from_iterable(values), pa.large_string()))
        self.dropped = self.part.dropped

    def locate(self, row: int) -> str:
        return self.part.locate(self._origins[row])

    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        return self.part.numbers(cells, column, self._origins[first_row] if self._origins else 0)


class Cells:
    """All parts, end to end. `table` has the text of each cell, which digests, splits and label names are made from.

    `names` lists the columns that each config key named, as in {"data.text": ["title", "body"]}. `classes` has the
    names, in order, of each target column that declares them as a `ClassLabel` does.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        names: Mapping[str, Sequence[str]],
        id_name: str | None,
        scratch: Scratch,
        classes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.id_name, self.scratch, self._parts, self._names = id_name, scratch, parts, names
        self.classes = {column: tidy_names(pa.array(own)).to_pylist() for column, own in (classes or {}).items()}
        self._sizes = [0] * len(parts)
        self.table = pa.concat_tables(scratch.tables(self._text_chunks()))
        self._starts = np.cumsum([0, *self._sizes]).tolist()
        self.file_split = np.repeat(np.array([part.split for part in parts], np.int8), self._sizes)
        self.official_split = self.file_split  # the split that a row comes with, which a column may name instead
        self.dropped: Counter[str] = Counter()
        for part in parts:
            self.dropped.update(part.dropped)

    def _text_chunks(self) -> Iterator[pa.Table]:
        for number, part in enumerate(self._parts):
            for chunk in part.chunks():
                self._sizes[number] += len(chunk)
                yield pa.table({name: as_strings(chunk[name]) for name in chunk.column_names})

    def names(self, key: str) -> tuple[str, ...]:
        """Return the columns that a config key named."""
        return tuple(self._names.get(key, ()))

    def holds_lists(self, column: str) -> bool | None:
        """Tell whether any part stores lists or objects in a column. It is None if none does, and some cannot."""
        answers = {part.holds_lists(column) for part in self._parts}
        return True if True in answers else None if None in answers else False

    def spread(self, column: str, values: Callable[[str], list[str]]) -> "Cells":
        """Return the cells with a row for each of the `values` of this column's cell. A cell has at least one."""
        parts = [_Spread(part, column, values) for part in self._parts]
        cells = Cells(parts, self._names, self.id_name, self.scratch, self.classes)
        origins = [start + row for part, start in zip(parts, self._starts, strict=False) for row in part._origins]
        cells.official_split = self.official_split[origins]
        return cells

    def readers(self, split: int) -> list[TableReader]:
        """Return the readers of a split's files, where its parts have them."""
        return [part.reader for part in self._parts if part.split == split and hasattr(part, "reader")]

    def typed(self, column: str) -> pa.ChunkedArray:
        """Read a column again, with the type that it was stored with. It stays text if no one type holds all of it."""
        chunks = (chunk.select([column]) for part in self._parts for chunk in part.chunks([column]) if len(chunk))
        tables = self.scratch.tables(chunks)
        try:
            return pa.concat_tables(tables, promote_options="permissive")[column]
        except pa.ArrowException:
            return self.table[column]

    def locate(self, row: int) -> str:
        number = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[number].locate(int(row) - self._starts[number])

    def numbers(self, column: str, cells: pa.ChunkedArray | None = None) -> np.ndarray:
        """Read a column as float64, with NaN where a value is missing. `cells` stands in for the column's own text."""
        cells = self.table[column] if cells is None else cells
        return self.scratch.array(
            part.numbers(cells[start + rows.start : start + rows.stop], column, rows.start)
            for part, start, size in zip(self._parts, self._starts, self._sizes, strict=False)
            for rows in slices(size, _NUMBERS_AT_ONCE)
        )


def all_left_out(reasons: Mapping[str, int]) -> UsageError:
    counted = ", ".join(f"{reason.replace('_', ' ')} ({count:,})" for reason, count in reasons.items() if count)
    return UsageError(
        f"Every training row is left out: {counted}. The lines above name the first of each kind. "
        "Correct the rows, or name other columns."
    )


def is_numeric(text: pa.ChunkedArray) -> bool:
    """Say whether every cell that is not missing is some spelling of a number."""
    return all(looks_numeric(pc.unique(text[rows])) for rows in slices(len(text)))


def is_blank(texts: pa.Table) -> np.ndarray:
    """Mark the rows in which no column has anything but white space."""
    blank = np.ones(len(texts), dtype=bool)
    for column in texts.columns:
        blank &= pc.or_(pc.utf8_is_space(column), pc.equal(column, "")).to_numpy()
    return blank


def spelled_alike(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Give one spelling to values that pandas writes to a CSV file as True and 3.0, and that are read as true and 3."""
    distinct = pc.unique(cells)
    alike = pc.if_else(pc.match_substring_regex(distinct, "(?i)^(true|false)$"), pc.utf8_lower(distinct), distinct)
    alike = pc.replace_substring_regex(alike, r"^(-?\d+)\.0+$", r"\1")
    return cells if alike.equals(distinct) else alike.take(pc.index_in(cells, distinct))


def in_label_order(labels: Sequence[str] | set[str]) -> list[str]:
    """Sort labels, by their values if they are all numbers."""
    try:
        return sorted(sorted(labels), key=float)
    except ValueError:
        return sorted(labels)
