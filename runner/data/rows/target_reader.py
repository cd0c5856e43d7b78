"""How a source has its target columns read. It hands the cells to the task's reader, and never knows the task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.files import as_strings
from runner.data.files.strings import tidy_names
from runner.data.rows.cells import Cells, is_numeric
from runner.data.scratch import slices
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError, require

TargetText = dict[str, pa.ChunkedArray]  # the cells of each target column, as text

_INPUTS = ("text", "pair", "audio", "categorical", "numeric")
_PURPOSES = {
    "labels": "it lists classes",
    "label_separator": "it makes a multilabel task",
    "positive": "it picks one of two classes",
    "drop_labels": "it leaves out the rows that have a label",
    "class_weights": "it weighs classes",
    "target_scale": "it needs regression",
}


@dataclass(frozen=True, kw_only=True)
class TargetKeys:
    """The keys under `data` that are about the target. A label is a string once `as_written` has spelled it."""

    task: str | None = None  # None: it is inferred from the cells
    labels: Sequence[Any] | None = None
    label_separator: str | None = None
    positive: Any = None
    drop_labels: Sequence[Any] = ()
    class_weights: Literal["balanced"] | Mapping[Any, float] | None = None
    target_scale: Literal["linear", "log"] = "linear"
    decimal_known: bool = False  # data.decimal is set, so a comma in a number is no separator of labels
    trained_labels: Sequence[str] | None = None  # those of the model, when a file is read to evaluate one

    def as_written(self, cells: Cells) -> "TargetKeys":
        weights = self.class_weights
        if isinstance(weights, Mapping):
            weights = {_as_written(label, cells): weight for label, weight in weights.items()}
        return replace(
            self,
            labels=[_as_written(label, cells) for label in self.labels] if self.labels else None,
            positive=None if self.positive is None else _as_written(self.positive, cells),
            drop_labels=[_as_written(label, cells) for label in self.drop_labels],
            class_weights=weights,
        )

    def refuse_all_but(self, taken: Sequence[str], task: str | None) -> None:
        for key, purpose in _PURPOSES.items():
            value = getattr(self, key)
            is_set = value != "linear" if key == "target_scale" else value not in (None, [], ())
            require(key in taken or not is_set, f"data.{key} cannot apply to a {task} task: {purpose}. Remove it.")


@dataclass
class Targets:
    """What a reader made of the target columns."""

    task: str
    labels: tuple[str, ...] = ()  # the names of classes, flags or quantities
    values: dict[str, pa.Array] = field(default_factory=dict)  # by column; these replace the cells' text
    left_out: dict[str, np.ndarray] = field(default_factory=dict)  # by reason: bool [rows]
    classes: np.ndarray | None = None  # int [rows]: the split is cut within each
    from_lists: bool = False  # one column of lists has become the columns of `values`
    as_stored: bool = False  # the columns reach the corpus with the types that the file gave them
    named_classes: bool = False  # the one column holds names from `labels`
    positive: str | None = None  # the class that a binary task scores
    class_weights: Any = None  # data.class_weights, with the labels as the file spells them


class TargetReader:
    """The class methods of a target field that a source calls. By default the columns are left as they were stored."""

    has_column: ClassVar[bool] = True  # false where the target is made from the inputs, or there is none
    takes_keys: ClassVar[tuple[str, ...]] = ("drop_labels",)  # those of TargetKeys that are not refused
    takes_lists: ClassVar[bool] = False  # a column that declares lists of classes becomes a flag for each class
    reads_text: ClassVar[bool] = False  # the target is a text to write
    takes_inputs: ClassVar[tuple[str, ...]] = _INPUTS  # the keys under `data` that may name input columns

    @classmethod
    def is_built_in(cls) -> bool:
        """Tell whether runner's own code does the reading. Only then may the rows be cached."""
        return all(method.__module__.startswith("runner.") for method in (cls.read, cls.read_text))

    @classmethod
    def check(cls, keys: TargetKeys, columns: Mapping[str, Sequence[Any]]) -> None:
        """Refuse what cannot suit this target, before a file is read. `columns` has what data.text and its kin name."""
        keys.refuse_all_but(cls.takes_keys, keys.task)
        for role in _INPUTS:
            require(
                role in cls.takes_inputs or not columns.get(role),
                f"data.{role} cannot apply to a {keys.task} task, which reads data.{cls.takes_inputs[0]}. Remove it.",
            )
        require(
            cls.has_column or not columns.get("target"),
            f"data.target cannot apply to a {keys.task} task, which has no target column. Set it to null.",
        )

    @classmethod
    def expand(cls, cells: Cells) -> Cells:
        """Return the rows, of which one that holds several targets may have become a row for each."""
        return cells

    @classmethod
    def read(cls, cells: Cells, keys: TargetKeys) -> Targets:
        """Read the target columns, and mark the rows whose labels are dropped or hidden."""
        if not cls.has_column:
            return Targets(str(keys.task))
        keys = keys.as_written(cells)
        text, left_out = _labelled_text(cells, keys.drop_labels)
        targets = cls.read_text(cells, text, keys)
        for reason, marked in targets.left_out.items():
            left_out[reason] = left_out[reason] | marked if reason in left_out else marked
        return replace(targets, left_out=left_out, class_weights=keys.class_weights)

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        """Read the tidied cells, among which a label that is dropped or hidden is empty."""
        return Targets(str(keys.task), as_stored=True)

    @classmethod
    def merge_labels(
        cls, found: Sequence[Sequence[str]], keys: TargetKeys, declared: Sequence[str] | None = None
    ) -> tuple[str, tuple[str, ...], str | None]:
        """Return the task, the labels and the positive class of a mixture whose sources have `named_classes`.

        `found` has each source's classes after any renaming, and `declared` the first source's before it.
        """
        raise UsageError(f"A {keys.task} task has no classes that could be matched between sources.")


