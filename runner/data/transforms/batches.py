"""Transforms of padded batches, `function(batch, rng, **settings) -> batch`. They run on the model's device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from runner.data.batch import Batch, tensor_like
from runner.data.feedback import Feedback
from runner.data.tokenizers.base import Tokenizer
from runner.data.transforms.apply import Transform
from runner.errors import Between, require


@dataclass(frozen=True)
class BatchTransform:
    rotation: Sequence[Transform]  # batch n of an epoch gets number n modulo their count
    probability: float = 1.0

    def __call__(
        self, batch: Batch, number: int, rng: np.random.Generator, feedback: Feedback, **offered: Any
    ) -> Batch:
        if rng.random() >= self.probability:
            return batch
        transform = self.rotation[number % len(self.rotation)]
        result = transform.bound(**offered)(batch, rng, **feedback.arguments(transform.asks))
        require(isinstance(result, Batch), f"The batch transform {transform.name} must return the batch.")
        return result

    def check(self, batch: Batch, rng: np.random.Generator, **offered: Any) -> None:
        """Run each function once, so that one that cannot work fails before training."""
        for number in range(len(self.rotation)):
            replace(self, probability=1.0)(batch, number, rng, Feedback(), **offered)


def _hide(batch: Batch, tokenizer: Tokenizer, choose: Any) -> Batch:
    hidden_id = tokenizer.pad_id if tokenizer.unknown_id is None else tokenizer.unknown_id
    fields = {}
    for name, field in batch.fields.items():
        require(not field.values.is_floating_point(), f"Masking tokens cannot apply to the frames of '{name}'.")
        fields[name] = replace(field, values=field.values.masked_fill(choose(field.mask) & field.mask, hidden_id))
    return replace(batch, fields=fields)


def mask_tokens(
    batch: Batch, rng: np.random.Generator, tokenizer: Tokenizer, p: Annotated[float, Between(0, 1)] = 0.1
) -> Batch:
    """Replace each real input token by the unknown token with probability `p`."""
    return _hide(batch, tokenizer, lambda mask: tensor_like(mask, rng.random(mask.shape) < p))


def mask_span(
    batch: Batch, rng: np.random.Generator, tokenizer: Tokenizer, share: Annotated[float, Between(0, 1)] = 0.15
) -> Batch:
    """Replace one run of each row, `share` of its real tokens long, by the unknown token."""

    def choose(mask: Any) -> Any:
        steps, lengths = mask.cumsum(1) - 1, mask.sum(1, keepdim=True)
        span = (lengths * share).long()
        start = ((lengths - span + 1) * tensor_like(span.float(), rng.random((len(mask), 1)))).long()
        return (steps >= start) & (steps < start + span)

    return _hide(batch, tokenizer, choose)
