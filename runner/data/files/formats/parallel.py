"""Parallel text: a file for each column, as train.de and train.en, whose lines belong together."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from runner.data.files.decoding import text_start
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.blocks import DecodedFile
from runner.data.files.formats.layout import Row
from runner.data.files.open import DataFile
from runner.data.files.request import Request
from runner.errors import UsageError


@dataclass(frozen=True)
class ParallelFiles(DataFile):
    """It has the location and the name of the first of its `sides`, each of which is a column's name and its file."""

    sides: tuple[tuple[str, DataFile], ...] = ()


def side_of(file: DataFile, columns: Sequence[str]) -> tuple[str, str] | None:
    """Return the last of these columns that is a word of the file's name, and what its other sides are named like."""
    words = re.split(r"([._-])", file.base_name)
    for place in reversed(range(len(words))):
        if words[place] in columns and len(words) > 1:
            folder = str(file).rpartition("/")[0]
            return words[place], "".join([folder, "/", *words[:place], "*", *words[place + 1 :]])
    return None


def paired(files: Sequence[DataFile], columns: Sequence[str]) -> list[DataFile]:
    """Put together the files that are named after these columns. A file of inputs may be without the others."""
    groups: dict[str, dict[str, DataFile]] = {}
    for file in sorted(files, key=str):
        if side := side_of(file, columns):
            groups.setdefault(side[1], {}).setdefault(side[0], file)
    # Without a partner, a name such as my_text.txt says nothing.
    if not any(
        len(own) > 1 or (len(columns) == 1 and re.search(r"\.\*(\.txt)?$", like)) for like, own in groups.items()
    ):
        return []
    firsts = [(own[columns[0]], own) for own in groups.values() if columns[0] in own]
    return [
        ParallelFiles(one.location, one.name, one.size, one.members, one.retry, (*own.items(),)) for one, own in firsts
    ]


class Parallel(RowFormat):
    @classmethod
    def recognizes(cls, request: Request) -> bool:
        """A file alone that starts with the name of its column is a table."""
        sides = request.file.sides if isinstance(request.file, ParallelFiles) else ()
        return len(sides) > 1 or any(name not in re.split(r"[\t,;]", _first_line(request)) for name, _ in sides)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("parallel text", "encoding")
        assert isinstance(request.file, ParallelFiles)
        self.header, self._files = [name for name, _ in request.file.sides], [file for _, file in request.file.sides]
        self.hint = "In parallel text, each column is a file with that name as its extension."

    def _lines(self, file: DataFile) -> Iterator[str]:
        """A carriage return within a line must not end it, or all later lines would be paired with the wrong ones."""
        request = replace(self.request, file=file, encoding=None, decoded_start=None)
        end = b"\r" if b"\r" in request.start and b"\n" not in request.start else b"\n"
        lines = io.TextIOWrapper(io.BufferedReader(DecodedFile(request)), "utf-8", newline=end.decode())
        return (line.rstrip("\r\n") for line in lines)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        lengths, is_uneven = [0] * len(self._files), False
        for number, lines in enumerate(zip_longest(*map(self._lines, self._files)), 1):
            if any(line and line.strip() for line in lines):
                lengths = [length if line is None else number for length, line in zip(lengths, lines, strict=True)]
                if not (is_uneven := None in lines):
                    yield number, [lines[column] for column in columns]
        if is_uneven:
            each = " and ".join(f"{file} has {n:,} lines" for file, n in zip(self._files, lengths, strict=True))
            raise UsageError(f"{each}. Parallel text needs equally many in each file. Find the line that is missing.")


def _first_line(request: Request) -> str:
    return text_start(request).partition("\n")[0].strip()
