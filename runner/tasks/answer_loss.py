"""The loss of a causal model, from its logits or from the losses that it worked out itself."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.models.base import StepLosses
from runner.tasks.base import Metrics, Scored, checked


def checked_output(output: Any, batch: Batch, vocabulary: int) -> Tensor | StepLosses:
    if isinstance(output, StepLosses):
        return output
    (field,) = batch.fields.values()
    if isinstance(output, Tensor) and output.dim() == 3:  # pretrained models often round their vocabulary up
        vocabulary = max(vocabulary, output.shape[-1])
    return checked(output, (*field.mask.shape, vocabulary), "rows, steps, vocabulary")


def answer_losses(output: Tensor | StepLosses, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each item's summed loss, and the number of tokens in that sum."""
    target = batch.target
    assert isinstance(target, Padded)
    if isinstance(output, StepLosses):
        losses = output.values[target.mask]
    else:
        losses = functional.cross_entropy(output[target.mask], target.values[target.mask], reduction="none")
    items = target.mask.nonzero()[:, 0] if target.segments is None else target.segments[target.mask]
    zeros = losses.new_zeros(len(batch.rows))
    return zeros.index_add(0, items, losses), zeros.index_add(0, items, torch.ones_like(losses))


def token_metrics(scored: Scored) -> Metrics:
    """Return the perplexity, and the number of tokens in the loss. Above a loss of 700, `exp` would overflow."""
    perplexity = math.exp(scored.loss) if scored.loss is not None and scored.loss < 700 else None
    return {"perplexity": perplexity, "tokens": int(scored.counts.sum())}
