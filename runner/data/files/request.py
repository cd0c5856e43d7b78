"""What the caller asks of a file, and what it is told in return."""

import codecs
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from runner.data.files.unpacking import TableFile
from runner.errors import UsageError

SEPARATOR_NAMES = {",": "comma", "\t": "tab", ";": "semicolon", "|": "pipe", " ": "space"}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the config key data.<field>. None means: work it out."""

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    skip_lines: int | None = None

    @staticmethod
    def of(settings: object) -> "ReadOptions":
        """These keys alone, from settings that have more."""
        return ReadOptions(**{each.name: getattr(settings, each.name) for each in fields(ReadOptions)})

    def __post_init__(self) -> None:
        # A shell or an override's grammar gets in the way of a bare comma or tab, so names work too.
        marks = {name: mark for mark, name in SEPARATOR_NAMES.items()} | {"\\t": "\t", "point": ".", "dot": "."}
        for key in ("separator", "decimal"):
            value = getattr(self, key)
            object.__setattr__(self, key, marks.get(str(value).lower(), value))
        mark, lines = self.separator, self.skip_lines
        for key, valid, expected in (
            ("header", isinstance(self.header, bool), "true or false"),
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


@dataclass
class Request:
    file: TableFile
    wanted: Sequence[Wanted] | None
    options: ReadOptions
    notices: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    def names(self, required: bool = False) -> list[str]:
        """The columns that are asked for by name."""
        wanted = [each for each in self.wanted or () if not (required and each.optional)]
        return [each.column for each in wanted if isinstance(each.column, str)]

    def note(self, message: str) -> None:
        if (notice := f"{self.file}: {message}") not in self.notices:
            self.notices.append(notice)

    def refuse(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.file}, line {line}: {message}")

    def allow(self, kind: str, *keys: str) -> None:
        """Refuse every option but these, and `decimal`: any format can hold numbers as text."""
        for option in fields(self.options):
            if option.name not in (*keys, "decimal") and getattr(self.options, option.name) is not None:
                raise UsageError(f"data.{option.name} does not apply to {self.file}, which is {kind}. Leave it out.")
