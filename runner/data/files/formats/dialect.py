"""Works out how a delimited file is written, from its first lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from runner.data.files import limits
from runner.data.files.columns import count_found
from runner.data.files.formats.blocks import NO_SEPARATOR, line_blocks
from runner.data.files.formats.layout import HEAD_ROWS, Layout, Row, find_layout, is_blank
from runner.data.files.numbers import is_number
from runner.data.files.request import SEPARATOR_NAMES, Request

# On a tie the rarer mark wins: "good;4,5" has a decimal comma.
_CANDIDATES = ("\t", ";", "|", ",")
_HEAD_BYTES = 1 << 18


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: bool = True
    spaced: bool = False  # a space follows each separator

    def parse(self, text: str, first_line: int) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_BYTES))
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
        )
        line = first_line
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num


@dataclass(frozen=True)
class Reading:
    dialect: Dialect
    layout: Layout
    names_found: int
    fit: float  # the share of rows as wide as the first

    @property
    def width(self) -> int:
        return len(self.layout.first[1])


def read_head(request: Request) -> tuple[int, str, bool]:
    """Return the number of the first line, the start of the text, and whether that is all of it."""
    first, head = 0, b""
    for line, block in line_blocks(request, request.options.skip_lines or 0):
        if len(head) >= _HEAD_BYTES and re.search(rb"[^\s,;|]", head):
            return first, head.decode(), False
        first, head = first or line, head + block
        if len(head) > limits.ROW_BYTES:
            break
    return first, head.decode(), True


def sniff(request: Request) -> Reading | None:
    """Return the best reading of the file's start, or None if the file is empty."""
    options = request.options
    line, text, whole = read_head(request)
    separator = options.separator
    if declared := re.match(r'"?sep=([\t -~])"?[,;\t]*(\r\n|\r|\n)', text, re.I):  # Excel's hint
        line, text, separator = line + 1, text[declared.end() :], separator or declared[1]
    candidates = [separator] if separator else [mark for mark in _CANDIDATES if mark in text] + [NO_SEPARATOR]
    dialects = [Dialect(mark, options.quoting is not False) for mark in candidates]
    if options.quoting is None and "\t" in candidates and '"' in text:
        dialects.insert(1, Dialect("\t", quoting=False))
    readings = [reading for dialect in dialects if (reading := _read(request, dialect, text, line, whole))]
    if not readings:
        return None
    best = max(readings, key=lambda reading: _rank(request, reading, readings))
    if best.width == 1 and not separator:
        best = readings[-1]
    rivals = {reading.dialect.separator for reading in readings if reading.width > 1 and reading.fit == 1}
    if not separator and not best.names_found and (len(rivals) > 1 or (best.width == 1 and len(candidates) > 1)):
        chosen = f"{SEPARATOR_NAMES[best.dialect.separator]}-separated" if best.width > 1 else "one column"
        request.note(f"read as {chosen}. If that is wrong, set data.separator.")
    if best.width > 1 and best.dialect.separator in ",;|" and _is_spaced(best):
        return _read(request, replace(best.dialect, spaced=True), text, line, whole)
    return best


def _read(request: Request, dialect: Dialect, text: str, line: int, whole: bool) -> Reading | None:
    rows = list(islice((row for row in dialect.parse(text, line) if not is_blank(row[1])), HEAD_ROWS))
    if not rows:
        return None
    if not whole and 2 < len(rows) < HEAD_ROWS:
        rows.pop()  # it may stop inside a quoted cell
    layout = find_layout(request, rows)
    width = len(layout.first[1])
    body = [cells for _, cells in layout.body]
    fitting = sum(len(cells) >= width and is_blank(cells[width:]) for cells in body) + (layout.header is not None)
    found = count_found(request.names(), layout.header[1]) if layout.header else 0
    return Reading(dialect, layout, found, fitting / (len(body) + (layout.header is not None)))


def _rank(request: Request, reading: Reading, readings: list[Reading]) -> tuple[float, ...]:
    """Return a sort key: the wanted names count most, then a table whose rows fit, and then one column."""
    layout, mark = reading.layout, reading.dialect.separator
    positions = set(request.columns(required=True))
    several = bool(positions - {0, "0"}) and (len(positions) > 1 or not request.names(required=True))
    sentences = mark in ",;" and layout.header is None and not several and _is_spaced(reading)
    # A table with a few broken rows must stay a table, and be refused.
    enough = 0.5 if layout.header or several or mark == "\t" else 0.9
    if reading.width == 1 or reading.fit < enough or sentences:
        return reading.names_found, False, several and reading.width > 1, reading.fit * several, mark == NO_SEPARATOR
    # A wrong separator can look right by passing the real header off as a title.
    late = any(other.width > 1 and other.fit == 1 and other.layout.first[0] < layout.first[0] for other in readings)
    has_numbers = bool(layout.body) and any(map(is_number, layout.body[0][1]))
    return reading.names_found, True, not late, reading.fit, has_numbers, not _is_spaced(reading)


def _is_spaced(reading: Reading) -> bool:
    """Tell whether the first row has a space after every separator, and the others after their first."""
    first = reading.layout.first[1][1:]
    seconds = [cells[1] for _, cells in reading.layout.body[:100] if len(cells) > 1]
    return not is_blank(first) and all(cell[:1] in ("", " ") for cell in first + seconds)
