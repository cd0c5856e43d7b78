"""The keys that say which rows are held out, and the split that they give to a table, a stream and a mixture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import ID, Columns
from runner.data.near_duplicates import twin_groups
from runner.data.rows.cells import Cells, is_blank, is_numeric
from runner.data.scratch import Scratch, slices
from runner.data.seen import NAME, NO_COPIES, SAME_AS, TRAINED, UNIT, Record, RowHashes, hash_cells
from runner.data.split import (
    TEST,
    TRAIN,
    VAL,
    assign_splits,
    break_up_crowds,
    count_shared,
    hash_rows,
    keep_copies_together,
    lowest_rows,
)
from runner.errors import UsageError, require

GROUP = "_group"  # a column that `Source.clean` may add: rows that are equal in it stay in one split
LEFT_OUT = -1
COPY_OF_HELD_OUT, OVER_LIMIT = "copy_of_held_out", "over_limit"  # reasons for which rows are left out
_TWINS = "near_duplicates"  # in place of a column under data.group
_DEFAULT_HELD_OUT = 0.1
SIZE_KEYS = {VAL: "val_size", TEST: "test_size"}


@dataclass(kw_only=True)
class Splitting:
    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0
    folds: int | None = None
    fold: int | None = None
    limit: int | None = None
    group: str | int | list[str | int] | None = None
    order_by: str | int | None = None
    split_column: str | int | None = None
    copies: Literal["alike", "exact"] = "alike"
    drop_copies: bool = False
    hold_out_seen: bool = False

    @property
    def is_streamed(self) -> bool:
        return False

    @property
    def groups_twins(self) -> bool:
        return self.group in (_TWINS, [_TWINS])

    def check_splitting(self) -> None:
        require(
            self.groups_twins or not isinstance(self.group, list) or _TWINS not in self.group,
            f"data.group={_TWINS} does not go with a column. Give one or the other.",
        )
        for key in SIZE_KEYS.values():
            require(0 <= (getattr(self, key) or 0) < 1, f"data.{key} is a share of the rows: from 0 to below 1.")
        require(self.limit is None or self.limit >= 1, "data.limit must be 1 or more.")
        require(0 <= self.split_seed < 2**64, "data.split_seed must be 0 or more, and below 2**64.")
        require((self.folds is None) == (self.fold is None), "Give data.folds and data.fold together, as 5 and 0.")
        if self.folds is not None and self.fold is not None:
            require(self.folds >= 2 and 0 <= self.fold < self.folds, "data.fold counts from 0 to below data.folds.")
            require(self.test_size is None, "data.test_size cannot apply: with data.folds, the fold is the test split.")
        if self.order_by is not None:
            require(self.folds is None, "data.folds cannot apply with data.order_by: folds train on later rows.")
            require(
                self.split_seed == 0 or self.limit is not None,
                "data.split_seed cannot apply with data.order_by: the latest rows are always the same. Remove it.",
            )

    def split_rows(
        self,
        cells: Cells,
        rows: pa.Table,
        columns: Columns,
        classes: np.ndarray | None,
        usable: np.ndarray,
        earlier: Record,
    ) -> tuple[np.ndarray, RowHashes]:
        """Return TRAIN, VAL, TEST or LEFT_OUT for each row, and the rows' hashes.

        A split that the data lacks is cut from TRAIN. `earlier` has the rows of the runs that this one starts from.
        """
        scratch, groups = cells.scratch, [rows[name] for name in cells.names("data.group")]
        if self.groups_twins:
            require(columns.text, f"data.group={_TWINS} cannot apply: the data has no text. Remove it.")
            groups = [twin_groups(rows, columns)]
        by_content = self.content_hashes(rows, columns, usable, scratch)
        by_group, grouped = self._group_hashes(groups, by_content, scratch)
        splits = np.full(len(rows), LEFT_OUT, dtype=np.int8)
        for split in (TRAIN, VAL, TEST):
            offered = usable & (cells.official_split == split)
            chosen = offered if self.limit is None else lowest_rows(by_content, offered, self.limit, scratch)
            splits[chosen] = split
            cells.dropped[OVER_LIMIT] += int(offered.sum() - chosen.sum())
        if repeats := count_shared(by_group, splits == TRAIN, splits > TRAIN, scratch):
            notice(f"{repeats:,} rows of the official validation and test files share an input or group with training.")
        hashes = self.row_hashes(rows, columns, splits != LEFT_OUT, scratch, by_group if groups else None)

        sizes, pool = self._sizes(splits), splits == TRAIN
        pooled = scratch.select(by_group, pool)
        if self.order_by is not None:
            splits[pool] = self._cut_by_time(cells, pool, pooled if groups else None, sizes)
            if repeats := count_shared(by_content, splits == TRAIN, pool & (splits > TRAIN), scratch):
                notice(f"{repeats:,} of the latest rows, which are held out, repeat the input of a training row.")
        else:
            fold = None if self.folds is None or self.fold is None else (self.fold, self.folds)
            # A group's rows may be of several classes, and cutting within classes would then skew the shares.
            within = None if classes is None or groups else scratch.select(classes, pool)
            splits[pool] = assign_splits(pooled, within, sizes[VAL], sizes[TEST], fold)
            if self.copies == "alike":
                keys = hashes.copy_keys(scratch)
                free = (
                    pool & ~grouped & (keys != NO_COPIES) & (bool(columns.audio) | ~hashes.without_text(columns.text))
                )
                keep_copies_together(splits, keys, free, by_content, scratch)
                if classes is not None and within is not None and fold is None:
                    _train_on_every_class(splits, classes, keys, free)
            self._check_cut(splits[pool], pooled, sizes)
        if earlier and not self.hold_out_seen:
            splits[pool] = self._without_seen(splits[pool], earlier.splits_of(hashes, scratch)[pool], pooled, sizes)
        if self.drop_copies:
            keys = self.copy_keys(rows, columns, hashes, scratch)
            copies = (splits == TRAIN) & (keys != NO_COPIES) & np.isin(keys, keys[splits > TRAIN])
            splits[copies] = LEFT_OUT
            cells.dropped[COPY_OF_HELD_OUT] += int(copies.sum())
        return splits, hashes

    def cell_hashes(
        self, rows: pa.Table, columns: Columns, used: np.ndarray, scratch: Scratch
    ) -> dict[str, np.ndarray]:
        """Return uint64 [rows] for each input column, and for GROUP: equal for cells that are copies of each other.

        Only the values of the `used` rows matter.
        """
        hashes = {name: hash_cells(rows[name], scratch) for name in columns.inputs}
        if GROUP in rows.column_names:
            hashes[SAME_AS] = hash_cells(rows[GROUP], scratch, exactly=True)
        return hashes

    def row_hashes(
        self, rows: pa.Table, columns: Columns, used: np.ndarray, scratch: Scratch, units: np.ndarray | None = None
    ) -> RowHashes:
        hashes = self.cell_hashes(rows, columns, used, scratch) | {NAME: hash_cells(rows[ID], scratch, exactly=True)}
        table = pa.table(hashes if units is None else hashes | {UNIT: units})
        return RowHashes(table, columns.text, columns.audio, labelled=bool(columns.target))

    def copy_keys(self, rows: pa.Table, columns: Columns, hashes: RowHashes, scratch: Scratch) -> np.ndarray:
        """Return what a held-out row shares with those that are left out of training as its copies."""
        return (
            hashes.copy_keys(scratch) if self.copies == "alike" else hash_rows(rows.select(columns.inputs).columns, 0)
        )

    def _check_cut(self, cut: np.ndarray, groups: np.ndarray, sizes: dict[int, float]) -> None:
        for split, key in SIZE_KEYS.items():
            wanted, got = sizes[split] * len(cut), int((cut == split).sum())
            if split == TEST and self.folds is not None:
                require(got, f"data.folds={self.folds} leaves fold {self.fold} of {len(cut)} rows empty. Lower it.")
            if sizes[split] and not got and not self.is_streamed:  # a corpus may be a single document
                raise UsageError(
                    f"data.{key}={sizes[split]:g} of {len(cut)} rows in {len(np.unique(groups))} distinct "
                    f"groups is no row at all. Add rows, raise data.{key}, or set it to 0."
                )
            if abs(got - wanted) > max(10, wanted / 3):
                notice(
                    f"data.{key} asks for {wanted:,.0f} rows and gets {got:,}: equal texts and groups stay together."
                )

    def _without_seen(
        self, cut: np.ndarray, earlier: np.ndarray, groups: np.ndarray, sizes: dict[int, float]
    ) -> np.ndarray:
        """Hold out no row that an earlier run trained on, nor its group. `earlier` is from `Record.splits_of`."""
        seen = int(np.count_nonzero(earlier[cut > TRAIN] & TRAINED))
        if not seen:
            return cut
        _, group_of_row = np.unique(groups, return_inverse=True)
        of_group = np.zeros(len(cut), np.uint8)
        np.bitwise_or.at(of_group, group_of_row, earlier)
        moved, earlier = cut.copy(), of_group[group_of_row]
        keeps_splits = self.folds is None and self.order_by is None  # else the held-out rows are these or none
        for split in (TEST, VAL):
            if keeps_splits and sizes[split]:
                moved[earlier & 1 << split > 0] = split
        moved[earlier & TRAINED > 0] = TRAIN
        learned = f"The run under init_from trained on {seen:,} of the rows that would be held out"
        for split, name in ((VAL, "validation"), (TEST, "test")):
            require(
                (moved == split).any() or not (cut == split).any(),
                f"{learned}, which leaves no {name} row that it has not learned. Split the data as that run did, add "
                f"rows that it has not seen, or start without init_from.",
            )
        also = ", and the rows that it held out stay held out" if keeps_splits else ""
        notice(f"{learned}. They go to training{also}, whatever the keys of the split say.")
        return moved

    def _cut_by_time(
        self, cells: Cells, pool: np.ndarray, groups: np.ndarray | None, sizes: dict[int, float]
    ) -> np.ndarray:
        require(cells.names("data.order_by"), "data.order_by cannot apply: this kind of data has no such column.")
        require(any(sizes.values()), "data.order_by cannot apply: no rows are cut from the training data. Remove it.")
        times = _read_times(cells, cells.names("data.order_by")[0], pool)
        cut = _hold_out_latest(times, groups, sizes[VAL], sizes[TEST])
        for split, key in SIZE_KEYS.items():
            wanted, got = sizes[split] * len(cut), int((cut == split).sum())
            outcome = f"data.{key} asks for {wanted:,.0f} rows and gets {got:,}: equal times and groups stay together."
            require(got or not wanted, f"{outcome} Raise data.{key}, or give data.order_by a finer column.")
            if abs(got - wanted) > max(10, wanted / 3):
                notice(outcome)
        return cut

    def content_hashes(self, rows: pa.Table, columns: Columns, usable: np.ndarray, scratch: Scratch) -> np.ndarray:
        """Return uint64 [rows]: equal for rows that are copies of each other, and so belong in one split."""
        content = rows.select([GROUP] if GROUP in rows.column_names else columns.inputs)
        hashes = scratch.by_slice(len(rows), lambda part: hash_rows(content[part].columns, self.split_seed))
        if not columns.audio:
            break_up_crowds(hashes, usable & is_blank(rows.select(columns.text)), scratch)
        return hashes

    def _group_hashes(
        self, groups: Sequence[pa.ChunkedArray], by_content: np.ndarray, scratch: Scratch
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash of each row's group, or of its content if it has none, and mark the rows that have one."""
        grouped = np.zeros(len(by_content), bool)

        def hashes(part: slice) -> np.ndarray:
            names = [pc.utf8_trim_whitespace(group[part].cast(pa.large_string())) for group in groups]
            grouped[part] = ~np.all([pc.equal(pc.fill_null(name, ""), "") for name in names], axis=0)
            return np.where(grouped[part], hash_rows(names, self.split_seed), by_content[part])

        return scratch.by_slice(len(by_content), hashes) if groups else by_content, grouped

    def _sizes(self, splits: np.ndarray) -> dict[int, float]:
        """Return the share of the training rows that is held out for VAL and for TEST."""
        sizes = {}
        for split, key in SIZE_KEYS.items():
            size, official = getattr(self, key), bool((splits == split).any())
            require(size is None or not official, f"data.{key} cannot apply: the data has that split. Remove the key.")
            sizes[split] = 0.0 if official else _DEFAULT_HELD_OUT if size is None else size
        if self.folds is not None:
            require(sizes[TEST] > 0, "data.folds cannot apply: the data has a test split. Point data.path at one file.")
            sizes[TEST] = 1 / self.folds
        require(sum(sizes.values()) < 1, "data.val_size and data.test_size leave no rows to train on. Lower them.")
        return sizes


