"""The layers that read n-grams. The n-grams are found on the host, so that a step never waits for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.batch import Padded
from runner.data.tokenizers.ngrams import bags
from runner.models.host import on_host, send
from runner.models.sizes import Sizes

# The optimizer passes over every row at each step, and each checkpoint holds it, so the tables are kept small.
_MOST_WEIGHTS = 1 << 20
_SPREAD = 0.01
_GAIN = 10.0  # a text's features have length 1, so their weights have to grow faster than those of other layers
_STEP = 0.32  # what the counts head's rate comes to, times the curvature of its loss


class NgramEmbedding(nn.Module):
    """Gives each step the sum of the vectors of the n-grams that start in its token, as in fastText.

    `scaled` divides each sum by the root of its number of n-grams, or long words would win every max pooling.
    """

    def __init__(self, sizes: Sizes, width: int, scaled: bool = False) -> None:
        super().__init__()
        finder = sizes.encoding.tokenizer.ngram_finder()
        assert finder is not None
        self.finder, self.scaled = finder, scaled
        if self.finder.vocabulary is None:  # shared rows, so there have to be more
            rows = min(8 * sizes.encoding.tokenizer.size, 4 * _MOST_WEIGHTS // width)
        else:
            rows = min(len(self.finder.vocabulary), _MOST_WEIGHTS // width)
        self.weight = nn.Parameter(torch.randn(max(rows, 1), width) * _SPREAD)

    @torch.compiler.disable
    def find(self, tokens: Padded, text_rows: int = 0) -> Padded:
        """Return the tokens with their n-grams, for this table and for a CountsHead of `text_rows`."""
        if tokens.derived:
            return tokens
        ids = np.where(on_host(tokens.mask).numpy(), on_host(tokens.values).numpy(), self.finder.pad_id)
        arrays: dict[str, np.ndarray] = {}
        for name, matrix in self.finder.matrices(ids, len(self.weight), text_rows).items():
            arrays |= bags(name, matrix)
            if torch.is_grad_enabled():  # not the layer's mode, which validation changes under a background thread
                arrays |= bags(f"{name}_transposed", matrix.tocsc())
        device = tokens.values.device
        return tokens.with_derived({name: send(torch.as_tensor(array), device) for name, array in arrays.items()})

    def forward(self, tokens: Padded) -> Tensor:
        found = self.find(tokens).derived
        sums = _product(found, "steps", self.weight)
        if self.scaled:
            sums = sums * found["steps_bounds"].diff().clamp(min=1).to(sums.dtype).rsqrt()[:, None]
        return sums.view(*tokens.values.shape, -1)


class CountsHead(nn.Module):
    """A linear model on the TF-IDF vectors of a row's texts.

    Adam moves a weight equally far however small its gradient is, so an n-gram seen once would count as much as a
    common one. A gradient that is shrunk to about Adam's epsilon gives steps in proportion to the error, as in SGD.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        tokenizer: Any = sizes.encoding.tokenizer
        vocabulary, self.fields = tokenizer.ngram_finder().vocabulary, len(sizes.encoding.sequences)
        affordable = _MOST_WEIGHTS / (sizes.num_outputs * self.fields)
        self._is_hashed = vocabulary is None
        rows = min(16 * tokenizer.size, 2 * affordable) if self._is_hashed else min(len(vocabulary), affordable)
        self.weight = nn.Parameter(torch.zeros(self.fields * max(int(rows), 1), sizes.num_outputs))
        self.bias = nn.Parameter(sizes.prior_logits())
        # The rarer the labels, the flatter the loss, and the longer the steps that it takes.
        rates = sizes.prior_logits().sigmoid()
        self._curvature = float((rates * (1 - rates)).mean())
        self._labels = sizes.encoding.target.labels_averaged  # their mean has shrunk each one's gradient already
        self.suit_optimizer({})

    @property
    def rows(self) -> int:
        return len(self.weight) // self.fields

    def suit_optimizer(self, settings: dict[str, Any]) -> None:
        """Shrink the gradient only for an optimizer that divides by its size, as one with an epsilon does."""
        if self._is_hashed:
            self.gradient_scale = 1e-5 * self._labels
        elif isinstance(epsilon := settings.get("eps"), float) and epsilon and settings.get("lr"):
            self.gradient_scale = min(_STEP / self._curvature * self._labels * epsilon / settings["lr"], 1.0)
        else:
            self.gradient_scale = 1.0

    def forward(self, fields: list[Padded]) -> Tensor:
        tables = self.weight.chunk(self.fields) if self.fields > 1 else [self.weight]
        parts = [_product(tokens.derived, "texts", table) for tokens, table in zip(fields, tables, strict=True)]
        logits = _GAIN * torch.stack(parts).sum(0)
        return self.bias + logits.detach() + self.gradient_scale * (logits - logits.detach())


def _product(found: dict[str, Tensor], name: str, table: Tensor) -> Tensor:
    """Multiply the sparse matrix of this name by a table."""
    forwards, backwards = (
        [found.get(f"{matrix}_{part}") for part in ("rows", "bounds", "weights")]
        for matrix in (name, f"{name}_transposed")
    )
    if backwards[0] is None:
        return _sum_bags(table, *forwards)
    product: Tensor = _SparseProduct.apply(table, *forwards, *backwards)
    return product


def _sum_bags(table: Tensor, rows: Any, bounds: Any, weights: Any) -> Tensor:
    weights = weights.to(table.dtype)
    return functional.embedding_bag(
        rows, table, bounds, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _SparseProduct(torch.autograd.Function):
    """The gradient is a product with the transposed matrix. torch's own would sort the rows, and wait for a GPU."""

    @staticmethod
    def forward(context: Any, table: Tensor, *matrices: Tensor) -> Tensor:
        context.save_for_backward(*matrices[3:])
        return _sum_bags(table.detach(), *matrices[:3])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_bags(gradient.contiguous(), *context.saved_tensors), *[None] * 6
