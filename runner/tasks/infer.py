"""Works out the task from the target columns, when data.task does not name one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.rows.cells import Cells, is_numeric
from runner.data.rows.target_reader import TargetKeys, TargetReader, Targets, TargetText
from runner.data.scratch import slices
from runner.tasks.classification.classes import MOST_INTEGER_CLASSES
from runner.tasks.classification.label_lists import find_lists
from runner.tasks.classification.target import ClassField, FlagsField, listed_classes, read_lists
from runner.tasks.regression.target import QuantityField

_MOST_CLASS_IDS = 1_000_000


class InferredTarget(TargetReader):
    """Several columns, or one of lists, are flags. Any other column holds quantities or classes."""

    takes_keys = (*ClassField.takes_keys, *FlagsField.takes_keys, *QuantityField.takes_keys)
    takes_lists = True

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        (column, own), *others = text.items()
        listed = listed_classes(cells, keys)
        lists = None if others else find_lists(cells, column, own, listed, keys)
        field: type[TargetReader] = FlagsField
        if not others and not lists:
            field = QuantityField if not listed and _is_quantity(cells, column, own) else ClassField
        targets = read_lists(lists, listed, keys) if lists else field.read_text(cells, text, keys)
        keys.refuse_all_but(field.takes_keys, targets.task)
        return targets

    @classmethod
    def merge_labels(
        cls, found: Sequence[Sequence[str]], keys: TargetKeys, declared: Sequence[str] | None = None
    ) -> tuple[str, tuple[str, ...], str | None]:
        return ClassField.merge_labels(found, keys, declared)


def _is_quantity(cells: Cells, column: str, text: pa.ChunkedArray) -> bool:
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
