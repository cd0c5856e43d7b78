"""Numbers as people write them: 1,234.5 and 1.234,5 and 1 234,5 and −3 and (3) and $3 and 3%."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt
from runner.data.files.request import Request
from runner.errors import UsageError

_MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "<na>", "#n/a", "#na", "\\n", "?"}
_MARK_NAMES = {".": "point", ",": "comma"}
_PLAIN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"
_THOUSANDS_OR_POINT = r"^-?[1-9]\d{0,2}\.\d{3}$"
_SYMBOLS = str.maketrans("−–‐‑’٫٬", "----'.'")
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿]|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|kr|zł)"
_SPELLING = re.compile(
    rf"(?P<sign>[-+])? ?(?P<before>{_CURRENCY})? ?(?P<inner>[-+])?(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)"
    rf"(?:[eE](?P<exponent>[-+]?\d{{1,3}}))?(?P<trailing>-)? ?(?P<after>%|{_CURRENCY})?"
)
# By decimal mark. Groups of thousands are threes, or India's 12,34,567.
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}' ])\d{{3}}(?:\2\d{{3}})*"
        rf"|[1-9]\d?(?:{other}\d\d)+{other}\d{{3}})(?:[{mark}](\d*))?"
    )
    for mark, other in ((".", ","), (",", r"\."))
}


@dataclass(frozen=True)
class Spelling:
    values: dict[str, float]  # by decimal mark; only the marks under which it is a number
    unit: str = ""


def _spelling(cell: str) -> Spelling:
    text = cell.strip()
    if len(text) > 400:
        return Spelling({})
    if not text.isascii():
        # Not NFKC on the whole cell: it would turn 10² into 102.
        text = "".join(_ascii(letter) for letter in text).translate(_SYMBOLS).strip()
    bracketed = text.startswith("(") and text.endswith(")")
    found = _SPELLING.fullmatch(text[1:-1] if bracketed else text)
    if not found:
        return Spelling({})
    signs = "-" * bracketed + "".join(found[part] or "" for part in ("sign", "inner", "trailing"))
    exponent = int(found["exponent"] or 0) - 2 * (found["after"] == "%")
    values = {}
    for mark, pattern in _DIGITS.items():
        if len(signs) < 2 and (parts := pattern.fullmatch(found["digits"])):
            value = float(f"{signs}0{re.sub('[^0-9]', '', parts[1])}.{parts[3] or 0}e{exponent}")
            if math.isfinite(value):
                values[mark] = value
    return Spelling(values, (found["before"] or "") + (found["after"] or ""))


def _ascii(letter: str) -> str:
    if letter.isdecimal():
        return str(unicodedata.decimal(letter))
    if unicodedata.category(letter) == "Cf":
        return ""
    return unicodedata.normalize("NFKC", letter) if letter.isspace() or "！" <= letter <= "～" else letter


def is_missing(cell: str) -> bool:
    return len(cell) < 100 and cell.strip().lower() in _MISSING


def readings(cell: str) -> list[float]:
    """Return what the cell would be with a decimal point, and with a decimal comma."""
    return list(_spelling(cell).values.values())


def is_number(cell: str) -> bool:
    return bool(readings(cell))


def looks_numeric(cells: pa.Array | pa.ChunkedArray) -> bool:
    """Tell whether all cells are numbers or missing.

    Codes such as 007 and 12e345 are not numbers. Infinity is, so that it is refused as a number and not made a class.
    """
    cells = cells.drop_null()
    if pc.any(pc.match_substring_regex(cells, r"^\s*0\d+\s*$")).as_py():
        return False
    rest = pc.unique(cells.filter(pc.invert(pc.match_substring_regex(cells, _PLAIN))))
    texts = (cell.as_py() for cell in rest)
    return all(
        is_missing(text) or is_number(text) or re.fullmatch(r"\s*[-+]?inf(inity)?\s*", text, re.I) for text in texts
    )


class Numbers:
    """Parses one file's numbers, and remembers the decimal mark that each column has shown."""

    def __init__(self, request: Request, locate: Callable[[int], str], comma_likely: bool) -> None:
        self.decimal = request.options.decimal
        self._request, self._locate, self._comma_likely = request, locate, comma_likely
        self._marks: dict[str, str] = {}
        self._units: dict[str, str] = {}

    def parse(self, cells: pa.Array, column: str, first_row: int, typed: bool) -> np.ndarray:
        def refuse(cell: str, problem: str) -> NoReturn:
            place = self._locate(first_row + pc.index(cells, cell).as_py())
            raise UsageError(f"{place}: '{excerpt(cell, 40)}' in column '{column}' {problem}")

        # Arrow casts the plain cells; Python sees each distinct other cell once.
        is_plain = pc.match_substring_regex(cells, _PLAIN)
        plain = cells.filter(is_plain)
        encoded = cells.filter(pc.invert(is_plain)).dictionary_encode()
        others = encoded.dictionary.to_pylist()
        spellings = {cell: _spelling(cell) for cell in others if not is_missing(cell)}
        for cell, spelling in spellings.items():
            if not spelling.values:
                refuse(cell, "is not a number. Correct it, or leave the cell empty.")
            if spelling.unit and self._units.setdefault(column, spelling.unit) != spelling.unit:
                refuse(cell, f"has another unit than the {self._units[column]} before it. Use one unit.")

        # One pointed cell of each kind stands for all the plain ones.
        pointed = plain[:0] if typed else plain.filter(pc.match_substring(plain, "."))
        unsure = pc.match_substring_regex(pointed, _THOUSANDS_OR_POINT)
        samples = pointed.filter(pc.invert(unsure))[:1].to_pylist() + pointed.filter(unsure)[:1].to_pylist()
        witnesses = {cell: _spelling(cell) for cell in samples} | spellings
        mark = self._settle(column, witnesses, refuse, mixed=len(pointed) < len(plain))

        if mark == "," and len(pointed):
            plain = pc.replace_substring(plain, ".", "")
        mask = is_plain.to_numpy(zero_copy_only=False)
        result = np.empty(len(cells))
        result[mask] = plain.cast(pa.float64()).to_numpy()
        values = [spellings[cell].values[mark] if cell in spellings else np.nan for cell in others]
        result[~mask] = np.array(values, float)[encoded.indices.to_numpy()]
        if (infinite := np.flatnonzero(np.isinf(result))).size:
            refuse(cells[infinite[0]].as_py(), "is too large a number.")
        return result

    def _settle(
        self, column: str, spellings: dict[str, Spelling], refuse: Callable[[str, str], NoReturn], mixed: bool
    ) -> str:
        """Decide the column's decimal mark. `mixed` says that it also has whole numbers with no mark."""
        given = self._request.options.decimal
        mark = given or self._marks.get(column)
        for cell, spelling in spellings.items():
            if len(spelling.values) == 1:
                mark = mark or next(iter(spelling.values))
                if mark not in spelling.values:
                    reason = "data.decimal says" if given else "other cells have"
                    fix = "Write all its numbers one way, and check data.decimal."
                    refuse(cell, f"is not a number with a decimal {_MARK_NAMES[mark]}, which {reason}. {fix}")
        unsure = [cell for cell, spelling in spellings.items() if len(set(spelling.values.values())) > 1]
        if mark is None and not unsure:
            return "."
        mark = mark or self.decimal
        if mark is None:
            # 1.234 alone is the usual float. Beside 850, or among semicolons, it may well be a thousand.
            doubtful = [cell for cell in unsure if "," in cell or mixed or self._comma_likely]
            if doubtful:
                low, high = sorted(spellings[doubtful[0]].values.items(), key=lambda item: abs(item[1]))
                choices = [f"data.decimal={_MARK_NAMES[mark]} for {value:g}" for mark, value in (low, high)]
                refuse(doubtful[0], f"can be read in two ways. Set {' or '.join(choices)}.")
            self._request.note(f"'{unsure[0]}' in column '{column}' is read with a decimal point; see data.decimal.")
            mark = "."
        self._marks[column] = self.decimal = mark
        return mark
