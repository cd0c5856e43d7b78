"""Works out the task from the target columns, and reads them as its classes, flags, quantities or texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import BUILT_IN_TASKS, TaskName
from runner.data.files import as_strings
from runner.data.scratch import slices
from runner.data.sources.cells import Cells, is_blank, is_numeric, tidy_names
from runner.data.sources.target_shape import find_lists, is_quantity
from runner.data.split import TEST, TRAIN, VAL, as_plain_text, rarest_labels
from runner.errors import UsageError, require
from runner.runs.folder import FORMAT
from runner.tasks.classification.classes import read_classes
from runner.tasks.classification.label_lists import LabelLists, in_label_order


@dataclass
class Targets:
    task: TaskName
    labels: tuple[str, ...]
    values: dict[str, pa.Array]  # by column: class names, or float64
    left_out: dict[str, np.ndarray]  # by reason: bool [rows]
    classes: np.ndarray | None  # int [rows]: the split is cut within each
    from_lists: bool = False  # one column of lists has become the columns of `values`


def read_targets(
    cells: Cells,
    task: TaskName | None,
    labels: Sequence[str] | None,
    drop_labels: Sequence[str],
    format: int = FORMAT,
    separator: str | None = None,
    decimal_known: bool = False,
) -> Targets:
    columns = cells.names("data.target")
    if task == "language_model":
        return Targets(task, (), {}, {}, None)
    if task == "seq2seq":
        return _references(cells, labels, drop_labels)
    text, left_out = _labelled_text(cells, drop_labels, format)
    for column, names in cells.classes.items():
        if len(columns) == 1 and task in (None, "binary", "multiclass"):
            labels = labels or [name for name in dict.fromkeys(names) if name and name not in drop_labels]
        elif not is_numeric(pa.chunked_array([names])):  # a flag or a quantity is the number of its class
            numbers = pc.index_in(text[column], pa.array(names, pa.large_string()))
            text[column] = text[column] if task == "ctc" else as_strings(numbers)
    if len(columns) > 1 and task in ("binary", "multiclass", "ctc"):
        raise UsageError(f"data.task={task} takes one column under data.target, not {len(columns)}.")
    lists, first = None, columns[0]
    if separator is not None:
        require(len(columns) == 1, "data.label_separator cannot apply: it splits the cells of one column. Remove it.")
        lists = LabelLists(cells, first, text[first], separator)
    elif format > 1 and len(columns) == 1 and task in (None, "multilabel") and not _are_listed(text[first], labels):
        lists = find_lists(cells, first, text[first], decimal_known)
    if lists is not None:
        targets = _listed_flags(lists, labels, drop_labels)
        left_out["unscored"] |= targets.left_out.pop("unscored")
    elif task is not None and task not in BUILT_IN_TASKS:
        targets = Targets(task, (), {}, {}, None)
    elif task == "ctc":
        targets = Targets(task, (), dict(text), {"missing_target": _blank(text[columns[0]])}, None)
    elif task == "regression" or (
        task is None and len(columns) == 1 and not labels and is_quantity(cells, first, text[first], format)
    ):
        targets = _quantities(cells, text, format)
    elif task == "multilabel" or len(columns) > 1:
        targets = _flags(cells, text, format, inferred=task is None)
    elif task == "binary" and not labels and _are_probabilities(cells, first, text[first]):
        targets = _quantities(cells, text, format)
        targets.task, targets.labels = task, ("0", "1")
        targets.classes = _classes_of_flags(cells, list(targets.values.values()))
    else:
        spelled, class_names, classes = read_classes(cells, first, text[first], task, labels)
        task = task or ("binary" if len(class_names) == 2 else "multiclass")
        targets = Targets(task, class_names, {first: spelled}, {"missing_target": _blank(spelled)}, classes)
    if labels and targets.task not in ("binary", "multiclass") and not targets.from_lists:
        raise UsageError(f"data.labels lists classes, and a {targets.task} task has none. Remove it.")
    targets.left_out = left_out | targets.left_out
    return targets


def _labelled_text(
    cells: Cells, drop_labels: Sequence[str], format: int
) -> tuple[dict[str, pa.ChunkedArray], dict[str, np.ndarray]]:
    """Return the text of each target column with dropped and hidden labels emptied, and mark those rows by reason."""
    text = {column: cells.scratch.map(tidy_names, cells.table[column]) for column in cells.names("data.target")}
    unscored = np.zeros(len(cells.table), dtype=bool)
    if drop_labels:
        pattern = f"^({'|'.join(map(_any_spelling, drop_labels))})$"
        for column, own in text.items():
            marked = pc.match_substring_regex(own, pattern).to_numpy(zero_copy_only=False)
            unscored |= marked
            text[column] = _emptied(cells, own, marked)
    unlabelled = _unlabelled_splits(cells, text) if format > 1 else np.zeros_like(unscored)
    if unlabelled.any():
        text = {column: _emptied(cells, own, unlabelled) for column, own in text.items()}
    return text, {"unscored": unscored, "unlabelled": unlabelled}


def _references(cells: Cells, labels: Sequence[str] | None, drop_labels: Sequence[str]) -> Targets:
    """Read texts that are to be written. Only their line ends change, since spaces and accents are to be learned."""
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
    """Return a pattern for a label in any spelling: -999 is also -999.00 and -999,0."""
    if not (number := re.fullmatch(r"(-?\d+)(?:\.(\d*?)0*)?", label)):
        return re.escape(label)
    return f"{number[1]}[.,]{number[2]}0*" if number[2] else f"{number[1]}([.,]0*)?"


def _blank(text: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(text, "").to_numpy(zero_copy_only=False)


def _are_listed(text: pa.ChunkedArray, labels: Sequence[str] | None) -> bool:
    """Say whether the labels are given as the classes of whole cells, and not as what the cells' lists hold."""
    if not labels:
        return False
    cells = pc.unique(text[: 1 << 16]).to_pylist()
    return not any(re.search(r"^\[|[|;,]", cell) for cell in cells if cell not in labels)


