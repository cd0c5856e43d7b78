"""The callback that moves the RunState on: after each step, validation and epoch it logs, saves, and may stop.

Its Lightning hooks run before those of the user's callbacks, to give them seeds and scores. The loops call the
`after_*` methods when every callback has had its turn, so a checkpoint holds all their states as of one moment.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
import torch
from pytorch_lightning.callbacks import WeightAveraging

from runner.console import notice
from runner.data.batch import Batch
from runner.data.seen import add_streamed
from runner.errors import Interrupted, RunError, require
from runner.runs.folder import RunFolder
from runner.tasks.base import Scored
from runner.tasks.running import evaluating
from runner.training.loop.checkpoints import SaveOptions, frozen_weights
from runner.training.loop.datamodule import DataModule
from runner.training.loop.metrics_log import MetricsLog
from runner.training.loop.module import Module
from runner.training.loop.state import own_shard
from runner.training.outputs import write_rows
from runner.training.process import StopRequest
from runner.training.ranks.group import SAME_ON_ALL_RANKS
from runner.training.settings import Monitor


class RunCallback(lightning.Callback):
    """`settings` and `user_callbacks`, which are class names, are saved so that a resume can be checked."""

    def __init__(
        self,
        module: Module,
        data: DataModule,
        folder: RunFolder,
        monitor: Monitor,
        stop: StopRequest,
        settings: str,
        user_callbacks: list[str],
    ) -> None:
        self.module, self.data, self.folder, self.monitor, self.stop = module, data, folder, monitor, stop
        self.state, self.ranks, self.experiment = module.state, module.ranks, module.prepared.experiment
        self.settings, self.user_callbacks = settings, user_callbacks
        self._frozen = frozen_weights(module.model)
        self.metrics = MetricsLog(module, folder)
        self.show_progress: Callable[..., None] = lambda done, detail="": None
        self.waited_for_data = 0.0  # seconds, before Lightning's loop began
        self.tested: tuple[Scored, dict[str, Any]] | None = None  # the test rows' predictions and scores
        self.pause_at: float | None = None  # the share of the run at which a search wants its score
        self.pausing = False
        self._scores: dict[str, Any] = {}  # of the validation that is ending
        self._validated: Scored | None = None
        self._restored_metrics: dict[str, torch.Tensor] = {}
        self._saved_at = self._lapped_at = time.monotonic()

    def on_save_checkpoint(self, trainer: lightning.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["callback_metrics"] = dict(trainer.callback_metrics)
        if self.data.feedback.active:
            checkpoint["feedback"] = self.data.feedback.state_dict()

    def on_load_checkpoint(self, trainer: lightning.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._restored_metrics = checkpoint["callback_metrics"]

    def on_fit_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._lapped_at = time.monotonic() - self.waited_for_data
        trainer.callback_metrics.update(self._restored_metrics)
        self._pause_if_due(save=False)  # the run may have been killed while it paused

    def on_train_epoch_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.state.open_epoch = trainer.current_epoch

    def on_train_batch_start(self, trainer: lightning.Trainer, module: Any, batch: Batch, index: int) -> None:
        self.module.seed_for(batch)

    def after_batch(self) -> None:
        slot, trainer = self.data.trained(), self.module.trainer
        if not self.data.ends_step(slot):
            return
        state, step, settings = self.state, slot.step, self.experiment.trainer
        seconds, minutes = self._lap(), self.experiment.checkpoint.every_n_minutes
        signal, save_is_due, time_is_up, asked_to_stop, highest, negated_lowest = self.ranks.greatest(
            self.stop.number,
            minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes,
            settings.max_seconds is not None and state.train_seconds >= settings.max_seconds,
            trainer.should_stop,
            step.window.fingerprint,
            -step.window.fingerprint,
        )
        require(
            highest == -negated_lowest,
            f"The ranks made different items of the same rows in epoch {step.window.epoch}. {SAME_ON_ALL_RANKS}",
        )
        if self.ranks.first and not step.number and step.window.source.hashes is not None:
            add_streamed(self.folder.record_dir, step.window.source.hashes)
        state.step += 1
        state.position, state.progress, state.epoch = step.after, step.progress, step.window.epoch
        trainer.should_stop = bool(time_is_up or asked_to_stop or self.module.schedule.tokens_are_spent)
        state.done = trainer.should_stop or self.data.is_final(step, state.step)
        state.validation_due = state.done or self.data.validates_after(step, state.step)
        batches, interval = step.epoch_step * settings.accumulate_grad_batches, settings.val_check_interval
        if step.ends_epoch and not step.window.epoch and isinstance(interval, int) and interval > batches:
            notice(f"trainer.val_check_interval={interval} has no effect: the epoch had {batches} batches.")
        logs = state.validation_due or step.ends_epoch or state.step % settings.log_every_n_steps == 0
        self.metrics.add_step(step, seconds, logs)
        if not state.validation_due:
            self.metrics.write()
        loss = self.metrics.latest_loss
        if logs:
            self._publish({"train/loss": loss})
            self._read_item_losses()
        self.data.feedback.begin_next_epoch()
        self.show_progress(
            state.progress, f"epoch {state.progress:.2f}" + (f", loss {loss:.4f}" if loss is not None else "")
        )
        self._stop_for(signal)
        every = self.experiment.checkpoint.every_n_steps
        saves_first = state.validation_due and self.user_callbacks  # see on_validation_batch_end
        if save_is_due or saves_first or (every and state.step % every == 0):
            self.save()
        if time_is_up:
            notice(f"Stopping at trainer.max_time, in epoch {state.progress:.2f}.")
        elif asked_to_stop:
            notice(f"Stopping in epoch {state.progress:.2f}, as a callback asked.")
        self._pause_if_due()

    def _pause_if_due(self, save: bool = True) -> None:
        """Save, then validate and stop. Nothing is saved after that, so the run resumes as if it had never paused."""
        if self.pause_at and not self.state.done and self.module.schedule.share_done(None) >= self.pause_at - 1e-9:
            if save:
                self.save()
            self.pausing = self.state.done = self.state.validation_due = True

    def on_validation_batch_end(self, *hook_arguments: Any, **more: Any) -> None:
        # Half-way through a validation a callback's state is not fit to save: averaged weights are swapped in, say.
        self._stop_for(self.ranks.greatest(self.stop.number)[0], save=not self.user_callbacks)

    def on_test_batch_end(self, *hook_arguments: Any, **more: Any) -> None:
        self._stop_for(self.ranks.greatest(self.stop.number)[0], save=False)  # the finished training is saved already

    def on_validation_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self._validated, self._scores = self._score("val", self.module.prepared.val(self.state.epoch).table)
        self._publish(self._scores)

    def on_test_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.tested = self._score("test", self.module.prepared.corpus.test)
        self._publish(self.tested[1])

    def _score(self, split: str, rows: Any) -> tuple[Scored, dict[str, Any]]:
        scored = self.module.collect_scored()
        # By one rank: unlike machines could differ in a last digit, and then in whether to stop early.
        report = self.ranks.from_first(lambda: self.module.task.report(scored, rows))
        return scored, {f"{split}/{key}": value for key, value in report.items()}

    def _publish(self, scores: Mapping[str, Any]) -> None:
        """Show scores to the callbacks. `self.log` would round them to float32, and send them to the loggers again."""
        for key, value in scores.items():
            if not isinstance(value, str):
                number = math.nan if value is None else value
                self.module.trainer.callback_metrics[key] = torch.tensor(number, dtype=torch.float64)

    def after_epoch(self) -> None:
        state = self.state
        state.open_epoch = None
        self._stop_if_asked()
        if state.validated_step == state.step:
            self.save()

    def after_validation(self) -> None:
        """Take in a validation. With no validation rows there are no scores, and the last weights are the best."""
        scores, self._scores = self._scores, {}
        state, monitor = self.state, self.monitor
        state.validation_due, state.validated_step = False, state.step
        self._lap()
        self.metrics.add_validation(scores)
        self.metrics.write()
        self.data.feedback.scores = scores
        gains = better = not scores or not state.best or monitor.merit(scores) > monitor.merit(state.best)
        if scores and monitor.noise:  # then the later weights win, unless they are clearly worse
            merit = monitor.merit(scores)[0]
            peak = max(monitor.merit(state.best)[0], state.peak) if state.best else -math.inf
            gains, state.peak = merit > peak, max(merit, peak)
            better = merit >= state.peak - monitor.noise
        state.checks_without_gain = 0 if gains else state.checks_without_gain + 1
        if scores:
            shown = {key: scores.get(str(key)) for key in (monitor.metric, "val/loss")}
            line = ", ".join(
                f"{key} {'undefined' if value is None else f'{value:.4f}'}" for key, value in shown.items()
            )
            notice(f"Epoch {state.progress:.4g} of {self.module.prepared.epochs}: {line}{' (best)' if better else ''}")
        if better:
            state.best = {**scores, "best/epoch": state.progress, "best/step": state.step}
        if better and not self.pausing:
            self._check_weights()
            self._write(self.folder.best_checkpoint, resumable=False)
            if scores and self._validated and self.ranks.first:
                rows, groups = self.module.prepared.val(state.epoch).table, self.module.prepared.corpus.groups("val")
                write_rows(self.module.task, self._validated, rows, "val", self.folder, groups)
        is_stuck = monitor.patience and state.checks_without_gain >= monitor.patience
        if is_stuck and not state.done and not self.data.feedback.awaits_plateau:
            notice(f"Stopping early: {monitor.metric} has not improved in {monitor.patience} validations.")
            state.done = self.module.trainer.should_stop = True
        self._stop_if_asked()
        self.data.feedback.begin_next_epoch()
        ends_epoch = state.done or state.position.epoch != state.open_epoch
        if state.open_epoch is None or not ends_epoch:  # or `after_epoch` saves
            self.save()

    def score_start(self, device: torch.device) -> None:
        """Score the validation rows before the first step. Callbacks hear nothing of it, since no fit has begun."""
        with evaluating(self.module.to(device).model):
            for number, batch in enumerate(self.data.val_dataloader()):
                self.module.validation_step(self.data.to_device(batch, device, None), number)
        self.state.start = self._score("start/val", self.module.prepared.val(0).table)[1]

    def _stop_if_asked(self) -> None:
        if self.ranks.greatest(self.module.trainer.should_stop)[0] and not self.state.done:
            notice(f"Stopping in epoch {self.state.progress:.2f}, as a callback asked.")
            self.state.done = True

    def _read_item_losses(self) -> None:
        batches, self.module.item_losses = self.module.item_losses, []
        self.data.feedback.add_losses(batches)

    def save(self) -> None:
        if self.pausing:
            return
        self.metrics.read_losses()
        self._read_item_losses()
        self._check_weights()
        keeps_previous = self.experiment.checkpoint.count(finished=False) == 3
        self._write(self.folder.last_checkpoint, previous=self.folder.previous_checkpoint if keeps_previous else None)
        self._lap()
        self._saved_at = time.monotonic()

    def _write(self, path: Path, resumable: bool = True, previous: Path | None = None) -> None:
        """Write a checkpoint. Every rank calls this, since a strategy may need them all to gather the weights."""
        entries = {
            "epoch": self.state.epoch,
            "global_step": self.state.step,
            "run": dataclasses.asdict(self.state),
            "settings": self.settings,
            "user_callbacks": self.user_callbacks,
        }
        # Averaging moves even a frozen weight in its last digits.
        averages = any(isinstance(callback, WeightAveraging) for callback in self.module.trainer.callbacks)  # type: ignore[attr-defined]
        options = SaveOptions(entries, resumable, previous, {} if averages else self._frozen)
        self.module.trainer.save_checkpoint(path, weights_only=False, storage_options=options)

    def save_last_whole_step(self) -> None:
        """Save the last whole step, for when the data fails in the middle of an accumulation."""
        self.module.losses = [
            batch_loss for batch_loss in self.module.losses if batch_loss[0].step.progress <= self.state.progress
        ]
        del self.module.item_losses[len(self.module.item_losses) - self.data.batches_into_step :]
        self.save()

    def _stop_for(self, signal: int, save: bool = True) -> None:
        if signal:
            if save:
                notice("Saving, and then stopping.")
                self.save()
            self.ranks.wait_for_all()  # launchers end the other ranks soon after one has gone
            raise Interrupted(signal)

    def _check_weights(self) -> None:
        finite = all(torch.isfinite(own_shard(weight)).all() for weight in self.module.model.parameters())
        if self.ranks.greatest(not finite)[0]:
            raise RunError(
                f"The weights are not finite after step {self.state.step}. Earlier checkpoints are kept. Lower "
                "optim.lr."
            )

    def _lap(self) -> float:
        """Return the seconds since the last lap, which all count as training time."""
        now = time.monotonic()
        seconds, self._lapped_at = now - self._lapped_at, now
        self.state.train_seconds += seconds
        return seconds
