"""The three shapes of an encoded target: values for each row, one for each input step, or a sequence of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.data.batch import Batch, Padded
from runner.data.items import Layout, Ragged, Target, Tokens, in_rows


@dataclass
class RowTarget(Target):
    """A class, flags or quantities for each item."""

    values: np.ndarray
    mask: np.ndarray | None = None  # bool, shaped like `values`; None if every cell counts

    def take(self, places: np.ndarray) -> Self:
        return type(self)(self.values[places], None if self.mask is None else self.mask[places])

    def pad(self, batch: Batch, sequences: Mapping[str, Ragged], layouts: list[Layout]) -> None:
        batch.target, batch.known_cells = self.values, self.mask


@dataclass
class StepTarget(Target):
    """An id for each step of the input `along`, such as the next token or a tag.

    The arrays are indexed like that input's flat values, so the target follows when it is split, truncated or packed.
    """

    along: str
    values: np.ndarray
    mask: np.ndarray | None = None  # bool; None if every real step counts

    def take(self, places: np.ndarray) -> Self:
        return self

    def pad(self, batch: Batch, sequences: Mapping[str, Ragged], layouts: list[Layout]) -> None:
        tokens, inputs = sequences[self.along], batch.fields[self.along]
        assert isinstance(tokens, Tokens)
        layout = layouts[list(sequences).index(self.along)]
        places = tokens.locate(np.minimum(tokens.lengths, layout.limit), layout.truncate)
        values = in_rows(self.values[places].astype(np.int64), inputs.mask, tokens.pad_value)
        # The arrays are copies, since a batch transform may change those of the input in place.
        mask = inputs.mask.copy() if self.mask is None else in_rows(self.mask[places], inputs.mask, False)
        batch.target = Padded(values, mask, side=inputs.side)
        if layout.lanes is not None:
            assert inputs.positions is not None and inputs.segments is not None
            batch.target.positions, batch.target.segments = np.copy(inputs.positions), np.copy(inputs.segments)


@dataclass
class SequenceTarget(Target):
    """Tokens that are padded on the right, apart from the inputs, and are never truncated.

    If `planned`, the plan counts their length, as it should for a decoder. The field then lists them in `sequences`,
    leaves out in `apply_limits` those that are too long, and gives rows without an answer an empty one.
    """

    tokens: Tokens
    planned: bool = False

    def take(self, places: np.ndarray) -> Self:
        return replace(self, tokens=self.tokens.take(places))

    @property
    def own_sequences(self) -> list[Tokens]:
        return [self.tokens]

    @property
    def planned_lengths(self) -> list[np.ndarray]:
        return [self.tokens.lengths] if self.planned else []

    def pad(self, batch: Batch, sequences: Mapping[str, Ragged], layouts: list[Layout]) -> None:
        longest = int(self.tokens.lengths.max(initial=1))
        width = max(longest, layouts[-1].width) if self.planned else longest
        batch.target = self.tokens.pad(Layout(width, width, None, "right", "head", np.asarray))
