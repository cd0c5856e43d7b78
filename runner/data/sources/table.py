"""Any table: find its files, parse the columns in use, count what is left out, and split. See docs/tables.md."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import ID, ROW, SECONDS, SOURCE, WEIGHT, Columns, Corpus, TaskName, take_rising
from runner.data.files import ReadOptions, Wanted
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.scratch import slices
from runner.data.sources.cells import Cells, is_blank, spelled_alike, tidy_names
from runner.data.sources.file_cells import read_files
from runner.data.sources.location import TableLocation
from runner.data.sources.origin import Origin
from runner.data.sources.splitting import GROUP, Splitting
from runner.data.sources.table_cache import Parsed, Stored, Summary, in_cache, in_scratch
from runner.data.sources.table_corpus import TableCorpus
from runner.data.sources.target_reader import TargetKeys, TargetReader, Targets
from runner.data.split import TEST, TRAIN, VAL, hash_rows
from runner.errors import UsageError, require

ColumnNames = str | int | list[str | int] | None
_HEAD_ROWS = 1000
_NO_EFFECT_ON_ROWS = ("context", "epoch_rows", "window_rows")


@dataclass(kw_only=True)
class Table(ReadOptions, Splitting, TableLocation):
    text: ColumnNames = None
    pair: ColumnNames = None
    target: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    extra: ColumnNames = None
    id: str | int | None = None
    group: ColumnNames = None
    row_weight: str | int | None = None

    task: TaskName | None = None
    labels: list[str | int | bool] | None = None
    label_separator: str | None = None
    positive: str | int | bool | None = None
    drop_labels: list[str | int | bool] = field(default_factory=list)
    class_weights: Literal["balanced"] | dict[str | int, float] | None = None
    target_scale: Literal["linear", "log"] = "linear"

    epoch_rows: int | None = None
    window_rows: int = 100_000

    def __post_init__(self) -> None:
        self.check_splitting()
        for key in ("epoch_rows", "window_rows"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"data.{key} must be 1 or more.")
        require(
            len(listed(self.pair)) in (0, 2), "data.pair takes two columns, as in 'data.pair=[premise,hypothesis]'."
        )
        require(self.label_separator != "", "data.label_separator is empty. Give what stands between two labels.")
        roles = ("text", "pair", "target", "categorical", "numeric")
        self.reader.check(self.target_keys(), {role: listed(getattr(self, role)) for role in roles})

    @property
    def reader(self) -> type[TargetReader]:
        return self.context.target_reader(self.task)

    def target_keys(self) -> TargetKeys:
        return TargetKeys(
            task=self.task,
            labels=self.labels,
            label_separator=self.label_separator,
            positive=self.positive,
            drop_labels=self.drop_labels,
            class_weights=self.class_weights,
            target_scale=self.target_scale,
            decimal_known=self.decimal is not None,
            trained_labels=self.context.trained_labels,
        )

    def wanted(self) -> list[Wanted]:
        keys = ("pair", "text", "categorical", "numeric", "target", "extra", "group", "row_weight", "id")
        for_split = () if self.only_scored else ("order_by",)
        return [Wanted(f"data.{key}", column) for key in (*keys, *for_split) for column in listed(getattr(self, key))]

    def read_options(self) -> ReadOptions:
        return ReadOptions.of(self)

    def columns(self, cells: Cells) -> Columns:
        names = {role.name: cells.names(f"data.{role.name}") for role in fields(Columns)}
        return Columns(**names | {"text": names["pair"] + names["text"]})

    def typed_columns(self, cells: Cells, columns: Columns) -> list[str]:
        """Name the columns that reach the corpus with their stored types.

        These are the targets of a task of your own, and the lists and objects under data.extra.
        """
        targets = list(columns.target) if self._as_stored else []
        if self.context.format == 1:
            return targets
        as_text = (*columns.used, *cells.names("data.group"), *cells.names("data.id"))
        extra = [name for name in cells.names("data.extra") if name not in as_text]
        return targets + [name for name in extra if _is_nested(cells.table[name])]

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """Return the same rows, tidied, and those to leave out (bool [rows]) by reason. Subclasses override this."""
        return rows, {}

    def judge(self, train: pa.Table) -> Callable[[list[str]], dict[str, float | None]] | None:
        """Return a function that scores a language model's samples. Subclasses override this."""
        return None

    def code_version(self) -> str | None:
        """Name what the rows depend on, beside the files, the keys and runner's own code.

        None keeps them out of the cache. That is the rule for a subclass, whose `clean` may look at anything.
        """
        return "" if type(self) is Table else None

    def check_columns(self) -> None:
        keys = {asked.key for asked in self.wanted()}
        no_inputs = {"data.target", "data.extra", "data.group", "data.row_weight", "data.id", "data.order_by"}
        require(keys - no_inputs, "Name the column to learn from with data.text=NAME.")
        has_target = not self.reader.has_column or "data.target" in keys
        require(has_target, "Name the column to predict with data.target=NAME, or set data.task=language_model.")

    def read_cells(self, files: FilesBySplit) -> Cells:
        return read_files(files, self.wanted(), self.read_options(), self.context, self.reader.takes_lists)

    def open(self) -> Corpus:
        with tempfile.TemporaryDirectory() as folder:
            origin, files = self.files(Path(folder))
            self.check_columns()

            def parse() -> Parsed:
                cells = self.read_cells(files)
                require(len(cells.table) > 0, f"{files[TRAIN][0]} has no rows. Check data.path.")
                return self.parse(cells)

            if (version := self.code_version()) is None or not self.reader.is_built_in():
                return self.corpus(in_scratch(self.context.cache, parse()), origin)
            keys = {
                key.name: repr(getattr(self, key.name)) for key in fields(self) if key.name not in _NO_EFFECT_ON_ROWS
            }
            settings = [type(self).__name__, version, self.context.format, keys, self.context.trained_labels]
            return self.corpus(in_cache(self.context.cache, files, Path(folder), settings, parse), origin)

    def corpus(self, stored: Stored, origin: Origin) -> Corpus:
        summary, tables = stored
        pa.default_memory_pool().release_unused()
        kept = tables["head"].column_names
        return TableCorpus(
            **vars(summary),
            **{name: rows.select(kept) for name, rows in tables.items()},
            origin=origin,
            epoch_rows=self.epoch_rows or len(tables["train"]),
            target_scale=self.target_scale,
            window_rows=self.window_rows,
            whole_epochs=self.epoch_rows is None,
            judge=self.judge(tables["train"]),
        )

    def parse(self, cells: Cells) -> Parsed:
        """Turn cells into labels, numbers and splits. Only arrays of one byte a row are whole in memory."""
        columns = self.columns(cells)
        for name in columns.used:
            require(columns.used.count(name) == 1, f"The column '{name}' is named twice under data. Give it one role.")
        read = (*columns.used, *cells.names("data.group"), *cells.names("data.extra"), *cells.names("data.order_by"))
        if reserved := sorted(set(read) & {ID, ROW, SOURCE, SECONDS, GROUP, WEIGHT}):
            raise UsageError(f"The column '{reserved[0]}' has a name that runner uses itself. Rename it in the file.")
        targets = self.reader.read(cells, self.target_keys())
        self._as_stored = targets.as_stored
        if targets.from_lists:
            read = (*(name for name in read if name not in columns.target), *targets.values)
            columns = replace(columns, target=tuple(targets.values))
        weights = [WEIGHT] if cells.names("data.row_weight") else []
        read = (*read, *weights)
        rows = self._values(cells, columns, targets)
        hashed = self._for_hashing(cells, rows, columns)
        contents = cells.scratch.by_slice(len(rows), lambda part: hash_rows([hashed[name][part] for name in read], 0))
        rows, unusable = self.clean(rows, columns)
        usable = _count_left_out(cells, rows, columns, {**targets.left_out, **unusable})
        splits = self.split_rows(cells, self._for_hashing(cells, rows, columns), columns, targets.classes, usable)
        require(
            (splits == TRAIN).any(),
            "No rows are left to train on. Lower data.val_size and data.test_size, or add rows.",
        )

        typed = {name: cells.typed(name) for name in self.typed_columns(cells, columns)}
        names = dict.fromkeys([*columns.used, *cells.names("data.extra"), *weights, ID])
        kept = pa.table({name: typed.get(name, rows[name]) for name in names})
        for_judge = kept.append_column(GROUP, rows[GROUP]) if GROUP in rows.column_names else kept
        chunks = {
            "train": _rows_where(for_judge, splits == TRAIN),
            "val": _rows_where(kept, splits == VAL),
            "test": _rows_where(kept, splits == TEST),
            "head": iter([take_rising(kept, _first_places(usable, _HEAD_ROWS))]),
        }
        digest = _digest(contents, cells.official_split, usable)
        dropped = {reason: count for reason, count in cells.dropped.items() if count}
        summary = Summary(columns, targets.task, targets.labels, digest, dropped, targets.class_weights, cells.id_name)
        summary.from_lists, summary.named_classes = targets.from_lists, targets.named_classes
        summary.has_classes, summary.positive = targets.classes is not None, targets.positive
        return summary, chunks

    def _for_hashing(self, cells: Cells, rows: pa.Table, columns: Columns) -> pa.Table:
        """Return the rows in a spelling that is the same however they were saved, for the digest and the split."""
        names = (*columns.categorical, *columns.target, *cells.names("data.group"), *cells.names("data.extra"))
        if self.context.format == 1:
            return rows
        for name in dict.fromkeys(names):
            if rows[name].type == pa.large_string():
                rows = rows.set_column(
                    rows.column_names.index(name), name, cells.scratch.map(spelled_alike, rows[name])
                )
        return rows

    def _values(self, cells: Cells, columns: Columns, targets: Targets) -> pa.Table:
        """Return the cells, with the targets, categories and numbers read from their text."""
        values = {name: cells.table[name] for name in cells.table.column_names} | targets.values
        values |= {name: cells.scratch.map(tidy_names, values[name]) for name in columns.categorical}
        values |= {name: pa.array(cells.numbers(name), from_pandas=True) for name in columns.numeric}
        for name in cells.names("data.row_weight"):
            values[WEIGHT] = _row_weights(cells, name)
        return pa.table(values)


