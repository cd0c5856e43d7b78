"""Cells that hold several labels, as a list or joined by a separator, become a column of 0 and 1 for each label."""

import ast
import json
import re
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
from runner.data.scratch import slices
from runner.data.sources.cells import Cells
from runner.errors import UsageError, require

_CELLS_AT_ONCE = 1 << 22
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


def in_label_order(labels: Sequence[str] | set[str]) -> list[str]:
    """Sort labels, by their values if they are all numbers."""
    try:
        return sorted(sorted(labels), key=float)
    except ValueError:
        return sorted(labels)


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
