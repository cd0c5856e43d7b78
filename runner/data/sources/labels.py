"""From target cells to a task and its labels. Nothing doubtful becomes a class without a word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import TaskName
from runner.data.sources.cells import Cells, tidy_names
from runner.data.split import rarest_labels
from runner.errors import UsageError

MOST_INTEGER_CLASSES = 20
_OFTEN_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


@dataclass
class Targets:
    task: TaskName
    labels: tuple[str, ...]
    values: dict[str, pa.Array]  # by column: class names, or float64
    left_out: dict[str, np.ndarray]  # by reason: bool [rows]
    classes: np.ndarray | None  # int [rows]: the split is cut within each


def read_targets(
    cells: Cells, task: TaskName | None, labels: Sequence[str] | None, drop_labels: Sequence[str]
) -> Targets:
    columns = cells.names("data.target")
    if task == "language_model":
        return Targets(task, (), {}, {}, None)
    text = {column: tidy_names(cells.table[column]) for column in columns}
    unscored = np.zeros(len(cells.table), dtype=bool)
    for column in columns if drop_labels else []:
        marked = pc.match_substring_regex(text[column], f"^({'|'.join(map(_any_spelling, drop_labels))})$")
        unscored |= marked.to_numpy(zero_copy_only=False)
        text[column] = pc.if_else(marked, pa.scalar("", pa.large_string()), text[column])
    if len(columns) > 1 and task not in (None, "multilabel", "regression"):
        raise UsageError(f"data.task={task} takes one column under data.target, not {len(columns)}.")
    if task == "ctc":
        targets = Targets(task, (), dict(text), {"missing_target": _blank(text[columns[0]])}, None)
    elif task == "regression" or (task is None and len(columns) == 1 and not labels and _is_quantity(cells, text)):
        targets = _quantities(cells, text)
    elif task == "multilabel" or len(columns) > 1:
        targets = _flags(cells, text)
    else:
        targets = _classes(cells, columns[0], text[columns[0]], task, labels)
    if labels and targets.task not in ("binary", "multiclass"):
        raise UsageError(f"data.labels lists classes, and a {targets.task} task has none. Remove it.")
    targets.left_out = {"unscored": unscored, **targets.left_out}
    return targets


def _any_spelling(label: str) -> str:
    """A pattern: -999 is also -999.00 and -999,0."""
    if not (number := re.fullmatch(r"(-?\d+)(?:\.(\d*?)0*)?", label)):
        return re.escape(label)
    return f"{number[1]}[.,]{number[2]}0*" if number[2] else f"{number[1]}([.,]0*)?"


def _blank(text: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(text, "").to_numpy(zero_copy_only=False)


def _is_quantity(cells: Cells, text: dict[str, pa.ChunkedArray]) -> bool:
    ((column, cells_of_column),) = text.items()
    if not cells.looks_numeric(pc.unique(cells_of_column)):
        return False
    numbers = cells.numbers(column, cells_of_column)
    distinct = np.unique(numbers[~np.isnan(numbers)])
    return len(distinct) > 2 and (len(distinct) > MOST_INTEGER_CLASSES or bool((distinct % 1).any()))


def _quantities(cells: Cells, text: dict[str, pa.ChunkedArray]) -> Targets:
    numbers = {column: cells.numbers(column, each) for column, each in text.items()}
    missing = ~np.isfinite(np.stack(list(numbers.values()))).all(axis=0)
    values = {column: pa.array(each) for column, each in numbers.items()}
    return Targets("regression", tuple(text), values, {"missing_target": missing}, None)


def _flags(cells: Cells, text: dict[str, pa.ChunkedArray]) -> Targets:
    for column, each in text.items():
        each = pc.replace_substring_regex(each, "(?i)^(true|yes)$", "1")
        text[column] = pc.replace_substring_regex(each, "(?i)^(false|no)$", "0")
    targets = _quantities(cells, text)
    flags = np.stack([each.to_numpy() for each in targets.values.values()], axis=1)
    for row, place in np.argwhere(~np.isin(flags, (0, 1)) & ~np.isnan(flags))[:1]:
        raise UsageError(
            f"{cells.locate(row)}: '{targets.labels[place]}' is {flags[row, place]:g}, and a multilabel column holds "
            f"0 or 1. Correct it, leave such rows out with data.drop_labels=[{flags[row, place]:g}], "
            "or set data.task=regression."
        )
    targets.task, targets.classes = "multilabel", rarest_labels(flags == 1)
    return targets


def _classes(
    cells: Cells, column: str, text: pa.ChunkedArray, task: TaskName | None, listed: Sequence[str] | None
) -> Targets:
    as_listed = listed and set(pc.unique(text).to_pylist()) <= {"", *listed}
    numeric = not as_listed and cells.looks_numeric(pc.unique(text))
    if numeric:  # 1, 1.0 and 1,0 are one class
        distinct, places = np.unique(cells.numbers(column, text), return_inverse=True)
        written = len(pc.unique(text.filter(~np.isnan(distinct)[places])))
        if (distinct % 1 > 0).any() and written > (~np.isnan(distinct)).sum() and not listed:
            notice(
                f"Labels in '{column}' that are equal as numbers, like 1.1 and 1.10, are one class. "
                "To keep them apart, list them in quotes under data.labels."
            )
        spelled = ["" if np.isnan(each) else f"{each + 0.0:.15g}" for each in distinct]
        text = pa.chunked_array([pa.array(spelled, pa.large_string()).take(places)])
    counts = {each["values"]: each["counts"] for each in pc.value_counts(text).to_pylist() if each["values"]}
    labels = list(listed or (sorted(counts, key=float) if numeric else sorted(counts)))

    def refuse(label: str, problem: str, otherwise: str) -> UsageError:
        return UsageError(
            f"{cells.locate(pc.index(text, label).as_py())}: the label '{excerpt(label)}' in '{column}' {problem}. "
            f"Correct it, leave such rows out with data.drop_labels=[{excerpt(label)}], or {otherwise}."
        )

    for label in counts.keys() - set(labels):
        raise refuse(label, "is not among data.labels", "add it there")
    if not listed:
        if task is None and len(counts) > max(MOST_INTEGER_CLASSES, sum(counts.values()) / 2) and not numeric:
            odd = next((label for label in counts if not cells.looks_numeric(pa.array([label]))), labels[0])
            raise refuse(odd, f"is no number, and {len(counts)} values are too many for classes", "set data.task")
        for label, doubt in _odd_labels(cells, counts, numeric):
            if task != "multiclass":
                raise refuse(label, doubt, "keep it as a class with data.task=multiclass")
        if doubtful := [each for each in labels if counts[each] < 3 or each.lower() in _OFTEN_MISSING]:
            shown = ", ".join(f"'{excerpt(label, 30)}' ({counts[label]} rows)" for label in doubtful[:8])
            notice(f"Kept as classes, though rare or like a missing value: {shown}. data.drop_labels leaves them out.")
    if len(labels) < 2:
        found = f"only the label '{excerpt(labels[0])}'" if labels else "no labels"
        raise UsageError(f"data.target: '{column}' has {found}, so there is nothing to learn. Name another column.")
    if task == "binary" and len(labels) > 2:
        raise UsageError(f"data.task=binary needs two labels, and '{column}' has {len(labels)}: {excerpt(labels)}.")
    classes = pc.fill_null(pc.index_in(text, pa.array(labels, pa.large_string())), 0).to_numpy()
    task = task or ("binary" if len(labels) == 2 else "multiclass")
    return Targets(task, tuple(labels), {column: text}, {"missing_target": _blank(text)}, classes)


def _odd_labels(cells: Cells, counts: dict[str, int], numeric: bool) -> list[tuple[str, str]]:
    """Labels that are more likely slips than classes, each with the reason."""
    total = sum(counts.values())
    common_first = sorted(counts, key=lambda label: -counts[label])
    few = max(1, total / 100)
    odd = []
    if len(counts) > 2 and counts[common_first[1]] >= 3 and sum(counts[each] for each in common_first[2:]) <= few:
        odd.append((common_first[2], f"is in {counts[common_first[2]]} of {total} rows of what looks like two classes"))
    if len(counts) > 2 and numeric and [each for each in counts if float(each) < 0] == ["-1"] and counts["-1"] <= few:
        odd.append(("-1", "often marks a missing label"))
    spelled: dict[str, str] = {}
    for label in common_first:
        if (other := spelled.setdefault(label.casefold(), label)) != label:
            odd.append((label, f"differs from '{other}' in case alone"))
    if not numeric:
        words = [label for label in common_first[:1000] if not cells.looks_numeric(pa.array([label]))]
        if words and sum(counts[label] for label in words) <= total / 10 and not words[0].isdigit():
            odd.append((words[0], "is no number, unlike the others"))
    return odd
