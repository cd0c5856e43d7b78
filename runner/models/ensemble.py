"""A classifier of three members: a head on the backbone, one on n-gram embeddings, and one on n-gram counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded
from runner.models.assembler import Assembler
from runner.models.base import ModelOutput, as_told
from runner.models.embedding import TokenEmbedding
from runner.models.ngrams import CountsHead
from runner.models.sizes import Sizes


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

    def prepare(self, field: Padded) -> Padded:
        found: Padded = self.front.ngrams.find(field, self.on_counts["head"].rows)
        return found

    def suit_optimizer(self, settings: dict[str, Any]) -> None:
        self.get_submodule("on_counts.head").suit_optimizer(settings)  # type: ignore[operator]

    def take_table_sizes(self, weights: Mapping[str, Tensor]) -> None:
        """The linear head has fewer rows the more labels there are, and under init_from keeps those that it had."""
        head: Any = self.get_submodule("on_counts.head")
        earlier = weights.get("on_counts.head.weight")
        same_columns = len({name.split(".")[1] for name in weights if name.startswith("backbones.")}) == head.fields
        if earlier is not None and same_columns:
            head.weight = nn.Parameter(earlier.new_zeros(len(earlier), len(head.bias)), head.weight.requires_grad)

    def label_weights(self) -> dict[str, int]:
        last = len(self.head) - 1
        linear = [f"{head}.{last}.{name}" for head in ("head", "on_embeddings.head") for name in ("weight", "bias")]
        return dict.fromkeys(linear, 0) | {"on_counts.head.weight": 1, "on_counts.head.bias": 0}

    def forward(self, batch: Batch) -> Tensor | ModelOutput:
        deep, shallow, ngrams, columns = [], [], [], self._columns(batch)
        for backbone, field in zip(self.backbones, batch.fields.values(), strict=True):
            ngrams.append(as_told(self.prepare(field), batch.masked))
            embedded = self.front(ngrams[-1])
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
