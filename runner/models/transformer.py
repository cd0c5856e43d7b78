"""A pre-norm transformer with rotary positions, so it has no longest input."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batch import Padded
from runner.models.base import positions_of


class Transformer(nn.Module):
    def __init__(self, inputs: int, hidden: int, layers: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.width, self.head_width, self.causal = hidden, hidden // heads, causal
        self.project = nn.Identity() if inputs == hidden else nn.Linear(inputs, hidden)
        self.blocks = nn.ModuleList(_Block(hidden, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(hidden)

    def forward(self, sequence: Padded) -> Padded:
        values = self.project(sequence.values)
        rotation, visible = rotation_at(positions_of(sequence), self.head_width), self._visible(sequence)
        for block in self.blocks:
            values = block(values, rotation, visible)
        return replace(sequence, values=self.norm(values))

    def _visible(self, sequence: Padded) -> Tensor | None:
        """Return [B, 1, T, T], where steps see their own item and padding sees padding. None stands for causal."""
        if self.causal and sequence.segments is None and sequence.side == "right":
            return None
        items = sequence.mask if sequence.segments is None else sequence.segments
        visible = items[:, None, :, None] == items[:, None, None, :]
        return visible.tril() if self.causal else visible


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = feed_forward(width, dropout)

    def forward(self, values: Tensor, rotation: tuple[Tensor, Tensor], visible: Tensor | None) -> Tensor:
        queries, keys, contents = (
            self.queries_keys_values(values).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(
            rotate(queries, *rotation), rotate(keys, *rotation), contents, visible, is_causal=visible is None
        )
        values = values + self.output(attended.transpose(1, 2).flatten(2))
        return values + self.feed_forward(values)


def feed_forward(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
    )


def rotation_at(positions: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines, each [B, 1, T, width / 2], of the angles for positions [B, T]."""
    rates = 10_000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None, :, None] * rates
    return angles.cos(), angles.sin()


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = values.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(values.dtype)
