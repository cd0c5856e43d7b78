"""Any table: find its files, parse the columns in use, count what is left out, and split. See docs/tables.md."""

import hashlib
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import ID, ROW, SECONDS, SOURCE, Columns, Corpus, TaskName
from runner.data.files import ReadOptions, Wanted
from runner.data.sources.cells import Cells, tidy_names
from runner.data.sources.labels import Targets, read_targets
from runner.data.sources.location import TableLocation
from runner.data.sources.origin import Origin
from runner.data.sources.table_corpus import TableCorpus, take_rising
from runner.data.split import TEST, TRAIN, VAL, assign_splits, break_up_crowds, choose_rows, hash_rows
from runner.errors import UsageError, require

ColumnNames = str | int | list[str | int] | None
GROUP = "_group"  # what `clean` may add: rows that are equal in it stay in one split
_HEAD_ROWS = 1000
_DEFAULT_HELD_OUT = 0.1


@dataclass(kw_only=True)
class Table(TableLocation):
    text: ColumnNames = None
    target: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    extra: ColumnNames = None
    id: str | int | None = None
    group: ColumnNames = None

    task: TaskName | None = None
    labels: list[str | int | bool] | None = None
    drop_labels: list[str | int | bool] = field(default_factory=list)
    class_weights: Literal["balanced"] | dict[str | int, float] | None = None
    target_scale: Literal["linear", "log"] = "linear"

    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0
    folds: int | None = None
    fold: int | None = None
    limit: int | None = None
    epoch_rows: int | None = None
    window_rows: int = 100_000

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    skip_lines: int | None = None

    def __post_init__(self) -> None:
        for key in ("val_size", "test_size"):
            require(0 <= (getattr(self, key) or 0) < 1, f"data.{key} is a share of the rows: from 0 to below 1.")
        for key in ("limit", "epoch_rows", "window_rows"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"data.{key} must be 1 or more.")
        require(self.split_seed >= 0, "data.split_seed must be 0 or more.")
        require((self.folds is None) == (self.fold is None), "Give data.folds and data.fold together, as 5 and 0.")
        if self.folds is not None and self.fold is not None:
            require(self.folds >= 2 and 0 <= self.fold < self.folds, "data.fold counts from 0 to below data.folds.")
            require(self.test_size is None, "data.test_size cannot apply: with data.folds, the fold is the test split.")
        if self.task == "language_model":
            for key in ("target", "categorical", "numeric", "labels"):
                require(
                    getattr(self, key) in (None, []), f"data.{key} cannot apply to a language model. Set it to null."
                )
            require(len(listed(self.text)) <= 1, "A language model takes one column under data.text.")

    def wanted(self) -> list[Wanted]:
        keys = ("text", "categorical", "numeric", "target", "extra", "group", "id")
        return [Wanted(f"data.{key}", column) for key in keys for column in listed(getattr(self, key))]

    def read_options(self) -> ReadOptions:
        return ReadOptions.of(self)

    def columns(self, cells: Cells) -> Columns:
        return Columns(**{each.name: cells.names(f"data.{each.name}") for each in fields(Columns)})

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """For subclasses: the same rows, tidied, and those to leave out (bool [rows]) by reason."""
        return rows, {}

    def judge(self, train: pa.Table) -> Callable[[list[str]], dict[str, float | None]] | None:
        """For subclasses: what scores a language model's samples."""
        return None

    def open(self) -> Corpus:
        with tempfile.TemporaryDirectory() as scratch:
            origin, files = self.files(Path(scratch))
            wanted = self.wanted()
            has_input = any(each.key not in ("data.target", "data.extra", "data.group", "data.id") for each in wanted)
            require(has_input, "Name the column to learn from with data.text=NAME.")
            has_target = self.task == "language_model" or any(each.key == "data.target" for each in wanted)
            require(has_target, "Name the column to predict with data.target=NAME, or set data.task=language_model.")
            cells = Cells(files, wanted, self.read_options())
            require(len(cells.table) > 0, f"{files[TRAIN][0]} has no rows. Check data.path.")
            return self._corpus(cells, origin)

    def _corpus(self, cells: Cells, origin: Origin) -> Corpus:
        columns = self.columns(cells)
        for name in columns.used:
            require(columns.used.count(name) == 1, f"The column '{name}' is named twice under data. Give it one role.")
        read = (*columns.used, *cells.names("data.group"), *cells.names("data.extra"))
        for name in set(read) & {ID, ROW, SOURCE, SECONDS, GROUP}:
            raise UsageError(f"The column '{name}' has a name that runner uses itself. Rename it in the file.")
        labels = [_label(each, cells) for each in self.labels] if self.labels else None
        targets = read_targets(cells, self.task, labels, [_label(each, cells) for each in self.drop_labels])
        class_weights = self._class_weights(targets, cells)
        rows = self._parse(cells, columns, targets)
        contents = hash_rows([rows[name] for name in read], 0)
        rows, unusable = self.clean(rows, columns)
        usable = self._count_left_out(cells, rows, columns, {**targets.left_out, **unusable})
        digest = hashlib.sha256(contents[usable].tobytes() + cells.official_split[usable].tobytes()).hexdigest()
        head = take_rising(rows, np.flatnonzero(usable)[:_HEAD_ROWS])
        splits = self._split(cells, rows, columns, targets, usable)
        parts, schema = deque(rows.to_batches()), rows.schema
        del rows, cells.table  # `parts` now holds the last reference to each chunk
        train, val, test = _dealt(parts, schema, splits)
        require(len(train) > 0, "No rows are left to train on. Lower data.val_size and data.test_size, or add rows.")
        kept = list(dict.fromkeys([*columns.used, *cells.names("data.extra"), ID]))
        return TableCorpus(
            columns=columns,
            task=targets.task,
            labels=targets.labels,
            origin=origin,
            digest=digest[:16],
            train=train.select(kept),
            val=val.select(kept),
            test=test.select(kept),
            head=head.select(kept),
            epoch_rows=self.epoch_rows or len(train),
            dropped={reason: count for reason, count in cells.dropped.items() if count},
            target_scale=self.target_scale,
            class_weights=class_weights,
            id_name=cells.id_name,
            window_rows=self.window_rows,
            whole_epochs=self.epoch_rows is None,
            judge=self.judge(train),
        )

    def _parse(self, cells: Cells, columns: Columns, targets: Targets) -> pa.Table:
        parsed = {name: cells.table[name] for name in cells.table.column_names} | targets.values
        parsed |= {name: tidy_names(parsed[name]) for name in columns.categorical}
        parsed |= {name: pa.array(cells.numbers(name), from_pandas=True) for name in columns.numeric}
        if self.target_scale == "log":
            require(
                targets.task == "regression", f"data.target_scale=log needs regression, and this is {targets.task}."
            )
            for name in columns.target:
                for row in np.flatnonzero(parsed[name].to_numpy() < 0)[:1]:
                    raise UsageError(f"{cells.locate(row)}: '{name}' is negative. Set data.target_scale=linear.")
        return pa.table(parsed)

    def _count_left_out(
        self, cells: Cells, rows: pa.Table, columns: Columns, left_out: dict[str, np.ndarray]
    ) -> np.ndarray:
        if columns.text:
            blank = np.all([_is_blank(rows[name]) for name in columns.text], axis=0)
            require(not blank.all(), f"data.text: every cell of '{columns.text[0]}' is empty. Name another column.")
            if not columns.target:
                left_out = {"blank_text": blank, **left_out}
        usable = np.ones(len(rows), dtype=bool)
        for reason, marked in left_out.items():
            if len(places := np.flatnonzero(marked & usable)):
                cells.dropped[reason] += len(places)
                named = "; ".join(cells.locate(row) for row in places[: 1 if reason == "unscored" else 3])
                notice(f"Left out {len(places):,} of {len(rows):,} rows ({reason.replace('_', ' ')}), first {named}")
                usable[places] = False
        return usable

    def _split(
        self, cells: Cells, rows: pa.Table, columns: Columns, targets: Targets, usable: np.ndarray
    ) -> np.ndarray:
        """TRAIN, VAL or TEST for each row, and -1 for those left out."""
        content = [rows[name] for name in ((GROUP,) if GROUP in rows.column_names else columns.inputs)]
        textless = np.all([usable & (not columns.audio), *(_is_blank(rows[name]) for name in columns.text)], axis=0)
        by_content = by_group = break_up_crowds(hash_rows(content, self.split_seed), textless)
        if groups := [
            pc.utf8_trim_whitespace(rows[name].cast(pa.large_string())) for name in cells.names("data.group")
        ]:
            ungrouped = np.all([pc.equal(pc.fill_null(each, ""), "") for each in groups], axis=0)
            by_group = np.where(ungrouped, by_content, hash_rows(groups, self.split_seed))
        splits = np.full(len(rows), -1, dtype=np.int8)
        for split in (TRAIN, VAL, TEST):
            places = np.flatnonzero(usable & (cells.official_split == split))
            chosen = places[choose_rows(by_content[places], self.limit)]
            splits[chosen] = split
            cells.dropped["over_limit"] += len(places) - len(chosen)
        held_out = by_group[splits > TRAIN]
        if len(held_out) and (repeats := int(np.isin(held_out, by_group[splits == TRAIN]).sum())):
            notice(f"{repeats:,} rows of the official validation and test files share an input or group with training.")

        sizes = {}
        for split, key in ((VAL, "val_size"), (TEST, "test_size")):
            size, official = getattr(self, key), bool((splits == split).any())
            require(size is None or not official, f"data.{key} cannot apply: the data has that split. Remove the key.")
            sizes[split] = 0.0 if official else _DEFAULT_HELD_OUT if size is None else size
        fold = None
        if self.folds is not None and self.fold is not None:
            require(sizes[TEST] > 0, "data.folds cannot apply: the data has a test split. Point data.path at one file.")
            fold, sizes[TEST] = (self.fold, self.folds), 1 / self.folds
        require(sum(sizes.values()) < 1, "data.val_size and data.test_size leave no rows to train on. Lower them.")
        pool = splits == TRAIN
        # A group's rows may be of several classes, and cutting within classes would then skew the shares.
        classes = None if targets.classes is None or groups else targets.classes[pool]
        splits[pool] = assign_splits(by_group[pool], classes, sizes[VAL], sizes[TEST], fold)
        for split, key in ((VAL, "val_size"), (TEST, "test_size")):
            if sizes[split] and not (splits == split).any():
                raise UsageError(
                    f"data.{key}={sizes[split]:g} of {pool.sum()} rows in {len(np.unique(by_group[pool]))} distinct "
                    f"groups is no row at all. Add rows, raise data.{key}, or set it to 0."
                )
            wanted, got = sizes[split] * pool.sum(), int((splits[pool] == split).sum())
            if abs(got - wanted) > max(10, wanted / 3):
                notice(
                    f"data.{key} asks for {wanted:,.0f} rows and gets {got:,}: equal texts and groups stay together."
                )
        return splits

    def _class_weights(self, targets: Targets, cells: Cells) -> Literal["balanced"] | dict[str, float] | None:
        if self.class_weights is not None:
            require(targets.classes is not None, f"data.class_weights cannot apply to a {targets.task} task.")
        if isinstance(self.class_weights, dict):
            return {_label(label, cells): weight for label, weight in self.class_weights.items()}
        return self.class_weights


