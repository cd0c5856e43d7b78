"""Tells the rows that two stray quotes have merged into one valid cell from text of several lines.

Split as if there were no quotes, each of their lines has all the cells of a row. Text can have that by chance, so the
cells also have to look like those of their columns.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.files.formats.dialect import Reading
from runner.data.files.numbers import is_number

_LINE_END = re.compile(r"[\r\n]+")
_MOST_REPEATS = 100  # in a pattern, which Arrow refuses if it is large
_LINES_WITH_NUMBERS, _LINES_OF_TEXT = 3, 4  # the fewest that are taken for rows, if no known value stands in them


class MergedRows:
    def __init__(self, reading: Reading) -> None:
        self._mark, self._spaced, self._head = reading.dialect.separator, reading.dialect.spaced, reading.layout.body

    @cached_property
    def _columns(self) -> list[tuple[set[str], bool, bool]]:
        """Give each column's values in the file's first rows, whether they are numbers, and whether they repeat."""
        columns = []
        for cells in zip_longest(*(cells for _, cells in self._head), fillvalue=""):
            filled = [cell for cell in cells if cell.strip()]
            values = set(filled)
            columns.append((values, bool(values) and all(map(is_number, values)), 0 < 2 * len(values) <= len(filled)))
        return columns

    def count(self, cells: Sequence[str]) -> int:
        """Return how many rows these cells were merged from, or 0."""
        if "\n" not in (joined := "".join(cells)) and "\r" not in joined:
            return 0
        place = next(place for place, cell in enumerate(cells) if "\n" in cell or "\r" in cell)
        first, *others = (line.split(self._mark) for line in _LINE_END.split(cells[place]))
        rows = [[*cells[:place], *first], *others[:-1], [*others[-1], *cells[place + 1 :]]]
        if any(len(row) != len(cells) for row in rows):
            return 0
        # In a sentence, a comma has a space or the line's end after it.
        in_prose = [not cell[self._spaced :][:1].strip() for line in (first, *others) for cell in line[1:]]
        if all(in_prose):
            return 0
        only_text = not any(in_prose)
        for column, (values, are_numbers, repeat) in enumerate(self._columns[: len(cells)]):
            if column == place:
                continue
            inside = [row[column].strip() for row in (rows[1:] if column < place else rows[:-1])]
            is_known = [bool(cell) and (cell in values or cell == cells[column]) for cell in inside]
            if 2 * sum(is_known) > len(inside) and (repeat or not are_numbers):
                return len(rows)
            if are_numbers and len(rows) >= _LINES_WITH_NUMBERS and all(map(is_number, inside)):
                return len(rows)
            only_text &= not (are_numbers or repeat)
        return len(rows) if only_text and len(rows) >= _LINES_OF_TEXT else 0

    def are_among(self, columns: Sequence[pa.ChunkedArray]) -> bool:
        """Tell whether any of these rows has a `count`. Arrow first picks those whose lines have the right widths."""

        def line(marks: int) -> str:
            mark = rf"\x{ord(self._mark):02x}"
            return rf"[^{mark}\r\n]*(?:{mark}[^{mark}\r\n]*){{{marks}}}" if marks <= _MOST_REPEATS else r"[^\r\n]*"

        last = len(columns) - 1
        for place, column in enumerate(columns):
            if not any(map(_has_line_end, column.chunks)):
                continue
            pattern = rf"^{line(last - place)}(?:[\r\n]+{line(last)})*[\r\n]+{line(place)}$"
            fitting = pc.match_substring_regex(column.cast(pa.large_binary()), pattern)
            if any(map(self.count, zip(*(cells.filter(fitting).to_pylist() for cells in columns), strict=True))):
                return True
        return False


def _has_line_end(cells: pa.Array) -> bool:
    text = bytes(cells.buffers()[2] or b"")
    return b"\n" in text or b"\r" in text