def _train_on_every_class(splits: np.ndarray, classes: np.ndarray, copy_keys: np.ndarray, free: np.ndarray) -> None:
    """Bring back, with their copies, the rows of a class whose last training row has followed a copy out."""
    trained = np.zeros(int(classes.max(initial=0)) + 1, bool)
    for part in slices(len(splits)):
        trained[classes[part][splits[part] == TRAIN].astype(np.int64)] = True
    for label in np.flatnonzero(~trained):
        splits[free & np.isin(copy_keys, copy_keys[free & (classes == label)][:1])] = TRAIN


def _read_times(cells: Cells, column: str, wanted: np.ndarray) -> np.ndarray:
    """Return a float64 for each of the `wanted` rows, which is higher for a later one."""
    places, text = np.flatnonzero(wanted), cells.table[column]

    def refusal(marked: np.ndarray, problem: str) -> UsageError:
        row = int(places[marked.argmax()])
        return UsageError(
            f"{cells.locate(row)}: data.order_by: '{column}' is '{excerpt(text[row].as_py())}', {problem}"
        )

    own = pc.utf8_trim_whitespace(text.filter(wanted))
    if is_numeric(own):
        times = cells.numbers(column)[wanted]
        if np.isnan(times).any():
            raise refusal(np.isnan(times), "and every row needs a time. Fill it in, or remove the row.")
        return times
    distinct = pc.unique(own)
    moments, of_row = [_moment(cell) for cell in distinct.to_pylist()], pc.index_in(own, distinct).to_numpy()
    if (unread := np.array([moment is None for moment in moments])).any():
        raise refusal(
            unread[of_row],
            "which is no ISO date. Write every row as 2024-03-31 or 2024-03-31T14:05:00, or every row as a number. "
            "Other spellings are refused, since 03/04/2024 can mean March or April.",
        )
    read = [moment for moment in moments if moment is not None]
    zoned = np.array([moment.tzinfo is not None for moment in read])
    if zoned.any() and not zoned.all():
        raise refusal(~zoned[of_row], "which has no time zone, while other rows have one. Give one to all or to none.")
    return np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in read])[of_row]


def _moment(cell: str) -> datetime | None:
    try:
        return datetime.fromisoformat(f"{cell}-01" if re.fullmatch(r"\d{4}-\d\d", cell) else cell)
    except ValueError:
        return None


def _hold_out_latest(times: np.ndarray, groups: np.ndarray | None, val_size: float, test_size: float) -> np.ndarray:
    """Return TEST for the latest rows, VAL for those before them, and TRAIN for the rest. Equal times stay together.

    A group counts as late as its last row, so that no training row is later than the start of the held-out period.
    """
    if groups is not None:
        distinct, group_of_row = np.unique(groups, return_inverse=True)
        latest = np.full(len(distinct), -np.inf)
        np.maximum.at(latest, group_of_row, times)
        times = latest[group_of_row]
    _, time_of_row, sizes = np.unique(-times, return_inverse=True, return_counts=True)
    share_after = (np.cumsum(sizes) - sizes / 2) / len(times)
    splits = np.where(share_after < test_size, TEST, np.where(share_after < test_size + val_size, VAL, TRAIN))
    return splits.astype(np.int8)[time_of_row]
