"""Token ids to vectors, learned from nothing or started from a GloVe or fastText file."""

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
from runner.models.ngrams import NgramEmbedding, Ngrams
from runner.models.sizes import Sizes

# Rare tokens are hardly trained, so torch's unit variance would leave them as loud noise.
_INITIAL_SPREAD = 0.05


class TokenEmbedding(nn.Module):
    """The pad token has a learned vector like any other, which is what a model without a mask sees.

    Where the tokens spell their text, the vectors of its character n-grams are added. Those look ahead into the next
    tokens, so a language model goes without, and they would drown pretrained word vectors.
    """

    def __init__(
        self, sizes: Sizes, width: int, dropout: float, vectors: str | None, freeze: bool, scaled_ngrams: bool = False
    ) -> None:
        super().__init__()
        require(vectors or not freeze, "model.freeze_vectors needs model.vectors.")
        self.table = nn.Embedding(sizes.encoding.tokenizer.size, width)
        nn.init.normal_(self.table.weight, std=1.0 if sizes.causal else _INITIAL_SPREAD)
        self.dropout, self.spatial = dropout, not sizes.per_step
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
        spellings = None if sizes.causal or vectors else tokenizer.spellings()
        self.ngrams = NgramEmbedding(spellings, tokenizer.pad_id, width, scaled_ngrams) if spellings else None
        self.pooled_width = width if spellings else 0  # not 0: the head should see these vectors beside the backbone's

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


def _copy_vectors(file: DataFile, words: list[str], weight: Tensor) -> int:
    """Copy the file's vectors into the rows of their words, and say how many it had."""
    require(file.remote or file.path.is_file(), f"model.vectors: there is no file {file}.")
    vectors = read_word_vectors(file, set(words[len(SPECIAL_TOKENS) :]), weight.shape[1])
    places = [place for place in range(len(SPECIAL_TOKENS), len(words)) if words[place] in vectors]
    for place in places:
        weight[place] = torch.tensor(vectors[words[place]])
    return len(places)
