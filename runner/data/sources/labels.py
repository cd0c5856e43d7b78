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
from runner.data.sources.label_lists import LabelLists, in_label_order
from runner.data.sources.target_shape import MOST_INTEGER_CLASSES, find_lists, is_quantity
from runner.data.split import TEST, TRAIN, VAL, as_plain_text, rarest_labels
from runner.errors import UsageError, require
from runner.runs.folder import FORMAT

_OFTEN_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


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
    lists, first = None, columns[0]
    if separator is not None:
        require(len(columns) == 1, "data.label_separator cannot apply: it splits the cells of one column. Remove it.")
        lists = LabelLists(cells, first, text[first], separator)
    elif format > 1 and len(columns) == 1 and task in (None, "multilabel") and not _are_listed(text[first], labels):
        lists = find_lists(cells, first, text[first], decimal_known)
    if lists is not None:
        targets = _listed_flags(lists, labels, drop_labels)
        unscored |= targets.left_out.pop("unscored")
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
        targets = _classes(cells, columns[0], text[columns[0]], task, labels)
    if labels and targets.task not in ("binary", "multiclass") and not targets.from_lists:
        raise UsageError(f"data.labels lists classes, and a {targets.task} task has none. Remove it.")
    targets.left_out = {"unscored": unscored, "unlabelled": unlabelled, **targets.left_out}
    return targets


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
    """Read numbers, with null in an empty cell.

    A row is left out if all its cells are empty, or in format 1 if any is.
    """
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
    for split in (TRAIN, VAL, TEST) if lists.separator is not None else ():
        if not missing[rows := cells.official_split == split].all():
            missing[rows] = False
    unscored = lists.holding(drop_labels) if drop_labels else np.zeros_like(missing)
    values, left_out = dict(zip(names, flags.columns, strict=True)), {"unscored": unscored, "missing_target": missing}
    return Targets("multilabel", tuple(labels), values, left_out, _classes_of_flags(cells, flags.columns), True)


def with_positive(labels: tuple[str, ...], task: TaskName, positive: str | None, listed: bool) -> tuple[str, ...]:
    """Put the positive class of a binary task second. `listed` says that data.labels has settled the order."""
    if positive is None:
        return labels
    require(task == "binary", f"data.positive cannot apply: it picks one of two classes, and the task is {task}.")
    require(positive in labels, f"data.positive={positive} is no class. Name '{labels[0]}' or '{labels[1]}'.")
    if positive == labels[1]:
        return labels
    require(not listed, f"data.positive={positive} contradicts data.labels, whose second is positive. Remove one.")
    return labels[::-1]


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
        # Adding 0.0 turns -0.0 into 0.0.
        spelled = pa.array(["" if np.isnan(n) else f"{n + 0.0:.15g}" for n in distinct], pa.large_string())
        text = cells.scratch.column(spelled.take(distinct.searchsorted(numbers[rows])) for rows in slices(len(text)))
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(text).to_pylist() if entry["values"]}
    labels = list(listed or (sorted(counts, key=float) if numeric else sorted(counts)))

    def refuse(label: str, problem: str, otherwise: str) -> UsageError:
        return UsageError(
            f"{cells.locate(pc.index(text, label).as_py())}: the label '{excerpt(label)}' in '{column}' {problem}. "
            f"Correct it, leave such rows out with data.drop_labels=[{excerpt(label)}], or {otherwise}."
        )

    if unlisted := sorted(counts.keys() - set(labels)):
        raise refuse(unlisted[0], "is not among data.labels", "add it there")
    if not listed:
        total = sum(counts.values())
        if task is None and len(counts) > max(MOST_INTEGER_CLASSES, total / 2) and not numeric:
            if odd := _word_among_numbers(counts):
                raise refuse(odd, f"is no number, and {len(counts)} values are too many for classes", "set data.task")
            require(
                len(counts) <= 0.9 * total,
                f"data.target: '{column}' has {len(counts):,} values in {total:,} rows, so few occur twice. If it is a "
                "text to write, use data=seq2seq. If these are classes, set data.task=multiclass.",
            )
        if task != "multiclass" and (slips := _odd_labels(counts, numeric)):
            raise refuse(*slips[0], "keep it as a class with data.task=multiclass")
        if doubtful := [label for label in labels if counts[label] < 3 or label.lower() in _OFTEN_MISSING]:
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
    """Return the labels that are more likely slips than classes, each with the reason."""
    total = sum(counts.values())
    common_first = sorted(counts, key=lambda label: -counts[label])
    few = max(1, total / 100)
    odd = []
    if len(counts) > 2 and counts[common_first[1]] >= 3 and sum(counts[label] for label in common_first[2:]) <= few:
        odd.append((common_first[2], f"is in {counts[common_first[2]]} of {total} rows of what looks like two classes"))
    if (
        len(counts) > 2
        and numeric
        and [label for label in counts if float(label) < 0] == ["-1"]
        and counts["-1"] <= few
    ):
        odd.append(("-1", "often marks a missing label"))
    spelled: dict[str, str] = {}
    for label in common_first:
        if (other := spelled.setdefault(label.casefold(), label)) != label:
            odd.append((label, f"differs from '{other}' in case alone"))
    if not numeric and (word := _word_among_numbers(counts)):
        odd.append((word, "is no number, unlike the others"))
    return odd


def _word_among_numbers(counts: dict[str, int]) -> str | None:
    """Give the commonest label that is no number, if such labels are in a tenth of the rows at most."""
    digits = pc.match_substring_regex(pa.array(list(counts), pa.large_string()), r"^[-+]?\d+(\.\d+)?$").to_pylist()
    others = sorted((label for label, plain in zip(counts, digits, strict=True) if not plain), key=counts.__getitem__)
    word, room = None, sum(counts.values()) / 10
    for label in reversed(others):
        if not looks_numeric(pa.array([label])):
            word, room = word or label, room - counts[label]
            if room < 0:
                return None
    return word
