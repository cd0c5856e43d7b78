"""GRUs and LSTMs whose output at a real step does not depend on the padding, in either direction.

Each direction is a one-way pass over rows that start with their real steps. That is as exact as
pack_padded_sequence, which makes a step on a CPU about 1.6 times slower.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Sequence
from runner.models.base import reorder, roll


class Recurrent(nn.Module):
    def __init__(self, cell: str, inputs: int, hidden: int, layers: int, dropout: float, bidirectional: bool) -> None:
        super().__init__()
        self.width = hidden * (1 + bidirectional)
        layer = {"gru": nn.GRU, "lstm": nn.LSTM}[cell]
        widths = [inputs] + [self.width] * (layers - 1)
        self.forwards = nn.ModuleList(layer(width, hidden, batch_first=True) for width in widths)
        self.backwards = nn.ModuleList(layer(width, hidden, batch_first=True) for width in widths if bidirectional)
        self.dropout = nn.Dropout(dropout)

    def forward(self, sequence: Sequence) -> Sequence:
        values, lengths = sequence.values, sequence.mask.sum(1, keepdim=True)
        width = values.shape[1]
        if sequence.side == "left":
            values = roll(values, -lengths)
        mirrored = (lengths - 1 - torch.arange(width, device=values.device)) % width  # its own inverse
        for depth, layer in enumerate(self.forwards):
            values = self.dropout(values) if depth else values
            outputs = layer(values)[0]
            if self.backwards:
                backwards = self.backwards[depth](reorder(values, mirrored))[0]
                outputs = torch.cat([outputs, reorder(backwards.contiguous(), mirrored)], dim=-1)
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
