"""Sharing the work on a stream's windows among the ranks.

The first rank alone reads the rows, and sends them to the others. Each rank then transforms and tokenizes its part,
and all get every result. So each rank ends up with the very window that one process would have made.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.answers.rendered import Conversations
from runner.data.background import Workers
from runner.data.corpus import RowWindow, WindowRequest
from runner.data.encoding import Encoding
from runner.data.fields.pair import BothTexts
from runner.data.items import Items, Tokens
from runner.errors import RunError, UsageError

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank could not do its share of the work. That rank reports the cause."""


class Exchange(Protocol):
    """How the ranks reach each other. They all call `gather` equally often, and each from one thread at a time."""

    rank: int
    count: int

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. A rank with nothing to send gives None."""


@dataclass(frozen=True)
class _Failure:
    """Sent in place of a result, so that no rank is left waiting for one."""

    error: Exception


class SharedWork(Workers):
    """Stands in for one rank's `workers`, and also reads and encodes. An error on any rank is raised on all."""

    def __init__(self, exchange: Exchange, workers: Workers, encoding: Encoding) -> None:
        super().__init__(0)
        self._exchange, self._workers, self._encoding = exchange, workers, encoding
        self._all_know_of_failure = False

    def read(self, window: Callable[[WindowRequest], RowWindow], request: WindowRequest) -> RowWindow:
        """Return `window(request)`, which only the first rank calls. The others count tokens for it meanwhile."""

        def count_together(rows: pa.Table) -> np.ndarray:
            self._on_each_rank(lambda: rows)
            return self._count_tokens(rows)

        if self._exchange.rank == 0:
            return self._on_each_rank(lambda: window(replace(request, count_tokens=count_together)))[0]
        while True:
            sent: Any = self._on_each_rank(lambda: None)[0]
            if isinstance(sent, RowWindow):
                return sent
            self._count_tokens(sent)

    def map(self, function: Callable[..., T], jobs: Iterable[tuple]) -> list[T]:
        """Deal the jobs out in turn, and return all the results in the jobs' order."""
        own_jobs = itertools.islice(jobs, self._exchange.rank, None, self._exchange.count)
        results = [own or [] for own in self._on_each_rank(lambda: self._workers.map(function, own_jobs) or None)]
        return [own[turn] for turn in range(len(results[0])) for own in results if turn < len(own)]

    def encode(self, rows: pa.Table) -> Items:
        """Return what `Encoding.encode` would. A field whose slow part cannot be joined does all of it on each rank."""

        def precompute_own_rows() -> list[Any]:
            parts = self._encoding.precompute(self._own_rows(rows), None)
            return [part if type(part) in _JOINS else None for part in parts]

        by_field = zip(*self._on_each_rank(precompute_own_rows), strict=True)
        precomputed = [
            field.precompute(rows, None) if None in map(_JOINS.get, map(type, parts)) else _JOINS[type(parts[0])](parts)
            for field, parts in zip(self._encoding.fields, by_field, strict=True)
        ]
        return self._encoding.encode_part(rows, precomputed, np.arange(len(rows)))

    def _count_tokens(self, rows: pa.Table) -> np.ndarray:
        counts = self._on_each_rank(lambda: self._encoding.encode(self._own_rows(rows)).lengths.sum(axis=1))
        return np.concatenate(counts)

    def _own_rows(self, rows: pa.Table) -> pa.Table:
        """Return this rank's stretch of the rows, which may be empty. The stretches hold about equally much text."""
        sizes = np.ones(len(rows), np.int64)
        for name in self._encoding.columns.used:
            if pa.types.is_large_string(rows[name].type):
                sizes += pc.binary_length(rows[name]).fill_null(0).to_numpy()
        owners = (np.cumsum(sizes) - sizes) * self._exchange.count // max(sizes.sum(), 1)
        start, end = np.searchsorted(owners, [self._exchange.rank, self._exchange.rank + 1])
        return rows.slice(start, end - start)

    def _on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Do this rank's work, and return the results of all ranks."""
        try:
            result = work()
        except Exception as error:
            if not self._all_know_of_failure:  # they do if it came from a count of tokens inside `work`
                self._all_know_of_failure = True
                self._exchange.gather(_Failure(self._as_told_to_others(error)))
            raise
        results = self._exchange.gather(result)
        for other in results:
            if isinstance(other, _Failure):
                self._all_know_of_failure = True
                raise other.error
        return results

    def _as_told_to_others(self, error: Exception) -> Exception:
        """Keep only the message, since an error of the user's code may hold things that cannot be pickled."""
        if isinstance(error, UsageError):
            return UsageError(str(error))
        if isinstance(error, RunError):
            return RunError(str(error))
        return RankFailed(f"Rank {self._exchange.rank} failed with {type(error).__name__}: {error}")


def _join_tokens(parts: Any) -> Tokens:
    sizes = np.array([len(part.values) for part in parts])
    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        starts=np.concatenate([part.starts + at for part, at in zip(parts, np.cumsum(sizes) - sizes, strict=True)]),
        lengths=np.concatenate([part.lengths for part in parts]),
        extras={name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras},
    )


def _join_conversations(parts: Any) -> Tokens:
    joined: Any = _join_tokens(parts)
    return replace(joined, trained=np.concatenate([part.trained for part in parts]))


def _join_pairs(parts: Any) -> BothTexts:
    return BothTexts(_join_tokens([part.first for part in parts]), _join_tokens([part.second for part in parts]))


# By exact type, since a subclass may hold more for each row.
_JOINS: dict[type, Callable[[Any], Any]] = {
    Tokens: _join_tokens,
    Conversations: _join_conversations,
    BothTexts: _join_pairs,
}
