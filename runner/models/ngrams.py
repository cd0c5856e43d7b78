"""Vectors for the character n-grams of a text, as in fastText, read off its token ids."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batch import Padded

_SHORTEST, _LONGEST = 2, 5  # characters
_SPACE = ord(" ")
_MULTIPLIER, _PRIME = 1_000_003, 2**31 - 1  # of the hash; stored weights depend on them
# The optimizer passes over every row at each step, so a small vocabulary gets a small table.
_ROWS_A_TOKEN, _MOST_WEIGHTS = 8, 1 << 22
_INITIAL_SPREAD = 0.01


@dataclass
class Ngrams:
    hashes: Tensor  # of all n-grams in a batch, in the order of the texts
    counts: Tensor  # [B, T + 1]: how many of them start in each token


class NgramEmbedding(nn.Module):
    """Gives each step the sum of the hashed n-grams that start in its token.

    An n-gram may run on into the next tokens, so a word has the same n-grams however it was cut. It has a space only
    at either end, so it never spans two words.
    """

    characters: Tensor
    lengths: Tensor
    starts: Tensor

    def __init__(self, spellings: list[str], pad_id: int, width: int, scaled: bool = False) -> None:
        """`spellings` has the text of each token id. That of `pad_id` is a space.

        `scaled` divides each sum by the root of its number of n-grams, or long words would win every max pooling.
        """
        super().__init__()
        self.pad_id, self.scaled = pad_id, scaled
        self.weight = nn.Parameter(
            torch.randn(min(_ROWS_A_TOKEN * len(spellings), _MOST_WEIGHTS // width), width) * _INITIAL_SPREAD
        )
        characters = np.frombuffer("".join(spellings).encode("utf-32-le"), np.int32).astype(np.int64)
        lengths = torch.tensor([len(spelling) for spelling in spellings])
        self.register_buffer("characters", torch.from_numpy(characters), persistent=False)
        self.register_buffer("lengths", lengths, persistent=False)
        self.register_buffer("starts", lengths.cumsum(0) - lengths, persistent=False)

    def forward(self, ngrams: Ngrams) -> Tensor:
        counts = ngrams.counts.flatten()
        rows = ngrams.hashes % len(self.weight)
        sums = functional.embedding_bag(rows, self.weight, counts.cumsum(0) - counts, mode="sum")
        if self.scaled:
            sums = sums * counts.clamp(min=1).to(sums.dtype).rsqrt()[:, None]
        return sums.view(*ngrams.counts.shape, -1)[:, :-1]

    def find(self, tokens: Padded) -> Ngrams:
        # A last column of padding ends each row's last word, and keeps it apart from the next row.
        padded = functional.pad(tokens.values.masked_fill(~tokens.mask, self.pad_id), (0, 1), value=self.pad_id)
        ids = padded.flatten()
        lengths = self.lengths[ids]
        ends = lengths.cumsum(0)
        shifts = (self.starts[ids] - ends + lengths).repeat_interleave(lengths)
        size = len(shifts)
        text = self.characters[shifts + torch.arange(size, device=ids.device)]
        text = functional.pad(text, (0, _LONGEST), value=_SPACE)
        hashes, in_one_word = text[:size], (text[:size] != _SPACE) | (text[1 : size + 1] != _SPACE)
        all_hashes, all_valid = [], []
        for length in range(2, _LONGEST + 1):
            last = text[length - 1 : length - 1 + size]
            hashes = (hashes * _MULTIPLIER + last) % _PRIME
            if length >= _SHORTEST:
                all_hashes.append(hashes)
                all_valid.append(in_one_word)
            in_one_word = in_one_word & (last != _SPACE)
        valid = torch.stack(all_valid, dim=1)
        counts = valid.sum(1).cumsum(0)[ends - 1].diff(prepend=ends.new_zeros(1))
        return Ngrams(torch.stack(all_hashes, dim=1)[valid], counts.view(padded.shape))
