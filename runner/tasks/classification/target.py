"""Targets that are labels: one class for each row, or a flag for each of several columns."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import SOURCE
from runner.data.fields.base import Fitting, chunks
from runner.data.fields.target import TargetField
from runner.data.items import Items
from runner.data.rows.cells import Cells, in_label_order, is_numeric
from runner.data.rows.target_reader import TargetKeys, Targets, TargetText, is_empty, one_column, with_class_numbers
from runner.data.scratch import slices
from runner.data.split import TEST, TRAIN, VAL, rarest_labels
from runner.data.targets import RowTarget
from runner.errors import UsageError, nearest, require
from runner.tasks.classification.classes import read_classes, unknown_to_the_model, with_positive
from runner.tasks.classification.label_lists import LabelLists, find_lists
from runner.tasks.decisions import PLAIN_THRESHOLD, Decisions
from runner.tasks.embedding.recipe import PLAIN, read_recipe
from runner.tasks.regression.target import masked_target, read_numbers, refuse_empty_columns, target_floats

if TYPE_CHECKING:
    from torch import Tensor

_FEW_ROWS = 500  # for each class, on average


@dataclass
class LabelField(TargetField):
    rates: list[float] = field(default_factory=list)  # the share of each label among the training rows that say
    class_weights: list[float] | None = None

    can_average = True

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        corpus = fitting.corpus
        fitted = cls(columns, list(corpus.labels))
        refuse_empty_columns(corpus.train, columns)
        known = np.array([len(corpus.train) - corpus.train[name].null_count for name in columns])
        rates = np.sum([fitted._positives(rows) for rows in chunks(corpus.train)], axis=0) / known
        fitted.rates = rates.tolist()
        if isinstance(corpus.class_weights, dict):
            fitted.class_weights = _listed_weights(corpus.class_weights, fitted.labels)
        elif corpus.class_weights is not None:
            even = fitted._balanced_rates(rates)
            fitted.class_weights = np.divide(even, rates, out=np.ones_like(rates), where=rates > 0).tolist()
        return fitted

    @abstractmethod
    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return what predictions are scored against."""

    @abstractmethod
    def _positives(self, rows: pa.Table) -> np.ndarray:
        """Count the rows that have each label."""

    @abstractmethod
    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        """Return the share of the loss that each label's rows get under `data.class_weights=balanced`."""

    def check_transformed(self, rows: pa.Table) -> None:
        self.truth(rows)

    def count_labels(self, rows: pa.Table) -> dict[str, int]:
        return dict(zip(self.labels, map(int, self._positives(rows)), strict=True))

    def _prior(self, outputs: int) -> "Tensor":
        import torch

        return torch.tensor(self.rates[-outputs:]).clamp(1e-4, 1 - 1e-4)

    def _thresholds(self, fitted: Mapping[str, float]) -> np.ndarray:
        return np.array([fitted.get(label, PLAIN_THRESHOLD) for label in self.labels])