def _dealt(parts: deque[pa.RecordBatch], schema: pa.Schema, splits: np.ndarray) -> list[pa.Table]:
    """The training, validation and test rows. Each part is let go once it is dealt, so no table is held twice."""
    dealt: dict[int, list[pa.RecordBatch]] = {TRAIN: [], VAL: [], TEST: []}
    while parts:
        part = parts.popleft()
        own, splits = splits[: len(part)], splits[len(part) :]
        for split, so_far in dealt.items():
            so_far.append(part.filter(own == split))
    pa.default_memory_pool().release_unused()
    return [pa.Table.from_batches(each, schema) for each in dealt.values()]


def _is_blank(texts: pa.ChunkedArray) -> np.ndarray:
    return pc.or_(pc.utf8_is_space(texts), pc.equal(texts, "")).to_numpy()


def listed(names: ColumnNames) -> list[str | int]:
    return [] if names is None else names if isinstance(names, list) else [names]


def _label(value: str | int | bool, cells: Cells) -> str:
    """YAML has made a boolean of True or TRUE, so the file tells how it is spelled."""
    if not isinstance(value, bool):
        return str(value)
    written = (
        each for name in cells.names("data.target") for each in pc.unique(tidy_names(cells.table[name])).to_pylist()
    )
    return next((each for each in written if each.lower() == str(value).lower()), str(value).lower())
