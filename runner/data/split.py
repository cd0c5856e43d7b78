"""Which rows are trained on and which are held out: a function of their content and `split_seed`, never of `seed`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.data.files.locate.split_names import TEST, TRAIN, VAL
from runner.data.files.strings import as_strings
from runner.data.scratch import Scratch, slices

ROWS_SORTED_AT_ONCE = 1 << 19


def _holds_carriage_return(text: pa.LargeStringArray) -> bool:
    """Search the cells' bytes once, which is seven times faster than Arrow's search of each cell."""
    _, offsets, data = text.buffers()
    if not len(text) or not data:
        return False
    start, end = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)[[0, -1]]
    return ord("\r") in np.frombuffer(data, np.uint8)[start:end]


def as_plain_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a column as strings with one kind of line ending and no nulls, however it was saved."""
    text = as_strings(column) if pa.types.is_nested(column.type) else pc.fill_null(column.cast(pa.large_string()), "")
    if any(map(_holds_carriage_return, getattr(text, "chunks", [text]))):
        text = pc.replace_substring(pc.replace_substring(text, "\r\n", "\n"), "\r", "\n")
    return text


def hash_rows(
    columns: Sequence[pa.Array | pa.ChunkedArray], split_seed: int, fold: Callable[[bytes], bytes] | None = None
) -> np.ndarray:
    """Return uint64 [rows]: equal for rows whose cells are equal, or are so after `fold`."""
    hashes = np.full(len(columns[0]), split_seed, dtype=np.uint64)
    for column in columns:
        start = 0
        for chunk in getattr(column, "chunks", [column]):  # a chunk's bytes are bounded, however long its cells
            for rows in slices(len(chunk), 65_536):
                part = slice(start + rows.start, start + rows.stop)
                cells = pc.cast(as_plain_text(chunk[rows]), pa.large_binary()).to_numpy(zero_copy_only=False)
                cells = map(fold, cells) if fold else cells
                hashes[part] = np.fromiter(map(xxhash.xxh3_64_intdigest, cells, hashes[part].tolist()), np.uint64)
            start += len(chunk)
    return hashes


