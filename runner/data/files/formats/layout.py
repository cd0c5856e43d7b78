"""Where the table starts among the first rows of a text file or a sheet, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runner.console import excerpt
from runner.data.files.columns import count_found, fold
from runner.data.files.numbers import is_missing, is_number, readings
from runner.data.files.request import Request

Row = tuple[int, list[str]]  # the number of its first line, and its cells

HEAD_ROWS = 1000
_TITLE_ROWS = 50
_TOTAL = re.compile(r"\s*((grand )?totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計):?\s*", re.I)
_USUAL_NAMES = re.compile(
    r"id|text|sentence|comment|commenttext|review|body|content|message|title|name|description|question|answer|"
    r"smiles|path|label|labels|target|class|category|sentiment"
)


@dataclass(frozen=True)
class Layout:
    titles: list[Row]
    header: Row | None
    body: list[Row]  # its first rows only

    @property
    def first(self) -> Row:
        return self.header or self.body[0]

    def columns(self) -> dict[int, str]:
        """Return the names by their place in the row. A column with neither a name nor values is left out."""
        if self.header is None:
            return {place: str(place) for place in range(len(self.first[1]))}
        return {
            place: name.strip()
            for place, name in enumerate(self.header[1])
            if name.strip() or any(place < len(cells) and cells[place].strip() for _, cells in self.body)
        }

    def is_totals(self, last: Row) -> bool:
        """Tell whether a table's last row is "Total" and numbers, one of which no row above could have had."""
        line, cells = last
        filled = [(place, cell) for place, cell in enumerate(cells) if cell.strip()]
        if not is_labelled_total(cells) or not all(is_number(cell) for _, cell in filled[1:]):
            return False
        for place, cell in filled[1:]:
            above = [row[place] for number, row in self.body if number < line and place < len(row)]
            values = [value for earlier in above for value in readings(earlier)]
            if any(values) and all(not min(values) <= value <= max(values) for value in readings(cell)):
                return True
        return False

    def report(self, request: Request, unit: str = "line") -> None:
        line, cells = self.first
        if self.titles:
            title = excerpt(" ".join(self.titles[0][1]), 40)
            request.note(f"the table starts at {unit} {line}, below '{title}'. data.skip_lines overrides this.")
        named = self.header is not None and (request.wanted is None or count_found(request.names(), cells))
        if request.options.header is None and not named:
            role, other = ("the header", "false") if self.header else ("data, not a header", "true")
            request.note(
                f"{unit} {line} ({excerpt(', '.join(cells), 60)}) is read as {role}. If not, set data.header={other}."
            )
        places = list(self.columns())
        if places != list(range(len(places))) and request.positions():
            request.note("columns with no name and no values are not counted in positions.")


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def is_labelled_total(cells: Sequence[str]) -> bool:
    return bool(_TOTAL.fullmatch(next(filter(str.strip, cells), "")))


def find_layout(request: Request, rows: list[Row]) -> Layout:
    """Find the titles, the header and the body. `rows` holds at least one row, and no blank one."""
    options, names = request.options, request.names(required=True)
    last = 0 if options.skip_lines is not None else min(len(rows) - 1, _TITLE_ROWS)
    # "0" and "1" are what the columns of a file with no header are called, and its cells can be 0 and 1 too.
    by_name = not {str(place) for place in range(len(rows[-1][1]))}.issuperset(names)
    if by_name and options.header is not False:
        for start in range(last + 1):
            if count_found(names, rows[start][1]) == len(names) and _may_be_below_titles(rows, start, len(names)):
                # A title can be a column's name too: "Reviews" above "reviews,stars".
                again = start < last and count_found(names, rows[start + 1][1]) == len(names)
                if not (again and _filled(rows[start]) < _filled(rows[start + 1])):
                    return Layout(rows[:start], rows[start], rows[start + 1 :])
    start = min(_count_titles(rows), last)
    first = rows[start][1]
    if options.header is not None:
        headed = options.header
    elif by_name or count_found(request.names(), first) > len(names):
        headed = True
    else:
        later = [index for index in range(start + 1, min(last, 5) + 1) if _may_be_below_titles(rows, index, 0)]
        clear = next((index for index in (start, *later) if _is_clearly_header(rows[index:], index > start)), None)
        headed = clear is not None or (request.wanted is None and not any(map(is_number, first)))
        start = clear or start
    if not headed and len(rows[0][1]) == len(first):
        start = 0  # with no header to mark the start, a sparse first row is data
    return Layout(rows[:start], rows[start] if headed else None, rows[start + headed :])


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row[1])


def _after_gap(rows: list[Row], index: int) -> bool:
    line, cells = rows[index - 1]
    return rows[index][0] > line + 1 + sum(len(cell.splitlines()[1:]) for cell in cells)


def _is_comment(row: Row) -> bool:
    return row[1][0].startswith("#")


def _may_be_below_titles(rows: list[Row], start: int, names: int) -> bool:
    """Tell whether the rows before `start` can be titles. If not, this is a data row that holds a wanted name."""
    width = _filled(rows[start])
    narrow = all(_filled(row) < width or _is_comment(row) for row in rows[:start])
    return narrow or names > 1 or (start <= 5 and _after_gap(rows, start))


def _count_titles(rows: list[Row]) -> int:
    usual = Counter(map(_filled, rows[:200])).most_common(1)[0][0]
    width = Counter(len(cells) for _, cells in rows[:200]).most_common(1)[0][0]
    titles = 0
    for index, row in enumerate(rows[: min(len(rows) - 1, _TITLE_ROWS)]):
        comment = _is_comment(row) and len(row[1]) != width
        if not comment and (_filled(row) >= usual or (len(row[1]) == width == 2 and not row[1][0])):
            break  # a full row; or ",text", which is how pandas heads its index and one column
        if comment or _after_gap(rows, index + 1) or (_filled(row) == 1 and titles == index):
            titles = index + 1
    return titles


def _is_clearly_header(rows: list[Row], strict: bool) -> bool:
    """Tell whether the first row is a header. `strict` asks for more, as the rows above it would be skipped."""
    first, *body = (cells for _, cells in rows[:200])
    names = [cell.strip() for cell in first if cell.strip()]
    columns = [
        (name.strip(), [cells[place].strip() for cells in body if place < len(cells)])
        for place, name in enumerate(first[:200])
        if name.strip()
    ]
    columns = [(name, [cell for cell in cells if not is_missing(cell)]) for name, cells in columns]
    if len(names) > 1 and names == [str(place) for place in range(len(names))]:  # pandas' default names
        return any(cells and not any(map(is_number, cells)) for _, cells in columns)
    if any(is_number(name) or name in cells[1:] for name, cells in columns):
        return False
    if all(_USUAL_NAMES.fullmatch(fold(name)) for name in names):
        return True
    if any(len(cells) > 2 * strict and not is_missing(name) and all(map(is_number, cells)) for name, cells in columns):
        return True
    # A column of few labels, none of them the first row's, in a row that reads like names.
    short = all(len(name.split()) <= 3 and len(name) <= 40 and name[-1] not in ".!?" for name in names)
    return short and not strict and any(len(cells) >= 8 and min(Counter(cells).values()) > 2 for _, cells in columns)
