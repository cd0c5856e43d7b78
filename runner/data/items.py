"""Encoded items as columns. A text column is one flat array with a start and a length an item, so that choosing,
cutting and truncating items copies no tokens, and a batch is one gather."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Truncate = Literal["head", "tail", "both"]


class Ragged(ABC):
    """A column of sequences whose lengths are known before their values are needed."""

    lengths: np.ndarray
    pad_value: float
    costly = False  # `gather` does real work, such as decoding audio, so batches are made in the background

    @abstractmethod
    def take(self, places: np.ndarray) -> "Ragged": ...

    @abstractmethod
    def gather(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        """[kept.sum(), ...]: `kept` steps of each sequence, end to end."""

    def loaded(self) -> "Ragged":
        """With its values at hand, and its exact lengths where they were estimates."""
        return self


class Frames(Ragged):
    """The decoded clips of one batch."""

    def __init__(self, steps: list[np.ndarray], intact: np.ndarray, pad_value: float, bins: int) -> None:
        self.steps, self.intact, self.pad_value, self.bins = steps, intact, pad_value, bins
        self.lengths = np.array([len(each) for each in steps], dtype=np.int64)

    def take(self, places: np.ndarray) -> "Frames":
        return Frames([self.steps[each] for each in places], self.intact[places], self.pad_value, self.bins)

    def gather(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        if (kept < self.lengths).any():
            raise ValueError("Audio is never truncated: its transcript would no longer be true.")
        return np.concatenate(self.steps)


@dataclass
class Tokens(Ragged):
    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    pad_value: float = 0
    frame: tuple[int, int] = (0, 0)  # special tokens at the start and end of each item, which survive truncation

    @classmethod
    def end_to_end(cls, values: np.ndarray, lengths: np.ndarray, pad_id: int, frame: tuple[int, int]) -> "Tokens":
        lengths = np.asarray(lengths, dtype=np.int64)
        return cls(values, np.cumsum(lengths) - lengths, lengths, pad_id, frame)

    def take(self, places: np.ndarray) -> "Tokens":
        return replace(self, starts=self.starts[places], lengths=self.lengths[places])

    def gather(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        steps = steps_within(kept)
        places = np.repeat(self.starts, kept) + steps
        if (lost := self.lengths - kept).any():
            from_head = {"head": kept - self.frame[1], "tail": kept * 0 + self.frame[0], "both": (kept + 1) // 2}
            places += np.repeat(lost, kept) * (steps >= np.repeat(from_head[truncate], kept))
        return self.values[places].astype(np.int64)


def steps_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


@dataclass
class Items:
    sequences: dict[str, Ragged]
    dense: dict[str, np.ndarray]  # "categorical" int64 [items, columns], "numeric" float32 [items, features]
    target: np.ndarray | Ragged | None
    rows: np.ndarray  # for each item, the row of the encoded table that it came from
    stepwise: bool = False  # the target has a value for each step of the one sequence, and is padded like it

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        """int [items, sequence fields], before truncation."""
        columns = [column.lengths for column in self.sequences.values()]
        return np.stack(columns, axis=1) if columns else np.zeros((len(self), 0), dtype=np.int64)

    def take(self, places: np.ndarray) -> "Items":
        return Items(
            {name: column.take(places) for name, column in self.sequences.items()},
            {name: column[places] for name, column in self.dense.items()},
            None if self.target is None else _take(self.target, places),
            self.rows[places],
            self.stepwise,
        )

    def next_token_pieces(self, limit: int) -> "Items":
        """Cut each document, start and end token included, into inputs of at most `limit` and their next tokens.

        Pieces overlap by one token, so every token but the start token is a target exactly once.
        """
        ((name, documents),) = self.sequences.items()
        assert isinstance(documents, Tokens)
        targets = documents.lengths - 1
        counts = -(-targets // limit)
        of_document, offsets = np.repeat(np.arange(len(self)), counts), steps_within(counts) * limit
        lengths = np.minimum(targets[of_document] - offsets, limit)
        inputs = replace(documents, starts=documents.starts[of_document] + offsets, lengths=lengths)
        return Items({name: inputs}, {}, replace(inputs, starts=inputs.starts + 1), self.rows[of_document], True)


def _take(column: np.ndarray | Ragged, places: np.ndarray) -> np.ndarray | Ragged:
    return column.take(places) if isinstance(column, Ragged) else column[places]
