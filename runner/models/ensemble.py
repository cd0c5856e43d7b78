"""A classifier of three members: a head on the backbone, one on n-gram embeddings, and one on n-gram counts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batch import Batch
from runner.models.assembler import Assembler
from runner.models.base import ModelOutput, as_told
from runner.models.embedding import Ngrams, TokenEmbedding
from runner.models.sizes import Sizes

_ROWS_A_TOKEN, _MOST_WEIGHTS = 16, 1 << 21  # the optimizer passes over every row at each step
_GAIN = 10.0  # a text's features have length 1, so their weights have to grow faster than those of other layers
# Adam moves a weight equally far however small its gradient is, so an n-gram seen once would count as much as a common
# one. A gradient that is shrunk to about Adam's epsilon gives steps in proportion to the error, as in SGD.
_GRADIENT_SCALE = 1e-5


class CountsHead(nn.Module):
    """A linear model on the logarithms of n-gram counts, which are scaled to length 1 as in TF-IDF."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        outputs, fields = sizes.num_outputs, len(sizes.encoding.sequences)
        self.rows = max(min(_ROWS_A_TOKEN * sizes.encoding.tokenizer.size, _MOST_WEIGHTS // (outputs * fields)), 1)
        self.weight = nn.Parameter(torch.zeros(fields * self.rows, outputs))
        self.bias = nn.Parameter(sizes.prior_logits())
        # A loss that is a mean over the labels has shrunk each one's gradient already.
        self.gradient_scale = _GRADIENT_SCALE * sizes.encoding.target.labels_averaged

    def forward(self, fields: list[Ngrams]) -> Tensor:
        logits = _GAIN * torch.stack([self._of_field(place, ngrams) for place, ngrams in enumerate(fields)]).sum(0)
        return self.bias + logits.detach() + self.gradient_scale * (logits - logits.detach())

    def _of_field(self, place: int, ngrams: Ngrams) -> Tensor:
        totals = ngrams.counts.sum(1)
        texts = torch.arange(len(totals), device=totals.device)
        # One number for each pair of a text and a row. Sorted, they are in the order of the texts.
        pairs = (texts * self.rows).repeat_interleave(totals) + ngrams.hashes % self.rows
        pairs, counts = pairs.unique(return_counts=True)
        owners, values = pairs // self.rows, 1 + counts.to(self.weight.dtype).log()
        values = values * values.new_zeros(len(texts)).index_add_(0, owners, values**2).rsqrt()[owners]
        rows, starts = pairs % self.rows + place * self.rows, torch.searchsorted(owners, texts)
        return functional.embedding_bag(rows, self.weight, starts, mode="sum", per_sample_weights=values)


class NgramEnsemble(Assembler):
    """Each member is trained by a loss of its own, and the prediction is a weighted mean of their logits.

    Under one loss, whichever member first fits a small table would leave the others nothing to learn. The backbone's
    share is learned, so that it can take over where the order of the words matters. It cannot fall below a third, since
    the training loss would favour the linear head, which learns the rows by heart.
    """

    def __init__(
        self,
        sizes: Sizes,
        front: TokenEmbedding,
        backbone: Callable[[], Any],
        pooling: Sequence[str] | str | None,
        dropout: float,
        head_hidden: int | None,
    ) -> None:
        super().__init__(sizes, front, backbone, pooling, dropout, head_hidden)
        self.dropout = nn.Dropout(dropout)
        width = front.width * len(self.backbones) * len(self.pooling)
        # Named so that a pattern such as optim.groups.head means all the heads.
        self.on_embeddings = nn.ModuleDict({"head": self._new_head(sizes, width, head_hidden)})
        self.on_counts = nn.ModuleDict({"head": CountsHead(sizes)})
        self.balance = nn.Parameter(torch.zeros(1))

    def shares(self) -> Tensor:
        """Return the weights of the three members. They start at about 0.4, 0.2 and 0.4."""
        others = 2 / 3 * (2 - 3 * self.balance).sigmoid()
        return torch.cat([1 - others, others / 3, others * 2 / 3])

    def label_weights(self) -> dict[str, int]:
        last = len(self.head) - 1
        linear = [f"{head}.{last}.{name}" for head in ("head", "on_embeddings.head") for name in ("weight", "bias")]
        return dict.fromkeys(linear, 0) | {"on_counts.head.weight": 1, "on_counts.head.bias": 0}

    def forward(self, batch: Batch) -> Tensor | ModelOutput:
        deep, shallow, ngrams, columns = [], [], [], self._columns(batch)
        for backbone, field in zip(self.backbones, batch.fields.values(), strict=True):
            tokens = as_told(field, batch.masked)
            ngrams.append(self.front.ngrams.find(tokens))
            embedded = self.front(tokens, ngrams[-1])
            deep += self._pooled(backbone(embedded))
            shallow += self._pooled(embedded)
        members = (
            self.head(torch.cat(deep + columns, -1)),
            self.on_embeddings["head"](torch.cat(shallow + columns, -1)),
            self.on_counts["head"](ngrams),
        )
        stacked = torch.stack([member.float() for member in members], -1)
        if not self.training:
            return (stacked * self.shares()).sum(-1)
        return ModelOutput((stacked.detach() * self.shares()).sum(-1), members)  # the mean trains only its shares
