"""The one source: it finds the files, has a parser read their rows, counts what is left out, and splits the rest.

    open -> locate -> read_cells -> parse (targets, clean, count, split) -> the cache -> Corpus

A parser is a subclass, in `parsers`. It adds the keys that it takes, and overrides the steps that differ for its rows.
A mixture opens each of its sources in this way, and a stream sends a survey of its rows through the same `parse`.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import ID, ROW, SECONDS, SOURCE, WEIGHT, Columns, Corpus, Origin, TableCorpus
from runner.data.files import DataFile, ReadOptions, TableReader, Wanted, as_strings, find_files
from runner.data.files.columns import with_column
from runner.data.files.locate.listing import check_url
from runner.data.files.locate.split_names import PATH_KEYS, FilesBySplit
from runner.data.files.request import Unit
from runner.data.files.strings import tidy_names
from runner.data.rows.cells import Cells, all_left_out, is_blank, spelled_alike
from runner.data.rows.exclude import Exclusions
from runner.data.rows.file_cells import open_reader, read_files
from runner.data.rows.location import Location
from runner.data.rows.parsed import Parsed, Stored, Summary, first_places, in_cache, in_scratch
from runner.data.rows.split_column import take_split_column
from runner.data.rows.splitting import GROUP, LEFT_OUT, Splitting
from runner.data.rows.target_reader import TargetKeys, TargetReader, Targets
from runner.data.scratch import slices
from runner.data.seen import RowHashes
from runner.data.split import TRAIN, hash_rows
from runner.data.streams.mixture import OnEnd, check_count, check_weights
from runner.data.streams.tables import mix_tables
from runner.errors import UsageError, require

ColumnNames = str | int | list[str | int] | None
Label = str | int | bool

_OWN = "text"  # in a mixture, the name of the source whose keys stand directly under `data`
_NO_EFFECT_ON_ROWS = ("context", "epoch_rows", "window_rows", "weight", "on_end", "mix_by", "window_scale")
_KEYS_OF_MIXTURES = ("weight", "mix_by", "on_end", "window_scale")
_KEYS_OF_ONE_PLACE = ("weight", "val_path", "test_path", "files", "subset", "split", "revision")
_ALWAYS_SHARED = ("val_size", "test_size", "on_end", "split_column", "lenient")


def listed(names: ColumnNames) -> list[str | int]:
    return [] if names is None else names if isinstance(names, list) else [names]


@dataclass(kw_only=True)
class Member(ReadOptions):
    """The keys under data.sources.NAME. But for `rename_labels`, each means what it does under `data`."""

    rename_labels: dict[str | int, Label] | None = None  # this source's class -> the mixture's
    weight: float | None = None
    on_end: OnEnd | None = None
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    files: dict[str, list[str]] | None = None
    hub: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    unit: Unit | None = None
    text: ColumnNames = None
    pair: ColumnNames = None
    audio: str | int | None = None
    clips: str | None = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    target: ColumnNames = None
    id: str | int | None = None
    group: ColumnNames = None
    split_column: str | int | None = None
    row_weight: str | int | None = None
    label_separator: str | None = None
    drop_labels: list[Label] | None = None
    val_size: float | None = None
    test_size: float | None = None

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None and key != "rename_labels"}

    def renames(self) -> dict[str, str]:
        return {_spelled(old): _spelled(new) for old, new in (self.rename_labels or {}).items()}


@dataclass(kw_only=True)
class Source(ReadOptions, Splitting, Location):
    """The keys that every kind of data takes. conf/data says what each means."""

    text: ColumnNames = None
    target: ColumnNames = None
    extra: ColumnNames = None
    id: str | int | None = None
    row_weight: str | int | None = None
    exclude: str | None = None
    drop_blank: bool = False
    exact_spelling: bool = False

    # The task's target field reads these, and refuses those that do not suit it.
    task: str | None = None
    labels: list[Label] | None = None
    label_separator: str | None = None
    positive: Label | None = None
    drop_labels: list[Label] = field(default_factory=list)
    class_weights: Literal["balanced"] | dict[str | int, float] | None = None
    target_scale: Literal["linear", "log"] = "linear"

    epoch_rows: int | None = None
    window_rows: int = 100_000

    sources: dict[str, Member] = field(default_factory=dict)
    weight: float = 1.0
    mix_by: Literal["rows", "tokens"] = "rows"
    on_end: OnEnd = "restart"
    window_scale: int | None = None

    input_keys: ClassVar[tuple[str, ...]] = ("text",)  # those that name input columns, in the order of `Columns.inputs`
    path_holds_sources: ClassVar[bool] = False  # `path` is a folder with an entry for each of `sources`

    # The keys

    def __post_init__(self) -> None:
        self.check_splitting()
        self.read_options()
        for key in ("epoch_rows", "window_rows", "window_scale"):
            check_count(f"data.{key}", getattr(self, key))
        for key in PATH_KEYS.values():
            require(getattr(self, key) != "", f"{self.context.key}.{key} is empty. Give it a value, or set it to null.")
            check_url(getattr(self, key), f"{self.context.key}.{key}")
        require(self.label_separator != "", "data.label_separator is empty. Give what stands between two labels.")
        if self.context.target_reader:
            self.target_reader.check(self.target_keys(), self.named_columns())
        if self.context.member is not None:
            return
        if self.sources or self.is_streamed:
            self.refuse_keys(["window_rows"], "cannot apply to a stream or a mixture. Remove it.")
            check_weights({name: member.weight for name, member in self.members().items()})
        else:
            self.refuse_keys(_KEYS_OF_MIXTURES, "applies to streams and mixtures. Add data.sources, or remove it.")

    def defaults(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the defaults of those of these keys that this parser takes."""
        return {
            key.name: key.default if key.default_factory is MISSING else key.default_factory()
            for key in fields(self)
            if key.name in keys
        }

    def refuse_keys(self, keys: Iterable[str], reason: str) -> None:
        for key, default in self.defaults(keys).items():
            require(getattr(self, key) in (default, []), f"data.{key} {reason}")

    def with_keys(self, **keys: Any) -> Self:
        """Return a copy with these keys changed. One that this parser does not take is refused."""
        for key in sorted(keys.keys() - self.defaults(keys)):
            raise UsageError(f"data.{key} cannot apply to data={self.name}. Remove it.")
        return replace(self, **keys)

    @property
    def target_reader(self) -> type[TargetReader]:
        return self.context.target_reader(self.task) if self.context.target_reader else TargetReader

    def target_keys(self) -> TargetKeys:
        names = ("task", "labels", "label_separator", "positive", "drop_labels", "class_weights", "target_scale")
        return TargetKeys(
            **{name: getattr(self, name) for name in names},
            decimal_known=self.decimal is not None,
            trained_labels=self.context.trained_labels,
        )

    def read_options(self) -> ReadOptions:
        return ReadOptions.of(self)

    def exclusions(self) -> Exclusions | None:
        return None if self.exclude is None else Exclusions.read(self.exclude)

    def members(self) -> dict[str, Self]:
        """Return the sources of a mixture or a stream, each as a source of this kind with its own keys.

        Where `data` has a path of its own, that is the first. Otherwise its keys serve each source that lacks them.
        """
        has_place = self.path or self.hub or self.context.rows is not None
        has_own = not self.path_holds_sources and bool(has_place or not self.sources)
        names = [_OWN, *self.sources] if has_own else list(self.sources)
        self._check_sources(has_own)
        check_count("data.limit", self.limit, len(names))
        not_shared = {key.name for key in fields(Member)} - {*_ALWAYS_SHARED} if has_own else {"path"}
        members = {}
        for number, name in enumerate(names):
            # The limit is dealt out evenly: weights may change with the stage, and the rows kept may not.
            keys: dict[str, Any] = {"sources": {}, "limit": self.limit and len(range(number, self.limit, len(names)))}
            if name in self.sources:
                context = replace(self.context, member=name, key=f"data.sources.{name}", rows=None)
                keys |= self.defaults({*not_shared, "hub_files"}) | self.sources[name].given()
                if self.labels:
                    keys["labels"] = list(dict.fromkeys([*map(_spelled, self.labels), *self.sources[name].renames()]))
            else:
                context = replace(self.context, member=name)
            if keys.get("path", self.path) and self.origin == "sample":
                raise UsageError(f"data.origin=sample does not go with {context.key}.path. Remove one of them.")
            with context.naming_the_source():
                members[name] = self.with_keys(**keys, context=context)
        return members

    def _check_sources(self, has_own: bool) -> None:
        require(has_own or self.sources, "data.sources is empty. Add one with +data.sources.NAME.path=FILE.")
        for name, member in self.sources.items():
            key = f"data.sources.{name}"
            require(re.fullmatch(r"[\w-]+", str(name)), f"{key}: name the source with letters, digits, _ and - alone.")
            require(name != _OWN or not has_own, f"{key}: that is the name of the source at data.path. Choose another.")
            require(not (member.renames() and self.is_streamed), f"{key}.rename_labels cannot apply to a stream.")
        if has_own:
            return
        self.refuse_keys(_KEYS_OF_ONE_PLACE, "needs data.path. Set it under data.sources.NAME instead.")
        set_by_all = set.intersection(*(set(member.given()) for member in self.sources.values()))
        self.refuse_keys(set_by_all - {"on_end", "split_column"}, "cannot apply: every source sets its own. Remove it.")

    # The steps that a parser may override

    def named_columns(self) -> dict[str, list[str | int]]:
        """Return the input and target columns that the rows will have, by the key that names them."""
        return {key: listed(getattr(self, key)) for key in (*self.input_keys, "target")}

    def wanted(self, keys: Iterable[str]) -> list[Wanted]:
        """Return the columns to ask a file for, given the keys that name them."""
        named = (key for key in keys if key != "group" or not self.groups_twins)
        return [Wanted(f"data.{key}", column) for key in named for column in listed(getattr(self, key))]

    def side_names(self) -> list[str]:
        return [
            name for key in (*self.input_keys, "target") for name in listed(getattr(self, key)) if isinstance(name, str)
        ]

    def read_cells(self, files: FilesBySplit) -> Cells:
        keys = (*self.input_keys, "target", "extra", "group", "row_weight", "id", "order_by")
        scratch = self.context.cache.scratch
        return read_files(files, self.wanted(keys), self.read_options(), scratch, self.target_reader.takes_lists)

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """Return the same rows, tidied, and those to leave out (bool [rows]) by reason."""
        return rows, {}

    def typed_columns(self, cells: Cells, columns: Columns, targets: Targets) -> dict[str, pa.ChunkedArray]:
        """Return the columns that are not kept as text: a target that is left as stored, and lists under data.extra."""
        as_text = (*columns.used, *cells.names("data.group"), *cells.names("data.id"))
        extra = [name for name in cells.names("data.extra") if name not in as_text and _is_nested(cells.table[name])]
        return {name: cells.typed(name) for name in (*(columns.target if targets.as_stored else ()), *extra)}

    def judge(self, train: pa.Table) -> Callable[[list[str]], dict[str, float | None]] | None:
        """Return a function that scores a language model's samples."""
        return None

    def code_version(self) -> str | None:
        """Name what the rows depend on, beside the files, the keys and runner's own code.

        None keeps them out of the cache. That is the rule for a user's subclass, whose `clean` may look at anything.
        """
        return "" if type(self).__module__.startswith("runner.") else None

    # From files to a corpus

    def open(self) -> Corpus:
        if self.sources:
            return mix_tables(self)
        with tempfile.TemporaryDirectory() as folder:
            origin, files = self.locate(Path(folder))
            named = self.named_columns()
            require(any(named[key] for key in self.input_keys), "Name the column to learn from with data.text=NAME.")
            require(
                named["target"] or not self.target_reader.has_column,
                "Name the column to predict with data.target=NAME, or set data.task=language_model.",
            )

            def parse() -> Parsed:
                cells = self.read_cells(files)
                require(len(cells.table) > 0, f"{files[TRAIN][0]} has no rows. Check data.path.")
                if self.split_column is not None:
                    take_split_column(cells, self.split_column)
                return self.parse(self.target_reader.expand(cells))

            context = self.context
            if (version := self.code_version()) is None or not self.target_reader.is_built_in():
                return self.corpus(in_scratch(context.cache, parse()), origin)
            keys = {
                key.name: repr(getattr(self, key.name)) for key in fields(self) if key.name not in _NO_EFFECT_ON_ROWS
            }
            settings = [type(self).__name__, version, keys, context.only_scored, context.trained_labels]
            settings += [context.member, context.earlier.digest(), (excluded := self.exclusions()) and excluded.digest]
            return self.corpus(in_cache(context.cache, files, Path(folder), settings, parse), origin)

    def parse(self, cells: Cells) -> Parsed:
        """Turn cells into targets, numbers and splits. Only arrays of one byte a row are whole in memory."""
        require(self.context.target_reader, f"{type(self).__name__} knows no task. Name it as data._target_.")
        columns = _columns_of(cells)
        beside = (*cells.names("data.group"), *cells.names("data.extra"), *cells.names("data.order_by"))
        if reserved := sorted({*columns.used, *beside} & {ID, ROW, SOURCE, SECONDS, GROUP, WEIGHT}):
            raise UsageError(f"The column '{reserved[0]}' has a name that runner uses itself. Rename it in the file.")
        targets = self.target_reader.read(cells, self.target_keys())
        read = (*columns.used, *beside)
        if targets.from_lists:
            read = (*(name for name in read if name not in columns.target), *targets.values)
            columns = replace(columns, target=tuple(targets.values))
        weights = [WEIGHT] if cells.names("data.row_weight") else []
        rows = _values(cells, columns, targets)
        hashed = self._for_hashing(cells, rows, columns).select([*read, *weights])
        contents = cells.scratch.by_slice(len(rows), lambda part: hash_rows(hashed[part].columns, 0))

        rows, unusable = self.clean(rows, columns)
        usable = self._count_left_out(cells, rows, columns, {**targets.left_out, **unusable})
        hashed = self._for_hashing(cells, rows, columns)
        if self.context.only_scored:
            splits = np.where(usable, cells.official_split, LEFT_OUT)
            hashes = self.row_hashes(hashed, columns, usable, cells.scratch)
        else:
            splits, hashes = self.split_rows(cells, hashed, columns, targets.classes, usable, self.context.earlier)
            if exclusions := self.exclusions():  # after the split, so that no other row moves
                excluded = exclusions.rows(cells, splits, self.context.member)
                splits[excluded], cells.dropped["excluded"] = LEFT_OUT, int(excluded.sum())
            require(
                (splits == TRAIN).any(),
                "No rows are left to train on. Lower data.val_size and data.test_size, or add rows.",
            )

        for name, typed in self.typed_columns(cells, columns, targets).items():
            rows = with_column(rows, name, typed)
        summary = Summary(
            columns=columns,
            task=targets.task,
            labels=targets.labels,
            digest=_digest(contents, cells.official_split, usable),
            dropped=dict(+cells.dropped),
            class_weights=targets.class_weights,
            id_name=cells.id_name,
            from_lists=targets.from_lists,
            named_classes=targets.named_classes,
            has_classes=targets.classes is not None,
            positive=targets.positive,
        )
        kept = list(dict.fromkeys([*columns.used, *cells.names("data.extra"), *weights, ID]))
        return Parsed(summary, rows, kept, usable, splits, hashes)

    def corpus(self, stored: Stored, origin: Origin) -> Corpus:
        summary, tables = stored
        pa.default_memory_pool().release_unused()
        kept, columns = tables["head"].column_names, summary.columns
        return TableCorpus(
            **vars(summary),
            **{name: rows.select(kept) for name, rows in tables.items() if name != "hashes"},
            hashes=RowHashes(tables["hashes"], columns.text, columns.audio, labelled=bool(columns.target)),
            origin=origin,
            epoch_rows=self.epoch_rows or len(tables["train"]),
            target_scale=self.target_scale,
            window_rows=self.window_rows,
            whole_epochs=self.epoch_rows is None,
            judge=self.judge(tables["train"]),
        )

    def _for_hashing(self, cells: Cells, rows: pa.Table, columns: Columns) -> pa.Table:
        """Return the rows in a spelling that is the same however they were saved, for the digest and the split."""
        names = (*columns.categorical, *columns.target, *cells.names("data.group"), *cells.names("data.extra"))
        for name in () if self.exact_spelling else dict.fromkeys(names):
            if rows[name].type == pa.large_string():
                rows = with_column(rows, name, cells.scratch.map(spelled_alike, rows[name]))
        return rows

    def _count_left_out(
        self, cells: Cells, rows: pa.Table, columns: Columns, left_out: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Count and announce the rows that are left out, each under its first reason, and mark those that remain."""
        if columns.text:
            blank = is_blank(rows.select(columns.text))
            require(not blank.all(), f"data.text: every cell of '{columns.text[0]}' is empty. Name another column.")
            if not columns.target:
                left_out = {"blank_text": blank, **left_out}
            elif self.drop_blank:
                left_out = {**left_out, "no_input": blank}
        usable = np.ones(len(rows), dtype=bool)
        for reason, marked in left_out.items():
            if count := int((marked := marked & usable).sum()):
                cells.dropped[reason] += count
                examples = 1 if reason in ("unscored", "unlabelled") else 3
                named = "; ".join(map(cells.locate, first_places(marked, examples)))
                notice(f"Left out {count:,} of {len(rows):,} rows ({reason.replace('_', ' ')}), first {named}")
                usable &= ~marked
        if not self.context.only_scored and not (usable & (cells.official_split == TRAIN)).any():
            raise all_left_out(cells.dropped)
        return usable

    # Rows to predict: the inputs alone, a chunk at a time, and none left out

    def read_new(self, paths: Sequence[str], columns: Columns, ids: Sequence[Wanted]) -> Iterator[pa.Table]:
        """Yield the rows at these paths, under the names in `columns`. `ids` are the columns that may identify them."""
        return self.read_inputs(
            [file for path in paths for file in find_files(path, columns=self.side_names())], columns, ids
        )

    def read_inputs(self, files: Sequence[DataFile], columns: Columns, ids: Sequence[Wanted]) -> Iterator[pa.Table]:
        done = 0
        for file in files:
            reader, id_name = self.open_inputs(file, ids)
            first_row = 0
            for chunk in filter(len, reader.chunks()):
                row_ids = as_strings(chunk[id_name] if id_name else pa.array(np.arange(len(chunk)) + done))
                yield pa.table({**self.inputs_of(reader, chunk, first_row, columns), ID: row_ids})
                first_row, done = first_row + len(chunk), done + len(chunk)
            reader.tell_when_predicting()

    def open_inputs(self, file: DataFile, ids: Sequence[Wanted]) -> tuple[TableReader, str | None]:
        """Return a reader of the input columns, and the file's name for its id column."""
        return open_reader(file, [*self.wanted(self.input_keys), *ids], self.read_options())

    def inputs_of(self, reader: TableReader, chunk: pa.Table, first_row: int, columns: Columns) -> dict[str, Any]:
        """Parse a chunk's input cells as `parse` does, under the model's names for them."""
        names = dict(zip(columns.inputs, map(str, reader.names), strict=False))
        cells = {ours: as_strings(chunk[theirs]) for ours, theirs in names.items()}
        cells |= {name: tidy_names(cells[name]) for name in columns.categorical}
        for name in columns.numeric:
            cells[name] = pa.array(reader.numbers(cells[name], names[name], first_row), from_pandas=True)
        return cells

    def for_predicting(self, rows: pa.Table, columns: Columns) -> pa.Table:
        """Finish the inputs that were read from the test files which `locate` gave."""
        return rows


def _spelled(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def _columns_of(cells: Cells) -> Columns:
    names = {role.name: cells.names(f"data.{role.name}") for role in fields(Columns)}
    columns = Columns(**names | {"text": names["pair"] + names["text"]})
    for name in columns.used:
        require(columns.used.count(name) == 1, f"The column '{name}' is named twice under data. Give it one role.")
    return columns


def _values(cells: Cells, columns: Columns, targets: Targets) -> pa.Table:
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


def _digest(contents: np.ndarray, official_split: np.ndarray, usable: np.ndarray) -> str:
    digest = hashlib.sha256()
    for values in (contents, official_split):
        for part in slices(len(usable)):
            digest.update(values[part][usable[part]].tobytes())
    return digest.hexdigest()[:16]


def _is_nested(text: pa.ChunkedArray) -> bool:
    """Say whether every cell is empty, or spelled like a list or an object."""
    return bool(pc.all(pc.match_substring_regex(text, r"^([\[{]|$)")).as_py())