def find_crowds(hashes: np.ndarray, eligible: np.ndarray, scratch: Scratch) -> np.ndarray:
    """Return the hashes that eligible rows share, if those are over 1% of all rows.

    Rows without text that are equal so often only share common values. They are no copies of each other.
    """
    most = max(2, len(hashes) // 100)
    ordered = scratch.select(hashes, eligible)
    ordered.sort()
    candidates = np.unique(ordered[::most])  # a longer run of one hash cannot lie between two of these
    return candidates[ordered.searchsorted(candidates, "right") - ordered.searchsorted(candidates) > most]


def break_up_crowds(hashes: np.ndarray, eligible: np.ndarray, scratch: Scratch) -> None:
    """Give new hashes, in place, to the rows of `find_crowds`."""
    for crowd in find_crowds(hashes, eligible, scratch):
        seen = 0
        for part in slices(len(hashes)):
            members = np.flatnonzero(eligible[part] & (hashes[part] == crowd))
            hashes[part][members] = hash_rows([pa.array(seen + np.arange(len(members)))], int(crowd))
            seen += len(members)


def is_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `np.isin(hashes, others)` without its copies of both. This sorts `others` in place."""
    others.sort()
    if not len(others):
        return np.zeros(len(hashes), bool)
    parts = (hashes[part] for part in slices(len(hashes)))
    return np.concatenate([others.take(others.searchsorted(own), mode="clip") == own for own in parts])


def count_shared(hashes: np.ndarray, trained_on: np.ndarray, held_out: np.ndarray, scratch: Scratch) -> int:
    """Count the held-out rows whose hash a training row has too."""
    if not held_out.any():
        return 0
    return int(is_among(scratch.select(hashes, held_out), scratch.select(hashes, trained_on)).sum())


def keep_copies_together(
    splits: np.ndarray, copy_keys: np.ndarray, eligible: np.ndarray, hashes: np.ndarray, scratch: Scratch
) -> None:
    """Move eligible rows with one key, in place, to the split of one of them. No other row moves.

    That one is picked as `choose_rows` would, so the pick favours no split, and is the same in every fold.
    """
    ordered = scratch.select(copy_keys, eligible)
    ordered.sort()
    rows = np.flatnonzero(eligible & is_among(copy_keys, ordered[1:][ordered[1:] == ordered[:-1]]))
    rows = rows[np.argsort(hashes[rows].byteswap(), kind="stable")]
    _, first, copy_of = np.unique(copy_keys[rows], return_index=True, return_inverse=True)
    splits[rows] = splits[rows[first]][copy_of]


def rarest_labels(positive: np.ndarray, totals: np.ndarray | None = None) -> np.ndarray:
    """Return a class for each row of bool [rows, labels]: 0 with no label, else the rank of its rarest.

    `totals` counts each label, where these rows are only some of all.
    """
    totals = positive.sum(axis=0) if totals is None else totals
    rarity = np.argsort(np.argsort(-totals, kind="stable")) + 1
    return (positive * rarity).max(axis=1, initial=0)


def choose_rows(hashes: np.ndarray, limit: int | None) -> np.ndarray:
    """Return the positions of at most `limit` rows, in order. A smaller limit keeps a subset of a larger one."""
    if limit is None:
        return np.arange(len(hashes))
    # The bytes are swapped so that being kept says nothing about the split, which cuts on the high bits.
    return np.sort(np.argsort(hashes.byteswap(), kind="stable")[:limit])


def lowest_rows(hashes: np.ndarray, offered: np.ndarray, limit: int, scratch: Scratch) -> np.ndarray:
    """Mark the offered rows that `choose_rows` would keep, without sorting them in memory."""
    if offered.sum() <= limit:
        return offered
    keys = scratch.by_slice(len(hashes), lambda part: hashes[part].byteswap())
    ordered = scratch.select(keys, offered)
    ordered.partition(limit - 1)
    chosen, ties = offered & (keys < ordered[limit - 1]), offered & (keys == ordered[limit - 1])
    chosen[np.flatnonzero(ties)[: limit - chosen.sum()]] = True
    return chosen


def assign_splits(
    hashes: np.ndarray,
    classes: np.ndarray | None,
    val_size: float,
    test_size: float,
    fold: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return TRAIN, VAL or TEST for each row. Rows with one hash stay together, and each class is cut on its own.

    With `fold` = (k, K), the k-th of K parts is the test split, and validation is what follows it.
    """
    count = 1 if classes is None else int(classes.max(initial=0)) + 1
    totals, rounding = np.zeros(count, dtype=np.int64), np.zeros(count)
    for _, _, groups, sizes, by_class in _groups_in_order(hashes, classes):
        for label, members in by_class.items():
            if not totals[label]:
                # Each class rounds its own way, or many small classes would all round to no held-out row.
                rounding[label] = (int(groups[members[0]]) % 1021 + 0.5) / 1021
            totals[label] += sizes[members].sum()

    splits, done = np.empty(len(hashes), dtype=np.int8), np.zeros_like(totals)
    for rows, group_of_row, groups, sizes, by_class in _groups_in_order(hashes, classes):
        split_of_group = np.empty(len(groups), dtype=np.int8)
        for label, members in by_class.items():
            ends = done[label] + np.cumsum(sizes[members])
            done[label] = ends[-1]
            place = (ends - rounding[label] * sizes[members]) / totals[label]
            if fold is not None:
                place, test_size = (place - fold[0] / fold[1]) % 1.0, 1 / fold[1]
            cut = np.where(place < test_size, TEST, np.where(place < test_size + val_size, VAL, TRAIN))
            if fold is None and done[label] == totals[label]:
                cut[-1] = TRAIN  # every class is trained on
            split_of_group[members] = cut
        splits[rows] = split_of_group[group_of_row]
    return splits


def _groups_in_order(
    hashes: np.ndarray, classes: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[int, np.ndarray]]]:
    """Go through the distinct hashes in rising order, one range of values at a time, so that memory stays bounded.

    For each range, yield its rows, each row's group, each group's hash and size, and the groups of each class.
    """
    ranges = min(-(-len(hashes) // ROWS_SORTED_AT_ONCE), 255)
    range_of_row = np.empty(len(hashes), dtype=np.uint8)
    for part in slices(len(hashes)):
        range_of_row[part] = (hashes[part] >> 32) * ranges >> 32
    for number in range(ranges):
        rows = np.flatnonzero(range_of_row == number)
        groups, group_of_row, sizes = np.unique(hashes[rows], return_inverse=True, return_counts=True)
        group_class = np.zeros(len(groups), dtype=np.int64)
        if classes is not None:
            np.maximum.at(group_class, group_of_row, classes[rows].astype(np.int64))
        order = np.argsort(group_class, kind="stable")
        labels, starts = np.unique(group_class[order], return_index=True)
        yield rows, group_of_row, groups, sizes, dict(zip(labels.tolist(), np.split(order, starts[1:]), strict=False))
