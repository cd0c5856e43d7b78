"""The pipeline as Lightning's loaders.

Lightning asks for a new training loader after each of its epochs (`reload_dataloaders_every_n_epochs=1`), and gets the
steps up to the next validation: by default one epoch. Which data that is follows from the run's own position, never
from Lightning's counters, which lose their phase on resume.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as lightning
import torch

from runner.data.background import Prefetcher
from runner.data.batch import Batch
from runner.data.epoch import Slot, Step, Window, steps_from
from runner.data.held_out import HeldOut
from runner.data.refresh import Stage
from runner.training.experiment import Prepared
from runner.training.out_of_memory import LastBatch
from runner.training.ranks import Ranks
from runner.training.state import RunState


class _Loader:
    """No length, since that is not known beforehand. Lightning calls `__iter__` more than once an epoch."""

    def __init__(self, batches: Callable[[], Iterator[Batch]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()


class DataModule(lightning.LightningDataModule):
    def __init__(self, prepared: Prepared, state: RunState, ranks: Ranks) -> None:
        super().__init__()
        self.prepared, self.state, self.ranks = prepared, state, ranks
        self.settings = prepared.experiment.trainer
        self._threads: list[Prefetcher] = []
        self.failed = False
        self.last_batch: LastBatch | None = None
        self._upcoming: Iterator[Batch] = iter(())
        self._untrained: deque[Batch] = deque()  # handed to Lightning, which fetches ahead and may drop what it fetched
        self._batches_ahead = prepared.encoding.batches_ahead

    def start(self) -> None:
        """Begin to build the first window in the background."""
        pipeline, position = self.prepared.pipeline, self.state.position
        self._threads = [windows := Prefetcher(pipeline.windows(position), depth=1)]
        first = self.ranks.rank
        self._upcoming = (
            pipeline.pad(Slot(step, index)).tensors()
            for step in steps_from(position, windows)
            for index in range(first, pipeline.batches_a_step, self.ranks.count)
        )
        if self._batches_ahead:
            self._upcoming = Prefetcher(self._upcoming, self._batches_ahead)
            self._threads.append(self._upcoming)

    def first_window(self) -> Window | None:
        """After `start`: waits for the first batch. None if the data has run out."""
        if (batch := self._fetch()) is None:
            return None
        self._untrained.append(batch)
        window: Window = batch.position.step.window
        return window

    def close(self) -> None:
        for thread in self._threads:
            thread.close()
        self.prepared.workers.close()
        for thread in self._threads:
            thread.wait(5)

    def ends_step(self, slot: Slot) -> bool:
        return slot.index + self.ranks.count >= len(slot.step.batches)

    def is_final(self, step: Step, number: int) -> bool:
        return step.after.epoch >= self.prepared.epochs or number == self.settings.max_steps

    def validates_after(self, step: Step, number: int) -> bool:
        """`number` counts the run's steps from 1."""
        if self.is_final(step, number):
            return True
        if (step.window.epoch + 1) % self.settings.check_val_every_n_epoch:
            return False
        interval = self.settings.val_check_interval
        if step.ends_epoch or interval is None:
            return step.ends_epoch
        if isinstance(interval, int):
            return step.epoch_step * self.settings.accumulate_grad_batches % interval == 0
        before, after = ((each - step.window.epoch) / interval + 1e-9 for each in (step.progress_before, step.progress))
        return int(after) > int(before)

    def trained(self) -> None:
        self._untrained.popleft()

    def _fetch(self) -> Batch | None:
        try:
            return next(self._upcoming, None)
        except Exception:
            self.failed = True
            raise

    def _until_validation(self) -> Iterator[Batch]:
        replayed, number = deque(self._untrained), self.state.step
        while True:
            if replayed:
                batch = replayed.popleft()
            elif (fresh := self._fetch()) is not None:
                self._untrained.append(batch := fresh)
            else:
                return
            yield batch
            if self.ends_step(batch.position) and self.validates_after(batch.position.step, number := number + 1):
                return

    def _held_out(self, held_out: HeldOut) -> _Loader:
        def batches() -> Iterator[Batch]:
            made = (batch.tensors() for batch in held_out.batches(self.ranks.rank, self.ranks.count))
            if not self._batches_ahead:
                yield from made
                return
            ahead = Prefetcher(made, self._batches_ahead)
            try:
                yield from ahead
            finally:
                ahead.close()

        return _Loader(batches)

    def train_dataloader(self) -> _Loader:
        return _Loader(self._until_validation)

    def val_dataloader(self) -> _Loader:
        # Looked up when iterated: Lightning asks for this loader before the epoch that it is to score.
        return _Loader(lambda: iter(self._held_out(self.prepared.val(self.state.epoch))))

    def test_dataloader(self) -> _Loader:
        return self._held_out(self.prepared.test)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return self.to_device(batch, device, batch.position and batch.position.step.window.stage)

    def to_device(self, batch: Batch, device: torch.device, stage: Stage | None) -> Batch:
        """`stage` is None in evaluation."""
        shapes = {name: list(field.values.shape) for name, field in batch.fields.items()} or {"rows": [len(batch.rows)]}
        self.last_batch = (
            LastBatch(shapes, stage.padding, stage.epoch)
            if stage
            else LastBatch(shapes, self.prepared.eval_padding, None)
        )
        if device.type == "cuda":
            return batch.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
        return batch if device.type == "cpu" else batch.map(lambda tensor: tensor.to(device))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        return batch if batch.position is None else self.prepared.pipeline.transform_batch(batch)
