"""The front ends of the built-in models, which turn token ids or audio frames into a vector for each step."""

from dataclasses import dataclass, replace
from os.path import expanduser

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.console import notice
from runner.data.batch import Padded
from runner.data.files import DataFile
from runner.data.files.formats.word_vectors import read_word_vectors
from runner.data.tokenizers.base import SPECIAL_TOKENS
from runner.errors import require
from runner.models.base import on_the_right
from runner.models.sizes import Sizes

_SHORTEST, _LONGEST = 2, 5  # characters
_SPACE = ord(" ")
_MULTIPLIER, _PRIME = 1_000_003, 2**31 - 1  # of the hash; stored weights depend on them
# The optimizer passes over every row at each step, so a small vocabulary gets a small table.
_ROWS_A_TOKEN, _MOST_WEIGHTS = 8, 1 << 22
_NGRAM_SPREAD = 0.01
# Rare tokens are hardly trained, so torch's unit variance would leave them as loud noise.
_TOKEN_SPREAD = 0.05


@dataclass
class Ngrams:
    hashes: Tensor  # of all n-grams in a batch, in the order of the texts
    counts: Tensor  # [B, T + 1]: how many of them start in each token


class NgramEmbedding(nn.Module):
    """Gives each step the sum of the hashed character n-grams that start in its token, as in fastText.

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
            torch.randn(min(_ROWS_A_TOKEN * len(spellings), _MOST_WEIGHTS // width), width) * _NGRAM_SPREAD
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


def reads_ngrams(sizes: Sizes, vectors: str | None) -> bool:
    """Tell whether a built-in model reads character n-grams, for which the tokens have to spell their text.

    N-grams look ahead into the next tokens, so a language model goes without. They would also drown word vectors.
    """
    return not (sizes.causal or vectors) and bool(sizes.encoding.tokenizer.spellings())


class TokenEmbedding(nn.Module):
    """Vectors that are learned from nothing, or started from a GloVe or fastText file.

    The pad token has one like any other, which is what a model without a mask sees. Where the model `reads_ngrams`,
    the vectors of the text's character n-grams are added.
    """

    def __init__(
        self, sizes: Sizes, width: int, dropout: float, vectors: str | None, freeze: bool, scaled_ngrams: bool = False
    ) -> None:
        super().__init__()
        require(vectors or not freeze, "model.freeze_vectors needs model.vectors.")
        self.table = nn.Embedding(sizes.encoding.tokenizer.size, width)
        nn.init.normal_(self.table.weight, std=1.0 if sizes.causal else _TOKEN_SPREAD)
        self.width, self.dropout, self.spatial = width, dropout, not sizes.per_step
        self.facts = {}
        if vectors and sizes.saved is None:
            words = sizes.encoding.tokenizer.words()
            require(words, "model.vectors needs a tokenizer of whole words: tokenizer=word or tokenizer=spacy.")
            found = _copy_vectors(DataFile(expanduser(vectors)), words or [], self.table.weight.data)
            wanted = len(self.table.weight) - len(SPECIAL_TOKENS)
            require(found, f"model.vectors: {vectors} has none of the vocabulary's words. Check tokenizer.lowercase.")
            notice(f"Word vectors cover {found:,} of the vocabulary's {wanted:,} words ({found / wanted:.1%}).")
            self.facts["vectors/coverage"] = found / wanted
        self.table.weight.requires_grad_(not freeze)
        tokenizer = sizes.encoding.tokenizer
        self.ngrams = None
        if reads_ngrams(sizes, vectors):
            self.ngrams = NgramEmbedding(tokenizer.spellings() or [], tokenizer.pad_id, width, scaled_ngrams)

    def forward(self, tokens: Padded, ngrams: Ngrams | None = None) -> Padded:
        """A caller that has found the tokens' n-grams already can pass them in."""
        vectors = self.table(tokens.values)
        if self.ngrams is not None:
            vectors = vectors + self.ngrams(ngrams or self.ngrams.find(tokens))
        if self.spatial and self.training:  # the same channels are dropped all along a row, whatever its width
            vectors = vectors * functional.dropout(torch.ones_like(vectors[:, :1]), self.dropout)
        else:
            vectors = functional.dropout(vectors, self.dropout, self.training)
        return replace(tokens, values=vectors)


class Subsampling(nn.Conv1d):
    """A strided convolution that joins audio frames into fewer steps. Its output is padded on the right."""

    def __init__(self, sizes: Sizes, width: int) -> None:
        ((kernel, stride, padding),) = sizes.features.convolutions
        super().__init__(sizes.features.width, width, kernel, stride, padding)
        self.features = sizes.features

    def forward(self, frames: Padded) -> Padded:  # type: ignore[override]
        frames = on_the_right(frames)
        # Zeroed, the padding is what the convolution itself adds at a clip's end.
        values = super().forward((frames.values * frames.mask[..., None]).mT).mT
        lengths = self.features.output_lengths(frames.mask.sum(1, keepdim=True))
        return Padded(values, torch.arange(values.shape[1], device=values.device) < lengths)


class FrameEmbedding(nn.Module):
    """Vectors for audio frames. The text columns that stand beside the audio go through `tokens`."""

    def __init__(self, sizes: Sizes, width: int, dropout: float, tokens: TokenEmbedding | None) -> None:
        super().__init__()
        self.subsample, self.normalize = Subsampling(sizes, width), normalize_frames(width, dropout)
        self.tokens, self.facts = tokens, tokens.facts if tokens else {}

    def forward(self, sequence: Padded) -> Padded:
        if self.tokens is not None and not sequence.values.is_floating_point():
            embedded: Padded = self.tokens(sequence)
            return embedded
        steps = self.subsample(sequence)
        return Padded(self.normalize(steps.values), steps.mask)


def normalize_frames(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.GELU(), nn.LayerNorm(width), nn.Dropout(dropout))


def _copy_vectors(file: DataFile, words: list[str], weight: Tensor) -> int:
    """Copy the file's vectors into the rows of their words, and say how many it had."""
    require(file.remote or file.path.is_file(), f"model.vectors: there is no file {file}.")
    vectors = read_word_vectors(file, set(words[len(SPECIAL_TOKENS) :]), weight.shape[1])
    places = [place for place in range(len(SPECIAL_TOKENS), len(words)) if words[place] in vectors]
    for place in places:
        weight[place] = torch.tensor(vectors[words[place]])
    return len(places)
