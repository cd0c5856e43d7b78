"""Text embeddings. A query has to lie closer to its match than to other texts, by the cosine of their vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor, distributed
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.data.encoding import Encoding
from runner.errors import Between, Count, require
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import Scored, Task, checked

_CUT = 10  # of mrr and ndcg
_CELLS_AT_ONCE = 4_000_000  # queries times matches, in ranking


@dataclass
class Ranked(Scored):
    """Labelled rows. Their predictions are the queries' vectors."""

    keys: np.ndarray  # [rows, 2], of the query and the match
    matches: np.ndarray  # the vector of the row's match
    ranks: np.ndarray  # after `join`: the place of that match among all, from 1
    nearest: np.ndarray  # after `join`: a row whose match comes first

    def take(self, places: np.ndarray) -> "Ranked":
        return Ranked(*(column[places] for column in vars(self).values()))


class Embedding(Task):
    kind = "embedding"
    directions = dict.fromkeys(("recall_at_1", "recall_at_10", "mrr", "ndcg"), "max")
    monitor = "mrr"
    gives_vectors = True

    def __init__(
        self, encoding: Encoding, scale: Annotated[float, Between(0.001)] = 20.0, width: Count | None = None
    ) -> None:
        """Cosines are multiplied by `scale` for the softmax. `width` is that of a built-in model's vectors."""
        super().__init__(encoding)
        self.scale, self.output_shape, self._wanted_width = scale, (width or self.target.width,), width

    def shaped(self, logits: Any, batch: Batch) -> Tensor:
        """Return vectors of length 1: [items, width], or with a target [items, texts, width], the query's first."""
        texts = batch.target.mask.shape[1:] if isinstance(batch.target, Padded) else ()
        width = logits.shape[-1] if isinstance(logits, Tensor) and logits.dim() else self.num_outputs
        require(self._wanted_width in (None, width), f"data.task.width cannot apply: this model gives {width} numbers.")
        vectors = checked(logits, (len(batch.rows), *texts, width), "a vector for each text")
        return functional.normalize(vectors, dim=-1)

    def losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._in_batch(logits, batch, all_ranks=False)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.is_built_in("losses"):
            return self.losses(logits, batch)
        return self._in_batch(logits, batch, distributed.is_initialized())

    def _in_batch(self, vectors: Tensor, batch: Batch, all_ranks: bool) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy of each query's match among the distinct candidates that are wrong for it."""
        target = batch.target
        assert isinstance(target, Padded)
        candidates, keys = vectors[:, 1:].flatten(0, 1), target.values[:, 1:].flatten()
        counted = (target.mask[:, 1:] & (batch.weights[:, None] > 0)).flatten()
        if all_ranks:
            candidates, keys, counted = _of_all_ranks(candidates, keys, counted.long())
            counted = counted > 0
        counted = counted & ~((keys[:, None] == keys) & counted).tril(-1).any(1)
        no_negatives = torch.cat([target.values[:, :1], target.extras["right"]], dim=1)  # nor is the query itself
        is_negative = counted & (no_negatives[:, :, None] != keys).all(1)
        own = (vectors[:, 0] * vectors[:, 1]).sum(1, keepdim=True)
        scores = self.scale * torch.cat([own, (vectors[:, 0] @ candidates.T).masked_fill(~is_negative, -torch.inf)], 1)
        return -scores.log_softmax(1)[:, 0], own.new_ones(len(own))

    def divergence(self, first: Tensor, second: Tensor, batch: Batch) -> Tensor:
        return (first - second).square().sum(-1) / 2

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return (logits if batch.target is None else logits[:, 0]).cpu().numpy()

    def score(self, logits: Tensor, batch: Batch) -> Scored:
        scored = super().score(logits, batch)
        if not isinstance(batch.target, Padded):
            return scored
        keys, matches = (
            values[batch.weights > 0].cpu().numpy() for values in (batch.target.values[:, :2], logits[:, 1])
        )
        return Ranked(**vars(scored), keys=keys, matches=matches, ranks=scored.rows, nearest=scored.rows)

    def join(self, parts: Sequence[Scored]) -> Scored:
        """Rank each query against all distinct matches. Its loss is against those too, and so depends on no batch."""
        if not isinstance(parts[0], Ranked):
            return super().join(parts)
        rows = Ranked(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
        rows = rows.take(np.unique(rows.rows, return_index=True)[1])
        (_, query_rows, query), (_, match_rows, match) = (
            np.unique(keys, return_index=True, return_inverse=True) for keys in rows.keys.T
        )
        right, matches = csr_array((np.ones(len(query), bool), (query, match))), rows.matches[match_rows]
        rows.losses, size = rows.losses.astype(np.float64), max(1, _CELLS_AT_ONCE // len(matches))
        for block in np.split(np.arange(len(query)), range(size, len(query), size)):
            scores, own = rows.predictions[query_rows[query[block]]] @ matches.T, (np.arange(len(block)), match[block])
            its_score = scores[own][:, None]
            # Ties go by the texts' hashes, and NaN comes last, so that a broken model gains nothing.
            behind = (scores < its_score) | ((scores == its_score) & (np.arange(len(matches)) > own[1][:, None]))
            rows.ranks[block], rows.nearest[block] = len(matches) - behind.sum(1), match_rows[scores.argmax(1)]
            others = right[query[block]].toarray()
            others[own] = False
            logits = torch.from_numpy(np.where(others, -np.inf, self.scale * scores))
            rows.losses[block] = -logits.log_softmax(1).numpy()[own]
        return rows

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Each distinct query counts once, and so does each of its right matches."""
        assert isinstance(scored, Ranked)
        pairs = np.sort(np.unique(scored.keys, axis=0, return_index=True)[1])
        _, first, query = np.unique(scored.keys[pairs, 0], return_index=True, return_inverse=True)
        ranks, rights, best = scored.ranks[pairs], np.bincount(query), np.full(len(first), np.inf)
        np.minimum.at(best, query, ranks)
        ideal = np.cumsum(1 / np.log2(np.arange(2, _CUT + 2)))[np.minimum(rights, _CUT) - 1]
        values = {f"recall_at_{cut}": np.bincount(query, ranks <= cut) / rights for cut in (1, 10)}
        values["mrr"] = (best <= _CUT) / best
        values["ndcg"] = np.bincount(query, (ranks <= _CUT) / np.log2(ranks + 1)) / ideal
        order = np.argsort(first)
        return {name: RowMetric.mean(own[order]).at(pairs[first[order]]) for name, own in values.items()}

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        assert isinstance(scored, Ranked)
        matches = rows[self.target.columns[0]]
        return matches.to_pylist(), matches.take(scored.nearest).to_pylist()

    def as_scored(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        assert isinstance(scored, Ranked)
        lines = zip(scored.ranks.tolist(), self.row_answers(scored, rows)[1], strict=True)
        return ["rank", "nearest"], [list(line) for line in lines]


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Tensor:
        return _SumOverRanks.forward(context, *gradients)


def _of_all_ranks(*columns: Tensor) -> list[Tensor]:
    """Join the ranks' tensors, which may differ in length, with their gradients. Every rank has to call this."""
    rank, sizes = distributed.get_rank(), torch.zeros(distributed.get_world_size(), dtype=torch.int64)
    sizes[rank] = len(columns[0])
    distributed.all_reduce(sizes)
    around = int(sizes[:rank].sum()), int(sizes[rank + 1 :].sum())
    return [_SumOverRanks.apply(functional.pad(own, (0, 0) * (own.dim() - 1) + around)) for own in columns]
