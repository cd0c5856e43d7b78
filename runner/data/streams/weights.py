"""Mixture weights that are worked out for each epoch: `function(weights, **settings) -> {source: weight}`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from runner.data.feedback import Feedback, hint_for
from runner.data.streams.mixture import check_weights
from runner.errors import Between, UsageError, nearest, require


@dataclass(frozen=True)
class SourceWeights:
    """The function that refresh.source_weights names."""

    function: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    asks: tuple[str, ...] = ()  # the feedback that it is handed

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    def __call__(
        self, configured: Mapping[str, float], feedback: Feedback, sizes: Mapping[str, int]
    ) -> dict[str, float]:
        """Return every source's weight. `sizes` counts each source's rows, in the order of `feedback.losses`."""
        losses, start = {}, 0
        for source, size in sizes.items() if "loss" in self.asks else ():
            losses[source] = feedback.losses_of(np.arange(start, start + size))
            start += size
        try:
            result = self.function(dict(configured), **feedback.arguments(self.asks, losses), **self.settings)
        except Exception as error:
            error.add_note(f"refresh.source_weights failed for epoch {feedback.epoch}.{hint_for(self.asks)}")
            raise
        where = f"refresh.source_weights: {self.name}"
        require(
            isinstance(result, Mapping), f"{where} gave a {type(result).__name__}. Give a dict of weights by source."
        )
        for source in result:
            require(source in configured, f"{where} gave a weight to '{source}'. {nearest(source, list(configured))}")
        # The weights go into the checkpoint, which cannot hold numpy's numbers.
        changed = {source: value.item() if isinstance(value, np.generic) else value for source, value in result.items()}
        weights = {**configured, **changed}
        try:
            check_weights(weights)
        except UsageError:
            raise UsageError(
                f"{where} gave {weights} in epoch {feedback.epoch}. Give numbers of at least 0, and one above 0."
                f"{hint_for(self.asks)}"
            ) from None
        return weights


def follow_validation_loss(
    weights: dict[str, float],
    scores: Mapping[str, Any],
    power: Annotated[float, Between(-10, 10)] = 1.0,
    max_factor: Annotated[float, Between(1)] = 4.0,
) -> dict[str, float]:
    """Multiply each weight by (the source's validation loss / the loss on all sources) ** `power`.

    The factor stays between 1 / `max_factor` and `max_factor`. A source that has no validation loss keeps its weight.
    """
    followed = {}
    for source, weight in weights.items():
        own, overall = scores.get(f"val/loss/{source}"), scores.get("val/loss")
        factor = 1.0 if own is None or not overall else max(own / overall, 1e-12) ** power
        followed[source] = weight * min(max(factor, 1 / max_factor), max_factor)
    return followed
