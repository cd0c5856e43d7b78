"""The built-in encoder-decoder: any backbone reads the text or the clip, and a decoder writes the answer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded, tensor_like
from runner.models.base import Model, as_told, on_the_right
from runner.models.search import Search, State, search
from runner.models.sizes import Sizes


def decoder_inputs(start_ids: list[int], target: Any) -> Tensor:
    """Return what the decoder reads in training: the start tokens, and then the answer without its last step."""
    start = tensor_like(target.values, start_ids).expand(len(target.values), -1)
    return torch.cat([start, target.values[:, :-1]], dim=1)


class EncoderDecoder(Model):
    def __init__(self, sizes: Sizes, width: int, encoder: Any, decoder: Any, dropout: float) -> None:
        super().__init__()
        tokenizer = sizes.encoding.tokenizer
        self.start_ids, self.features = sizes.of_fields["decoder"].start_ids, sizes.features
        self.front = (
            nn.Conv1d(self.features.width, width, *self.features.convolutions[0])
            if self.features
            else nn.Embedding(tokenizer.size, width)
        )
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
        embedded = self._subsample(field) if self.features else replace(field, values=self.front(field.values))
        state: State = self.decoder.start(self.encoder(replace(embedded, values=self.dropout(embedded.values))))
        return state

    def _subsample(self, frames: Padded) -> Padded:
        values = self.front((frames.values * frames.mask[..., None]).mT).mT
        lengths = self.features.output_lengths(frames.mask.sum(1, keepdim=True))
        return Padded(nn.functional.gelu(values), torch.arange(values.shape[1], device=values.device) < lengths)

    def _advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, state = self.decoder(self.dropout(self.embedding(tokens)), state)
        return self.head(self.dropout(hidden)), state
