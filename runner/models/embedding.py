"""Token ids to vectors, learned from nothing or started from a GloVe or fastText file."""

from dataclasses import replace
from os.path import expanduser

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.console import notice
from runner.data.batch import Padded
from runner.data.encoders.tokenizer import SPECIAL_TOKENS
from runner.data.files import DataFile
from runner.data.files.word_vectors import read_word_vectors
from runner.errors import require
from runner.models.sizes import Sizes

# Rare tokens are hardly trained, so torch's unit variance would leave them as loud noise.
_INITIAL_SPREAD = 0.05


class TokenEmbedding(nn.Module):
    """The pad token has a learned vector like any other, which is what a model without a mask sees."""

    def __init__(self, sizes: Sizes, width: int, dropout: float, vectors: str | None, freeze: bool) -> None:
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

    def forward(self, tokens: Padded) -> Padded:
        vectors = self.table(tokens.values)
        if self.spatial and self.training:  # the same channels are dropped all along a row, whatever its width
            vectors = vectors * functional.dropout(torch.ones_like(vectors[:, :1]), self.dropout)
        else:
            vectors = functional.dropout(vectors, self.dropout, self.training)
        return replace(tokens, values=vectors)


def _copy_vectors(file: DataFile, words: list[str], weight: Tensor) -> int:
    """Copy the file's vectors into the rows of their words, and say how many it had."""
    require(file.remote or file.path.is_file(), f"model.vectors: there is no file {file}.")
    places = {word: place for place, word in enumerate(words) if place >= len(SPECIAL_TOKENS)}
    vectors = read_word_vectors(file, places, weight.shape[1])
    for word, vector in vectors.items():
        weight[places[word]] = torch.tensor(vector)
    return len(vectors)
