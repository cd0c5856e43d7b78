"""A run's batches as Lightning's loaders, which have no length, since that is not known beforehand.

Lightning asks for a new training loader at the start of each epoch (`reload_dataloaders_every_n_epochs=1`), and gets
that epoch's batches from the run's position on. They come from one stream, so that the next epoch is being made in
the background while this one is trained. Only if the data depends on training does each epoch have a stream of its
own, which begins once the feedback for it is in.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytorch_lightning as lightning
import torch

from runner.data.batch import Batch
from runner.data.epoch import Position, Slot, Step, Window, steps_from
from runner.data.refresh import Stage
from runner.errors import Interrupted
from runner.models.base import Model
from runner.models.host import send
from runner.training.batches import Batches, Loader, awaits_transforms
from runner.training.experiment import Prepared
from runner.training.loop.feedback import FeedbackTracker
from runner.training.loop.state import RunState
from runner.training.memory import LastBatch
from runner.training.ranks.collectives import GlooExchange
from runner.training.ranks.group import Ranks


class DataModule(lightning.LightningDataModule):
    def __init__(self, prepared: Prepared, state: RunState, ranks: Ranks, model: Model | None = None) -> None:
        super().__init__()
        self.prepared, self.state, self.ranks = prepared, state, ranks
        self.settings = prepared.experiment.trainer
        self._batches = Batches(
            prepared, ranks, prepare=model.prepare if model is not None and model.prepares else None
        )
        self._exchange: GlooExchange | None = None
        self.failed = False
        self.last_batch: LastBatch | None = None
        self.batch_items = 1  # in the batch that went to the device last
        self._upcoming = self._batches.of_steps([])
        self._untrained: deque[Batch] = deque()  # handed to Lightning, which fetches ahead and may drop what it fetched
        self._trained = 0  # the batches before those
        self.feedback = FeedbackTracker(prepared, state, ranks)
        self._started_epoch: int | None = None

    def start(self) -> Window | None:
        """Open the stream of batches at the run's position, and wait for its first window."""
        if self.ranks.count > 1 and self.prepared.corpus.streamed:
            self._exchange = GlooExchange(self.ranks)
            self.prepared.pipeline.share_work(self._exchange)
        self._start_stream()
        return self.next_window()

    def _start_stream(self) -> None:
        pipeline, position = self.prepared.pipeline, self.state.position
        if self.feedback.active and pipeline.feedback.epoch < position.epoch and self.state.validation_due:
            return  # the run has resumed between an epoch's last step and its validation
        self._started_epoch = position.epoch
        end = min(position.epoch + 1, pipeline.epochs) if self.feedback.active else pipeline.epochs
        if self.settings.overfit_batches:
            steps = self._repeated_steps(position)
        else:
            steps = steps_from(position, self._batches.windows(position, end))
        self._upcoming = self._batches.of_steps(steps)

    def _repeated_steps(self, start: Position) -> Iterator[Step]:
        """Yield the steps for trainer.overfit_batches: every epoch repeats the first steps of epoch 0."""
        wanted = math.ceil(self.settings.overfit_batches / self.settings.accumulate_grad_batches)
        first = list(itertools.islice(steps_from(Position(), self._batches.windows(Position(), 1)), wanted))
        for epoch in range(start.epoch, self.prepared.epochs):
            skipped = start.epoch_steps if epoch == start.epoch else 0
            for step in first[skipped:]:
                done = step.epoch_step
                yield replace(
                    step,
                    window=replace(step.window, epoch=epoch),
                    progress_before=epoch + (done - 1) / len(first),
                    progress=epoch + done / len(first),
                    after=Position(epoch + 1) if done == len(first) else Position(epoch, epoch_steps=done),
                )

    def next_window(self) -> Window | None:
        """Wait for the next batch to train on, and return its window, or None if the data has run out."""
        batch = self._batch(self._trained)
        return None if batch is None else batch.position.step.window

    def teardown(self, stage: str) -> None:
        """Stop building windows. Every rank comes here when training has ended, while the next may be half built."""
        if stage == "fit" and self._exchange:
            self._exchange.leave()

    def on_exception(self, exception: BaseException) -> None:
        """The ranks agree on a signal and stop together. After an error, they learn of it when this process ends."""
        if isinstance(exception, Interrupted):
            self.teardown("fit")

    def close(self) -> None:
        self._upcoming.close()
        self._batches.abandon()

    def ends_step(self, slot: Slot) -> bool:
        return slot.index + self.ranks.count >= len(slot.step.batches)

    @property
    def batches_into_step(self) -> int:
        """How many batches this rank has trained on since its last optimizer step."""
        assert self.trainer is not None
        return self._trained % self.trainer.accumulate_grad_batches

    def is_final(self, step: Step, number: int) -> bool:
        return step.after.epoch >= self.prepared.epochs or number == self.settings.max_steps

    def validates_after(self, step: Step, number: int) -> bool:
        """Tell whether validation follows this step. `number` counts the run's steps from 1."""
        if self.is_final(step, number):
            return True
        if (step.window.epoch + 1) % self.settings.check_val_every_n_epoch:
            return False
        interval = self.settings.val_check_interval
        if step.ends_epoch or interval is None:
            return step.ends_epoch
        if isinstance(interval, int):
            return step.epoch_step * self.settings.accumulate_grad_batches % interval == 0
        before, after = (
            (reached - step.window.epoch) / interval + 1e-9 for reached in (step.progress_before, step.progress)
        )
        return int(after) > int(before)

    def trained(self) -> Slot:
        """Let go of the batch that has just been trained on, and return its place."""
        self._trained += 1
        slot: Slot = self._untrained.popleft().position
        return slot

    def _fetch(self) -> Batch | None:
        try:
            batch = next(self._upcoming, None)
            if batch is None and self.feedback.active and self._started_epoch != self.state.position.epoch:
                self._start_stream()
                batch = next(self._upcoming, None)
            return batch
        except Exception:
            self.failed = True
            raise

    def _batch(self, number: int) -> Batch | None:
        """Return the batch with this number in the stream, which must not have been trained on yet."""
        while number - self._trained >= len(self._untrained):
            if (fresh := self._fetch()) is None:
                return None
            self._untrained.append(fresh)
        return self._untrained[number - self._trained]

    def _rest_of_epoch(self, epoch: int) -> Iterator[Batch]:
        if self.state.done or self.state.position.epoch != epoch:
            return
        steps = self.state.step
        for number in itertools.count(self._trained):
            if (batch := self._batch(number)) is None:
                return
            yield batch
            if self.ends_step(batch.position):
                steps += 1
                if batch.position.step.ends_epoch or self.is_final(batch.position.step, steps):
                    return

    def train_dataloader(self) -> Loader:
        epoch = self.trainer.current_epoch if self.trainer else self.state.position.epoch
        return Loader(lambda: self._rest_of_epoch(epoch))

    def val_dataloader(self) -> Loader:
        # Looked up when iterated: Lightning asks for this loader before the epoch that it is to score.
        return Loader(lambda: self._batches.of_held_out(self.prepared.val(self.state.epoch)))

    def test_dataloader(self) -> Loader:
        return Loader(lambda: self._batches.of_held_out(self.prepared.test))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        self.batch_items = len(batch.rows)
        if self._batches.prepare and awaits_transforms(batch):  # the model has to prepare what they make, on the host
            batch = self._batches.prepared_for_model(self.prepared.pipeline.transform_batch(batch))
        return self.to_device(batch, device, batch.position and batch.position.step.window.stage)

    def to_device(self, batch: Batch, device: torch.device, stage: Stage | None) -> Batch:
        """Move a batch to the device. `stage` is None in evaluation."""
        shapes = {name: list(field.values.shape) for name, field in batch.fields.items()} or {"rows": [len(batch.rows)]}
        self.last_batch = (
            LastBatch(shapes, stage.padding, stage.epoch)
            if stage
            else LastBatch(shapes, self.prepared.eval_padding, None)
        )
        return batch.map(lambda tensor: send(tensor, device))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        return (
            batch if batch.position is None or self._batches.prepare else self.prepared.pipeline.transform_batch(batch)
        )
