"""Cuts text into blocks of whole records, so that each block can be parsed alone."""

import io
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from runner.data.files import limits
from runner.data.files.decoding import count_lines, utf8_blocks
from runner.data.files.request import Request

NO_SEPARATOR = "\udcff"  # of a one-column file: as a character or as the byte FF, valid UTF-8 never holds it
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n|\r|\n)")


def line_blocks(request: Request, skip: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines after `skip` lines, each with the number of its first line."""
    line, pending, size = 1, [], 0
    for block in _terminated(request):
        end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
        pending.append(block[:end] if end else block)
        size += len(pending[-1])
        if not end:
            if size > limits.ROW_BYTES:
                raise line_too_long(request, line)
            continue
        text, start = b"".join(pending), 0
        pending, size = [block[end:]], len(block) - end
        while line <= skip and (found := _LINE.match(text, start)):
            line, start = line + 1, found.end()
        if text := text[start:]:
            yield line, text
            line += count_lines(text)


def numbered_lines(request: Request) -> Iterator[tuple[int, str]]:
    """Give each line that is not blank, stripped and with its number, after data.skip_lines."""
    for first, block in line_blocks(request, request.options.skip_lines or 0):
        for number, line in enumerate(block.splitlines(), first):
            if text := line.decode().strip():
                yield number, text


def line_too_long(request: Request, line: int) -> Exception:
    return request.refuse(line, f"the line is over {limits.ROW_BYTES // limits.MB} MB, which is the limit.")


class DecodedFile(io.RawIOBase):
    """The text as a file of UTF-8, which knows how much of the stored file it has handed out."""

    def __init__(self, request: Request) -> None:
        self._request, self._blocks = request, filter(None, utf8_blocks(request))
        self._block, self._served, self._taken = b"", 0, 0
        self._rest = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._served == self._taken:
            self._block = next(self._blocks, b"")
            self._rest, self._taken = io.BytesIO(self._block), self._taken + len(self._block)
        count = self._rest.readinto(buffer)
        self._served += count
        return count

    def bytes_read(self) -> float:
        stored = self._request.stored
        undecoded = len(self._block) if stored.position != stored.size else 0  # the decoder is a block ahead
        return stored.position * self._served / (self._taken + undecoded)


def _terminated(request: Request) -> Iterator[bytes]:
    last = b"\n"
    for block in utf8_blocks(request):
        last = block[-1:] or last
        yield block
    if last not in b"\r\n":
        yield b"\n"


def record_blocks(request: Request, skip: int, separator: str, spaced: bool = False) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole records, whose quoted cells may span lines. Refuse broken quoting: it merges rows."""
    records, open_cell = _patterns(separator, spaced)
    pending: list[bytes] = []
    line, size, retry_at = 0, 0, 0
    blocks = line_blocks(request, skip)
    while True:
        first, block = next(blocks, (0, b""))
        line = line or first
        pending.append(block)
        size += len(block)
        if block and size < retry_at:
            continue
        text = b"".join(pending)
        end = _end(records, text) if b'"' in text else len(text)
        if end:
            yield line, (whole := text[:end])
            line += count_lines(whole)
        rest = text[end:]
        if rest and (not block or not open_cell.fullmatch(rest)):
            raise BrokenQuotes(line, "a cell opens with a quote, but does not end with one")
        if len(rest) > limits.ROW_BYTES:
            raise BrokenQuotes(line, f"a quoted cell is over {limits.ROW_BYTES // limits.MB} MB, which is the limit")
        if not block:
            return
        # Doubling keeps the scans of one huge cell linear in its size.
        pending, size, retry_at = [rest], len(rest), min(2 * len(rest), limits.ROW_BYTES + 1)


class BrokenQuotes(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem


def has_stray_quotes(block: bytes, separator: str) -> bool:
    """Tell whether whole records hold a quote in an unquoted cell, which a program that quotes would not write."""
    return b'"' in block and _end(_patterns(separator, False, strays=False)[0], block) < len(block)


def _end(pattern: re.Pattern[bytes], text: bytes) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


@cache
def _patterns(separator: str, spaced: bool, strays: bool = True) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return a pattern for any number of whole records, and one for a record that stops inside a quoted cell."""
    mark = re.escape(separator)
    at_start = rf"(?:(?<![^{mark}\r\n])|(?<={mark} ))" if spaced else rf"(?<![^{mark}\r\n])"
    opened = rf'{at_start}"[^"]*+(?:""[^"]*+)*'
    quote = rf'{opened}"(?=[{mark}\r\n])' + (rf'|(?!{at_start})"' if strays else "")
    # Jumping from quote to quote, then backing up to a line's end, is several times faster than matching each line.
    quotes = rf'(?:[^"]*+(?>{quote}))*'
    records, open_cell = rf'{quotes}[^"]*[\r\n]', rf'{quotes}[^"]*+{opened}'
    return re.compile(records.encode(errors="surrogateescape")), re.compile(open_cell.encode(errors="surrogateescape"))
