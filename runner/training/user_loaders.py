"""An epoch's batches as dicts of tensors, for a training loop that knows nothing of steps, weights or positions."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import numpy as np

from runner.console import notice
from runner.data.background import Prefetcher, Workers
from runner.data.batch import Batch
from runner.data.epoch import Position, Slot, Window, steps_from
from runner.data.held_out import HeldOut
from runner.data.padding import BatchPlan
from runner.data.padding.collate import collate
from runner.data.padding.steps import evened, without_fillers
from runner.training.experiment import Prepared

Tensors = dict[str, Any]

# A `transformers` model takes these keys without complaint, and does nothing with them.
_FOR_THE_USERS_LOSS = {
    "label_mask": "it is false where a target cell is empty, and `labels` holds a filler. Leave those cells out",
    "row_weights": "it holds data.row_weight. Multiply each row's loss by it",
}


class Loader:
    """Starts from its first batch each time that it is iterated, which Lightning does more than once an epoch."""

    def __init__(self, batches: Callable[[], Iterator[Tensors]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Tensors]:
        return self._batches()


class SizedLoader(Loader):
    def __init__(self, batches: Callable[[], Iterator[Tensors]], length: int) -> None:
        super().__init__(batches)
        self._length = length

    def __len__(self) -> int:
        return self._length


class PlainBatches:
    """Makes one rank's batches of any epoch or held-out split. Every rank gets as many, and no item comes twice."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.pipeline = prepared, prepared.pipeline
        prepared.encoding.target = prepared.encoding.target.for_transformers()
        self.rank, self.ranks = 0, 1
        self.cursors: dict[int, Any] = {}  # where epochs start, so that a stream is not read again from its beginning
        self._windows: dict[tuple[int, int], Future[Window]] = {}  # the one in use and the next, by (epoch, index)
        self._untold = dict(_FOR_THE_USERS_LOSS)

    def share(self, rank: int, ranks: int) -> None:
        if ranks != self.ranks:
            self._keep_windows()
        self.rank, self.ranks, self.pipeline.batches_a_step = rank, ranks, ranks

    def close(self) -> None:
        """Stop the worker processes. They start again if more batches are asked for."""
        self._keep_windows()
        self.prepared.__exit__()
        self.prepared.workers = self.pipeline.workers = Workers(self.prepared.workers.count)

    def length(self, epoch: int) -> int | None:
        """Count an epoch's batches, unless that would mean reading a stream or transforming every row twice."""
        first = self._window(epoch, 0, self._start(epoch).cursor).result()
        if first.source.end < 1 and (self.prepared.corpus.streamed or first.stage.transforms):
            return None
        return sum(len(window.steps) for window in self._epoch_windows(epoch, False))

    def train(self, epoch: int, skip: int, more_epochs: bool) -> Iterator[Tensors]:
        """Yield the epoch's batches after the first `skip`. With `more_epochs`, the next one is begun meanwhile."""
        steps = steps_from(self._start(epoch), self._epoch_windows(epoch, more_epochs))
        padded = (self.pipeline.pad(Slot(step, self.rank)).tensors() for step in steps if step.epoch_step > skip)
        for batch in self._ahead(padded):
            yield self._named(self.pipeline.transform_batch(batch))

    def scored(self, held_out: HeldOut) -> SizedLoader:
        """Return the rows in batches of like length, which pad least."""
        return self._loader(held_out, without_fillers(evened(held_out.plans, self.ranks))[self.rank :: self.ranks])

    def in_order(self, held_out: HeldOut) -> SizedLoader:
        """Return the rows in their own order, so that predictions line up with them. Each rank gets one stretch."""
        padding = held_out.padding
        if padding.packs:
            return self.scored(held_out)
        own = np.array_split(np.arange(len(held_out.items)), self.ranks)[self.rank]
        return self._loader(held_out, padding.cut(own, padding.widths(padding.kept(held_out.items.lengths))))

    def val(self, epoch: int) -> HeldOut:
        self._wait()  # redrawing uses the tokenizer and the workers, as the window in the making does
        return self.prepared.val(epoch)

    def _loader(self, held_out: HeldOut, plans: list[BatchPlan]) -> SizedLoader:
        def batches() -> Iterator[Tensors]:
            padded = (collate(held_out.items, plan, held_out.padding).tensors() for plan in plans)
            yield from map(self._named, self._ahead(padded))

        return SizedLoader(batches, len(plans))

    def _named(self, batch: Batch) -> Tensors:
        fields = self.prepared.encoding.fields
        named = {name: tensor for field in fields for name, tensor in field.named_tensors(batch).items()}
        for name in sorted(self._untold.keys() & named.keys()):
            notice(f"Batches have the key {name}, which a model's built-in loss ignores: {self._untold.pop(name)}.")
        return named

    def _ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if not (depth := self.prepared.encoding.batches_ahead):
            yield from batches
            return
        ahead = Prefetcher(batches, depth)
        try:
            yield from ahead
        finally:
            ahead.close()
            ahead.wait(5)

    def _start(self, epoch: int) -> Position:
        if epoch not in self.cursors:
            self._wait()
            self.cursors[epoch] = self.pipeline.start_of(epoch).cursor
        return Position(epoch, cursor=self.cursors[epoch])

    def _epoch_windows(self, epoch: int, more_epochs: bool) -> Iterator[Window]:
        index, cursor, is_last = 0, self._start(epoch).cursor, False
        while not is_last:
            window = self._window(epoch, index, cursor).result()
            self._keep_windows((epoch, index), (epoch, index + 1), (epoch + 1, 0))
            index, cursor, is_last = index + 1, window.source.cursor_after, window.source.end == 1
            if is_last:
                self.cursors[epoch + 1] = cursor
            if more_epochs or not is_last:
                self._window(*((epoch + 1, 0) if is_last else (epoch, index)), cursor)
            yield window

    def _window(self, epoch: int, index: int, cursor: Any) -> Future[Window]:
        """Begin a window in a thread that ends with it. A source serves one thread at a time."""
        if (epoch, index) not in self._windows:
            self._wait()
            executor = ThreadPoolExecutor(1)
            self._windows[epoch, index] = executor.submit(self._make_window, epoch, index, cursor)
            executor.shutdown(wait=False)
        return self._windows[epoch, index]

    def _make_window(self, epoch: int, index: int, cursor: Any) -> Window:
        window = self.pipeline.window(epoch, index, cursor)
        plans = without_fillers([plan for step in window.steps for plan in step])
        return replace(window, steps=[plans[start : start + self.ranks] for start in range(0, len(plans), self.ranks)])

    def _wait(self) -> None:
        wait(self._windows.values())

    def _keep_windows(self, *keys: tuple[int, int]) -> None:
        wait([window for key, window in self._windows.items() if key not in keys])
        self._windows = {key: window for key, window in self._windows.items() if key in keys}
