"""A comparison on standard output."""

from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from runner.analysis.comparison import Comparison
from runner.analysis.tables import Table, main_tables, plain

_STYLES = {"better": "bold green", "worse": "bold red"}
_GAP = 2
_WRAPPED_WIDTH = 26  # A text column counts as no wider than this: it can wrap, and a number cannot.


def show(comparison: Comparison) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # In a file or a pipe, a row stays on one line.
    for table in main_tables(comparison):
        console.print(_text(table.title, console, "bold"))
        for columns in _fitting(table, console.width):
            grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for index in columns:
                numeric = index in table.numeric
                title = _text(table.header[index], console)
                grid.add_column(title, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
            for row in table.rows:
                grid.add_row(*(_text(row[index], console, _STYLES.get(row[index], "")) for index in columns))
            console.print(grid, "")
    for note in comparison.notes:
        console.print(_text(note, console))


def _text(text: str, console: Console, style: str = "") -> Text:
    """Wrap a text for rich, which would read a str as markup."""
    return Text(plain(text).encode(console.encoding, "backslashreplace").decode(console.encoding), style)


def _fitting(table: Table, room: int) -> Iterator[list[int]]:
    """Yield the columns in as many parts as the terminal's width needs, each led by the first."""
    widths = [max(map(cell_len, column)) for column in zip(table.header, *table.rows, strict=True)]
    widths = [width if index in table.numeric else min(width, _WRAPPED_WIDTH) for index, width in enumerate(widths)]
    part = [0]
    for index in range(1, len(widths)):
        if len(part) > 1 and sum(widths[column] + _GAP for column in part) + widths[index] > room:
            yield part
            part = [0]
        part.append(index)
    yield part
