""".smi files: a SMILES string a line, then optionally whitespace and a name; with or without a header."""

import re
from collections.abc import Iterator, Sequence

from runner.data.files.columns import fold
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.dialect import read_head
from runner.data.files.formats.layout import Row
from runner.data.files.formats.records import numbered_lines
from runner.data.files.request import Request

_MOLECULE = re.compile(r"(?=[A-Za-z\[*])(?:\[[^\]\s]+\]|Cl|Br|[BCNOPSFIbcnops*\d()=#$:/\\.%+~-])+")


class Smiles(RowFormat):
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
