"""Encoded items, held as columns.

A text column is one flat array with a start and a length for each item. Choosing, splitting and truncating items
therefore copies no tokens, and a batch is one gather.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from runner.data.batch import Batch, Padded

Truncate = Literal["head", "tail", "both"]


@dataclass
class Layout:
    """The room that one sequence field has in a planned batch."""

    limit: int  # the most steps that an item keeps
    width: int
    lanes: np.ndarray | None  # when packed: each item's row in the batch
    side: str
    truncate: Truncate
    rounded: Callable[[np.ndarray], np.ndarray]  # from lengths to the widths that the strategy allows

    def spread(
        self, steps: np.ndarray, lengths: np.ndarray, pad_value: float, extras: Mapping[str, np.ndarray] | None = None
    ) -> Padded:
        """Arrange `steps`, which holds sequences of these `lengths` end to end, in padded rows."""
        filled = (lengths if self.lanes is None else np.bincount(self.lanes, weights=lengths))[:, None]
        columns = np.arange(self.width)
        mask = columns < filled if self.side == "right" else columns >= self.width - filled
        padded = Padded(in_rows(steps, mask, pad_value), mask, side=self.side)
        padded.extras = {name: in_rows(flat, mask, 0) for name, flat in (extras or {}).items()}
        if self.lanes is not None:
            padded.positions = in_rows(steps_within(lengths), mask, 0)
            padded.segments = in_rows(np.repeat(np.arange(len(lengths)), lengths), mask, -1)
        return padded


class Ragged(ABC):
    """A column of sequences whose lengths are known before their values are needed."""

    lengths: np.ndarray

    @abstractmethod
    def take(self, places: np.ndarray) -> Self: ...

    @abstractmethod
    def pad(self, layout: Layout) -> Padded: ...


@dataclass
class Tokens(Ragged):
    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    pad_value: float = 0
    frame: tuple[int, int] = (0, 0)  # special tokens at the start and end of each item, which survive truncation
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # more inputs, each indexed like `values`

    @classmethod
    def end_to_end(cls, values: np.ndarray, lengths: np.ndarray, pad_id: int, frame: tuple[int, int]) -> Self:
        lengths = np.asarray(lengths, dtype=np.int64)
        return cls(values, np.cumsum(lengths) - lengths, lengths, pad_id, frame)

    def take(self, places: np.ndarray) -> Self:
        return replace(self, starts=self.starts[places], lengths=self.lengths[places])

    def locate(self, kept: np.ndarray, truncate: Truncate) -> np.ndarray:
        """Return where the `kept` steps of each item are in `values`. Override it to truncate by another rule."""
        steps = steps_within(kept)
        places = np.repeat(self.starts, kept) + steps
        if (lost := self.lengths - kept).any():
            from_head = {
                "head": kept - self.frame[1],
                "tail": np.full_like(kept, self.frame[0]),
                "both": (kept + 1) // 2,
            }
            places += np.repeat(lost, kept) * (steps >= np.repeat(from_head[truncate], kept))
        return places

    def flat(self) -> np.ndarray:
        """Return the tokens of all items, end to end."""
        return self.values[self.locate(self.lengths, "head")]

    def pad(self, layout: Layout) -> Padded:
        kept = np.minimum(self.lengths, layout.limit)
        places = self.locate(kept, layout.truncate)
        extras = {name: values[places] for name, values in self.extras.items()}
        return layout.spread(self.values[places].astype(np.int64), kept, self.pad_value, extras)


def in_rows(steps: np.ndarray, mask: np.ndarray, filler: float) -> np.ndarray:
    """Put the steps, in order, at the places where `mask` [B, T] is true, and `filler` at all others."""
    rows = np.full((*mask.shape, *steps.shape[1:]), filler, dtype=steps.dtype)
    rows[mask] = steps
    return rows


def steps_within(lengths: np.ndarray) -> np.ndarray:
    """Number the steps of sequences that lie end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class Target(ABC):
    """What some items should be answered with: values, and a mask of those that the loss counts."""

    @abstractmethod
    def take(self, places: np.ndarray) -> Self: ...

    @abstractmethod
    def pad(self, batch: Batch, sequences: Mapping[str, Ragged], layouts: list[Layout]) -> None:
        """Set the target of a batch whose inputs are padded. There is a layout for each of `Items.lengths`."""

    @property
    def own_sequences(self) -> list[Tokens]:
        """The tokens that the target holds apart from the inputs."""
        return []

    @property
    def planned_lengths(self) -> list[np.ndarray]:
        """The lengths that the plan counts after those of the inputs."""
        return []


@dataclass
class Items:
    sequences: dict[str, Ragged]
    dense: dict[str, np.ndarray]  # "categorical" int64 [items, columns], "numeric" float32 [items, features]
    target: Target | None
    rows: np.ndarray  # for each item, the row of the encoded table that it came from
    row_weights: np.ndarray | None = None  # float32 [items]
    lost: np.ndarray | None = None  # int [items]: the steps that a field has cut off itself, which `lengths` lacks
    seed: int = 0  # of what a field `draws` in `apply_limits`; it changes with each refresh, and never if held out

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        """The lengths that batches are planned by, before truncation, as int [items, sequences]."""
        columns = [column.lengths for column in self.sequences.values()]
        if self.target is not None:
            columns += self.target.planned_lengths
        return np.stack(columns, axis=1) if columns else np.zeros((len(self), 0), dtype=np.int64)

    def take(self, places: np.ndarray) -> "Items":
        """Select items. A place that is repeated gives several items of the same row."""
        return Items(
            {name: column.take(places) for name, column in self.sequences.items()},
            {name: column[places] for name, column in self.dense.items()},
            None if self.target is None else self.target.take(places),
            self.rows[places],
            None if self.row_weights is None else self.row_weights[places],
            None if self.lost is None else self.lost[places],
            self.seed,
        )
