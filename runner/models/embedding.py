"""Token ids to vectors, learned from nothing or started from a GloVe or fastText file."""

import gzip
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.console import notice
from runner.data.batch import Padded
from runner.data.encoders.tokenizer import SPECIAL_TOKENS
from runner.errors import UsageError, require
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
            found = _copy_vectors(Path(vectors).expanduser(), words or [], self.table.weight.data)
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


def _copy_vectors(path: Path, words: list[str], weight: Tensor) -> int:
    """Lines of a word and its numbers, perhaps after fastText's `count width` line. Gives how many were used."""
    require(path.is_file(), f"model.vectors: there is no file {path}.")
    missing = {word: place for place, word in enumerate(words) if place >= len(SPECIAL_TOKENS)}
    wanted, width, checked = len(missing), weight.shape[1], False
    with path.open("rb") as file:
        start = file.read(4)
    encoding = "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with (gzip.open if start[:2] == b"\x1f\x8b" else open)(path, "rt", encoding=encoding, errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            word, _, rest = line.strip("\r\n").replace("\t", " ").partition(" ")
            if not rest or (number == 1 and word.isdigit() and rest.strip().isdigit()):
                continue
            if not checked:
                found, checked = len(rest.split()), True
                require(
                    found == width, f"{path} has vectors of {found} numbers, not {width}. Set model.embedding={found}."
                )
            if word in missing and len(numbers := rest.split()) <= width:  # more: a GloVe "word" with spaces in it
                try:
                    weight[missing.pop(word)] = torch.tensor([float(each) for each in numbers]).view(width)
                except (ValueError, RuntimeError):
                    raise UsageError(
                        f"{path}, line {number}: expected a word and {width} numbers. Use the text format."
                    ) from None
    return wanted - len(missing)
