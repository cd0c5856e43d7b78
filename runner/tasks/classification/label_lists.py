"""Cells that hold several labels, as a list or joined by a separator, become a column of 0 and 1 for each label."""

import ast
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt
from runner.data.files.strings import as_text
from runner.data.rows.cells import Cells, is_numeric
from runner.data.rows.target_reader import TargetKeys
from runner.data.scratch import slices
from runner.errors import UsageError, require
from runner.tasks.classification.classes import MOST_INTEGER_CLASSES

_CELLS_AT_ONCE = 1 << 22
_NAMED_SEPARATORS = {"comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "tab": "\t"}
_CELLS_LOOKED_AT = 5000
_ROWS_COMPARED = 200
_AS_CLASSES = "If each distinct cell is one class, set data.task=multiclass."
_PYTHON_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?(?![\d.])"""


def parse_list(cell: str) -> list[Any] | None:
    """Read a list as JSON, Python or numpy writes it, or with bare words as in [a, b]. Give None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    inner = cell[1:-1]
    try:
        if re.fullmatch(rf"\s*(?:(?:{_PYTHON_ITEM})[\s,]*)*", inner) and "\\" not in inner:
            # Python itself would read numpy's ['a' 'b'] as ['ab'].
            return [item[1:-1] if item[0] in "'\"" else float(item) for item in re.findall(_PYTHON_ITEM, inner)]
        if cell[0] != "[":
            return None
        if not re.search(r"""['"\[{]""", inner):
            return inner.split(",")
        try:
            parsed = json.loads(cell)
        except ValueError:
            parsed = ast.literal_eval(cell)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return None
    return parsed if isinstance(parsed, list) else None


@dataclass
class LabelLists:
    """One column of lists. With `width`, a list has a number for each label, as in [0, 1, 0], and not their names."""

    cells: Cells
    column: str
    text: pa.ChunkedArray
    separator: str | None = None
    width: int | None = None

    def count(self) -> Counter[str]:
        """Count the rows that have each label."""
        counts = Counter(dict.fromkeys(map(str, range(self.width or 0)), 0))
        for _, distinct, places in self._read():
            for labels, rows in zip(distinct, np.bincount(places).tolist(), strict=True):
                counts.update({label: rows * (value >= 0.5) for label, value in labels.items()})
        return counts

    def holding(self, labels: Sequence[str]) -> np.ndarray:
        """Mark the rows that have any of these labels."""
        return self.cells.scratch.array(
            np.array([any(map(own.get, labels)) for own in distinct], dtype=bool)[places]
            for _, distinct, places in self._read()
        )

    def flags(self, labels: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield float64 [rows, labels], for a slice of the rows at a time."""
        place_of = {label: place for place, label in enumerate(labels)}
        for _, distinct, places in self._read(max(1, _CELLS_AT_ONCE // len(labels))):
            flags = np.zeros((len(distinct), len(labels)))
            for row, own in enumerate(distinct):
                for label in own.keys() & place_of.keys():
                    flags[row, place_of[label]] = own[label]
            yield flags[places]

    def _read(self, size: int | None = None) -> Iterator[tuple[slice, list[dict[str, float]], np.ndarray]]:
        """For each slice of rows, yield the labels of its distinct cells, and which of these each row has."""
        for rows in slices(len(self.text), size):
            distinct = pc.unique(self.text[rows])
            places = pc.index_in(self.text[rows], distinct).to_numpy()
            yield rows, [self._labels(cell) for cell in distinct.to_pylist()], places

    def _labels(self, cell: str) -> dict[str, float]:
        items = parse_list(cell) if cell else []
        if items is None and self.separator is not None:
            items = cell.split(self.separator.strip() or None)
        if items is None or any(isinstance(item, list | dict) for item in items):
            raise self._refusal(cell, "is not a list of labels, unlike the other cells")
        if self.width and cell:
            if not is_vector(items, self.width):
                raise self._refusal(cell, f"is not {self.width} numbers from 0 to 1, unlike the other cells")
            return {str(place): float(value) for place, value in enumerate(items)}
        names = (normalize("NFC", as_text(item).strip()) for item in items)
        return dict.fromkeys(filter(None, names), 1.0)

    def _refusal(self, cell: str, problem: str) -> UsageError:
        place = self.cells.locate(pc.index(self.text, cell).as_py())
        return UsageError(f"{place}: '{excerpt(cell)}' in '{self.column}' {problem}. Correct it.")

    def column_names(self, labels: Sequence[str]) -> list[str]:
        """Name a column after each label, with the target's name before it where another column is called so."""
        taken = set(self.cells.table.column_names)
        names = [f"{self.column}={label}" if label in taken or label[0] == "_" else label for label in labels]
        require(len(set(names)) == len(names), "data.labels lists a label twice. List each once.")
        return names


def is_vector(items: list[Any], width: int) -> bool:
    return len(items) == width and all(isinstance(item, int | float) and 0 <= item <= 1 for item in items)


def find_lists(
    cells: Cells, column: str, text: pa.ChunkedArray, labels: Sequence[str] | None, keys: TargetKeys
) -> LabelLists | None:
    """Return the column's lists of labels if it has them. Refuse a target that needs another task or a separator."""
    if keys.label_separator is not None:
        return LabelLists(cells, column, text, _NAMED_SEPARATORS.get(keys.label_separator, keys.label_separator))
    if _are_listed(text, labels):
        return None
    counts = _first_distinct(text)
    lists = {cell: items for cell in counts if (items := parse_list(cell)) is not None}
    # A word in brackets, such as [deleted], is a class.
    clear = any(re.search(r"""[,'"]|^\[[\d\s.]*\]$""", cell) for cell in lists)
    if clear and sum(counts[cell] for cell in lists) > counts.total() / 2:
        return _from_lists(cells, column, text, lists)
    if is_numeric(text):
        if not keys.decimal_known and (example := _numbers_joined_by_commas(counts)):
            raise _needs_separator(column, example, ",", "If the comma is a decimal mark, set data.decimal=comma.")
        return None
    if _follows_the_words(cells, text):
        raise _needs_tagging(column, next(iter(counts)))
    if sum(cell.startswith('{"') for cell in counts) > len(counts) / 2:
        raise UsageError(
            f"data.target: '{column}' holds objects, such as {excerpt(next(iter(counts)))}. Save the value to "
            f"predict as a column of its own. {_AS_CLASSES}"
        )
    mostly_distinct = len(counts) > max(MOST_INTEGER_CLASSES, counts.total() / 2) or len(counts) == counts.total() > 5
    is_prose = mostly_distinct and np.median([len(cell.split()) for cell in counts]) >= 3
    for separator in "|;, ":
        if example := _joined_by(counts, separator, is_prose):
            otherwise = "If it is a text to write, use data=seq2seq." if is_prose else _AS_CLASSES
            raise _needs_separator(column, example, separator, otherwise)
    if is_prose:
        raise UsageError(
            f"data.target: '{column}' holds free text, such as '{excerpt(next(iter(counts)))}'. To learn to write it, "
            f"use data=seq2seq. {_AS_CLASSES}"
        )
    return None


def _first_distinct(text: pa.ChunkedArray) -> Counter[str]:
    """Count the cells that are not empty, from the top and until there are enough distinct ones to judge by."""
    counts: Counter[str] = Counter()
    for rows in slices(len(text), 10 * _CELLS_LOOKED_AT):
        found = pc.value_counts(text[rows])[:_CELLS_LOOKED_AT]
        counts.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
        if len(counts) >= _CELLS_LOOKED_AT:
            break
    del counts[""]
    return counts


def _from_lists(cells: Cells, column: str, text: pa.ChunkedArray, lists: dict[str, list]) -> LabelLists:
    longest = max(lists, key=lambda cell: len(lists[cell]))
    items = [item for own in lists.values() for item in own]
    if any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items):
        raise UsageError(f"data.target: '{column}' holds conversations. To learn their answers, use data=chat.")
    if any(isinstance(item, dict | list) for item in items):
        raise UsageError(
            f"data.target: '{column}' holds nested lists or objects, such as {excerpt(longest)}. Save a label, a list "
            "of labels or a number for each row."
        )
    width = len(lists[longest])
    if width > 1 and all(is_vector(own, width) for own in lists.values()):
        return LabelLists(cells, column, text, width=width)
    if any(isinstance(item, float) and item % 1 for item in items):
        raise UsageError(
            f"data.target: '{column}' holds lists of quantities, such as {excerpt(longest)}. Save each as a column of "
            "its own, list these under data.target, and set data.task=regression."
        )
    repeating = sum(len(set(own)) < len(own) for own in lists.values())
    if repeating > len(lists) / 2 or _follows_the_words(cells, text):
        raise _needs_tagging(column, longest)
    return LabelLists(cells, column, text)


def _follows_the_words(cells: Cells, text: pa.ChunkedArray) -> bool:
    """Say whether the first rows have a tag for each word of their text, with some tags used again and again."""

    def words(column: pa.ChunkedArray) -> list[list]:
        return [parse_list(cell) or cell.split() for cell in column[:_ROWS_COMPARED].to_pylist()]

    tags = [list(map(str, own)) for own in words(text)]
    if sum(len(set(own)) < len(own) for own in tags) <= len(tags) / 4:
        return False
    for name in cells.names("data.text"):
        aligned = sum(len(own) == len(of_text) for own, of_text in zip(tags, words(cells.table[name]), strict=True))
        if aligned >= 0.9 * len(tags):
            return True
    return False


def _numbers_joined_by_commas(counts: Counter[str]) -> str | None:
    """Give a cell such as 0,5 if the column is more like lists of label ids than like numbers with a decimal comma."""
    joined = {cell: cell.split(",") for cell in counts if "," in cell}
    if not joined or not all(re.fullmatch(r"(0|[1-9]\d*)(,(0|[1-9]\d*))*", cell) for cell in counts):
        return None
    if any(len(set(ids)) < len(ids) for ids in joined.values()):
        return None
    later = {part for ids in joined.values() for part in ids[1:]}
    are_thousands = all(len(part) == 3 for part in later)
    are_quarters = len(joined) > 2 and later <= {"0", "5", "25", "75"}
    if are_thousands or are_quarters:
        return None
    first = {cell.partition(",")[0] for cell in counts}
    rising = all(ids == sorted(ids, key=int) for ids in joined.values())
    signs = rising + (len(joined) < len(counts)) + (len(later & first) >= len(later) / 2)
    return next(iter(joined)) if signs >= 2 and len(first | later) <= counts.total() / 2 else None


def _joined_by(counts: Counter[str], separator: str, is_prose: bool) -> str | None:
    """Give a cell that looks like labels joined by the separator. A class's name may hold a comma or a space too."""
    parts = {cell: [part.strip() for part in cell.split(separator) if part.strip()] for cell in counts}
    joined = {cell: own for cell, own in parts.items() if len(own) > 1}
    if not joined:
        return None
    example = max(joined, key=counts.__getitem__)
    if separator == "|" and not is_prose:
        return example
    cells_with = Counter(part for own in parts.values() for part in set(own))
    later = {part for own in joined.values() for part in own[1:]}
    leading = {own[0] for own in parts.values() if own}
    if separator == " ":
        no_repeats = all(len(set(own)) == len(own) for own in joined.values())
        # With few labels there are few combinations, but each label also occurs alone.
        of_whole_cells = all(part in counts for part in cells_with)
        combined = len(parts) > 1.5 * len(cells_with) or of_whole_cells or all(map(str.isdigit, cells_with))
        return example if no_repeats and combined and later & leading else None
    of_joined = {part for own in joined.values() for part in own}
    reused = sum(cells_with[part] > 1 for part in of_joined) >= len(of_joined) / 2
    return example if reused and (later & leading or all(map(str.isdigit, cells_with))) else None


def _needs_separator(column: str, example: str, separator: str, otherwise: str) -> UsageError:
    setting = shlex.quote(f"data.label_separator={'space' if separator == ' ' else separator}")
    return UsageError(
        f"data.target: '{column}' has cells such as '{excerpt(example)}'. If these hold several labels, set "
        f"{setting} for a multilabel task. {otherwise}"
    )


def _needs_tagging(column: str, example: str) -> UsageError:
    return UsageError(
        f"data.target: '{column}' holds a sequence of tags, such as {excerpt(example)}. To predict a tag for each "
        "word, use data=tagging."
    )


def _are_listed(text: pa.ChunkedArray, labels: Sequence[str] | None) -> bool:
    """Say whether the labels are given as the classes of whole cells, and not as what the cells' lists hold."""
    if not labels:
        return False
    cells = pc.unique(text[: 1 << 16]).to_pylist()
    return not any(re.search(r"^\[|[|;,]", cell) for cell in cells if cell not in labels)