def _are_probabilities(cells: Cells, column: str, text: pa.ChunkedArray) -> bool:
    """Say whether the column holds more than two numbers, all from 0 to 1."""
    if not is_numeric(text):
        return False
    numbers, distinct = cells.numbers(column, text), np.zeros(0)
    for rows in slices(len(numbers)):
        if ((numbers[rows] < 0) | (numbers[rows] > 1)).any():
            return False
        distinct = np.union1d(distinct, numbers[rows][~np.isnan(numbers[rows])])[:3]
    return len(distinct) > 2


def _quantities(cells: Cells, text: dict[str, pa.ChunkedArray], format: int) -> Targets:
    """Read numbers, with null in an empty cell. Drop a row whose cells are all empty (in format 1, any of them)."""
    values, any_empty = {}, np.zeros(len(cells.table), dtype=bool)
    all_empty = ~any_empty
    for column, cells_of_column in text.items():
        numbers = cells.numbers(column, cells_of_column)
        empty = ~np.isfinite(numbers)
        require(
            len(text) == 1 or not empty[cells.official_split == TRAIN].all(),
            f"data.target: '{column}' has no value in any training row. Remove it from the list.",
        )
        any_empty |= empty
        all_empty &= empty
        values[column] = pa.array(numbers, mask=empty if empty.any() else None)
    if format > 1 and (partial := int((any_empty & ~all_empty).sum())):
        notice(f"{partial:,} rows lack some of their targets. Those cells are left out of the loss and the metrics.")
    return Targets("regression", tuple(text), values, {"missing_target": all_empty if format > 1 else any_empty}, None)


def _as_digits(flags: pa.ChunkedArray) -> pa.ChunkedArray:
    flags = pc.replace_substring_regex(flags, "(?i)^(true|yes)$", "1")
    return pc.replace_substring_regex(flags, "(?i)^(false|no)$", "0")


def _flags(cells: Cells, text: dict[str, pa.ChunkedArray], format: int, inferred: bool) -> Targets:
    digits = {column: cells.scratch.map(_as_digits, flags) for column, flags in text.items()}
    targets, soft = _quantities(cells, digits, format), False
    for rows in slices(len(cells.table)):
        flags = _stacked(list(targets.values.values()), rows)
        if len(wrong := np.argwhere((flags < 0) | (flags > 1))):
            row, place = wrong[0]
            raise UsageError(
                f"{cells.locate(rows.start + row)}: '{targets.labels[place]}' is {flags[row, place]:g}, and a "
                "multilabel column holds 0 or 1, or a probability between them. Correct it, leave such rows out with "
                f"data.drop_labels=[{flags[row, place]:g}], or set data.task=regression."
            )
        soft |= bool(((flags > 0) & (flags < 1)).any())
    if soft and inferred:
        notice("The targets between 0 and 1 are taken as soft labels. If they are amounts, set data.task=regression.")
    targets.task, targets.classes = "multilabel", _classes_of_flags(cells, list(targets.values.values()))
    return targets


def _stacked(columns: Sequence[pa.Array | pa.ChunkedArray], rows: slice) -> np.ndarray:
    return np.stack([column[rows].to_numpy(zero_copy_only=False) for column in columns], axis=1)


def _classes_of_flags(cells: Cells, columns: Sequence[pa.Array | pa.ChunkedArray]) -> np.ndarray:
    """Give each row the class of its rarest label, so that every split gets its share of that."""
    parts = list(slices(len(cells.table), max(1, (1 << 21) // len(columns))))
    totals = np.sum([(_stacked(columns, rows) >= 0.5).sum(axis=0) for rows in parts], axis=0)
    return cells.scratch.array(rarest_labels(_stacked(columns, rows) >= 0.5, totals) for rows in parts)


def _listed_flags(lists: LabelLists, listed: Sequence[str] | None, drop_labels: Sequence[str]) -> Targets:
    cells, counts = lists.cells, lists.count()
    labels = list(listed or in_label_order(counts.keys() - set(drop_labels)))
    require(labels, f"data.target: '{lists.column}' has no labels, so there is nothing to learn. Name another column.")
    if unlisted := sorted(counts.keys() - {*labels, *drop_labels}):
        raise UsageError(
            f"{cells.locate(int(lists.holding(unlisted[:1]).argmax()))}: the label '{excerpt(unlisted[0])}' in "
            f"'{lists.column}' is not among data.labels. Add it there, or leave such rows out with data.drop_labels."
        )
    names = lists.column_names(labels)
    flags = pa.concat_tables(cells.scratch.tables(pa.table(list(part.T), names) for part in lists.flags(labels)))
    # A list says "no label" with [], so there an empty cell is unlabelled. Joined labels have no other way to say it,
    # so there an empty cell means "no label", unless a whole split has nothing else.
    missing = _blank(lists.text)
    for split in (TRAIN, VAL, TEST):
        rows = cells.official_split == split
        if lists.separator is not None and not missing[rows].all():
            missing[rows] = False
    unscored = lists.holding(drop_labels) if drop_labels else np.zeros_like(missing)
    values, left_out = dict(zip(names, flags.columns, strict=True)), {"unscored": unscored, "missing_target": missing}
    return Targets("multilabel", tuple(labels), values, left_out, _classes_of_flags(cells, flags.columns), True)
