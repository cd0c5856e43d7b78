"""Cells for CSV files that people open in spreadsheets."""

import csv
import operator
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from runner.runs.atomic import replacing

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def formula_safe(cell: object) -> object:
    """Put an apostrophe before a string that a spreadsheet would run as a formula. Numbers stay as they are."""
    if not isinstance(cell, str) or NUMBER.fullmatch(cell):
        return cell
    runs = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if runs else cell


def write_rows(file: TextIO, rows: Iterable[Sequence[object]], raw: bool = False) -> int:
    """Write CSV, and return the number of cells that got an apostrophe. With `raw`, none does."""
    writer = csv.writer(file)  # only with the default line ending is a lone carriage return in a cell quoted
    changed = 0
    for row in rows:
        cells = row if raw else [formula_safe(cell) for cell in row]
        changed += sum(map(operator.is_not, cells, row))
        writer.writerow(cells)
    return changed


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        return write_rows(file, [header]) + write_rows(file, rows)


def read_csv(path: Path) -> list[list[str]]:
    """Read one of a run's own CSV files, header first. A file that the run did not write has no rows."""
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        return list(csv.reader(file))
