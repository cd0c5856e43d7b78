"""Tokenizing each distinct piece of text once. A piece runs from one space to the next, and keeps the space in front.

That gives the tokens of the whole text only if the tokenizer's rules never reach across a cut. So each tokenizer
names its safe cuts: a table, bool [256, 256], by the byte before a space and the byte after it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

# U+180E was white space until Unicode 6.3, and still is to some regex engines.
_WHITE_SPACE = [char.encode() for char in map(chr, range(0x3001)) if char.isspace() or char == "\u180e"]
_MOST_REMEMBERED = 1_000_000  # about 170 MB; common pieces come early, so those left out are rare
_LONGEST_REMEMBERED = 64


def every_space() -> np.ndarray:
    return np.ones((256, 256), dtype=bool)


def spaces_after_words() -> np.ndarray:
    cuts = every_space()
    cuts[[space[-1] for space in _WHITE_SPACE], :] = False
    return cuts


def spaces_between_words() -> np.ndarray:
    cuts = spaces_after_words()
    cuts[:, [space[0] for space in _WHITE_SPACE]] = False
    return cuts


@dataclass
class Pieces:
    distinct: pa.Array
    places: np.ndarray  # of every piece in `distinct`, in the texts' order
    bounds: np.ndarray  # [texts + 1]: each text's first piece

    @classmethod
    def of(cls, texts: pa.Array, safe_cuts: np.ndarray | None) -> "Pieces":
        """Cut the texts into pieces. With no safe cuts, each text is one piece."""
        if safe_cuts is None or not len(texts):
            return cls(texts, np.arange(len(texts)), np.arange(len(texts) + 1))
        texts = texts.cast(pa.large_string())
        _, offset_buffer, data_buffer = texts.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
        data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        spaces = np.flatnonzero(data[1:-1] == ord(" "))  # each one less than its place
        is_start = np.zeros(len(data) + 1, dtype=bool)
        is_start[1:][spaces] = safe_cuts.ravel()[data[spaces].astype(np.intp) << 8 | data[2:][spaces]]
        is_start[offsets] = True
        starts = np.flatnonzero(is_start)
        # The same bytes under new offsets: nothing is copied.
        pieces = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
        encoded = pieces.dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy(), np.searchsorted(starts, offsets))

    @property
    def counts(self) -> np.ndarray:
        """How often each distinct piece occurs."""
        return np.bincount(self.places, minlength=len(self.distinct))

    def joined(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and lengths of the texts, given those of the distinct pieces."""
        lists = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), ids).take(self.places)
        return lists.flatten().to_numpy(), np.diff(lists.offsets.to_numpy()[self.bounds])


class Memo:
    """What a slow tokenizer made of the pieces so far. Threads that race only do the same work twice."""

    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}

    def recall(self, pieces: pa.Array, work_out: Callable[[list[str]], list[bytes]]) -> pa.Array:
        keys = pieces.to_pylist()
        values = list(map(self._known.get, keys))
        if missing := [place for place, value in enumerate(values) if value is None]:
            has_room = len(self._known) < _MOST_REMEMBERED
            for place, value in zip(missing, work_out([keys[place] for place in missing]), strict=True):
                values[place] = value
                if has_room and len(keys[place]) <= _LONGEST_REMEMBERED:
                    self._known[keys[place]] = value
        return pa.array(values, pa.large_binary())
