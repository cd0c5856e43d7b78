"""Finds rows whose inputs are nearly the same, by MinHash. Time and memory grow linearly with the rows."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import Columns
from runner.data.scratch import slices
from runner.data.split import as_plain_text, hash_rows
from runner.data.tokenizers.cutting import normalized

LEAST_SIMILARITY = 0.75  # the Jaccard similarity of two texts' shingles, which are short runs of bytes
_HASHES = 128  # of 16 bits each. They estimate that similarity to within about 0.04.
_MOST_BITS_APART = 28  # of the sketches, a quick first check: twins differ in at most 16 on average, give or take 4
_BITS_IN_A_SHINGLE = 16
_ROWS_AT_ONCE = 1000
_PRIME = np.uint32(16777619)


@dataclass(frozen=True)
class Twins:
    """Pairs of row numbers. Among many copies, each is paired with the first and a neighbour, and not with all."""

    earlier: np.ndarray
    later: np.ndarray
    similarity: np.ndarray
    rows: int

    def clusters(self) -> np.ndarray:
        """Return a number for each row, which it shares with its twins and with theirs."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        graph = coo_array((self.similarity, (self.earlier, self.later)), shape=(self.rows, self.rows))
        clusters: np.ndarray = csgraph.connected_components(graph, directed=False)[1]
        return clusters


def find_twins(rows: pa.Table, columns: Columns) -> Twins:
    """Pair the rows that are alike in every column of text, and equal in the other inputs. No text is no likeness."""
    count = len(rows)
    texts = [_normalized(rows[name]) for name in columns.text]
    has_text = np.any([np.zeros(count, bool), *(pc.not_equal(text, "").to_numpy() for text in texts)], axis=0)
    if not has_text.any():
        return Twins(np.zeros(0, int), np.zeros(0, int), np.zeros(0), count)
    others = [rows[name] for name in columns.inputs if name not in columns.text]
    rest = hash_rows(others, 0) if others else np.zeros(count, np.uint64)
    signatures = np.stack([_signatures(text) for text in texts], axis=1)  # [rows, columns, hashes]

    # Rows are compared only if they agree on a band of 4 hashes. Twins do so in one of the 32 bands all but always.
    sketches = np.packbits(signatures.reshape(count, -1) >= 2**15, axis=1).view(np.uint64)  # a bit of each hash
    places, candidates = np.flatnonzero(has_text), []
    for band in signatures.view(np.uint64).transpose(2, 0, 1):
        keys = (band.sum(axis=1) + rest)[places]
        order = np.argsort(keys, kind="stable")
        follows = np.append(False, keys[order][1:] == keys[order][:-1])
        first = np.maximum.accumulate(np.where(follows, 0, np.arange(len(order))))[follows]
        ordered, later = places[order], np.flatnonzero(follows)
        for one, other in (ordered[first], ordered[later]), (ordered[later - 1], ordered[later]):
            differing = np.bitwise_count(sketches[one] ^ sketches[other]).sum(axis=1)
            candidates.append((one * count + other)[differing <= _MOST_BITS_APART * len(texts)])
    earlier, later = np.divmod(np.unique(np.concatenate(candidates)), count)
    similarity = np.zeros(len(later))
    for part in slices(len(later), _ROWS_AT_ONCE):
        similarity[part] = (signatures[earlier[part]] == signatures[later[part]]).mean(axis=2).min(axis=1)
    alike = similarity >= LEAST_SIMILARITY
    return Twins(earlier[alike], later[alike], similarity[alike], count)


def twin_groups(rows: pa.Table, columns: Columns) -> pa.ChunkedArray:
    """Name each cluster of twins by its content, so that the name outlasts other rows. A row alone gets no name."""
    clusters = find_twins(rows, columns).clusters()
    names = np.full(len(rows), np.iinfo(np.uint64).max)
    np.minimum.at(names, clusters, hash_rows(rows.select(columns.inputs).columns, 0))
    return pa.chunked_array([pa.array(names[clusters], mask=np.bincount(clusters)[clusters] == 1)])


def _normalized(column: pa.ChunkedArray) -> pa.ChunkedArray:
    lowered = pc.utf8_lower(normalized(as_plain_text(column), "NFKC"))
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(lowered, r"[\pP\pZ\s]+", " "))


def _shingle_length(texts: pa.ChunkedArray) -> int:
    """Choose enough bytes that other texts seldom share a shingle: about 4 in prose, and 8 in DNA."""
    counts = np.ones(256)
    for part in slices(len(texts), _ROWS_AT_ONCE):
        counts += np.bincount(np.frombuffer("".join(texts[part].to_pylist()).encode(), np.uint8), minlength=256) * 1000
    shares = counts / counts.sum()
    return math.ceil(_BITS_IN_A_SHINGLE / max(1.0, -float(shares @ np.log2(shares))))


def _signatures(texts: pa.ChunkedArray) -> np.ndarray:
    """Return uint16 [rows, hashes]. Two rows are equal in a column about as often as they are similar."""
    length = _shingle_length(texts)
    factors = np.random.default_rng(0).integers(2**32, size=_HASHES, dtype=np.uint32) | 1
    signatures = np.empty((len(texts), _HASHES), np.uint16)
    for part in slices(len(texts), _ROWS_AT_ONCE):
        padded = [f" {text} ".encode().ljust(length) for text in texts[part].to_pylist()]
        sizes = np.array([len(text) for text in padded])
        data = np.frombuffer(b"".join(padded) + bytes(length), np.uint8)
        shingles = np.zeros(sizes.sum(), np.uint32)
        for offset in range(length):
            shingles = (shingles ^ data[offset : offset + len(shingles)]) * _PRIME
        shingles ^= shingles >> 15
        within_a_text = np.repeat(sizes.cumsum(), sizes) - np.arange(len(shingles)) >= length
        shingles, counts = shingles[within_a_text], sizes - length + 1
        starts = counts.cumsum() - counts
        for column, factor in enumerate(factors):
            signatures[part, column] = np.minimum.reduceat(shingles * factor, starts).astype(np.uint16)
    return signatures