def one_column(text: TargetText, task: str | None) -> tuple[str, pa.ChunkedArray]:
    require(len(text) == 1, f"data.task={task} takes one column under data.target, not {len(text)}.")
    return next(iter(text.items()))


def with_class_numbers(cells: Cells, text: TargetText) -> TargetText:
    """Put the number of each declared class in place of its name, since that number is the flag or the quantity."""
    numbered = dict(text)
    for column, names in cells.classes.items():
        if not is_numeric(pa.chunked_array([names])):
            numbered[column] = as_strings(pc.index_in(text[column], pa.array(names, pa.large_string())))
    return numbered


def is_empty(text: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(text, "").to_numpy(zero_copy_only=False)


def _as_written(value: str | int | bool, cells: Cells) -> str:
    """Return a label from the config as the file spells it, since YAML has made a boolean of True or TRUE.

    Where the target declares its classes, a number that is not a name stands for the class of that number.
    """
    if not isinstance(value, bool):
        for names in cells.classes.values():
            if isinstance(value, int) and str(value) not in names and 0 <= value < len(names):
                return names[value]
        return str(value)
    written = (
        cell for name in cells.names("data.target") for cell in tidy_names(pc.unique(cells.table[name])).to_pylist()
    )
    return next((cell for cell in written if cell.lower() == str(value).lower()), str(value).lower())


def _labelled_text(cells: Cells, drop_labels: Sequence[str]) -> tuple[TargetText, dict[str, np.ndarray]]:
    """Return the text of each target column with dropped and hidden labels emptied, and mark those rows by reason."""
    text = {column: cells.scratch.map(tidy_names, cells.table[column]) for column in cells.names("data.target")}
    unscored = np.zeros(len(cells.table), dtype=bool)
    if drop_labels:
        pattern = f"^({'|'.join(map(_any_spelling, drop_labels))})$"
        for column, own in text.items():
            marked = pc.match_substring_regex(own, pattern).to_numpy(zero_copy_only=False)
            unscored |= marked
            text[column] = _emptied(cells, own, marked)
    unlabelled = _unlabelled_splits(cells, text)
    if unlabelled.any():
        text = {column: _emptied(cells, own, unlabelled) for column, own in text.items()}
    return text, {"unscored": unscored, "unlabelled": unlabelled}


def _emptied(cells: Cells, text: pa.ChunkedArray, marked: np.ndarray) -> pa.ChunkedArray:
    nothing = pa.scalar("", pa.large_string())
    return cells.scratch.column(pc.if_else(marked[rows], nothing, text[rows]) for rows in slices(len(marked)))


def _unlabelled_splits(cells: Cells, text: TargetText) -> np.ndarray:
    """Mark the rows of a held-out split whose targets are all -1, which hides them if training has no such value."""
    unlabelled = np.zeros(len(cells.table), dtype=bool)
    if (cells.official_split == TRAIN).all():
        return unlabelled
    hidden, trained_on = ~unlabelled, cells.official_split == TRAIN
    for column, own in text.items():
        minus_one = pc.match_substring_regex(own, f"^{_any_spelling('-1')}$").to_numpy(zero_copy_only=False)
        if names := cells.classes.get(column):  # its -1 has been read as a missing name, and "-1" may be a name
            minus_one = is_empty(own) | (minus_one & ("-1" not in names))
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
