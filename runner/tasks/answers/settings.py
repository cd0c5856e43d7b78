"""The `generate` section of a config: how held-out inputs are decoded, how many, and what scores them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from runner.errors import Between, Count

# generate.rows=auto. Validation comes round again and again, and a pretrained model takes far longer for each input.
_AUTO_TEST_ROWS, _AUTO_VAL_ROWS, _AUTO_PRETRAINED_VAL_ROWS = 5000, 1000, 100

OwnMetric = Callable[[list[str], list[list[str]]], float]


@dataclass(kw_only=True)
class Generation:
    beams: Count = 1
    max_length: Count = 256
    rows: Annotated[int, Between(0)] | Literal["auto"] | None = "auto"
    metrics: dict[str, OwnMetric] = field(default_factory=dict, init=False)  # set by config/generation.py

    def most_rows(self, split: str, pretrained: bool) -> int | None:
        """Return how many distinct inputs of a held-out split are decoded at most. None is all of them."""
        if self.rows != "auto":
            return self.rows
        if split == "test":
            return _AUTO_TEST_ROWS
        return _AUTO_PRETRAINED_VAL_ROWS if pretrained else _AUTO_VAL_ROWS