def _row_weights(cells: Cells, column: str) -> pa.Array:
    """Read the weights. Those of the official held-out files are never used, so they may be missing."""
    weights, trained_on = cells.numbers(column), cells.official_split == TRAIN
    if (wrong := ~(weights >= 0) & trained_on).any():
        raise UsageError(
            f"{cells.locate(wrong.argmax())}: '{column}' is empty or negative, and data.row_weight takes a number of "
            "0 or more for each row. Correct it."
        )
    require(((weights > 0) & trained_on).any(), f"data.row_weight: '{column}' is 0 in every row. Name another column.")
    return pa.array(cells.scratch.by_slice(len(weights), lambda rows: np.where(trained_on[rows], weights[rows], 1.0)))


def _count_left_out(cells: Cells, rows: pa.Table, columns: Columns, left_out: dict[str, np.ndarray]) -> np.ndarray:
    """Count and announce the rows that are left out, each under its first reason, and mark those that remain."""
    if columns.text:
        blank = is_blank(rows.select(columns.text))
        require(not blank.all(), f"data.text: every cell of '{columns.text[0]}' is empty. Name another column.")
        if not columns.target:
            left_out = {"blank_text": blank, **left_out}
    usable = np.ones(len(rows), dtype=bool)
    for reason, marked in left_out.items():
        if count := int((marked := marked & usable).sum()):
            cells.dropped[reason] += count
            examples = 1 if reason in ("unscored", "unlabelled") else 3
            named = "; ".join(map(cells.locate, _first_places(marked, examples)))
            notice(f"Left out {count:,} of {len(rows):,} rows ({reason.replace('_', ' ')}), first {named}")
            usable &= ~marked
    return usable


def _first_places(mask: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([part.start + np.flatnonzero(mask[part])[:count] for part in slices(len(mask))])[:count]


def _digest(contents: np.ndarray, official_split: np.ndarray, usable: np.ndarray) -> str:
    digest = hashlib.sha256()
    for values in (contents, official_split):
        for part in slices(len(usable)):
            digest.update(values[part][usable[part]].tobytes())
    return digest.hexdigest()[:16]


def _rows_where(rows: pa.Table, mask: np.ndarray) -> Iterator[pa.Table]:
    """Yield `rows.filter(mask)`, a chunk at a time."""
    start = 0
    for batch in rows.to_batches():
        yield pa.Table.from_batches([batch.filter(mask[start : start + len(batch)])])
        start += len(batch)


def _is_nested(text: pa.ChunkedArray) -> bool:
    """Say whether every cell is empty, or spelled like a list or an object."""
    return bool(pc.all(pc.match_substring_regex(text, r"^([\[{]|$)")).as_py())


def listed(names: ColumnNames) -> list[str | int]:
    return [] if names is None else names if isinstance(names, list) else [names]
