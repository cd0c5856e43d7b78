"""GRUs and LSTMs whose output at a real step does not depend on the padding, in either direction.

Each direction is a one-way pass over rows that start with their real steps. That is as exact as
pack_padded_sequence, which makes a step on a CPU about 1.6 times slower.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Padded
from runner.models.base import roll


def _select_steps(values: Tensor, places: Tensor) -> Tensor:
    """Index [B, T, ...] by `places` [T * B], in time-major memory, which spares torch's layers copies."""
    by_step = values.transpose(0, 1)
    return by_step.flatten(0, 1).index_select(0, places).view(by_step.shape).transpose(0, 1)


class _Mirror(torch.autograd.Function):
    """A mirroring is its own inverse, so its gradient is one more selection, and not a sum into zeros."""

    @staticmethod
    def forward(context: Any, values: Tensor, places: Tensor) -> Tensor:
        context.save_for_backward(places)
        return _select_steps(values, places)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _select_steps(gradient, *context.saved_tensors), None


class Recurrent(nn.Module):
    def __init__(self, cell: str, inputs: int, hidden: int, layers: int, dropout: float, bidirectional: bool) -> None:
        super().__init__()
        self.width = hidden * (1 + bidirectional)
        layer = {"gru": nn.GRU, "lstm": nn.LSTM}[cell]
        widths = [inputs] + [self.width] * (layers - 1)
        self.forwards = nn.ModuleList(layer(width, hidden, batch_first=True) for width in widths)
        self.backwards = nn.ModuleList(layer(width, hidden, batch_first=True) for width in widths if bidirectional)
        self.dropout = nn.Dropout(dropout)

    def forward(self, sequence: Padded) -> Padded:
        values, lengths = sequence.values, sequence.mask.sum(1, keepdim=True)
        height, width = values.shape[:2]
        if sequence.side == "left":
            values = roll(values, -lengths)
        mirrored = (lengths - 1 - torch.arange(width, device=values.device)) % width
        places = (mirrored.T * height + torch.arange(height, device=values.device)).flatten()
        for depth, layer in enumerate(self.forwards):
            values = self.dropout(values) if depth else values
            values = values.transpose(0, 1).contiguous().transpose(0, 1) if self.backwards else values
            outputs = layer(values)[0]
            if self.backwards:
                backwards = self.backwards[depth](_Mirror.apply(values, places))[0]
                outputs = torch.cat([outputs, _Mirror.apply(backwards, places)], dim=-1)
            values = outputs
        if sequence.side == "left":
            values = roll(values.contiguous(), lengths)
        return replace(sequence, values=values)

    def advance(self, values: Tensor, states: list[Any] | None) -> tuple[Tensor, list[Any]]:
        """Go on from `states` with more steps [B, T, inputs]."""
        following = []
        for layer, state in zip(self.forwards, states or [None] * len(self.forwards), strict=True):
            values, state = layer(values, state)
            following.append(state)
        return values, following
