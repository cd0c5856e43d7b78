"""Running text, whose rows are lines, paragraphs or whole files. Only a caller that reads documents asks for it."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from runner.data.files.decoding import text_start
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.dialect import sniff
from runner.data.files.formats.layout import Row
from runner.data.files.request import Request

_LONGEST_TEXT = 100_000  # characters; a text is cut there, so a file without line ends is never held whole
_LONGEST_NAME = 40  # a longer cell in a header shows that it is a sentence
_TABLE_NAME = re.compile(r".*\.(csv|tsv|xls[xmb]?|ods|jsonl?|ndjsonl?)", re.I)
_MAYBE_HEADER = re.compile(
    r'(^|[,;\t|]) ?"?text"? ?([,;\t|]|$)|\A("?\w[\w .-]{0,30}"?)?([,;\t|]"?\w[\w .-]{0,30}"?)+$', re.I | re.M
)
JSON_OBJECT = re.compile(r'\s*\{ *("[^"\n]*" *:|\})')


class PlainText(RowFormat):
    raw_records = True

    @classmethod
    def is_demanded(cls, request: Request) -> bool:
        """Say whether the file is plain text whatever it looks like, because data.unit says so."""
        return request.unit is not None and _may_be_plain(request, [0])

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        if not _may_be_plain(request) or request.options.describes_a_table:
            return False
        if not _MAYBE_HEADER.search(text_start(request)[:2000]):  # spares most files the cost of sniffing
            return True
        reading = sniff(request)
        if reading is None or reading.layout.header is None:
            return True
        if not reading.layout.body:  # a header alone, or one sentence with commas
            return reading.width == 1 or any(" " in name for name in reading.layout.header[1])
        if reading.width == 1:
            return not (reading.names_found and request.names(required=True)) or bool(reading.layout.titles)
        return reading.fit < 0.9 or any(len(name) > _LONGEST_NAME for name in reading.layout.header[1])

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("plain text", "encoding", "skip_lines", "unit")
        request.notices[:] = [notice for notice in request.notices if "data.separator" not in notice]
        self.header = ["text"]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for number, text in enumerate(self._texts(), 1):
            if text.strip():
                yield number, [text] * len(columns)

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        return islice(self._texts(), skip, None)

    def _texts(self) -> Iterator[str]:
        lines = islice(self.lines(_LONGEST_TEXT), self.request.options.skip_lines, None)
        unit = self.request.unit or "line"
        if unit == "line":
            yield from (line.rstrip("\n") for line in lines)
            return
        held: list[str] = []
        size = 0
        for line in lines:
            held.append(line)
            size += len(line)
            if size >= _LONGEST_TEXT or (unit == "paragraph" and line.isspace()):
                if text := "".join(held).rstrip():
                    yield text
                held, size = [], 0
        if held:
            yield "".join(held).rstrip()


def _may_be_plain(request: Request, *also: list[int]) -> bool:
    if not request.documents or request.columns(required=True) not in ([], ["text"], *also):
        return False
    # The name counts too, or one stray first line would have a model trained on the JSON around the texts.
    return not _TABLE_NAME.fullmatch(request.file.base_name) and not JSON_OBJECT.match(text_start(request))
