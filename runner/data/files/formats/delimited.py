"""CSV, TSV and one-column text.

Arrow parses each block of whole records. A block that it refuses, or that has blank rows, goes to Python's
csv module instead, which knows the line of each row.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from runner.console import excerpt
from runner.data.files.decoding import count_lines
from runner.data.files.formats.base import CHUNK_BYTES, GridFormat
from runner.data.files.formats.blocks import NO_SEPARATOR, BrokenQuotes, has_stray_quotes, line_blocks, record_blocks
from runner.data.files.formats.dialect import Dialect, sniff
from runner.data.files.formats.layout import Row, is_blank, is_labelled_total
from runner.data.files.formats.merged_rows import MergedRows
from runner.data.files.request import Request

_BLANK = r"^[\s\pZ\x0b\x1c-\x1f\x85]*$"  # what str.strip removes
_DOUBLED_QUOTE = re.compile(rb'""[^\t\r\n]')


class Delimited(GridFormat):
    @classmethod
    def recognizes(cls, request: Request) -> bool:
        return True  # any text is at least one column

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("a text file", "header", "separator", "encoding", "quoting", "skip_lines")
        if (reading := sniff(request)) is None:
            raise self.empty()
        layout, self.separator, self._spaced = reading.layout, reading.dialect.separator, reading.dialect.spaced
        self.adopt(layout)
        self._start, self._headed = layout.first[0], layout.header is not None
        if len(self.header) == 1 and self._headed:
            self.hint += " If the file has several columns, set data.separator."
        # Programs differ in whether they end the header, the rows or both with empty cells. So a row needs
        # `_needed` cells, may have values in `_named`, and as a rule has `_width`.
        self._needed = max(self.places) + 1
        widths = {len(cells) for _, cells in layout.body}
        self._width = widths.pop() if len(widths) == 1 and min(widths) >= self._needed else reading.width
        self._named = reading.width
        is_checked = request.options.quoting is None and not request.options.lenient and reading.width > 1
        self._merged = MergedRows(reading) if is_checked else None

    @cached_property
    def _dialect(self) -> Dialect:
        quoting = self.request.options.quoting
        if quoting is None:
            quoting = self.separator not in ("\t", NO_SEPARATOR) or self._is_quoted()
            if not quoting:
                self.request.note("quotes are read as ordinary characters. If cells are quoted, set data.quoting=true.")
        return Dialect(self.separator, quoting, self._spaced)

    def _is_quoted(self) -> bool:
        """Tell whether a TSV quotes its cells or holds stray quotes. That can take a pass over the whole file."""
        skip, tidy, spans_lines, escapes = self._start - 1, True, False, False
        try:
            for line, block in record_blocks(self.request, skip, self.separator):
                if self._headed and line == self._start and block.startswith(b'"'):
                    return True
                if has_stray_quotes(block, self.separator):
                    tidy = False
                    break
                escapes = escapes or bool(_DOUBLED_QUOTE.search(block))
                if not escapes and not spans_lines:
                    spans_lines = bool(count_lines(b"".join(block.split(b'"')[1::2])))
        except BrokenQuotes:
            tidy = False
        if tidy and (escapes or not spans_lines):
            return True
        if self.separator == NO_SEPARATOR:
            if tidy:
                self.request.note("quoted text over several lines is read as one row. If not, set data.quoting=false.")
            return tidy
        # Two stray quotes can pass for one quoted cell. Then each line between them is still a whole row.
        tabs = range(self._needed - 1, max(self._width, self._named))
        lines = (line for _, block in line_blocks(self.request, skip) for line in block.splitlines())
        return not all(line.count(b"\t") in tabs or not line.strip() for line in lines)

    def _blocks(self) -> Iterator[tuple[int, bytes, bool]]:
        """Yield blocks of whole records, each with the number of its first line and whether it is the last."""
        blocks = line_blocks(self.request, self._start - 1)
        if self._dialect.quoting:
            blocks = record_blocks(self.request, self._start - 1, self.separator, self._spaced)
        try:
            for (line, block), (_, following) in pairwise(chain(blocks, [(0, b"")])):
                yield line, block, not following
        except BrokenQuotes as error:
            fix = 'Close the cell, and write a quote inside it as "". If quotes are only text, set data.quoting=false.'
            raise self.request.refuse(error.line, f"{error.problem}. {fix}") from None

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        places = [self.places[column] for column in columns]
        for line, block, final in self._blocks():
            yield from self._parse(line, block, final, places)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array | pa.ChunkedArray]]:
        places = [self.places[column] for column in columns]
        parts, size = [], 0
        for line, block, final in self._blocks():
            arrays = self._parse_quickly(line, block, places)
            if arrays is None:
                arrays = self.transposed([cells for _, cells in self._parse(line, block, final, places)])
            if arrays:
                parts.append(arrays)
                size += len(block)
            if size >= CHUNK_BYTES:
                yield [pa.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]
                parts, size = [], 0
        if parts:
            yield [pa.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]

    def _parse(self, first_line: int, block: bytes, final: bool, places: list[int]) -> Iterator[Row]:
        widest = max(self._width, self._named)
        rows = islice(self._dialect.parse(block.decode(), first_line), self._headed and first_line == self._start, None)
        merged = self._merged if b'"' in block else None
        for line, cells in self.data_rows(rows, final):
            if not self._needed <= len(cells) <= widest or not is_blank(cells[self._named :]):
                raise self._ragged(line, cells)
            if merged and (count := merged.count(cells)):
                raise self.request.refuse(
                    line,
                    f"a quoted cell runs over {count:,} lines that each look like a whole row, so two stray quotes may "
                    "have merged them. Remove those quotes, or set data.quoting=false if all quotes are only text. If "
                    "it is one cell, set data.quoting=true.",
                )
            yield line, [cells[place] for place in places]

    def _ragged(self, line: int, cells: list[str]) -> Exception:
        found = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
        fix = "Put quotes around text that holds the separator" if len(cells) > self._named else "Complete or remove it"
        return self.request.refuse(
            line,
            f"the row has {found}, but line {self._start} has {self._named}: '{excerpt(self.separator.join(cells))}'. "
            f"{fix}, or check data.separator and data.quoting.",
        )

    def _parse_quickly(self, line: int, block: bytes, places: list[int]) -> list[pa.Array] | None:
        """Parse a block with Arrow. Return None if it has a blank, repeated or broken row, which `_parse` handles."""
        # Arrow takes a byte-order mark off the start of any buffer.
        if self.separator == NO_SEPARATOR or self._spaced or block.startswith(b"\xef\xbb\xbf"):
            return None
        names = [str(place) for place in range(self._width)]
        quote = '"' if self._dialect.quoting else False
        try:
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                csv.ParseOptions(delimiter=self.separator, quote_char=quote, newlines_in_values=True),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        cells = table.slice(self._headed and line == self._start).columns
        header = ["^\ufeff?" + "".join(rf"\x{{{ord(c):x}}}" for c in name[:100]) for name in self.header_cells or ()]
        if _any_row_matches(cells, [_BLANK] * len(cells)) or (header and _any_row_matches(cells, header)):
            return None
        if any(pc.any(pc.utf8_length(extra).cast(pa.bool_())).as_py() for extra in cells[self._named :]):
            return None
        if not len(cells[0]) or is_labelled_total([column[-1].as_py() for column in cells]):
            return None
        if self._merged and b'"' in block and self._merged.are_among(cells):
            return None
        return [cells[place].combine_chunks() for place in places]


def _any_row_matches(columns: list[pa.ChunkedArray], patterns: list[str]) -> bool:
    rows = None
    for column, pattern in zip(columns, patterns, strict=False):
        matches = pc.match_substring_regex(column, pattern)
        rows = matches if rows is None else pc.and_(rows, matches)
        if not pc.any(rows).as_py():
            return False
    return True
