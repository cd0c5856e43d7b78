"""The callback that moves the RunState on: after each step and validation it logs, saves, and may stop."""

import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as lightning
import torch

from runner.console import notice
from runner.data.batch import Batch
from runner.errors import Interrupted, RunError, require
from runner.runs.folder import RunFolder
from runner.training.best import improves
from runner.training.datamodule import DataModule
from runner.training.module import Module
from runner.training.ranks import SAME_ON_ALL_RANKS
from runner.training.recorder import Recorder
from runner.training.settings import Monitor
from runner.training.signals import StopRequest
from runner.training.state import save_checkpoint


class RunCallback(lightning.Callback):
    def __init__(
        self, module: Module, data: DataModule, folder: RunFolder, monitor: Monitor, stop: StopRequest, settings: str
    ) -> None:
        self.module, self.data, self.folder, self.monitor, self.stop = module, data, folder, monitor, stop
        self.state, self.ranks, self.experiment = module.state, module.ranks, module.prepared.experiment
        self.settings = settings
        self.recorder = Recorder(module, folder)
        self.show_progress: Callable[..., None] = lambda done, detail="": None
        self.waited_for_data = 0.0  # seconds, before Lightning's loop began
        self._optimizer: Any = None
        self._precision: Any = None
        self._saved_at = self._lapped_at = time.monotonic()
        self._step_at_start = -1

    def on_fit_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._lapped_at = time.monotonic() - self.waited_for_data

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._optimizer, self._precision = trainer.optimizers[0], trainer.precision_plugin
        if self.state.loss_scaling:
            self._precision.load_state_dict(self.state.loss_scaling)

    def on_train_epoch_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._step_at_start = self.state.step

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Batch, index: int
    ) -> None:
        self.data.trained()
        if not self.data.ends_step(batch.position):
            return
        state, step, settings = self.state, batch.position.step, self.experiment.trainer
        seconds, minutes = self._lap(), self.experiment.checkpoint.every_n_minutes
        signal, save_is_due, time_is_up, highest, negated_lowest = self.ranks.greatest(
            self.stop.number,
            minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes,
            settings.max_seconds is not None and state.train_seconds >= settings.max_seconds,
            step.window.fingerprint,
            -step.window.fingerprint,
        )
        require(
            highest == -negated_lowest,
            f"The ranks made different items of the same rows in epoch {step.window.epoch}. {SAME_ON_ALL_RANKS}",
        )
        state.step += 1
        state.position, state.progress, state.epoch = step.after, step.progress, step.window.epoch
        state.done = bool(time_is_up) or self.data.is_final(step, state.step)
        state.validation_due = state.done or self.data.validates_after(step, state.step)
        batches, interval = step.epoch_step * settings.accumulate_grad_batches, settings.val_check_interval
        if step.ends_epoch and not step.window.epoch and isinstance(interval, int) and interval > batches:
            notice(f"trainer.val_check_interval={interval} has no effect: the epoch had {batches} batches.")
        logs = state.validation_due or step.ends_epoch or state.step % settings.log_every_n_steps == 0
        self.recorder.add_step(step, seconds, logs)
        if not state.validation_due:
            self.recorder.write()
        loss = self.recorder.latest_loss
        self.show_progress(
            state.progress, f"epoch {state.progress:.2f}" + (f", loss {loss:.4f}" if loss is not None else "")
        )
        self._stop_for(signal)
        every = self.experiment.checkpoint.every_n_steps
        if save_is_due or (every and state.step % every == 0):
            self.save()
        if time_is_up:
            notice(f"Stopping at trainer.max_time, in epoch {state.progress:.2f}.")
            trainer.should_stop = True

    def on_validation_batch_end(self, *hook_arguments: Any, **more: Any) -> None:
        self._stop_for(*self.ranks.greatest(self.stop.number))

    def on_test_batch_end(self, *hook_arguments: Any, **more: Any) -> None:
        if signal := self.ranks.greatest(self.stop.number)[0]:  # the finished training is saved already
            raise Interrupted(signal)

    def on_validation_end(self, trainer: lightning.Trainer, module: Any) -> None:
        scored, rows = self.module.collect_scored(), self.module.prepared.val(self.state.epoch).table
        # By one rank: unlike machines could differ in a last digit, and then in whether to stop early.
        report = self.ranks.from_first(lambda: self.module.task.report(scored, rows))
        self.conclude({f"val/{key}": value for key, value in report.items()})

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if self.state.validation_due:  # there are no validation rows
            self.conclude({})
        trainer.should_stop = self.state.done or self.state.step == self._step_at_start

    def conclude(self, scores: dict[str, Any]) -> None:
        """Take in a validation. With no validation rows there are no scores, and the last weights are the best."""
        state, monitor = self.state, self.monitor
        state.validation_due, state.validated_step = False, state.step
        self._lap()
        self.recorder.write(scores)
        better = not scores or improves(scores, state.best, monitor)
        state.checks_without_gain = 0 if better else state.checks_without_gain + 1
        if scores:
            shown = {key: scores.get(str(key)) for key in (monitor.metric, "val/loss")}
            line = ", ".join(
                f"{key} {'undefined' if value is None else f'{value:.4f}'}" for key, value in shown.items()
            )
            notice(f"Epoch {state.progress:.4g} of {self.module.prepared.epochs}: {line}{' (best)' if better else ''}")
        if better:
            state.best = {**scores, "best/epoch": state.progress, "best/step": state.step}
            self._check_weights()
            if self.ranks.first:
                save_checkpoint(self.folder.best_checkpoint, self.module.model, state, self.settings)
        if not state.done and monitor.patience and state.checks_without_gain >= monitor.patience:
            notice(f"Stopping early: {monitor.metric} has not improved in {monitor.patience} validations.")
            state.done = True
        self.save()

    def save(self) -> None:
        self.recorder.read_losses()
        self._check_weights()
        if self._precision is not None:
            self.state.loss_scaling = self._precision.state_dict()
        if self.ranks.first:
            optimizer = self.module.optimizer_state if self._optimizer is None else self._optimizer.state_dict()
            folder, states = self.folder, [] if optimizer is None else [optimizer]
            save_checkpoint(
                folder.last_checkpoint, self.module.model, self.state, self.settings, states, folder.previous_checkpoint
            )
        self._lap()
        self._saved_at = time.monotonic()

    def save_last_whole_step(self) -> None:
        """When the data fails in the middle of an accumulation."""
        self.module.losses = [each for each in self.module.losses if each[0].step.progress <= self.state.progress]
        self.save()

    def _stop_for(self, signal: int) -> None:
        if signal:
            notice("Saving, and then stopping.")
            self.save()
            self.ranks.wait_for_all()  # launchers end the other ranks soon after one has gone
            raise Interrupted(signal)

    def _check_weights(self) -> None:
        if not all(torch.isfinite(each).all() for each in self.module.model.parameters()):
            raise RunError(
                f"The weights are not finite after step {self.state.step}. Earlier checkpoints are kept. Lower "
                "optim.lr."
            )

    def _lap(self) -> float:
        """The seconds since the last lap, which all count as training time."""
        now = time.monotonic()
        seconds, self._lapped_at = now - self._lapped_at, now
        self.state.train_seconds += seconds
        return seconds
