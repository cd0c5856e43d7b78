"""The front ends of the built-in models, which turn token ids or audio frames into a vector for each step."""

from dataclasses import replace
from os.path import expanduser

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
from runner.models.ngrams import NgramEmbedding
from runner.models.sizes import Sizes

# Rare tokens are hardly trained, so torch's unit variance would leave them as loud noise.
_TOKEN_SPREAD = 0.05


def reads_ngrams(sizes: Sizes, vectors: str | None) -> bool:
    """Tell whether a built-in model reads character n-grams, for which the tokens have to spell their text.

    N-grams look ahead into the next tokens, so next-token models and packed rows go without.
    They would also drown word vectors.
    """
    return not (sizes.causal or sizes.packed or vectors) and sizes.encoding.tokenizer.ngram_finder() is not None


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
        self.ngrams = NgramEmbedding(sizes, width, scaled_ngrams) if reads_ngrams(sizes, vectors) else None

    def forward(self, tokens: Padded) -> Padded:
        vectors = self.table(tokens.values)
        if self.ngrams is not None:
            vectors = vectors + self.ngrams(tokens)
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
