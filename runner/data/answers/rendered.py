"""Conversations as tokens that lie end to end, and what happens to those that are too long."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.answers.template import Encoded
from runner.data.items import Tokens


@dataclass(kw_only=True)
class Conversations(Tokens):
    """Rendered conversations. One that cannot be used is two tokens, of which neither is trained on."""

    trained: np.ndarray  # bool, indexed like `values`
    table: pa.Table | None = None  # the rows that they were made from, to be rendered again with fewer turns

    @classmethod
    def of(cls, ids: np.ndarray, trained: np.ndarray, lengths: np.ndarray, pad_id: int) -> Self:
        return cls(ids, np.cumsum(lengths) - lengths, lengths, pad_id, trained=trained)

    @property
    def usable(self) -> np.ndarray:
        return np.asarray(self.trained[self.starts + self.lengths - 1])

    def encoded(self) -> Iterator[Encoded]:
        for start, length in zip(self.starts, self.lengths, strict=True):
            yield Encoded(self.values[start : start + length], self.trained[start : start + length])


def concatenated(encoded: Sequence[Encoded | None], pad_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ids, the marks of what is trained on, and the lengths. None is a conversation that cannot be used."""
    unusable = Encoded(np.full(2, pad_id, np.int32), np.zeros(2, bool))
    rows = [one or unusable for one in encoded]
    ids = np.concatenate([unusable.ids[:0], *(row.ids for row in rows)])
    trained = np.concatenate([unusable.trained[:0], *(row.trained for row in rows)])
    return ids, trained, np.array([len(row.ids) for row in rows], dtype=np.int64)


class Outcome(NamedTuple):
    """What became of each conversation under a limit on its length. Each array is bool [rows]."""

    rendered: np.ndarray  # the chat template takes it
    usable: np.ndarray  # and its answer fits
    shortened: np.ndarray

    @classmethod
    def of(cls, whole: Conversations, fitted: Conversations) -> "Outcome":
        return cls(whole.usable, fitted.usable, fitted.usable & (fitted.lengths < whole.lengths))

    def tell_of_training(self, of_what: str) -> None:
        if self.shortened.any():
            notice(
                f"Shortened {self.shortened.sum():,} of {of_what} to padding.max_length: they lose their earliest "
                "turns or part of their prompt, and keep their last answer."
            )
        if count := int((self.rendered & ~self.usable).sum()):
            notice(f"Left out {count:,} of {of_what}, whose answer does not fit padding.max_length and is never cut.")
        if not self.rendered.all():
            notice(f"Left out {(~self.rendered).sum():,} of {of_what}, which the chat template refuses.")

    def tell_of_held_out(self, limit: str) -> None:
        of_what = f"{len(self.usable):,} held-out rows"
        if self.shortened.any():
            notice(f"{self.shortened.sum():,} of {of_what} lose turns or some of the prompt, to fit {limit}.")
        if count := int((~self.usable).sum()):
            refused = "" if self.rendered.all() else ", or the chat template refuses them"
            notice(f"{count:,} of {of_what} are not in the loss: their answer does not fit {limit}{refused}.")
