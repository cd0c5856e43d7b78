"""Every private name of Lightning that we rely on. tests/training/test_callbacks.py fails when one of them moves.

Lightning decides from its counters when to validate and when to stop, which needs an epoch's length in advance, and
a resume can lose or repeat a validation. It also has no hook that runs after all callbacks, which is the only moment
at which their states belong in a checkpoint. These loops call all the usual hooks, and take those decisions from the
run's own state.
"""

from typing import Any

import pytorch_lightning as lightning
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop

from runner.training.loop.callback import RunCallback


class EpochLoop(_TrainingEpochLoop):
    def __init__(self, trainer: lightning.Trainer, run: RunCallback) -> None:
        super().__init__(trainer, max_steps=trainer.max_steps)
        self._run, self._state = run, run.state

    @property
    def done(self) -> bool:
        state = self._state
        return not state.validation_due and (state.done or state.position.epoch != state.open_epoch)

    def reset(self) -> None:
        super().reset()
        steps = self._state.position.epoch_steps  # 0 unless the run resumes inside this epoch
        _set_counts(self.batch_progress.current, steps * self.trainer.accumulate_grad_batches)

    def advance(self, data_fetcher: Any) -> None:
        if not self._state.validation_due:  # a resumed run may begin with a validation
            super().advance(data_fetcher)
            self._run.after_batch()

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if self._state.validation_due:
            self._run.after_validation()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._state.validation_due and self.trainer.enable_validation

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing: the ranks agree on signals after each step, and this would wait for the GPU at each batch."""


class FitLoop(_FitLoop):
    def __init__(self, trainer: lightning.Trainer, run: RunCallback) -> None:
        super().__init__(trainer, max_epochs=trainer.max_epochs)
        self._run, self._state = run, run.state
        self.epoch_loop = EpochLoop(trainer, run)
        self._count_from_state()

    def _count_from_state(self) -> None:
        """Set `current_epoch` and `global_step`, and keep `on_train_epoch_start` from running twice for an epoch."""
        state, loop = self._state, self.epoch_loop
        finished_epochs = state.epoch + 1 if state.step else 0
        for counts in (self.epoch_progress.total, self.epoch_progress.current):
            _set_counts(counts, finished_epochs if state.open_epoch is None else state.open_epoch)
            if state.open_epoch is not None:
                counts.ready = counts.started = state.open_epoch + 1  # type: ignore[attr-defined]
        self._restarting = state.open_epoch is not None
        _set_counts(loop.batch_progress.total, state.step * self.trainer.accumulate_grad_batches)
        _set_counts(loop.automatic_optimization.optim_progress.optimizer.step.total, state.step)
        # The loggers' step, which rises after a step's validation.
        loop._batches_that_stepped = state.step - (state.validation_due and state.open_epoch is not None)

    @property
    def skip(self) -> bool:
        """A run that resumes after its last step still calls `on_train_end`, where weights may be averaged."""
        return False

    @property
    def done(self) -> bool:
        return self._state.open_epoch is None and (self._state.done or self._run.data.next_window() is None)

    def setup_data(self) -> None:
        # Lightning refuses a share of an epoch for a loader without a length, and callbacks read the true value.
        interval, self.trainer.val_check_interval = self.trainer.val_check_interval, 1.0
        super().setup_data()
        self.trainer.val_check_interval = interval

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self._run.after_epoch()


def _set_counts(counts: Any, number: int) -> None:
    counts.reset()
    counts.increment_by(number)


def tear_down_in_place(trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
    """Leave the weights and the optimizer's state on their device after `fit`, `validate` and `test`.

    Lightning has no switch for copying them to the host, which would need room for the copies of all its ranks at once.
    """
    strategy, tear_down = trainer.strategy, trainer.strategy.teardown

    def without_copies() -> None:
        optimizers, strategy.optimizers = strategy.optimizers, []
        vars(module)["cpu"] = lambda: module
        try:
            tear_down()
        finally:
            strategy.optimizers = optimizers
            del vars(module)["cpu"]

    strategy.teardown = without_copies  # type: ignore[method-assign]


def take_over_loops(trainer: lightning.Trainer, run: RunCallback) -> None:
    trainer.fit_loop = FitLoop(trainer, run)
    # Lightning has no switch for its SIGTERM handler, which starts a broadcast that the other ranks do not expect.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
