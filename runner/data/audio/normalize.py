"""A transcript as it is trained on and scored."""

import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from runner.errors import require

_TWO_KINDS_OF_I = ("tr", "tur", "az", "aze", "crh", "gag")  # where I goes with ı, and İ with i
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_QUOTED = re.compile(r"(?<!\S)'(\S.*?)'(?!\S)")
_LONE_APOSTROPHE = re.compile(r"(?<!\S)'+(?!\S)")


@dataclass(frozen=True)
class Normalizer:
    """Each field is the config key data.normalize.<field>."""

    case: Literal["auto", "lower", "upper", "keep"] = "auto"
    punctuation: Literal["remove", "keep"] = "remove"
    keep: str = ""
    replace: dict[str, str] = field(default_factory=dict)
    language: str | None = None

    def __post_init__(self) -> None:
        require(
            self.language is None or re.fullmatch(r"[a-z]{2,3}([-_].+)?", self.language),
            f"data.normalize.language={self.language}: give a code in lower case, such as tr or en.",
        )
        require(
            not self.keep or self.punctuation == "remove",
            "data.normalize.keep cannot apply: with data.normalize.punctuation=keep, all of it stays.",
        )
        require(
            all(isinstance(old, str) and old for old in self.replace),
            "data.normalize.replace maps texts to texts. Put each key in quotes, and leave none empty.",
        )

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        for old, new in self.replace.items():
            text = text.replace(unicodedata.normalize("NFC", old), new)
        return self.folded(text)

    def folded(self, text: str) -> str:
        """Normalise a text without the replacements, which a model's output has had already."""
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
        two_kinds = re.split("[-_]", self.language or "")[0] in _TWO_KINDS_OF_I
        if self.case == "upper":
            text = (text.replace("i", "İ") if two_kinds else text).upper()
        elif self.case != "keep":  # str.lower makes İ an i and a second, combining dot
            text = (text.replace("I", "ı") if two_kinds else text).replace("İ", "i").lower()
        if self.punctuation == "remove":
            text = text.translate(_punctuation(self.keep))
            if "'" not in self.keep:  # as quotation marks they go; in "don't" and "dogs'" they are spelling
                text = _LONE_APOSTROPHE.sub("", _QUOTED.sub(r"\1", text))
        return " ".join(text.split())


def looks_turkish(transcripts: Sequence[str]) -> bool:
    """Tell whether many sentences have a dotless ı or a dotted İ. Outside Turkish, only a rare name does."""
    return sum("ı" in text or "İ" in text for text in transcripts) > len(transcripts) / 5


@cache
def _punctuation(keep: str) -> dict[int, str]:
    """Return a table for `str.translate` that turns marks into spaces, and all apostrophes into one kind."""
    marks = {code: " " for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code))[0] == "P"}
    marks |= dict.fromkeys(map(ord, "'’‘`´"), "'")
    return {code: new for code, new in marks.items() if chr(code) not in keep}
