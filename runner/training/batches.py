"""The one way to go through batches: for a run and for `runner.datamodule`, in training and on held-out rows."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from runner.data.background import Prefetcher
from runner.data.batch import Batch, Padded
from runner.data.epoch import Position, Slot, Step, Window
from runner.data.held_out import HeldOut
from runner.data.padding import BatchPlan
from runner.data.padding.collate import collate
from runner.data.padding.steps import evened, without_fillers
from runner.training.experiment import Prepared
from runner.training.ranks.group import Ranks

# A thread that is still inside Arrow or torch at exit can abort the process, but a stuck read must not hold it up.
_CLOSING_S = 5
_PREPARED_AHEAD = 4  # batches


class Loader:
    """Starts from its first batch each time that it is iterated, which Lightning does more than once an epoch."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class SizedLoader(Loader):
    def __init__(self, batches: Callable[[], Iterator[Any]], length: int) -> None:
        super().__init__(batches)
        self._length = length

    def __len__(self) -> int:
        return self._length


def awaits_transforms(batch: Batch) -> bool:
    return batch.position is not None and bool(batch.position.step.window.stage.batch_transforms)


class Batches:
    """Makes one rank's batches. It holds the window that is in use, and builds the next one in the background.

    Every rank gets equally many. Weightless batches even them out, or with `fillers=False` other batches are split, for
    a training loop that knows nothing of weights. `prepare` is a model's, if it has work to do on the host.
    """

    def __init__(
        self, prepared: Prepared, ranks: Ranks, fillers: bool = True, prepare: Callable[[Padded], Padded] | None = None
    ) -> None:
        self.prepare = prepare
        self.prepared, self.pipeline, self.ranks, self._fillers = prepared, prepared.pipeline, ranks, fillers
        self.cursors: dict[int, Any] = {}  # where epochs start, so that a stream is not read again from its beginning
        self._windows: dict[tuple[int, int], Future[Window]] = {}  # by (epoch, index)

    def start_of(self, epoch: int) -> Position:
        if epoch not in self.cursors:
            self.wait()
            self.cursors[epoch] = self.pipeline.start_of(epoch).cursor
        return Position(epoch, cursor=self.cursors[epoch])

    def windows(self, start: Position, end: int, begin_more: bool = False) -> Iterator[Window]:
        """Yield the windows from the one that `start` is in until epoch `end`, which `begin_more` begins to build."""
        epoch, index, cursor = start.epoch, start.window, start.cursor
        while epoch < end:
            window = self._begin(epoch, index, cursor).result()
            self.drop_windows((epoch, index), (epoch, index + 1), (epoch + 1, 0))
            index, cursor = index + 1, window.source.cursor_after
            if window.source.end == 1:
                epoch, index = epoch + 1, 0
                self.cursors[epoch] = cursor
            if epoch < end or begin_more:
                self._begin(epoch, index, cursor)
            yield window

    def of_steps(self, steps: Iterable[Step]) -> Generator[Batch, None, None]:
        """Yield this rank's batches of these steps. The batch transforms are left for after the move to a device."""
        own = range(self.ranks.rank, self.pipeline.batches_a_step, self.ranks.count)
        return self._ahead(self.pipeline.pad(Slot(step, index)).tensors() for step in steps for index in own)

    def own_plans(self, held_out: HeldOut) -> list[BatchPlan]:
        """Return this rank's share of the held-out batches, in which rows of like length stand together."""
        plans = evened(held_out.plans, self.ranks.count)
        return (plans if self._fillers else without_fillers(plans))[self.ranks.rank :: self.ranks.count]

    def of_held_out(self, held_out: HeldOut, plans: list[BatchPlan] | None = None) -> Iterator[Batch]:
        plans = self.own_plans(held_out) if plans is None else plans
        return self._ahead(collate(held_out.items, plan, held_out.padding).tensors() for plan in plans)

    def prepared_for_model(self, batch: Batch) -> Batch:
        assert self.prepare is not None
        return replace(batch, fields={name: self.prepare(field) for name, field in batch.fields.items()})

    def wait(self) -> None:
        """Wait for the window that is being built, which uses the source, the tokenizer and the workers."""
        wait(self._windows.values())

    def drop_windows(self, *kept: tuple[int, int]) -> None:
        wait([window for key, window in self._windows.items() if key not in kept])
        self._windows = {key: window for key, window in self._windows.items() if key in kept}

    def abandon(self) -> None:
        """Stop the workers, even in the middle of a window."""
        self.prepared.workers.close()
        windows, self._windows = self._windows, {}
        wait(windows.values(), _CLOSING_S)

    def _begin(self, epoch: int, index: int, cursor: Any) -> Future[Window]:
        """Build a window in a thread that ends with it. An executor's thread would keep the process from ending."""

        def build(future: Future[Window]) -> None:
            try:
                future.set_result(self._window(epoch, index, cursor))
            except BaseException as error:
                future.set_exception(error)

        if (future := self._windows.get((epoch, index))) is None:
            self.wait()  # a source serves one thread at a time
            self._windows = self._windows | {(epoch, index): (future := Future())}
            threading.Thread(target=build, args=(future,), daemon=True).start()
        return future

    def _window(self, epoch: int, index: int, cursor: Any) -> Window:
        window = self.pipeline.window(epoch, index, cursor)
        if self._fillers:
            return window
        plans, size = without_fillers([plan for step in window.steps for plan in step]), self.pipeline.batches_a_step
        return replace(window, steps=[plans[start : start + size] for start in range(0, len(plans), size)])

    def _ahead(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        """Make batches in the background if the model prepares them, or a field is slow to pad, as audio is."""
        depth = self.prepared.encoding.batches_ahead
        if self.prepare:
            depth = depth or _PREPARED_AHEAD
            batches = (batch if awaits_transforms(batch) else self.prepared_for_model(batch) for batch in batches)
        if not depth:
            yield from batches
            return
        ahead = Prefetcher(batches, depth)
        try:
            yield from ahead
        finally:
            ahead.close()
            ahead.wait(_CLOSING_S)
