"""The targets of conf/model. They import torch only when called, so that a config is checked in a moment."""

from functools import partial
from typing import Annotated, Any, Literal

from runner.errors import Between, require
from runner.models.sizes import Sizes

Count = Annotated[int, Between(1)]
Rate = Annotated[float, Between(0, 0.99)]
Pooling = list[Literal["mean", "max", "last"]] | Literal["mean", "max", "last"] | None


def recurrent(
    sizes: Sizes,
    cell: Literal["gru", "lstm"] = "gru",
    embedding: Count = 128,
    hidden: Count = 64,
    layers: Count = 1,
    dropout: Rate = 0.3,
    bidirectional: bool | None = None,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    vectors: str | None = None,
    freeze_vectors: bool = False,
) -> Any:
    from runner.models.assembler import Assembler
    from runner.models.embedding import TokenEmbedding
    from runner.models.recurrent import Recurrent

    require(not (sizes.causal and bidirectional), "model.bidirectional=true would show a language model its targets.")
    require(
        not sizes.packed,
        f"The {cell} model cannot take packed rows: its state would run from one piece into the next. "
        "Use model=transformer, or padding=bucketed.",
    )
    both_ways = not sizes.causal if bidirectional is None else bidirectional
    backbone = partial(Recurrent, cell, embedding, hidden, layers, dropout, both_ways)
    front = TokenEmbedding(sizes, embedding, dropout, vectors, freeze_vectors)
    return Assembler(sizes, front, backbone, pooling, dropout, head_hidden)


def transformer(
    sizes: Sizes,
    embedding: Count | None = None,
    hidden: Count = 128,
    layers: Count = 2,
    heads: Count = 4,
    dropout: Rate = 0.1,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    vectors: str | None = None,
    freeze_vectors: bool = False,
) -> Any:
    from runner.models.assembler import Assembler
    from runner.models.embedding import TokenEmbedding
    from runner.models.transformer import Transformer

    require(hidden % (2 * heads) == 0, f"model.hidden={hidden} must be a multiple of twice model.heads={heads}.")
    backbone = partial(Transformer, embedding or hidden, hidden, layers, heads, dropout, sizes.causal)
    front = TokenEmbedding(sizes, embedding or hidden, dropout, vectors, freeze_vectors)
    return Assembler(sizes, front, backbone, pooling, dropout, head_hidden)


def pretrained(
    sizes: Sizes,
    name: str,
    revision: str | None = None,
    dropout: Rate | None = None,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
) -> Any:
    from runner.models.assembler import Assembler
    from runner.models.pretrained import CausalModel, Encoder

    if sizes.causal:
        require(
            pooling is None and head_hidden is None,
            "model.pooling and model.head_hidden cannot apply to a language model.",
        )
        return CausalModel(sizes, name, revision, dropout)
    encoder = Encoder(sizes, name, revision, dropout)
    return Assembler(sizes, None, lambda: encoder, pooling or "mean", 0.1 if dropout is None else dropout, head_hidden)
