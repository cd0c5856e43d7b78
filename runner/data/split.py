"""Which rows are trained on and which are held out: a function of their content and `split_seed`, never of `seed`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

TRAIN, VAL, TEST = 0, 1, 2


def _holds_carriage_return(text: pa.LargeStringArray) -> bool:
    """One search of the cells' bytes: seven times faster than Arrow's search of each cell."""
    _, offsets, data = text.buffers()
    if not len(text) or not data:
        return False
    start, end = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)[[0, -1]]
    return ord("\r") in np.frombuffer(data, np.uint8)[start:end]


def as_plain_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column as strings, with one kind of line ending and no nulls, so that how it was saved does not matter."""
    text = pc.fill_null(pc.cast(column, pa.large_string()), "")
    if any(map(_holds_carriage_return, getattr(text, "chunks", [text]))):
        text = pc.replace_substring(pc.replace_substring(text, "\r\n", "\n"), "\r", "\n")
    return text


def hash_rows(columns: Sequence[pa.Array | pa.ChunkedArray], split_seed: int) -> np.ndarray:
    """uint64 [rows]: equal for rows whose cells are equal."""
    hashes = np.full(len(columns[0]), split_seed, dtype=np.uint64)
    for column in columns:
        for start in range(0, len(column), 65_536):
            part = slice(start, start + 65_536)
            cells = pc.cast(as_plain_text(column[part]), pa.large_binary()).to_numpy(zero_copy_only=False)
            hashes[part] = np.fromiter(map(xxhash.xxh3_64_intdigest, cells, hashes[part].tolist()), np.uint64)
    return hashes


def break_up_crowds(hashes: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """Rows with no text that are equal, and over 1% of all, share common values: they are no copies of each other."""
    places = np.flatnonzero(eligible)
    _, group, sizes = np.unique(hashes[places], return_inverse=True, return_counts=True)
    hashes = hashes.copy()
    for crowd in np.flatnonzero(sizes > max(2, len(hashes) / 100)):
        members = places[group == crowd]
        hashes[members] = hash_rows([pa.array(np.arange(len(members)))], int(hashes[members[0]]))
    return hashes


def rarest_labels(positive: np.ndarray) -> np.ndarray:
    """A class for each row of bool [rows, labels]: 0 with no label, else the rank of its rarest."""
    rarity = np.argsort(np.argsort(-positive.sum(axis=0), kind="stable")) + 1
    return (positive * rarity).max(axis=1, initial=0)


def choose_rows(hashes: np.ndarray, limit: int | None) -> np.ndarray:
    """The positions of at most `limit` rows, in the file's order. A smaller limit keeps a subset of a larger one."""
    if limit is None:
        return np.arange(len(hashes))
    # The bytes are swapped so that being kept says nothing about the split, which cuts on the high bits.
    return np.sort(np.argsort(hashes.byteswap(), kind="stable")[:limit])


def assign_splits(
    hashes: np.ndarray,
    classes: np.ndarray | None,
    val_size: float,
    test_size: float,
    fold: tuple[int, int] | None = None,
) -> np.ndarray:
    """TRAIN, VAL or TEST for each row. Rows with one hash stay together, and each class is cut on its own.

    With `fold` = (k, K), the k-th of K parts is the test split, and validation is what follows it.
    """
    groups, group_of_row, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    group_class = np.zeros(len(groups), dtype=np.int64)
    if classes is not None:
        np.maximum.at(group_class, group_of_row, classes)
    splits = np.full(len(groups), TRAIN, dtype=np.int8)
    by_class = np.argsort(group_class, kind="stable")
    for members in np.split(by_class, np.flatnonzero(np.diff(group_class[by_class])) + 1) if len(groups) else []:
        # Each class rounds its own way, or many small classes would all round to no held-out row.
        rounding = (int(groups[members[0]]) % 1021 + 0.5) / 1021
        place = (np.cumsum(sizes[members]) - rounding * sizes[members]) / sizes[members].sum()
        if fold is not None:
            place, test_size = (place - fold[0] / fold[1]) % 1.0, 1 / fold[1]
        cut = np.where(place < test_size, TEST, np.where(place < test_size + val_size, VAL, TRAIN))
        if fold is None and TRAIN not in cut:
            cut[-1] = TRAIN
        splits[members] = cut
    return splits[group_of_row]
