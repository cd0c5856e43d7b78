"""How a backbone becomes a model: embed each field, run it, pool it, join the other columns, and add a head."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded
from runner.data.fields.words import WORD_STARTS
from runner.errors import require
from runner.models.base import Model, ModelOutput, StepLosses, as_padded, as_told, unpadded
from runner.models.host import Counted, on_host
from runner.models.sizes import Sizes

_DEFAULT_POOLING = ("mean", "max")
_HEAD_HIDDEN_WITH_COLUMNS = 64  # a linear head could not let the columns interact


class NoBackbone(nn.Identity):
    """Leaves the embeddings to be pooled as they are."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width


class Assembler(Model):
    """Gives `sizes.num_outputs` numbers for each row, or for each step of the only input.

    `front` embeds every field. `backbone()` is called once a field, and gives a module that has a `width`. Both go
    from Padded to Padded.
    """

    def __init__(
        self,
        sizes: Sizes,
        front: nn.Module | None,
        backbone: Callable[[], Any],
        pooling: Sequence[str] | str | None,
        dropout: float,
        head_hidden: int | None,
    ) -> None:
        super().__init__()
        require(pooling is None or not sizes.per_step, "model.pooling cannot apply: this task scores every step.")
        require(pooling is None or pooling, f"model.pooling is empty. List some of {', '.join(_POOLS)}.")
        self.pooling = () if sizes.per_step else [pooling] if isinstance(pooling, str) else pooling or _DEFAULT_POOLING
        self.front: Any = front or nn.Identity()
        self.facts = getattr(front, "facts", {})
        self.backbones: Any = nn.ModuleList(backbone() for _ in sizes.encoding.sequences)
        category_sizes = sizes.of_fields["categorical_sizes"]
        category_widths = [min(16, size) for size in category_sizes]
        self.categories = nn.ModuleList(map(nn.Embedding, category_sizes, category_widths))
        for table in self.categories.parameters():
            nn.init.normal_(table, std=0.1)
        self._column_width = sum(category_widths) + sizes.of_fields["num_numeric"]
        self.dropout = nn.Dropout(dropout / 2)
        self.head = self._new_head(sizes, sum(map(self._feature_width, self.backbones)), head_hidden)

    def _new_head(self, sizes: Sizes, pooled_width: int, head_hidden: int | None) -> nn.Sequential:
        """Return layers from pooled features of this width, followed by the other columns, to logits."""
        width = pooled_width + self._column_width
        head_hidden = head_hidden or (_HEAD_HIDDEN_WITH_COLUMNS if self._column_width else None)
        hidden = [nn.Linear(width, head_hidden), nn.GELU()] if head_hidden else []
        output = nn.Linear(head_hidden or width, sizes.num_outputs)
        if (prior := sizes.prior_logits()) is not None:
            output.bias.data = prior
        return nn.Sequential(*hidden, output)

    def forward(self, batch: Batch) -> Tensor | ModelOutput:
        features = []
        for backbone, field in zip(self.backbones, batch.fields.values(), strict=True):
            embedded = self.front(as_told(field, batch.masked))
            hidden = backbone(embedded)
            if not self.pooling:
                logits: Tensor = self.head(self.dropout(hidden.values))
                return logits if hidden.side == embedded.side else as_padded(logits, embedded)
            features += self._features(embedded, hidden)
        return self.head(torch.cat(features + self._columns(batch), dim=-1))

    @property
    def prepares(self) -> bool:
        return self._ngrams is not None

    @property
    def _ngrams(self) -> Any:
        return getattr(getattr(self.front, "tokens", self.front), "ngrams", None)

    def prepare(self, field: Padded) -> Padded:
        return field if field.values.is_floating_point() else self._ngrams.find(field)

    def _features(self, embedded: Padded, hidden: Padded) -> list[Tensor]:
        """Return what the head reads of one field."""
        return self._pooled(hidden)

    def _feature_width(self, backbone: Any) -> int:
        return int(backbone.width) * max(len(self.pooling), 1)

    def _pooled(self, hidden: Padded) -> list[Tensor]:
        return [self.dropout(_POOLS[name](hidden)) for name in self.pooling]

    def _columns(self, batch: Batch) -> list[Tensor]:
        features = [table(batch.dense["categorical"][:, column]) for column, table in enumerate(self.categories)]
        if "numeric" in batch.dense:
            features.append(batch.dense["numeric"].to(next(self.head.parameters()).dtype))
        return features

    def next_logits(self, field: str, tokens: Tensor, memory: Any) -> tuple[Tensor, Any]:
        backbone = self.backbones[0]
        if hasattr(backbone, "advance"):
            newest = unpadded(field, tokens if memory is None else tokens[:, -1:]).fields[field]
            hidden, memory = backbone.advance(self.front(newest).values, memory)
        else:
            hidden = backbone(self.front(unpadded(field, tokens).fields[field])).values
        return self.head(hidden[:, -1]), memory

    def save_extras(self, folder: Path) -> None:
        for backbone in self.backbones[:1]:
            getattr(backbone, "save_extras", lambda folder: None)(folder)


