"""What `runner.datamodule` returns: the pipeline as a LightningDataModule, for the user's own module and Trainer."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import pytorch_lightning as lightning
from torch import distributed

from runner.console import notice
from runner.data.fields.target import TargetField
from runner.errors import require
from runner.training.experiment import Prepared
from runner.training.user_loaders import Loader, PlainBatches, SizedLoader, Tensors


class PlainDataModule(lightning.LightningDataModule):
    """Yields dicts of tensors that a `transformers` model takes as they are. docs/python.md lists their keys."""

    def __init__(self, prepare: Callable[[], Prepared], max_epochs: int | None) -> None:
        """`prepare` can be pickled. `max_epochs` is the run's length, if the data or the overrides depend on it."""
        super().__init__()
        self._prepare, self._max_epochs = prepare, max_epochs
        self._trained = (0, 0)  # an epoch, and how many of its batches the Trainer has taken
        self._resumed = (0, 0)  # the same, from a checkpoint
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
    def _batches(self) -> PlainBatches:
        batches = PlainBatches(self._prepare())
        batches.prepared.encode()
        batches.close()
        return batches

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
        trainer, batches = self._running_trainer(), self._own_share()
        number = epoch if epoch is not None else trainer.current_epoch if trainer and not trainer.overfit_batches else 0
        passes = 0

        def under_trainer() -> Iterator[Tensors]:
            assert trainer is not None
            skip = self._resumed[1] if self._resumed[0] == number else 0
            yield from batches.train(number, skip, more_epochs=number + 1 != trainer.max_epochs)

        def in_bare_loop() -> Iterator[Tensors]:
            nonlocal passes
            if passes == 1 and epoch is None:
                notice("This loader repeats epoch 0. For new batches, call train_dataloader(epoch=N) in each epoch.")
            try:
                yield from batches.train(number, 0, more_epochs=False)
                passes += 1
            finally:
                batches.close()

        source, length = under_trainer if trainer else in_bare_loop, batches.length(number)
        return Loader(source) if length is None else SizedLoader(source, length)

    def val_dataloader(self, epoch: int | None = None) -> SizedLoader:
        """Return the validation loader. `epoch` matters only where refresh.splits names val."""
        trainer, batches = self._running_trainer(), self._own_share()
        return batches.scored(batches.val(epoch if epoch is not None else trainer.current_epoch if trainer else 0))

    def test_dataloader(self) -> SizedLoader:
        return self._own_share().scored(self._batches.prepared.test)

    def predict_dataloader(self) -> SizedLoader:
        return self._own_share().in_order(self._batches.prepared.test)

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
        self._batches.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _running_trainer(self) -> Any:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _own_share(self) -> PlainBatches:
        if trainer := self._running_trainer():
            self._batches.share(trainer.global_rank, trainer.world_size)
        elif distributed.is_available() and distributed.is_initialized():
            self._batches.share(distributed.get_rank(), distributed.get_world_size())
        else:
            self._batches.share(0, 1)
        return self._batches
