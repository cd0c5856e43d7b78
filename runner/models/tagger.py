"""A built-in backbone as a tagger. It runs over words, each of which is the sum of its tokens' vectors."""

import torch
from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.models.assembler import Assembler
from runner.models.base import as_told
from runner.tasks.tagging.target import WORD_STARTS


class WordTagger(Assembler):
    def forward(self, batch: Batch) -> Tensor:
        """Return [B, T, tags], in which every token has the logits of its word."""
        (field,) = batch.fields.values()
        tokens = self.front(as_told(field, batch.masked))
        starts = field.extras[WORD_STARTS] | (tokens.mask & ~field.mask)  # unmasked padding counts as words
        word_of_token = (starts.cumsum(1) - 1).clamp(min=0)[..., None]
        word_counts = starts.sum(1, keepdim=True)
        height, width = len(starts), max(int(word_counts.max()), 1)

        def sum_by_word(values: Tensor) -> Tensor:
            sums = values.new_zeros(height, width, values.shape[2])
            return sums.scatter_add(1, word_of_token.expand_as(values), values)

        real = tokens.mask[..., None].to(tokens.values.dtype)
        # Over the root of their number, so that a word in many pieces is no louder than a whole one.
        vectors = sum_by_word(tokens.values * real) / sum_by_word(real).clamp(min=1).sqrt()
        words = Padded(vectors, torch.arange(width, device=starts.device) < word_counts)
        logits = self.head(self.dropout(self.backbones[0](words).values))
        return logits.gather(1, word_of_token.expand(-1, -1, logits.shape[2]))
