"""What `runner.datamodule` returns: the pipeline as a LightningDataModule, for the user's own module and Trainer."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pytorch_lightning as lightning
from torch import distributed

from runner.console import notice
from runner.data.background import Workers
from runner.data.batch import Batch
from runner.data.epoch import steps_from
from runner.data.fields.target import TargetField
from runner.data.held_out import HeldOut
from runner.data.padding import BatchPlan
from runner.errors import require
from runner.training.batches import Batches, Loader, SizedLoader
from runner.training.experiment import Prepared
from runner.training.ranks.group import Ranks

Tensors = dict[str, Any]

# A `transformers` model takes these keys without complaint, and does nothing with them.
_FOR_THE_USERS_LOSS = {
    "label_mask": "it is false where a target cell is empty, and `labels` holds a filler. Leave those cells out",
    "row_weights": "it holds data.row_weight. Multiply each row's loss by it",
}


class PlainDataModule(lightning.LightningDataModule):
    """Yields dicts of tensors that a `transformers` model takes as they are. docs/python.md lists their keys."""

    def __init__(self, prepare: Callable[[], Prepared], max_epochs: int | None) -> None:
        """`prepare` can be pickled. `max_epochs` is the run's length, if the data or the overrides depend on it."""
        super().__init__()
        self._prepare, self._max_epochs = prepare, max_epochs
        self._trained = (0, 0)  # an epoch, and how many of its batches the Trainer has taken
        self._resumed = (0, 0)  # the same, from a checkpoint
        self._untold = dict(_FOR_THE_USERS_LOSS)
        prepared = self._batches.prepared
        sizes = prepared.sizes(prepared.experiment.make_task(prepared.encoding)).offered()
        self.vocab_size: int = sizes["vocab_size"]
        self.pad_id: int = sizes["pad_id"]
        self.num_outputs: int = sizes["num_classes"]  # 2 for two classes, as cross-entropy wants it
        self.categorical_sizes: tuple[int, ...] = sizes["categorical_sizes"]
        self.num_numeric: int = sizes["num_numeric"]
        self.labels = list(prepared.encoding.target.labels)

    @property
    def target(self) -> TargetField:
        return self._batches.prepared.encoding.target

    @property
    def test_rows(self) -> pa.Table:
        """The rows that `predict_dataloader` yields, in its order."""
        return self._batches.prepared.corpus.test

    @cached_property
    def _batches(self) -> Batches:
        prepared = self._prepare()
        prepared.encoding.target = prepared.encoding.target.for_transformers()
        prepared.encode()
        _stop_workers(prepared)
        return Batches(prepared, Ranks(), fillers=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the data out: a spawned rank opens it itself, and finds the vocabulary and tokens in the cache."""
        return {name: value for name, value in vars(self).items() if name != "_batches"}

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer  # its class does not declare the flags that are read here
        self._trained = (0, 0) if stage == "fit" else self._trained
        if stage != "fit" or trainer is None or trainer.fast_dev_run:
            return
        require(
            self._max_epochs in (None, trainer.max_epochs),
            f"The data is laid out for {self._max_epochs} epochs, and the Trainer has max_epochs={trainer.max_epochs}. "
            "Give the same number to the Trainer, and as trainer.max_epochs to runner.datamodule.",
        )
        require(
            trainer.reload_dataloaders_every_n_epochs <= 1,
            "Each epoch has its own batches, so the Trainer needs reload_dataloaders_every_n_epochs=1. To redraw the "
            f"data less often, give refresh.every_n_epochs={trainer.reload_dataloaders_every_n_epochs} to "
            "runner.datamodule.",
        )
        if not trainer.reload_dataloaders_every_n_epochs and trainer.max_epochs != 1 and not trainer.overfit_batches:
            trainer.reload_dataloaders_every_n_epochs = 1
            if trainer.is_global_zero:
                notice("Set reload_dataloaders_every_n_epochs=1 on the Trainer, or each epoch would repeat the first.")

    def train_dataloader(self, epoch: int | None = None) -> Loader:
        """Return the batches of `epoch`, counted from 0. Under a Trainer, that is its current epoch by default."""
        require(epoch is None or epoch >= 0, f"Epochs are counted from 0, so there is no epoch {epoch}.")
        trainer = self._running_trainer()
        self._find_ranks()
        number = epoch if epoch is not None else trainer.current_epoch if trainer and not trainer.overfit_batches else 0
        passes = 0

        def under_trainer() -> Iterator[Tensors]:
            assert trainer is not None
            skip = self._resumed[1] if self._resumed[0] == number else 0
            yield from self._epoch(number, skip, more_epochs=number + 1 != trainer.max_epochs)

        def in_bare_loop() -> Iterator[Tensors]:
            nonlocal passes
            if passes == 1 and epoch is None:
                notice("This loader repeats epoch 0. For new batches, call train_dataloader(epoch=N) in each epoch.")
            try:
                yield from self._epoch(number, 0, more_epochs=False)
                passes += 1
            finally:
                self._close()

        source, length = under_trainer if trainer else in_bare_loop, self._length(number)
        return Loader(source) if length is None else SizedLoader(source, length)

    def val_dataloader(self, epoch: int | None = None) -> SizedLoader:
        """Return the validation loader. `epoch` matters only where refresh.splits names val."""
        if epoch is None:
            epoch = trainer.current_epoch if (trainer := self._running_trainer()) else 0
        self._find_ranks()
        self._batches.wait()  # redrawing the rows takes the workers too
        return self._held_out(self._batches.prepared.val(epoch))

    def test_dataloader(self) -> SizedLoader:
        self._find_ranks()
        return self._held_out(self._batches.prepared.test)

    def predict_dataloader(self) -> SizedLoader:
        """Return the rows in their own order, so that predictions line up with them. Each rank gets one stretch."""
        ranks, test = self._find_ranks(), self._batches.prepared.test
        if (padding := test.padding).packs:
            return self._held_out(test)
        own = np.array_split(np.arange(len(test.items)), ranks.count)[ranks.rank]
        return self._held_out(test, padding.cut(own, padding.widths(padding.kept(test.items.lengths))))

    def on_before_batch_transfer(self, batch: Tensors, dataloader_idx: int) -> Tensors:
        """Count here and not in the loader, since Lightning fetches ahead from a loader that has no length."""
        if self.trainer is not None and self.trainer.training:
            epoch, taken = self._trained
            self._trained = self.trainer.current_epoch, taken + 1 if epoch == self.trainer.current_epoch else 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        epoch, taken = self._trained
        cursors = {number: cursor for number, cursor in self._batches.cursors.items() if number >= epoch}
        return {"epoch": epoch, "batches": taken, "cursors": cursors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._trained = self._resumed = state_dict["epoch"], state_dict["batches"]
            self._batches.cursors |= state_dict["cursors"]

    def teardown(self, stage: str) -> None:
        self._resumed = (0, 0)
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _running_trainer(self) -> Any:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _find_ranks(self) -> Ranks:
        """Give the batches this process's rank, which is known only once a Trainer or a process group has started."""
        batches, ranks = self._batches, Ranks()
        if trainer := self._running_trainer():
            ranks = Ranks(trainer.global_rank, trainer.world_size)
        elif distributed.is_available() and distributed.is_initialized():
            ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
        if ranks.count != batches.ranks.count:
            batches.drop_windows()
        batches.ranks, batches.pipeline.batches_a_step = ranks, ranks.count
        return ranks

    def _length(self, epoch: int) -> int | None:
        """Count an epoch's batches, unless that would mean reading a stream or transforming every row twice."""
        windows = self._batches.windows(self._batches.start_of(epoch), epoch + 1)
        first = next(windows)
        if first.source.end < 1 and (self._batches.prepared.corpus.streamed or first.stage.transforms):
            return None
        return len(first.steps) + sum(len(window.steps) for window in windows)

    def _epoch(self, epoch: int, skip: int, more_epochs: bool) -> Iterator[Tensors]:
        """Yield the epoch's batches after the first `skip`. With `more_epochs`, the next one is begun meanwhile."""
        batches = self._batches
        start = batches.start_of(epoch)
        steps = steps_from(start, batches.windows(start, epoch + 1, begin_more=more_epochs))
        for batch in batches.of_steps(step for step in steps if step.epoch_step > skip):
            yield self._named(batches.pipeline.transform_batch(batch))

    def _held_out(self, held_out: HeldOut, plans: list[BatchPlan] | None = None) -> SizedLoader:
        own = self._batches.own_plans(held_out) if plans is None else plans
        return SizedLoader(lambda: map(self._named, self._batches.of_held_out(held_out, own)), len(own))

    def _named(self, batch: Batch) -> Tensors:
        fields = self._batches.prepared.encoding.fields
        named = {name: tensor for field in fields for name, tensor in field.named_tensors(batch).items()}
        for name in sorted(self._untold.keys() & named.keys()):
            notice(f"Batches have the key {name}, which a model's built-in loss ignores: {self._untold.pop(name)}.")
        return named

    def _close(self) -> None:
        self._batches.drop_windows()
        _stop_workers(self._batches.prepared)


def _stop_workers(prepared: Prepared) -> None:
    """Stop the worker processes. They start again if more batches are asked for."""
    prepared.__exit__()
    prepared.workers = prepared.pipeline.workers = Workers(prepared.workers.count)
