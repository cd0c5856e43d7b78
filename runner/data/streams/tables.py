"""Labelled tables, mixed like text. Each is read and split as a table of its own, then given the first one's names."""

import re
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.data.corpus import ID, SOURCE, WEIGHT, Columns, Corpus, TaskName
from runner.data.files import ReadOptions
from runner.data.sources.table import ColumnNames, Table
from runner.data.split import hash_rows
from runner.data.streams.mixture import Mixture, Part, in_turns
from runner.data.streams.passes import TablePasses
from runner.data.streams.settings import MixSettings, OnEnd
from runner.errors import UsageError, require
from runner.tasks.classification.classes import with_positive
from runner.tasks.classification.label_lists import in_label_order

Label = str | int | bool
_CLASSES = {"binary", "multiclass"}
# Under `data`, these keys serve every source.
_SHARED = "text", "pair", "target", "categorical", "numeric", "row_weight", "label_separator", "val_size", "test_size"
_NOT_FOR_TABLE = "weight", "on_end", "rename_labels"


@dataclass(kw_only=True)
class TableSource(ReadOptions):
    """Beside `weight`, `on_end` and `rename_labels`, the keys are those of `data=table`."""

    weight: float = 1.0
    on_end: OnEnd | None = None
    rename_labels: dict[str | int, Label] = field(default_factory=dict)  # this table's class -> the mixture's

    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    text: ColumnNames = None
    pair: ColumnNames = None
    target: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    id: str | int | None = None
    group: ColumnNames = None
    row_weight: str | int | None = None
    label_separator: str | None = None
    drop_labels: list[Label] = field(default_factory=list)
    val_size: float | None = None
    test_size: float | None = None

    def renames(self) -> dict[str, str]:
        return {_spelled(old): _spelled(new) for old, new in self.rename_labels.items()}


