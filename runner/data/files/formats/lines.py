"""Files of a record a line, with no separator between cells: lines that start with a label, and .smi molecules."""

import re
from collections.abc import Iterator, Sequence

from runner.console import excerpt
from runner.data.files.columns import fold
from runner.data.files.decoding import text_start
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.blocks import numbered_lines
from runner.data.files.formats.dialect import read_head
from runner.data.files.formats.layout import Row
from runner.data.files.request import Request

_MOLECULE = re.compile(r"(?=[A-Za-z\[*])(?:\[[^\]\s]+\]|Cl|Br|[BCNOPSFIbcnops*\d()=#$:/\\.%+~-])+")


class FastText(RowFormat):
    """`__label__spam Buy now`. Several labels on a line are joined by spaces. The columns have fixed names."""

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


class Smiles(RowFormat):
    """A SMILES string, then optionally whitespace and a name; with or without a header."""

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        """Accept bare molecules under any file name, and leave a table that is only called .smi to another format."""
        named = request.file.base_name.lower().endswith((".smi", ".smiles"))
        if request.options.separator or not (named or "smiles" in map(fold, request.names())):
            return False
        lines = [line for line in read_head(request)[1][:65536].splitlines() if line.strip() and line[0] != "#"]
        if not lines or _MOLECULE.fullmatch(lines[0].split()[0]):
            return bool(lines) and "smiles" not in lines[0].lower()
        first = lines[0].split()[0]
        is_tsv = "\t" in lines[0] and (lines[0].count("\t") > 1 or " " in lines[0] or fold(first) != "smiles")
        return named and not re.search('[,;|"]', first) and not is_tsv

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("a SMILES file", "header", "encoding", "skip_lines")
        lines = self._lines()
        line, first = next(lines, (0, ""))
        if not first:
            raise self.empty()
        headed = request.options.header
        if headed is None:
            headed = "smiles" in first.lower() or fold(first.split()[0]) in ("smi", "structure", "molecule")
        self._header_line = line if headed else 0
        self.header = first.split() if headed else ["smiles", "name"]
        if not any("smiles" in fold(name) for name in self.header[1:]):
            asked = {fold(name) for name in request.names()}
            self.header[0] = "smiles" if "smiles" in asked - {fold(self.header[0])} else self.header[0]

    def _lines(self) -> Iterator[tuple[int, str]]:
        return ((number, text) for number, text in numbered_lines(self.request) if text[0] != "#")

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        width = max(len(self.header), 2)
        for number, line in self._lines():
            if number != self._header_line:
                cells = line.split(None, width - 1) + [""] * width
                yield number, [cells[column] for column in columns]