class WithShortcut(Assembler):
    """The pooled embeddings go around the backbone too, so that the model holds a linear one over its n-grams."""

    def _features(self, embedded: Padded, hidden: Padded) -> list[Tensor]:
        return [*super()._features(embedded, hidden), self.dropout(_scaled_sum(embedded))]

    def _feature_width(self, backbone: Any) -> int:
        return super()._feature_width(backbone) + int(self.front.width)


class MaskFiller(Assembler):
    """Given a target, it runs its head only at the few steps that count, and gives their losses."""

    def forward(self, batch: Batch) -> Any:
        if not isinstance(target := batch.target, Padded):
            return super().forward(batch)
        (field,) = batch.fields.values()
        hidden = self.backbones[0](self.front(as_told(field, batch.masked))).values
        steps = Counted(target.mask)
        logits = self.head(self.dropout(steps.of(hidden))).float()
        return StepLosses(steps.spread(nn.functional.cross_entropy(logits, steps.of(target.values), reduction="none")))


class WordTagger(Assembler):
    """Runs the backbone over words, each of which is the sum of its tokens' vectors."""

    def forward(self, batch: Batch) -> Tensor:
        """Return [B, T, tags], in which every token has the logits of its word."""
        (field,) = batch.fields.values()
        tokens = self.front(as_told(field, batch.masked))
        starts = field.extras[WORD_STARTS] | (tokens.mask & ~field.mask)  # unmasked padding counts as words
        word_of_token = (starts.cumsum(1) - 1).clamp(min=0)[..., None]
        word_counts = starts.sum(1, keepdim=True)
        # A trace would keep the number of its example, so an export has a place for each token.
        height, width = starts.shape if torch.jit.is_tracing() else (len(starts), _most_words(field, batch.masked))

        def sum_by_word(values: Tensor) -> Tensor:
            sums = values.new_zeros(height, width, values.shape[2])
            return sums.scatter_add(1, word_of_token.expand_as(values), values)

        real = tokens.mask[..., None].to(tokens.values.dtype)
        # Over the root of their number, so that a word in many pieces is no louder than a whole one.
        vectors = sum_by_word(tokens.values * real) / sum_by_word(real).clamp(min=1).sqrt()
        words = Padded(vectors, torch.arange(width, device=starts.device) < word_counts)
        logits = self.head(self.dropout(self.backbones[0](words).values))
        return logits.gather(1, word_of_token.expand(-1, -1, logits.shape[2]))


def _most_words(field: Padded, masked: bool) -> int:
    starts = on_host(field.extras[WORD_STARTS])
    return max(int((starts if masked else starts | ~on_host(field.mask)).sum(1).max()), 1)


def _mean(hidden: Padded) -> Tensor:
    real = hidden.mask[..., None]
    return (hidden.values * real.to(hidden.values.dtype)).sum(1) / real.sum(1).clamp(min=1)


def _scaled_sum(hidden: Padded) -> Tensor:
    """Sum over the root of the length, like a TF-IDF vector: in a mean, a long text's words count for little."""
    return _mean(hidden) * hidden.mask.sum(1, keepdim=True).sqrt()


def _max(hidden: Padded) -> Tensor:
    real = hidden.mask[..., None]
    below_all = torch.where(real, 0, -torch.inf).to(hidden.values.dtype)  # adding is several times as fast as `where`
    return torch.where(real.any(1), (hidden.values + below_all).max(1).values, 0)


def _last(hidden: Padded) -> Tensor:
    rows = torch.arange(len(hidden.mask), device=hidden.mask.device)
    return torch.where(hidden.mask.any(1, keepdim=True), hidden.values[rows, hidden.mask.cumsum(1).argmax(1)], 0)


_POOLS = {"mean": _mean, "max": _max, "last": _last, "scaled_sum": _scaled_sum}  # each gives zeros for an empty text