@dataclass(kw_only=True)
class TableMix(MixSettings):
    sources: dict[str, TableSource] = field(default_factory=dict)
    text: ColumnNames = None
    pair: ColumnNames = None
    target: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    row_weight: str | int | None = None
    label_separator: str | None = None
    task: TaskName | None = None
    labels: list[Label] | None = None
    positive: Label | None = None
    class_weights: Literal["balanced"] | dict[str | int, float] | None = None
    target_scale: Literal["linear", "log"] = "linear"

    def __post_init__(self) -> None:
        self.check({name: source.weight for name, source in self.sources.items()})
        require(self.origin != "sample", f"data={self.name} has no built-in sample. Remove data.origin.")
        for key in _SHARED:
            used = getattr(self, key) is None or any(getattr(source, key) is None for source in self.sources.values())
            require(used, f"data.{key} cannot apply: every source sets its own. Remove it.")

    def open(self) -> Corpus:
        require(self.context.rows is None, "data= is one table, so it cannot be a mixture. Use data=table.")
        limits = self.limits(len(self.sources))
        corpora = {name: self._open(name, limit) for name, limit in zip(self.sources, limits, strict=True)}
        corpora = _with_equal_weighting(_with_all_labels(corpora, listed=bool(self.labels)))
        first = next(iter(corpora.values()))
        task, labels = self._task_and_labels(corpora)
        if self.positive is not None:
            alike = (
                label
                for label in labels
                if isinstance(self.positive, bool) and label.lower() == _spelled(self.positive)
            )
            labels = with_positive(labels, task, next(alike, _spelled(self.positive)), bool(self.labels))
        train, val, test, head = (
            [
                self._aligned(name, getattr(corpus, split), corpus.columns, first.columns)
                for name, corpus in corpora.items()
            ]
            for split in ("train", "val", "test", "head")
        )

        def inputs(rows: pa.Table) -> np.ndarray:
            return hash_rows([rows[name] for name in first.columns.inputs], 0)

        held_out, parts = inputs(pa.concat_tables(val + test)), []
        for number, (name, source) in enumerate(self.sources.items()):
            copies = np.isin(inputs(train[number]), held_out)
            rows = train[number] = train[number].filter(~copies)
            require(len(rows) > 0, f"Source {name} has no rows to train on: another source holds them all out.")
            passes, on_end = TablePasses(rows, first.columns.text), source.on_end or self.on_end
            parts.append(Part(name, source.weight, on_end, passes, len(rows), held_out=int(copies.sum())))
        dropped = {"copy_of_held_out": sum(part.held_out for part in parts)}
        for corpus in corpora.values():
            dropped |= {reason: dropped.get(reason, 0) + count for reason, count in corpus.dropped.items()}
        return Mixture(
            columns=first.columns,
            task=task,
            named_classes=first.named_classes,
            has_classes=first.has_classes,
            positive=labels[1] if task == "binary" else None,
            labels=labels,
            origin="hub" if any(corpus.origin == "hub" for corpus in corpora.values()) else "path",
            digest=xxhash.xxh3_64_hexdigest("".join(corpus.digest for corpus in corpora.values()).encode()),
            train=pa.concat_tables(train),
            val=pa.concat_tables(val),
            test=pa.concat_tables(test),
            head=in_turns(head),
            epoch_rows=self.epoch_rows or sum(part.size or 0 for part in parts if part.weight),
            dropped={reason: count for reason, count in dropped.items() if count},
            target_scale=self.target_scale,
            class_weights=first.class_weights,
            parts=parts,
            by_tokens=self.mix_by == "tokens",
        )

    def _open(self, name: str, limit: int | None) -> Corpus:
        source = self.sources[name]
        own = {key.name: getattr(source, key.name) for key in fields(source) if key.name not in _NOT_FOR_TABLE}
        shared = {key: getattr(self, key) for key in _SHARED if own[key] is None and getattr(self, key) is not None}
        try:
            return Table(
                **own | shared,
                context=self.context,
                name=f"{self.name}/{name}",
                origin=None if source.path else self.origin,
                task=self.task,
                labels=self.labels and list(dict.fromkeys([*map(_spelled, self.labels), *source.renames()])),
                class_weights=self.class_weights,
                target_scale=self.target_scale,
                split_seed=self.split_seed,
                limit=limit,
            ).open()
        except UsageError as error:
            keys = "|".join(key for key in own if key not in shared)
            message = re.sub(rf"(?<![\w/.-])data\.({keys})\b", rf"data.sources.{name}.\1", str(error))
            raise UsageError(f"Source {name}: {message}") from None

    def _task_and_labels(self, corpora: dict[str, Corpus]) -> tuple[TaskName, tuple[str, ...]]:
        first_name, first = next(iter(corpora.items()))
        classes = {}
        for name, corpus in corpora.items():
            if corpus.task != first.task and not {corpus.task, first.task} <= _CLASSES:
                raise UsageError(f"Source {first_name} is {first.task} and source {name} {corpus.task}. Set data.task.")
            for role in fields(Columns):
                counts = [len(getattr(columns, role.name)) for columns in (first.columns, corpus.columns)]
                require(
                    counts[0] == counts[1],
                    f"data.sources.{name}.{role.name} must name as many columns as source {first_name}: {counts[0]}.",
                )
            if (
                corpus.task == "binary"
                and corpus.train.schema.field(corpus.columns.target[0]).type != pa.large_string()
            ):
                raise UsageError(f"Source {name} has soft labels. To mix it with others, set data.task=multilabel.")
            renames = self.sources[name].renames()
            known = corpus.labels if corpus.task in _CLASSES else ()
            for label in renames:
                require(
                    label in known, f"data.sources.{name}.rename_labels: the source has no class '{label}'. Remove it."
                )
            classes[name] = dict.fromkeys(renames.get(label, label) for label in corpus.labels)
        if first.task not in _CLASSES:
            return first.task, first.labels
        found = {label for names in classes.values() for label in names}
        labels = [_spelled(label) for label in self.labels] if self.labels else in_label_order(found)
        if not self.labels and self.context.format > 1 and set(first.labels) == found:
            labels = list(first.labels)  # in the order that its ClassLabel declares, if it has one
        if unlisted := sorted(found - set(labels)):
            raise UsageError(f"rename_labels gives the class '{unlisted[0]}', which is not among data.labels. Add it.")
        for name, own in classes.items():
            others = {label for other, names in classes.items() if other != name for label in names}
            require(
                not others or bool(others & own.keys()),
                f"Source {name} has the classes {', '.join(list(own)[:5])} and the others "
                f"{', '.join(sorted(others)[:5])}. Match them with data.sources.{name}.rename_labels, "
                "or keep them all by listing them in data.labels.",
            )
        require(len(labels) > 1, "rename_labels leaves one class, so there is nothing to learn. Keep two apart.")
        require(self.task != "binary" or len(labels) == 2, f"data.task=binary needs two classes, not {len(labels)}.")
        return self.task or ("binary" if len(labels) == 2 else "multiclass"), tuple(labels)

    def _aligned(self, name: str, rows: pa.Table, own: Columns, common: Columns) -> pa.Table:
        """Match columns by name where two sources use the same names, else by position."""
        columns: dict[str, pa.ChunkedArray] = {}
        for theirs, ours in zip(astuple(own), astuple(common), strict=True):
            matched = ours if {*ours} == {*theirs} else theirs
            columns |= {new: rows[old] for new, old in zip(ours, matched, strict=True)}
        if renames := self.sources[name].renames():
            labels = columns[common.target[0]].to_pylist()
            columns[common.target[0]] = pa.array([renames.get(label, label) for label in labels], pa.large_string())
        columns |= {WEIGHT: rows[WEIGHT]} if WEIGHT in rows.column_names else {}
        source = pa.scalar(name, pa.large_string())
        columns[ID] = pc.binary_join_element_wise(source, rows[ID], pa.scalar("/", pa.large_string()))
        return pa.table({**columns, SOURCE: pa.repeat(source, len(rows))})


