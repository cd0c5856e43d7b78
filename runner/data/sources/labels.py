"""Works out the task and its labels from the target columns. A doubtful label is refused or named in a notice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import BUILT_IN_TASKS, TaskName
from runner.data.files import as_strings
from runner.data.files.numbers import looks_numeric
from runner.data.scratch import slices
from runner.data.sources.cells import Cells, is_blank, is_numeric, tidy_names
from runner.data.split import TEST, TRAIN, VAL, as_plain_text, rarest_labels
from runner.errors import UsageError, require
from runner.runs.folder import FORMAT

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
    cells: Cells, task: TaskName | None, labels: Sequence[str] | None, drop_labels: Sequence[str], format: int = FORMAT
) -> Targets:
    columns = cells.names("data.target")
    if task == "language_model":
        return Targets(task, (), {}, {}, None)
    if task == "seq2seq":
        return _references(cells, labels, drop_labels)
    text = {column: cells.scratch.map(tidy_names, cells.table[column]) for column in columns}
    unscored = np.zeros(len(cells.table), dtype=bool)
    for column in columns if drop_labels else []:
        marked = pc.match_substring_regex(text[column], f"^({'|'.join(map(_any_spelling, drop_labels))})$")
        unscored |= marked.to_numpy(zero_copy_only=False)
        text[column] = _emptied(cells, text[column], marked.to_numpy(zero_copy_only=False))
    unlabelled = _unlabelled_splits(cells, text) if format > 1 else np.zeros_like(unscored)
    if unlabelled.any():
        text = {column: _emptied(cells, own, unlabelled) for column, own in text.items()}
    for column, names in cells.classes.items():
        if len(columns) == 1 and task in (None, "binary", "multiclass"):
            labels = labels or [name for name in dict.fromkeys(names) if name and name not in drop_labels]
        elif not is_numeric(pa.chunked_array([names])):  # a flag or a quantity is the number of its class
            numbers = pc.index_in(text[column], pa.array(names, pa.large_string()))
            text[column] = text[column] if task == "ctc" else as_strings(numbers)
    if len(columns) > 1 and task in ("binary", "multiclass", "ctc"):
        raise UsageError(f"data.task={task} takes one column under data.target, not {len(columns)}.")
    if task is not None and task not in BUILT_IN_TASKS:
        targets = Targets(task, (), {}, {}, None)
    elif task == "ctc":
        targets = Targets(task, (), dict(text), {"missing_target": _blank(text[columns[0]])}, None)
    elif task == "regression" or (task is None and len(columns) == 1 and not labels and _is_quantity(cells, text)):
        targets = _quantities(cells, text)
    elif task == "multilabel" or len(columns) > 1:
        targets = _flags(cells, text)
    else:
        targets = _classes(cells, columns[0], text[columns[0]], task, labels)
    if labels and targets.task not in ("binary", "multiclass"):
        raise UsageError(f"data.labels lists classes, and a {targets.task} task has none. Remove it.")
    targets.left_out = {"unscored": unscored, "unlabelled": unlabelled, **targets.left_out}
    return targets


def _references(cells: Cells, labels: Sequence[str] | None, drop_labels: Sequence[str]) -> Targets:
    """A text to be written is kept as it is, apart from its line ends: its spaces and accents are to be learned."""
    columns = cells.names("data.target")
    require(len(columns) == 1, f"data.target names the one column of answers, not {len(columns)} columns.")
    require(not labels and not drop_labels, "data.labels and data.drop_labels cannot apply to answers. Remove them.")
    texts = cells.table.select(columns)
    values = {columns[0]: cells.scratch.map(as_plain_text, texts[0])}
    return Targets("seq2seq", (), values, {"no_answer": is_blank(texts)}, None)


def _emptied(cells: Cells, text: pa.ChunkedArray, marked: np.ndarray) -> pa.ChunkedArray:
    nothing = pa.scalar("", pa.large_string())
    return cells.scratch.column(pc.if_else(marked[rows], nothing, text[rows]) for rows in slices(len(marked)))


def _unlabelled_splits(cells: Cells, text: dict[str, pa.ChunkedArray]) -> np.ndarray:
    """Mark the rows of a held-out split whose targets are all -1, which hides them if training has no such value."""
    unlabelled = np.zeros(len(cells.table), dtype=bool)
    if (cells.official_split == TRAIN).all():
        return unlabelled
    hidden, trained_on = ~unlabelled, cells.official_split == TRAIN
    for column, own in text.items():
        minus_one = pc.match_substring_regex(own, f"^{_any_spelling('-1')}$").to_numpy(zero_copy_only=False)
        if names := cells.classes.get(column):  # its -1 has been read as a missing name, and "-1" may be a name
            minus_one = _blank(own) | (minus_one & ("-1" not in names))
        elif (minus_one & trained_on).any():
            return unlabelled
        hidden &= minus_one
    for split, name in (VAL, "validation"), (TEST, "test"):
        if (rows := cells.official_split == split).any() and hidden[rows].all():
            notice(f"The {name} split is unlabelled, as its targets are all -1. Training rows are held out instead.")
            unlabelled |= rows
    return unlabelled


def _any_spelling(label: str) -> str:
    """A pattern: -999 is also -999.00 and -999,0."""
    if not (number := re.fullmatch(r"(-?\d+)(?:\.(\d*?)0*)?", label)):
        return re.escape(label)
    return f"{number[1]}[.,]{number[2]}0*" if number[2] else f"{number[1]}([.,]0*)?"


def _blank(text: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(text, "").to_numpy(zero_copy_only=False)


def _is_quantity(cells: Cells, text: dict[str, pa.ChunkedArray]) -> bool:
    """Say whether the one column holds more than two numbers, which are too many for classes or not all whole."""
    ((column, cells_of_column),) = text.items()
    if not is_numeric(cells_of_column):
        return False
    numbers, distinct = cells.numbers(column, cells_of_column), np.zeros(0)
    for rows in slices(len(numbers)):
        distinct = np.union1d(distinct, numbers[rows][~np.isnan(numbers[rows])])
        if len(distinct) > MOST_INTEGER_CLASSES:
            return True
    return len(distinct) > 2 and bool((distinct % 1).any())


def _quantities(cells: Cells, text: dict[str, pa.ChunkedArray]) -> Targets:
    values, missing = {}, np.zeros(len(cells.table), dtype=bool)
    for column, cells_of_column in text.items():
        numbers = cells.numbers(column, cells_of_column)
        missing |= ~np.isfinite(numbers)
        values[column] = pa.array(numbers)
    return Targets("regression", tuple(text), values, {"missing_target": missing}, None)


def _as_digits(flags: pa.ChunkedArray) -> pa.ChunkedArray:
    flags = pc.replace_substring_regex(flags, "(?i)^(true|yes)$", "1")
    return pc.replace_substring_regex(flags, "(?i)^(false|no)$", "0")


def _flags(cells: Cells, text: dict[str, pa.ChunkedArray]) -> Targets:
    targets = _quantities(cells, {column: cells.scratch.map(_as_digits, flags) for column, flags in text.items()})

    def flags_of(rows: slice) -> np.ndarray:
        return np.stack([column[rows].to_numpy() for column in targets.values.values()], axis=1)

    totals = np.zeros(len(text), dtype=np.int64)
    for rows in slices(len(cells.table)):
        flags = flags_of(rows)
        if len(wrong := np.argwhere(~np.isin(flags, (0, 1)) & ~np.isnan(flags))):
            row, place = wrong[0]
            raise UsageError(
                f"{cells.locate(rows.start + row)}: '{targets.labels[place]}' is {flags[row, place]:g}, and a "
                "multilabel column holds 0 or 1. Correct it, leave such rows out with "
                f"data.drop_labels=[{flags[row, place]:g}], or set data.task=regression."
            )
        totals += (flags == 1).sum(axis=0)
    targets.task = "multilabel"
    targets.classes = cells.scratch.by_slice(len(cells.table), lambda rows: rarest_labels(flags_of(rows) == 1, totals))
    return targets


def _classes(
    cells: Cells, column: str, text: pa.ChunkedArray, task: TaskName | None, listed: Sequence[str] | None
) -> Targets:
    as_listed = listed and set(pc.unique(text).to_pylist()) <= {"", *listed}
    numeric = not as_listed and is_numeric(text)
    if numeric:  # 1, 1.0 and 1,0 are one class
        numbers = cells.numbers(column, text)
        distinct = np.unique(np.concatenate([np.unique(numbers[rows]) for rows in slices(len(text))]))
        spellings = [pc.unique(text[rows].filter(~np.isnan(numbers[rows]))) for rows in slices(len(text))]
        written = len(pc.unique(pa.chunked_array(spellings)))
        if (distinct % 1 > 0).any() and written > (~np.isnan(distinct)).sum() and not listed:
            notice(
                f"Labels in '{column}' that are equal as numbers, like 1.1 and 1.10, are one class. "
                "To keep them apart, list them in quotes under data.labels."
            )
        spelled = pa.array(["" if np.isnan(each) else f"{each + 0.0:.15g}" for each in distinct], pa.large_string())
        text = cells.scratch.column(spelled.take(distinct.searchsorted(numbers[rows])) for rows in slices(len(text)))
    counts = {each["values"]: each["counts"] for each in pc.value_counts(text).to_pylist() if each["values"]}
    labels = list(listed or (sorted(counts, key=float) if numeric else sorted(counts)))

    def refuse(label: str, problem: str, otherwise: str) -> UsageError:
        return UsageError(
            f"{cells.locate(pc.index(text, label).as_py())}: the label '{excerpt(label)}' in '{column}' {problem}. "
            f"Correct it, leave such rows out with data.drop_labels=[{excerpt(label)}], or {otherwise}."
        )

    if unlisted := sorted(counts.keys() - set(labels)):
        raise refuse(unlisted[0], "is not among data.labels", "add it there")
    if not listed:
        if task is None and len(counts) > max(MOST_INTEGER_CLASSES, sum(counts.values()) / 2) and not numeric:
            odd = next((label for label in counts if not looks_numeric(pa.array([label]))), labels[0])
            raise refuse(odd, f"is no number, and {len(counts)} values are too many for classes", "set data.task")
        if task != "multiclass" and (slips := _odd_labels(counts, numeric)):
            raise refuse(*slips[0], "keep it as a class with data.task=multiclass")
        if doubtful := [each for each in labels if counts[each] < 3 or each.lower() in _OFTEN_MISSING]:
            shown = ", ".join(f"'{excerpt(label, 30)}' ({counts[label]} rows)" for label in doubtful[:8])
            notice(f"Kept as classes, though rare or like a missing value: {shown}. data.drop_labels leaves them out.")
    if len(labels) < 2:
        found = f"only the label '{excerpt(labels[0])}'" if labels else "no labels"
        raise UsageError(f"data.target: '{column}' has {found}, so there is nothing to learn. Name another column.")
    if task == "binary" and len(labels) > 2:
        raise UsageError(f"data.task=binary needs two labels, and '{column}' has {len(labels)}: {excerpt(labels)}.")
    names = pa.array(labels, pa.large_string())
    classes = cells.scratch.by_slice(len(text), lambda rows: pc.index_in(text[rows], names).fill_null(0).to_numpy())
    task = task or ("binary" if len(labels) == 2 else "multiclass")
    return Targets(task, tuple(labels), {column: text}, {"missing_target": _blank(text)}, classes)


def _odd_labels(counts: dict[str, int], numeric: bool) -> list[tuple[str, str]]:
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
        words = [label for label in common_first[:1000] if not looks_numeric(pa.array([label]))]
        if words and sum(counts[label] for label in words) <= total / 10 and not words[0].isdigit():
            odd.append((words[0], "is no number, unlike the others"))
    return odd
