"""The keys that say which rows of a table are held out, and the split that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import Columns
from runner.data.scratch import Scratch, slices
from runner.data.sources.cells import Cells, is_blank
from runner.data.sources.ordering import hold_out_latest, read_times
from runner.data.split import TEST, TRAIN, VAL, assign_splits, break_up_crowds, hash_rows, lowest_rows
from runner.errors import UsageError, require

GROUP = "_group"  # a column that `Table.clean` may add: rows that are equal in it stay in one split
LEFT_OUT = -1
_DEFAULT_HELD_OUT = 0.1
_SIZE_KEYS = {VAL: "val_size", TEST: "test_size"}


@dataclass(kw_only=True)
class Splitting:
    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0
    folds: int | None = None
    fold: int | None = None
    limit: int | None = None
    order_by: str | int | None = None

    only_scored = False  # no config key: `evaluate` sets it, to get every usable row in the split of its file

    def check_splitting(self) -> None:
        for key in _SIZE_KEYS.values():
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
        self, cells: Cells, rows: pa.Table, columns: Columns, classes: np.ndarray | None, usable: np.ndarray
    ) -> np.ndarray:
        """Return TRAIN, VAL, TEST or LEFT_OUT for each row. A split that the data lacks is cut from TRAIN."""
        if self.only_scored:
            return np.where(usable, cells.official_split, LEFT_OUT)
        scratch, groups = cells.scratch, [rows[name] for name in cells.names("data.group")]
        by_content = self._content_hashes(rows, columns, usable, scratch)
        by_group = self._group_hashes(groups, by_content, scratch) if groups else by_content
        splits = np.full(len(rows), LEFT_OUT, dtype=np.int8)
        for split in (TRAIN, VAL, TEST):
            offered = usable & (cells.official_split == split)
            chosen = offered if self.limit is None else lowest_rows(by_content, offered, self.limit, scratch)
            splits[chosen] = split
            cells.dropped["over_limit"] += int(offered.sum() - chosen.sum())
        if repeats := _count_shared(by_group, splits, scratch):
            notice(f"{repeats:,} rows of the official validation and test files share an input or group with training.")

        sizes, pool = self._sizes(splits), splits == TRAIN
        fold = None if self.folds is None or self.fold is None else (self.fold, self.folds)
        pooled = scratch.select(by_group, pool)
        # A group's rows may be of several classes, and cutting within classes would then skew the shares.
        classes = None if classes is None or groups else scratch.select(classes, pool)
        if self.order_by is not None:
            splits[pool] = self._cut_by_time(cells, pool, pooled if groups else None, sizes)
            if repeats := _count_shared(scratch.select(by_content, pool), splits[pool], scratch):
                notice(f"{repeats:,} of the latest rows, which are held out, repeat the input of a training row.")
            return splits
        splits[pool] = cut = assign_splits(pooled, classes, sizes[VAL], sizes[TEST], fold)
        for split, key in _SIZE_KEYS.items():
            wanted, got = sizes[split] * len(cut), int((cut == split).sum())
            if split == TEST and self.folds is not None:
                require(got, f"data.folds={self.folds} leaves fold {self.fold} of {len(cut)} rows empty. Lower it.")
            if sizes[split] and not got:
                raise UsageError(
                    f"data.{key}={sizes[split]:g} of {len(cut)} rows in {len(np.unique(pooled))} distinct "
                    f"groups is no row at all. Add rows, raise data.{key}, or set it to 0."
                )
            if abs(got - wanted) > max(10, wanted / 3):
                notice(
                    f"data.{key} asks for {wanted:,.0f} rows and gets {got:,}: equal texts and groups stay together."
                )
        return splits

    def _cut_by_time(
        self, cells: Cells, pool: np.ndarray, groups: np.ndarray | None, sizes: dict[int, float]
    ) -> np.ndarray:
        require(cells.names("data.order_by"), "data.order_by cannot apply: this kind of data has no such column.")
        require(any(sizes.values()), "data.order_by cannot apply: no rows are cut from the training data. Remove it.")
        times = read_times(cells, cells.names("data.order_by")[0], pool)
        cut = hold_out_latest(times, groups, sizes[VAL], sizes[TEST])
        for split, key in _SIZE_KEYS.items():
            wanted, got = sizes[split] * len(cut), int((cut == split).sum())
            outcome = f"data.{key} asks for {wanted:,.0f} rows and gets {got:,}: equal times and groups stay together."
            require(got or not wanted, f"{outcome} Raise data.{key}, or give data.order_by a finer column.")
            if abs(got - wanted) > max(10, wanted / 3):
                notice(outcome)
        return cut

    def _content_hashes(self, rows: pa.Table, columns: Columns, usable: np.ndarray, scratch: Scratch) -> np.ndarray:
        content = rows.select([GROUP] if GROUP in rows.column_names else columns.inputs)
        hashes = scratch.by_slice(len(rows), lambda part: hash_rows(content[part].columns, self.split_seed))
        if not columns.audio:
            break_up_crowds(hashes, usable & is_blank(rows.select(columns.text)), scratch)
        return hashes

    def _group_hashes(self, groups: Sequence[pa.ChunkedArray], by_content: np.ndarray, scratch: Scratch) -> np.ndarray:
        def hashes(part: slice) -> np.ndarray:
            names = [pc.utf8_trim_whitespace(group[part].cast(pa.large_string())) for group in groups]
            ungrouped = np.all([pc.equal(pc.fill_null(name, ""), "") for name in names], axis=0)
            return np.where(ungrouped, by_content[part], hash_rows(names, self.split_seed))

        return scratch.by_slice(len(by_content), hashes)

    def _sizes(self, splits: np.ndarray) -> dict[int, float]:
        """Return the share of the training rows that is held out for VAL and for TEST."""
        sizes = {}
        for split, key in _SIZE_KEYS.items():
            size, official = getattr(self, key), bool((splits == split).any())
            require(size is None or not official, f"data.{key} cannot apply: the data has that split. Remove the key.")
            sizes[split] = 0.0 if official else _DEFAULT_HELD_OUT if size is None else size
        if self.folds is not None:
            require(sizes[TEST] > 0, "data.folds cannot apply: the data has a test split. Point data.path at one file.")
            sizes[TEST] = 1 / self.folds
        require(sum(sizes.values()) < 1, "data.val_size and data.test_size leave no rows to train on. Lower them.")
        return sizes


def _count_shared(hashes: np.ndarray, splits: np.ndarray, scratch: Scratch) -> int:
    """Count the held-out rows whose hash a training row has too."""
    if not (splits > TRAIN).any():
        return 0
    trained_on, shared = scratch.select(hashes, splits == TRAIN), 0
    trained_on.sort()
    for part in slices(len(hashes)):
        held_out = hashes[part][splits[part] > TRAIN]
        shared += int((trained_on.searchsorted(held_out, "right") > trained_on.searchsorted(held_out)).sum())
    return shared
