"""Tells what one target column holds where that is not one class or number a row, and refuses to guess in doubt."""

import re
import shlex
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.scratch import slices
from runner.data.sources.cells import Cells, is_numeric
from runner.errors import UsageError
from runner.tasks.classification.label_lists import LabelLists, is_vector, parse_list

MOST_INTEGER_CLASSES = 20  # more whole numbers than this are classes only if they look like class ids
_MOST_CLASS_IDS = 1_000_000
_CELLS_LOOKED_AT = 5000
_ROWS_COMPARED = 200
_AS_CLASSES = "If each distinct cell is one class, set data.task=multiclass."


def find_lists(cells: Cells, column: str, text: pa.ChunkedArray, decimal_known: bool) -> LabelLists | None:
    """Return the column's lists of labels if it has them. Refuse a target that needs another task or a separator."""
    counts = _first_distinct(text)
    lists = {cell: items for cell in counts if (items := parse_list(cell)) is not None}
    # A word in brackets, such as [deleted], is a class.
    clear = any(re.search(r"""[,'"]|^\[[\d\s.]*\]$""", cell) for cell in lists)
    if clear and sum(counts[cell] for cell in lists) > counts.total() / 2:
        return _from_lists(cells, column, text, lists)
    if is_numeric(text):
        if not decimal_known and (example := _numbers_joined_by_commas(counts)):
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


def is_quantity(cells: Cells, column: str, text: pa.ChunkedArray, format: int) -> bool:
    """Say whether the column holds amounts rather than classes. Where it could be either, tell the user the choice."""
    if not is_numeric(text):
        return False
    numbers, counts = cells.numbers(column, text), Counter[float]()
    for rows in slices(len(numbers)):
        distinct, times = np.unique(numbers[rows][~np.isnan(numbers[rows])], return_counts=True)
        if len(distinct) > 2 and (distinct % 1).any():
            return True
        counts.update(dict(zip(distinct.tolist(), times.tolist(), strict=True)))
        if len(counts) > _MOST_CLASS_IDS:
            return True
    if len(counts) <= 2 or any(number % 1 for number in counts):
        return len(counts) > 2
    if format == 1:
        return len(counts) > MOST_INTEGER_CLASSES
    lowest, highest = min(counts), max(counts)
    without_gaps = lowest in (0, 1) and highest - lowest + 1 == len(counts)
    each_common = min(counts.values()) >= max(2, counts.total() / len(counts) / 10)
    are_classes = len(counts) <= MOST_INTEGER_CLASSES or (without_gaps and each_common)
    found = f"'{column}' has {len(counts):,} whole numbers from {lowest:.0f} to {highest:.0f}, which are taken as"
    if are_classes:
        notice(f"{found} classes. If they are amounts, set data.task=regression.")
    elif len(counts) <= counts.total() / 2 or without_gaps:
        notice(f"{found} amounts, for a regression. If they are classes, set data.task=multiclass.")
    return not are_classes
