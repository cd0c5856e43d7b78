"""Lines that start with their label. These files have no header, so their columns are known by fixed names."""

import re
from collections.abc import Iterator, Sequence

from runner.console import excerpt
from runner.data.files.decoding import text_start
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.layout import Row
from runner.data.files.formats.records import numbered_lines
from runner.data.files.request import Request


class FastText(RowFormat):
    """`__label__spam Buy now`. Several labels on a line are joined by spaces."""

    kind = "fastText's labelled lines"
    columns: tuple[str, ...] = ("label", "text")
    line = re.compile(r"((?:__label__[^\s,;|]+(?:\s+|$))+)(.*)", re.S)

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        # A position counts the cells between separators, so it asks for a delimited file.
        if request.options.separator or any(str(column).isdigit() for column in request.columns()):
            return False
        lines = text_start(request).split("\n")[request.options.skip_lines :]
        head = [line.strip() for line in lines[:-1] or lines if line.strip()][:10]
        fits = [bool(cls.line.match(line)) for line in head]
        return 2 * sum(fits) > len(fits) and fits[0]

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow(self.kind, "encoding", "skip_lines")
        self.header = list(self.columns)
        request.note(f"read as {self.kind}, with the columns {', '.join(self.header)}.")

    def cells(self, found: re.Match[str]) -> Sequence[str]:
        labels = [label.removeprefix("__label__") for label in found[1].split()]
        if len(labels) > 1:
            self.request.note("some lines have several labels, which are joined by spaces.")
        return " ".join(labels), found[2]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for number, line in numbered_lines(self.request):
            found = self.line.match(line)
            if not found:
                raise self.request.refuse(number, f"'{excerpt(line)}' does not start with a label. Add one.")
            cells = self.cells(found)
            yield number, [cells[column] for column in columns]


class CoarseAndFine(FastText):
    """`LOC:city Where is Oslo?`, a class and its subclass before each text."""

    kind = "lines that start with COARSE:fine"
    columns = ("label", "coarse", "fine", "text")
    line = re.compile(r"(([A-Z_]+):([a-z_]+)) +(.*)", re.S)

    def cells(self, found: re.Match[str]) -> Sequence[str]:
        return found.groups()