def _spelled(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def _with_columns(corpus: Corpus, values: dict[str, float]) -> Corpus:
    """Add these columns where they are lacking, each with one value in every row."""
    splits = {split: getattr(corpus, split) for split in ("train", "val", "test", "head")}
    for split, rows in splits.items():
        for name in values.keys() - set(rows.column_names):
            splits[split] = splits[split].append_column(name, pa.repeat(values[name], len(rows)))
    return replace(corpus, **splits)


def _with_equal_weighting(corpora: dict[str, Corpus]) -> dict[str, Corpus]:
    """Give a weight of 1 to the rows of the other sources, if one source has row weights."""
    if not any(WEIGHT in corpus.train.column_names for corpus in corpora.values()):
        return corpora
    return {name: _with_columns(corpus, {WEIGHT: 1.0}) for name, corpus in corpora.items()}


def _with_all_labels(corpora: dict[str, Corpus], listed: bool) -> dict[str, Corpus]:
    """Give each source of label lists the labels of all sources. One that its lists never name is 0 in its rows."""
    if not any(corpus.from_lists for corpus in corpora.values()):
        return corpora
    column_of: dict[str, str] = {}
    for name, corpus in corpora.items():
        require(corpus.task == "multilabel", f"Source {name} has one label a row. Set data.label_separator for it.")
        for label, column in zip(corpus.labels, corpus.columns.target, strict=True):
            require(
                column_of.setdefault(label, column) == column,
                f"Source {name}: the label '{label}' is also the name of a column in use. Rename that column.",
            )
    labels = tuple(column_of if listed else in_label_order(set(column_of)))
    target = tuple(column_of[label] for label in labels)
    widened = {}
    for name, corpus in corpora.items():
        require(
            corpus.from_lists or set(corpus.labels) == set(labels),
            f"data.sources.{name}.target must name a column for each label of the other sources: {list(labels[:20])}.",
        )
        corpus = _with_columns(corpus, dict.fromkeys(target, 0.0))
        widened[name] = replace(corpus, labels=labels, columns=replace(corpus.columns, target=target))
    return widened
