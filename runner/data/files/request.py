"""What the caller asks of a file, and what it is told in return."""

import codecs
import io
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import IO, Literal

from runner.data.files.open import DataFile
from runner.errors import UsageError

Unit = Literal["line", "paragraph", "file"]

START_BYTES = 64 << 10
SEPARATOR_NAMES = {",": "comma", "\t": "tab", ";": "semicolon", "|": "pipe", " ": "space"}


@dataclass(kw_only=True)
class ReadOptions:
    """The keys that say how a file is read: data.header and so on. None leaves the choice to the reader.

    The settings of every source that reads files inherit them, and `ReadOptions.of(settings)` checks them.
    """

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    skip_lines: int | None = None
    class_names: bool | None = None
    # Set for a run that an earlier release began, which keeps its rows: merged by stray quotes, or with an error as "".
    lenient: bool | None = None

    @property
    def describes_a_table(self) -> bool:
        return (self.header, self.separator, self.quoting) != (None, None, None)

    @staticmethod
    def of(settings: object) -> "ReadOptions":
        """Pick these keys from settings that have more, and check them."""
        options = ReadOptions(**{key.name: getattr(settings, key.name) for key in fields(ReadOptions)})
        options._settle()
        return options

    def _settle(self) -> None:
        # A shell or an override's grammar gets in the way of a bare comma or tab, so names work too.
        marks = {name: mark for mark, name in SEPARATOR_NAMES.items()} | {"\\t": "\t", "point": ".", "dot": "."}
        for key in ("separator", "decimal"):
            value = getattr(self, key)
            setattr(self, key, marks.get(str(value).lower(), value))
        mark, lines = self.separator, self.skip_lines
        for key, valid, expected in (
            ("header", isinstance(self.header, bool), "true or false"),
            ("class_names", isinstance(self.class_names, bool), "true or false"),
            ("quoting", isinstance(self.quoting, bool), "true or false"),
            ("decimal", self.decimal in (".", ","), "point or comma"),
            ("sheet", type(self.sheet) in (str, int), "a sheet's name, or its position from 0"),
            ("skip_lines", type(lines) is int and lines >= 0, "a number of lines, 0 or more"),
            ("encoding", _is_encoding(self.encoding), "a text encoding, such as utf-8, cp1252 or shift_jis"),
            (
                "separator",
                isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0',
                "comma, tab, semicolon, pipe, space or one ASCII character",
            ),
        ):
            if getattr(self, key) is not None and not valid:
                raise UsageError(f"data.{key} must be {expected}, not {getattr(self, key)!r}.")


def _is_encoding(name: object) -> bool:
    try:
        "a".encode(str(name))
        return codecs.lookup(str(name)).incrementaldecoder is not None
    except (LookupError, ValueError):
        return False


@dataclass(frozen=True)
class Wanted:
    key: str  # the config key, for messages
    column: str | int  # a name, or a position from 0
    optional: bool = False
    per_word: bool = False  # each cell is a list with an entry for each word, so the file may be in CoNLL format


@dataclass
class Request:
    """One reading of one file. Making it reads the file's start."""

    file: DataFile
    wanted: Sequence[Wanted] | None
    options: ReadOptions
    documents: bool = False  # the caller reads running text, so a file that is not clearly a table is plain text
    unit: Unit | None = None  # what a row of plain text is
    notices: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    encoding: str | None = None  # once it has been chosen
    decoded_start: str | None = None  # kept by `text_start`, since every format looks at it

    def __post_init__(self) -> None:
        self.options = ReadOptions.of(self.options)
        self.stored = self.file.stored()  # of the latest opening; its position is how far the reading has come
        with self.file.open(stored=self.stored) as stream:
            self.start = stream.read(START_BYTES)

    def open(self, seekable: bool = False) -> AbstractContextManager[IO[bytes]]:
        """Give the unpacked bytes from the first one. A small file is fetched only once."""
        if len(self.start) < START_BYTES:
            return self.file.reporting_damage(io.BytesIO(self.start))
        self.stored = self.file.stored()
        return self.file.open(seekable, self.stored)

    @property
    def wants_words(self) -> bool:
        return any(asked.per_word for asked in self.wanted or ())

    def columns(self, required: bool = False) -> list[str | int]:
        """Return the names and positions that are asked for. With `required`, the optional ones are left out."""
        return [asked.column for asked in self.wanted or () if not (required and asked.optional)]

    def names(self, required: bool = False) -> list[str]:
        """Return the columns that are asked for by name."""
        return [column for column in self.columns(required) if isinstance(column, str)]

    def positions(self) -> list[int]:
        return [column for column in self.columns() if isinstance(column, int)]

    def note(self, message: str) -> None:
        if (notice := f"{self.file}: {message}") not in self.notices:
            self.notices.append(notice)

    def refuse(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.file}, line {line}: {message}")

    def allow(self, kind: str, *keys: str) -> None:
        """Refuse every option but these, and those that hold for a file of any format."""
        if self.unit and "unit" not in keys:
            raise UsageError(f"{self.file} has rows of its own, and data.unit is for plain text. Remove it.")
        allowed = (*keys, "decimal", "class_names", "lenient")
        for option in fields(self.options):
            if option.name not in allowed and getattr(self.options, option.name) is not None:
                raise UsageError(f"data.{option.name} does not apply to {self.file}, which is {kind}. Leave it out.")
