"""A table's training rows as windows: one for a small table, seeded slices of a large one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.corpus import Corpus, RowWindow, WindowRequest, take_rising
from runner.data.seeds import Purpose, generator
from runner.errors import UsageError


@dataclass(kw_only=True)
class TableCorpus(Corpus):
    window_rows: int
    judge: Callable[[list[str]], dict[str, float | None]] | None = None

    def window(self, request: WindowRequest) -> RowWindow:
        epoch_rows = request.changes.get("epoch_rows") or self.epoch_rows
        count = -(-epoch_rows // self.window_rows)
        start, end = (epoch_rows * index // count for index in (request.index, request.index + 1))
        cursor = request.cursor
        if self.whole_epochs and not request.changes.get("epoch_rows"):
            order = generator(request.seed, Purpose.WINDOW_ORDER, request.epoch).permutation(count).tolist()
            part = order[request.index]
            places = self._shuffled(request.seed, request.draw)[part::count]
            identity: tuple[int, ...] = (part,)
            start = sum(len(range(earlier, epoch_rows, count)) for earlier in order[: request.index])
            end = start + len(places)
        else:
            passes, offsets = np.divmod(np.arange(end - start) + (cursor or 0), len(self.train))
            places = np.concatenate([self._shuffled(request.seed, n)[offsets[passes == n]] for n in np.unique(passes)])
            identity, cursor = (request.epoch, request.index), (cursor or 0) + end - start
        places = np.sort(places).astype(np.int64)
        whole = len(places) == len(self.train) and bool((np.diff(places) == 1).all())
        rows = self.train if whole else take_rising(self.train, places)
        return RowWindow(rows, start / epoch_rows, end / epoch_rows, identity, places, cursor)

    def _shuffled(self, seed: int, number: int) -> np.ndarray:
        """Return what `permutation` would, in at most half its memory."""
        order = np.arange(len(self.train), dtype=np.min_scalar_type(len(self.train)))
        generator(seed, Purpose.WINDOW_ROWS, number).shuffle(order)
        return order

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        rows = changes.get("epoch_rows")
        if rows is not None and (not isinstance(rows, int) or rows < 1):
            raise UsageError(f"A stage sets data.epoch_rows={rows}. Give a whole number of 1 or more.")
        super().check_changes({key: value for key, value in changes.items() if key != "epoch_rows"})

    def judge_samples(self, samples: list[str]) -> dict[str, float | None]:
        return self.judge(samples) if self.judge else {}