@dataclass
class ClassField(LabelField):
    """One column of class names, which become numbers from 0, or of soft labels: the second class's probability."""

    from_means: bool = False  # the classes have few rows, and the model is a sentence encoder that pools by the mean

    takes_keys = ("labels", "positive", "drop_labels", "class_weights")
    problem_type = "single_label_classification"
    labels_compete = True

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        column, own = one_column(text, keys.task)
        listed = keys.trained_labels or listed_classes(cells, keys)
        may_be_soft = not listed if keys.trained_labels is None else list(keys.trained_labels) == ["0", "1"]
        if keys.task == "binary" and may_be_soft and _are_probabilities(cells, column, own):
            targets = replace(read_numbers(cells, text, keys.task), labels=("0", "1"), positive="1")
            ordered = with_positive(targets.labels, keys.task, keys.positive, listed=False)
            require(ordered == targets.labels, "data.positive cannot apply to soft labels. Remove it.")
            return replace(targets, classes=_classes_of_flags(cells, list(targets.values.values())))
        spelled, labels, classes = read_classes(cells, column, own, keys.task, listed, bool(keys.trained_labels))
        task, labels, positive = _settled(labels, keys)
        left_out = {"missing_target": is_empty(spelled)}
        return Targets(task, labels, {column: spelled}, left_out, classes, named_classes=True, positive=positive)

    @classmethod
    def merge_labels(
        cls, found: Sequence[Sequence[str]], keys: TargetKeys, declared: Sequence[str] | None = None
    ) -> tuple[str, tuple[str, ...], str | None]:
        def spelled(label: Any) -> str:
            return str(label).lower() if isinstance(label, bool) else str(label)

        every, first = {label for own in found for label in own}, found[0] if declared is None else declared
        labels = list(map(spelled, keys.labels or ())) or (first if set(first) == every else in_label_order(every))
        if unlisted := sorted(every - set(labels)):
            raise UsageError(f"rename_labels gives the class '{unlisted[0]}', which is not among data.labels. Add it.")
        require(len(labels) > 1, "rename_labels leaves one class, so there is nothing to learn. Keep two apart.")
        require(keys.task != "binary" or len(labels) == 2, f"data.task=binary needs two classes, not {len(labels)}.")
        positive = None if keys.positive is None else spelled(keys.positive)
        if isinstance(keys.positive, bool):  # YAML has made a boolean of True or TRUE
            positive = next((label for label in labels if label.lower() == positive), positive)
        return _settled(tuple(labels), replace(keys, positive=positive))

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        if fitting.corpus.task == "binary":
            other, positive = map(excerpt, fitting.corpus.labels)
            notice(f"The positive class is '{positive}', and not '{other}': f1 is its score. data.positive picks it.")
        fitted, needs, corpus = super().fit(columns, fitting), fitting.needs, fitting.corpus
        # In a mixture, the means would count a source whatever its weight.
        is_mixed = SOURCE in corpus.train.column_names and pc.count_distinct(corpus.train[SOURCE]).as_py() > 1
        has_few_texts = len(corpus.train) <= _FEW_ROWS * len(fitted.labels) and len(corpus.columns.text) == 1
        if needs.class_means and has_few_texts and not (is_mixed or fitting.earlier):
            recipe = read_recipe(needs)
            fitted.from_means = recipe is not PLAIN and recipe["pooling"] == ["mean"]
        return fitted

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return the class numbers, as int64 [rows]. A soft label of 0.5 or more counts as the second class."""
        if self._is_soft(rows):
            return (self._probabilities(rows)[:, 1] >= 0.5).astype(np.int64)
        names = rows[self.columns[0]]
        numbers = pc.index_in(names, pa.array(self.labels, pa.large_string()))
        if numbers.null_count:
            odd = names.filter(pc.is_null(numbers))[0].as_py()
            raise UsageError(f"An item has the label '{odd}', and labels never change. {nearest(odd, self.labels)}")
        return numbers.to_numpy().astype(np.int64)

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            soft = self._is_soft(rows)
            items.target = RowTarget(self._probabilities(rows).astype(np.float32) if soft else self.truth(rows))

    def _is_soft(self, rows: pa.Table) -> bool:
        return pa.types.is_floating(rows[self.columns[0]].type)

    def _probabilities(self, rows: pa.Table) -> np.ndarray:
        second = _from_0_to_1(target_floats(rows, self.columns))
        return np.concatenate([1 - second, second], axis=1)

    def model_sizes(self) -> dict[str, Any]:
        return {"num_classes": len(self.labels), "from_means": self.from_means}

    def _positives(self, rows: pa.Table) -> np.ndarray:
        if self._is_soft(rows):
            return self._probabilities(rows).sum(axis=0)
        return np.bincount(self.truth(rows), minlength=len(self.labels))

    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        return np.full_like(rates, 1 / len(rates))

    def prior_logits(self, outputs: int) -> "Tensor":
        return self._prior(1).logit() if outputs == 1 else self._prior(outputs).log()

    def fits_head(self, outputs: int) -> bool:
        return super().fits_head(outputs) or (outputs, len(self.labels)) == (1, 2)

    def copy_outputs(self, ours: "Tensor", theirs: "Tensor", earlier: TargetField) -> bool:
        """Go by way of a row for each class, where a single logit is the difference of two."""
        import torch

        if (len(theirs), len(earlier.labels)) == (1, 2):
            theirs = torch.cat([-theirs, theirs]) / 2
        if (len(ours), len(self.labels)) != (1, 2):
            return super().copy_outputs(ours, theirs, earlier)
        if copied := super().copy_outputs(both := torch.cat([ours, ours]), theirs, earlier):
            ours.copy_(both.diff(dim=0))
        return copied

    def decisions(self, kind: str, thresholds: dict[str, float]) -> Decisions:
        cuts = self._thresholds(thresholds)
        if kind == "binary":
            cuts[0] = 1 - cuts[1]
        return Decisions(list(self.labels), cuts, has_positive=kind == "binary")

    def activation(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(1)


@dataclass
class FlagsField(LabelField):
    """A column for each label, of 0 and 1 or of probabilities. The loss leaves out an empty cell."""

    takes_keys = ("labels", "label_separator", "drop_labels", "class_weights")
    takes_lists = True
    problem_type = "multi_label_classification"

    @classmethod
    def read_text(cls, cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
        text = with_class_numbers(cells, text)
        (column, own), *others = text.items()
        require(
            not others or keys.label_separator is None,
            "data.label_separator cannot apply: it splits the cells of one column. Remove it.",
        )
        listed = keys.labels if keys.trained_labels is None else None
        if not others and (lists := find_lists(cells, column, own, listed, keys)):
            return read_lists(lists, listed, keys)
        require(not listed, "data.labels cannot apply: the labels are the columns under data.target. Remove it.")
        return _read_flags(cells, text, keys)

    def truth(self, rows: pa.Table) -> np.ndarray:
        """Return the flags, as float64 [rows, labels], with NaN in an empty cell."""
        return _from_0_to_1(target_floats(rows, self.columns))

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if self.is_labelled(rows):
            items.target = masked_target(self.truth(rows))

    def _positives(self, rows: pa.Table) -> np.ndarray:
        return np.array([pc.sum(rows[name], min_count=0).as_py() for name in self.columns])

    def _balanced_rates(self, rates: np.ndarray) -> np.ndarray:
        return 1 - rates

    def prior_logits(self, outputs: int) -> "Tensor":
        return self._prior(outputs).logit()

    @property
    def labels_averaged(self) -> int:
        return len(self.labels)

    def decisions(self, kind: str, thresholds: dict[str, float]) -> Decisions:
        return Decisions(list(self.labels), self._thresholds(thresholds), several=True)

    def activation(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()


def listed_classes(cells: Cells, keys: TargetKeys) -> Sequence[str] | None:
    """Return data.labels, or else the classes that the one target column declares."""
    declared = (name for names in cells.classes.values() for name in dict.fromkeys(names))
    return keys.labels or [name for name in declared if name and name not in keys.drop_labels] or None


def _settled(labels: tuple[str, ...], keys: TargetKeys) -> tuple[str, tuple[str, ...], str | None]:
    """Return the task, the classes in their final order, and the positive one."""
    task = keys.task or ("binary" if len(labels) == 2 else "multiclass")
    labels = with_positive(labels, task, keys.positive, bool(keys.labels))
    return task, labels, labels[1] if task == "binary" else None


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


def _as_digits(flags: pa.ChunkedArray) -> pa.ChunkedArray:
    flags = pc.replace_substring_regex(flags, "(?i)^(true|yes)$", "1")
    return pc.replace_substring_regex(flags, "(?i)^(false|no)$", "0")


def _read_flags(cells: Cells, text: TargetText, keys: TargetKeys) -> Targets:
    digits = {column: cells.scratch.map(_as_digits, flags) for column, flags in text.items()}
    targets, soft = read_numbers(cells, digits, "multilabel"), False
    for rows in slices(len(cells.table)):
        flags = _stacked(list(targets.values.values()), rows)
        if len(wrong := np.argwhere((flags < 0) | (flags > 1))):
            row, place = wrong[0]
            otherwise = "" if keys.trained_labels else " If they are amounts, set data.task=regression."
            raise UsageError(
                f"{cells.locate(rows.start + row)}: '{targets.labels[place]}' is {flags[row, place]:g}, and a "
                "multilabel column holds 0 or 1, or a probability between them. Correct it, or leave such rows out "
                f"with data.drop_labels=[{flags[row, place]:g}].{otherwise}"
            )
        soft |= bool(((flags > 0) & (flags < 1)).any())
    if soft and keys.task is None:
        notice("The targets between 0 and 1 are taken as soft labels. If they are amounts, set data.task=regression.")
    targets.classes = _classes_of_flags(cells, list(targets.values.values()))
    return targets


def _stacked(columns: Sequence[pa.Array | pa.ChunkedArray], rows: slice) -> np.ndarray:
    return np.stack([column[rows].to_numpy(zero_copy_only=False) for column in columns], axis=1)


def _classes_of_flags(cells: Cells, columns: Sequence[pa.Array | pa.ChunkedArray]) -> np.ndarray:
    """Give each row the class of its rarest label, so that every split gets its share of that."""
    parts = list(slices(len(cells.table), max(1, (1 << 21) // len(columns))))
    totals = np.sum([(_stacked(columns, rows) >= 0.5).sum(axis=0) for rows in parts], axis=0)
    return cells.scratch.array(rarest_labels(_stacked(columns, rows) >= 0.5, totals) for rows in parts)


def read_lists(lists: LabelLists, listed: Sequence[str] | None, keys: TargetKeys) -> Targets:
    cells, counts, drop_labels = lists.cells, lists.count(), keys.drop_labels
    labels = list(keys.trained_labels or listed or in_label_order(counts.keys() - set(drop_labels)))
    require(labels, f"data.target: '{lists.column}' has no labels, so there is nothing to learn. Name another column.")
    if unlisted := sorted(counts.keys() - {*labels, *drop_labels}):
        place = cells.locate(int(lists.holding(unlisted[:1]).argmax()))
        if keys.trained_labels:
            raise unknown_to_the_model(place, unlisted[0], lists.column)
        raise UsageError(
            f"{place}: the label '{excerpt(unlisted[0])}' in '{lists.column}' is not among data.labels. Add it there, "
            "or leave such rows out with data.drop_labels."
        )
    names = lists.column_names(labels)
    flags = pa.concat_tables(cells.scratch.tables(pa.table(list(part.T), names) for part in lists.flags(labels)))
    # A list says "no label" with [], so there an empty cell is unlabelled. Joined labels have no other way to say it,
    # so there an empty cell means "no label", unless a whole split has nothing else.
    missing = is_empty(lists.text)
    for split in (TRAIN, VAL, TEST):
        rows = cells.official_split == split
        if lists.separator is not None and not missing[rows].all():
            missing[rows] = False
    unscored = lists.holding(drop_labels) if drop_labels else np.zeros_like(missing)
    values, left_out = dict(zip(names, flags.columns, strict=True)), {"unscored": unscored, "missing_target": missing}
    return Targets("multilabel", tuple(labels), values, left_out, _classes_of_flags(cells, flags.columns), True)


def _from_0_to_1(labels: np.ndarray) -> np.ndarray:
    require(not ((labels < 0) | (labels > 1)).any(), "A transform gave a label below 0 or above 1. Keep it between.")
    return labels


def _listed_weights(weights: dict[str, float], labels: list[str]) -> list[float]:
    for label, weight in weights.items():
        require(label in labels, f"data.class_weights: no label '{label}'. {nearest(label, labels)}")
        require(weight >= 0, f"data.class_weights: the weight of '{label}' must be 0 or more.")
    return [float(weights.get(label, 1)) for label in labels]
