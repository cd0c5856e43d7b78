"""Reads one target column as classes. A doubtful label is refused or named in a notice."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import TaskName
from runner.data.files.numbers import looks_numeric
from runner.data.rows.cells import Cells, is_numeric
from runner.data.scratch import slices
from runner.errors import UsageError, require

MOST_INTEGER_CLASSES = 20  # more whole numbers than this are classes only if they look like class ids
_OFTEN_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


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


def read_classes(
    cells: Cells,
    column: str,
    text: pa.ChunkedArray,
    task: TaskName | None,
    listed: Sequence[str] | None,
    is_trained: bool = False,
) -> tuple[pa.ChunkedArray, tuple[str, ...], np.ndarray]:
    """Return each row's label, the labels in order, and each row's class number.

    `listed` is data.labels, or with `is_trained` the labels of a model, to which none can be added.
    """
    as_listed = listed and set(pc.unique(text).to_pylist()) <= {"", *listed}
    numeric = not as_listed and is_numeric(text)
    if numeric:
        text = _spell_numbers_alike(cells, column, text, warn=not listed)
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(text).to_pylist() if entry["values"]}
    labels = list(listed or (sorted(counts, key=float) if numeric else sorted(counts)))

    def refuse(label: str, problem: str, otherwise: str) -> UsageError:
        return UsageError(
            f"{cells.locate(pc.index(text, label).as_py())}: the label '{excerpt(label)}' in '{column}' {problem}. "
            f"Correct it, leave such rows out with data.drop_labels=[{excerpt(label)}], or {otherwise}."
        )

    if unlisted := sorted(counts.keys() - set(labels)):
        if is_trained:
            raise unknown_to_the_model(cells.locate(pc.index(text, unlisted[0]).as_py()), unlisted[0], column)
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
    if task == "binary" and len(labels) > 2 and not is_trained:
        raise UsageError(f"data.task=binary needs two labels, and '{column}' has {len(labels)}: {excerpt(labels)}.")
    names = pa.array(labels, pa.large_string())
    classes = cells.scratch.by_slice(len(text), lambda rows: pc.index_in(text[rows], names).fill_null(0).to_numpy())
    return text, tuple(labels), classes


def unknown_to_the_model(place: str, label: str, column: str) -> UsageError:
    return UsageError(
        f"{place}: the label '{excerpt(label)}' in '{column}' is not one of the model's labels. Correct it, or leave "
        f"such rows out with data.drop_labels=[{excerpt(label)}]."
    )


def _spell_numbers_alike(cells: Cells, column: str, text: pa.ChunkedArray, warn: bool) -> pa.ChunkedArray:
    """Spell equal numbers alike, so that 1, 1.0 and 1,0 are one class."""
    numbers = cells.numbers(column, text)
    distinct = np.unique(np.concatenate([np.unique(numbers[rows]) for rows in slices(len(text))]))
    spellings = [pc.unique(text[rows].filter(~np.isnan(numbers[rows]))) for rows in slices(len(text))]
    written = len(pc.unique(pa.chunked_array(spellings)))
    if warn and (distinct % 1 > 0).any() and written > (~np.isnan(distinct)).sum():
        notice(
            f"Labels in '{column}' that are equal as numbers, like 1.1 and 1.10, are one class. "
            "To keep them apart, list them in quotes under data.labels."
        )
    # Adding 0.0 turns -0.0 into 0.0.
    spelled = pa.array(["" if np.isnan(n) else f"{n + 0.0:.15g}" for n in distinct], pa.large_string())
    return cells.scratch.column(spelled.take(distinct.searchsorted(numbers[rows])) for rows in slices(len(text)))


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
