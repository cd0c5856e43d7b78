"""A pretrained network that gives one vector for a text, pooled as its checkpoint says."""

from typing import Any

import torch
from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.errors import require
from runner.models.base import as_told, on_the_right
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.encoder import Encoder
from runner.models.sizes import Sizes

_THEIR_NAMES = {"last": "lasttoken", "scaled_sum": "mean_sqrt_len_tokens"}  # in sentence-transformers
_GROUP = 32  # texts; each group costs a whole gradient of the embedding


class SentenceEncoder(Encoder):
    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, pooling: list[Any] | str | None) -> None:
        recipe = sizes.of_fields["recipe"]
        require(
            pooling or not recipe["other_layers"],
            f"model.name: {checkpoint.name} has layers that runner cannot run: {', '.join(recipe['other_layers'])}. "
            "To train it without them, set model.pooling=mean.",
        )
        super().__init__(sizes, checkpoint)
        given = [pooling] if isinstance(pooling, str) else pooling or []
        self.pooling: list[str] = [_THEIR_NAMES.get(name, name) for name in given] or recipe["pooling"]

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        (field,) = batch.fields.values()
        skipped = field.extras.get("in_prompt", field.mask[:, :0]).sum(1, keepdim=True)
        texts = on_the_right(as_told(field, batch.masked))
        # Sharded ranks must run the network equally often, and a GPU would have to wait for the lengths.
        if not (self.quick_dropout and self.training and texts.mask.is_cpu) or torch.distributed.is_initialized():
            return self._pooled(texts, skipped)
        # Negatives have to be random, so a batch holds texts of all lengths. Groups of like length spare its padding.
        lengths, order = texts.mask.sum(1).sort(stable=True)
        vectors = []
        for rows, own in zip(order.split(_GROUP), lengths.split(_GROUP), strict=True):
            width = max(int(own[-1]), 1)
            vectors.append(self._pooled(Padded(texts.values[rows, :width], texts.mask[rows, :width]), skipped[rows]))
        return torch.cat(vectors)[order.argsort()]

    def _pooled(self, texts: Padded, skipped: Tensor) -> Tensor:
        hidden = super().forward(texts)
        steps = torch.arange(hidden.mask.shape[1], device=skipped.device)
        counted = hidden.mask & (steps >= skipped)
        return torch.cat([_pool(mode, hidden.values, counted, steps + 1) for mode in self.pooling], dim=1)


def _pool(mode: str, hidden: Tensor, counted: Tensor, numbers: Tensor) -> Tensor:
    """Pool [B, T, width] over the steps that are `counted`, whose `numbers` start at 1."""
    if mode == "max":
        return torch.where(counted.any(1, keepdim=True), hidden.masked_fill(~counted[..., None], -torch.inf).amax(1), 0)
    if mode in ("cls", "lasttoken"):
        counted = counted & (counted.cumsum(1) == (1 if mode == "cls" else counted.sum(1, keepdim=True)))
    weights = (counted * numbers if mode == "weightedmean" else counted).to(hidden.dtype)[..., None]
    total = weights.sum(1).clamp(min=1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
