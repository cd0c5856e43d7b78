"""The built-in encoder-decoder: any backbone reads the text or the clip, and a decoder writes the answer.

A decoder's `start` turns the encoder's output into a state, and `forward` goes on from a state by any number of steps.
Training takes all steps at once, and decoding takes one at a time through the same code.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batch import Batch, Padded, tensor_like
from runner.models.base import Model, as_told, on_the_right
from runner.models.embedding import Subsampling
from runner.models.search import Search, State, search
from runner.models.sizes import Sizes
from runner.models.transformer import feed_forward, rotate, rotation_at


def decoder_inputs(start_ids: list[int], target: Any) -> Tensor:
    """Return what the decoder reads in training: the start tokens, and then the answer without its last step."""
    start = tensor_like(target.values, start_ids).expand(len(target.values), -1)
    return torch.cat([start, target.values[:, :-1]], dim=1)


class EncoderDecoder(Model):
    def __init__(self, sizes: Sizes, width: int, encoder: Any, decoder: Any, dropout: float) -> None:
        super().__init__()
        tokenizer = sizes.encoding.tokenizer
        self.start_ids = sizes.of_fields["decoder"].start_ids
        self.front = Subsampling(sizes, width) if sizes.features else nn.Embedding(tokenizer.size, width)
        self.embedding = nn.Embedding(tokenizer.size, width)
        self.dropout = nn.Dropout(dropout)
        self.encoder, self.decoder = encoder, decoder
        self.head = nn.Linear(decoder.width, tokenizer.size)

    def forward(self, batch: Batch) -> Tensor:
        return self._advance(decoder_inputs(self.start_ids, batch.target), self._start(batch))[0]

    def generate(self, batch: Batch, settings: Search) -> list[list[int]]:
        def step(tokens: Tensor, state: State) -> tuple[Tensor, State]:
            logits, state = self._advance(tokens, state)
            return logits[:, -1], state

        start = batch.rows.new_tensor(self.start_ids).expand(len(batch.rows), -1)
        return search(step, start, self._start(batch), settings)

    def _start(self, batch: Batch) -> State:
        (field,) = batch.fields.values()
        field = on_the_right(as_told(field, batch.masked))
        if isinstance(self.front, Subsampling):
            field = self.front(field)
            embedded = functional.gelu(field.values)
        else:
            embedded = self.front(field.values)
        state: State = self.decoder.start(self.encoder(replace(field, values=self.dropout(embedded))))
        return state

    def _advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, state = self.decoder(self.dropout(self.embedding(tokens)), state)
        return self.head(self.dropout(hidden)), state


class RecurrentDecoder(nn.Module):
    """A GRU or an LSTM whose every output attends to the input, as in Luong, Pham and Manning (2015)."""

    def __init__(self, cell: str, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.width, self.layers, self.parts = width, layers, 2 if cell == "lstm" else 1
        layer = {"gru": nn.GRU, "lstm": nn.LSTM}[cell]
        self.recurrent = layer(inputs, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0)
        self.bridge = nn.Linear(width, self.parts * layers * width)
        self.keys = nn.Linear(width, width, bias=False)
        self.combine = nn.Linear(2 * width, width)

    def start(self, encoded: Padded) -> State:
        rows = torch.arange(len(encoded.mask), device=encoded.mask.device)
        first = encoded.values[rows, encoded.mask.int().argmax(1)]  # where the backward pass has read everything
        hidden = self.bridge(first).tanh().unflatten(1, (self.parts, self.layers, self.width))
        return [self.keys(encoded.values), encoded.values, encoded.mask[:, None], hidden]

    def forward(self, values: Tensor, state: State) -> tuple[Tensor, State]:
        keys, contents, visible, hidden = state
        before = hidden.permute(1, 2, 0, 3).to(values.dtype).contiguous()  # [parts, layers, B, width]
        outputs, after = self.recurrent(values, tuple(before) if self.parts == 2 else before[0])
        hidden = (torch.stack(after) if self.parts == 2 else after[None]).permute(2, 0, 1, 3)
        weights = (outputs @ keys.mT * self.width**-0.5).masked_fill(~visible, -torch.inf).softmax(-1)
        combined = self.combine(torch.cat([outputs, weights.to(contents.dtype) @ contents], dim=-1)).tanh()
        return combined, [keys, contents, visible, hidden]


class TransformerDecoder(nn.Module):
    """Pre-norm blocks with rotary positions. The state caches the keys and values of the input and of earlier steps."""

    def __init__(self, inputs: int, width: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.width, self.head_width = width, width // heads
        self.project = nn.Identity() if inputs == width else nn.Linear(inputs, width)
        self.blocks: Any = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def start(self, encoded: Padded) -> State:
        # Rotary positions tell steps apart only within one sequence, so the input's are added for the decoder to see.
        cos, sin = rotation_at((encoded.mask.cumsum(1) - 1).clamp(min=0), self.width)
        values = encoded.values + torch.cat([cos, sin], dim=-1)[:, 0]
        of_input = torch.stack([block.split(block.input_keys_values(values), 2) for block in self.blocks])
        of_input = of_input.movedim(2, 0)  # [B, layers, 2, heads, T, head_width]
        return [encoded.mask[:, None, None], of_input, of_input[..., :0, :]]

    def forward(self, values: Tensor, state: State) -> tuple[Tensor, State]:
        input_mask, of_input, past = state
        steps = torch.arange(past.shape[-2] + values.shape[1], device=values.device)
        new_steps = steps[past.shape[-2] :]
        rotation, visible = rotation_at(new_steps[None], self.head_width), steps <= new_steps[:, None]
        values = self.project(values) + torch.cat(rotation_at(new_steps[None], self.width), dim=-1)[:, 0]
        caches = []
        for block, own_input, own_past in zip(self.blocks, of_input.unbind(1), past.unbind(1), strict=True):
            values, cache = block(values, rotation, visible, own_past, own_input, input_mask)
            caches.append(cache)
        return self.norm(values), [input_mask, of_input, torch.stack(caches, dim=1)]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.input_queries = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.input_keys_values = nn.Linear(width, 2 * width)
        self.input_output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = feed_forward(width, dropout)

    def split(self, values: Tensor, parts: int) -> Tensor:
        """Turn [B, T, parts * width] into [parts, B, heads, T, head_width]."""
        return values.unflatten(-1, (parts, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(
        self,
        values: Tensor,
        rotation: tuple[Tensor, Tensor],
        visible: Tensor,
        past: Tensor,
        of_input: Tensor,
        input_mask: Tensor,
    ) -> tuple[Tensor, Tensor]:
        queries, keys, contents = self.split(self.queries_keys_values(values), 3)
        cache = torch.cat([past, torch.stack([rotate(keys, *rotation), contents], dim=1)], dim=-2)
        values = values + self.output(_attend(rotate(queries, *rotation), cache, visible))
        (queries,) = self.split(self.input_queries(values), 1)
        values = values + self.input_output(_attend(queries, of_input, input_mask))
        return values + self.feed_forward(values), cache


def _attend(queries: Tensor, keys_values: Tensor, visible: Tensor) -> Tensor:
    keys, contents = keys_values.unbind(1)
    return functional.scaled_dot_product_attention(queries, keys, contents, visible).transpose(1, 2).flatten(2)
