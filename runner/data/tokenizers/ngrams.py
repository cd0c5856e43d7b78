"""The n-grams of a batch of token ids, as sparse matrices that a model multiplies its tables by.

This file imports nothing of runner's, so that an export can copy it.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

_SPACE = ord(" ")
_FIRST_TOKEN = 0x110000  # tokens are hashed as if they were characters beyond the last of Unicode
# Stored weights depend on these three.
_MULTIPLIER, _PRIME = 1_000_003, 2**31 - 1
_SLOTS = 1 << 22  # n-grams whose hashes fall in one slot count as one


class Ngrams:
    """Finds the character n-grams in the text that tokens spell.

    An n-gram may run on into the next tokens, so a word has the same n-grams however it was cut. It has a space only
    at either end, so it never spans two words.

    With a vocabulary, the n-grams are of one to four characters, or of one or two tokens. Each that it knows has its
    own row in a table, and a weight by its IDF. Without one, they are of two to five characters, and share the rows.
    """

    def __init__(self, spellings: list[str], pad_id: int, vocabulary: np.ndarray | None = None) -> None:
        """`spellings` has the text of each token id, and a space for a special one. `vocabulary` is from `fit`."""
        self.pad_id, self.vocabulary = pad_id, vocabulary
        self._characters = np.frombuffer("".join(spellings).encode("utf-32-le"), np.int32).astype(np.int64)
        self._lengths = np.array([len(spelling) for spelling in spellings])
        self._starts = self._lengths.cumsum() - self._lengths
        self._is_word = np.array([spelling != " " for spelling in spellings])
        if vocabulary is not None:
            self._idf = vocabulary["idf"].copy()
            self._rows = np.full(_SLOTS, _SLOTS, np.int32)  # beyond any table
            self._rows[vocabulary["slot"]] = np.arange(len(vocabulary))

    def fit(self, chunks: Iterable[tuple[np.ndarray, np.ndarray]], size: int) -> np.ndarray:
        """Return the `size` n-grams that are in most texts, commonest first. A chunk has ids, and each text's count."""
        frequencies, texts = np.zeros(_SLOTS, np.int32), 0
        for ids, lengths in chunks:
            hashes, valid, bounds = self._hashes(np.insert(ids, lengths.cumsum(), self.pad_id), for_vocabulary=True)
            owners = np.repeat(np.repeat(np.arange(len(lengths)), lengths + 1), np.diff(bounds))
            pairs = np.sort(owners[valid] * _SLOTS + hashes[valid] % _SLOTS)
            np.add.at(frequencies, pairs[np.diff(pairs, prepend=-1) > 0] % _SLOTS, np.int32(1))
            texts += len(lengths)
        slots = np.flatnonzero(frequencies)
        slots = slots[np.argsort(-frequencies[slots], kind="stable")[:size]]
        vocabulary = np.empty(len(slots), [("slot", "<i4"), ("idf", "<f4")])
        vocabulary["slot"], vocabulary["idf"] = slots, 1 + np.log((1 + texts) / (1 + frequencies[slots]))
        return vocabulary

    def matrices(self, ids: np.ndarray, step_rows: int, text_rows: int) -> dict[str, sparse.csr_array]:
        """Return the n-grams of padded `ids` [B, T], for tables of so many rows. A small table has the commonest.

        "steps" [B * T, step_rows] has a 1 for each n-gram that starts in a token. "texts" [B, text_rows] has each
        text's TF-IDF vector, of length 1. It is left out if `text_rows` is 0.
        """
        height, width = ids.shape
        apart = np.pad(ids, ((0, 0), (0, 1)), constant_values=self.pad_id).ravel()  # which ends each row's last word
        numbers, valid, bounds = self._hashes(apart, self.vocabulary is not None)
        if self.vocabulary is not None:
            numbers = self._rows.take(numbers & (_SLOTS - 1))
        of_steps = np.delete(bounds, np.s_[width : -1 : width + 1])  # no n-gram starts in the added padding
        matrices = {"steps": self._matrix(numbers, valid, of_steps, step_rows)}
        if text_rows:
            counts = self._matrix(numbers, valid, bounds[:: width + 1], text_rows).tocsc()  # sorted, in linear time
            counts.sum_duplicates()
            matrices["texts"] = counts = counts.tocsr()
            counts.data = (1 + np.log(counts.data)) * (1 if self.vocabulary is None else self._idf[counts.indices])
            owners = np.repeat(np.arange(height), np.diff(counts.indptr))
            counts.data /= np.sqrt(np.bincount(owners, counts.data**2))[owners]
        return matrices

    def _matrix(self, numbers: np.ndarray, valid: np.ndarray, bounds: np.ndarray, columns: int) -> sparse.csr_array:
        """Return a row for the n-grams from each of the `bounds` to the next."""
        if self.vocabulary is not None:
            valid = valid & (numbers < min(columns, len(self.vocabulary)))
        found = np.flatnonzero(valid)
        numbers = numbers.take(found) % columns if self.vocabulary is None else numbers.take(found)
        parts = np.ones(len(found), np.float32), numbers, found.searchsorted(bounds).astype(np.int32)
        return sparse.csr_array(parts, (len(bounds) - 1, columns))

    def _hashes(self, ids: np.ndarray, for_vocabulary: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the hashes for a run of ids, a mark on those that are of n-grams, and the bounds of each token's."""
        lengths = self._lengths[ids]
        firsts = lengths.cumsum() - lengths
        places = np.repeat(np.arange(len(ids)), lengths)
        size, longest = len(places), 4 if for_vocabulary else 5
        text = self._characters[(self._starts[ids] - firsts)[places] + np.arange(size)]
        text = np.append(text, [_SPACE] * longest)
        # For each character, the n-grams that start at it: one of each length, then of one token and of two.
        hashes, valid = np.empty((size, longest + 2), np.int32), np.zeros((size, longest + 2), bool)
        running, in_word = text[:size], text != _SPACE
        hashes[:, 0], valid[:, 0] = running, in_word[:size] & for_vocabulary
        unbroken = (in_word[:size] | in_word[1 : size + 1]) & (ids != self.pad_id)[places]
        for more in range(1, longest):
            running = running * _MULTIPLIER + text[more : more + size]
            running -= running // _PRIME * _PRIME  # several times as fast as %
            hashes[:, more], valid[:, more] = running, unbroken
            unbroken = unbroken & in_word[more : more + size]
        if for_vocabulary:
            tokens, is_word = ids.astype(np.int64) + _FIRST_TOKEN, self._is_word[ids]
            hashes[firsts, -2], valid[firsts, -2] = tokens, is_word
            hashes[firsts[:-1], -1] = (tokens[:-1] * _MULTIPLIER + tokens[1:]) % _PRIME
            valid[firsts[:-1], -1] = is_word[:-1] & is_word[1:]
        return hashes.ravel(), valid.ravel(), np.append(firsts, size) * (longest + 2)


def bags(name: str, matrix: sparse.csr_array | sparse.csc_array) -> dict[str, np.ndarray]:
    """Return a matrix's rows, or its columns if it is stored by them, as the arguments of `embedding_bag`."""
    return {f"{name}_rows": matrix.indices, f"{name}_bounds": matrix.indptr, f"{name}_weights": matrix.data}
