"""Writes metrics.jsonl, and hands the same points to the loggers. Its sums live in the RunState, so they resume."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

from pytorch_lightning.loggers.logger import DummyLogger
from torch import Tensor

from runner.console import excerpt
from runner.data.corpus import ID
from runner.data.epoch import Slot, Step
from runner.data.padding.steps import padding_shares
from runner.errors import RunError
from runner.runs.atomic import writing
from runner.runs.folder import AXIS, RunFolder, to_json
from runner.training.loggers import LIGHTNING_STEP
from runner.training.loggers.forwarding import ForwardingLogger
from runner.training.loop.module import Module
from runner.training.loop.refresh_log import training_refresh
from runner.training.peaks import gpu_peak


class Recorder:
    def __init__(self, module: Module, folder: RunFolder) -> None:
        self.module, self.folder, self.state = module, folder, module.state
        self.logger = module.prepared.experiment.logger
        self.latest_loss: float | None = None
        if module.ranks.first:
            with writing(folder.metrics_file):
                folder.metrics_file.touch()
                os.truncate(folder.metrics_file, min(self.state.metrics_bytes, folder.metrics_file.stat().st_size))
            self.logger.resume(folder.metrics())

    def lightning_loggers(self) -> list[Any]:
        """Return the Trainer's loggers: the user's, and last the one that puts what callbacks log in metrics.jsonl."""
        if not self.module.ranks.first:
            return [DummyLogger()]
        own = ForwardingLogger(self._write_from_callback, self.folder.path)
        return [*self.logger.for_trainer(self.folder.path, self._position), own]

    def add_step(self, step: Step, seconds: float, log: bool) -> None:
        state, counts = self.state, step.counts()
        state.counts = dict(Counter(state.counts) + counts)
        state.step_seconds += seconds
        self._add({**counts, "seconds": seconds})
        if step.report:
            state.source_report = dict(step.report)
        state.point |= {**step.report, **training_refresh(self.module.prepared, state, step)}
        if self.module.device.type == "cpu":  # elsewhere this would make the host wait for the device
            self.read_losses()
        if log:  # other points, such as a refresh's, hold no loss: that of one batch would make a saw-tooth
            self.read_losses()
            sums, state.since_logged = state.since_logged, {}
            self.latest_loss = sums["loss"] / sums["count"] if sums["count"] else None
            state.point = {
                "step": state.step,
                "progress/epoch": state.progress,
                "progress/epoch_step": step.epoch_step,
                "train/loss": self.latest_loss,
                **({"train/extra_loss": sums["extra_loss"] / (sums["count"] or 1)} if "extra_loss" in sums else {}),
                "train/lr": self.module.schedule.learning_rate,
                "train/grad_norm": float(self.module.gradient_norm),  # reading the losses has waited for it already
                "train/tokens": state.counts.get("real_tokens", 0),
                "padding/share": padding_shares({key: int(value) for key, value in sums.items()})["padding/share"],
                "speed/real_tokens_per_s": sums["real_tokens"] / sums["seconds"],
                **gpu_peak(self.module.device.type),
                **state.point,
            }

    def read_losses(self) -> None:
        """Bring the losses to the host, and stop at one that is not finite."""
        pending, self.module.losses = self.module.losses, []
        own = [{name: float(value) for name, value in sums.items()} for _, sums in pending]
        for rank, losses in enumerate(self.module.ranks.gather(own)):
            for (slot, _), sums in zip(pending, losses, strict=True):
                if not math.isfinite(total := sums["loss"] + sums.get("extra_loss", 0)):
                    raise self._not_finite(Slot(slot.step, slot.index - self.module.ranks.rank + rank), total)
                self._add(sums)

    def write(self, more: dict[str, Any] | None = None) -> None:
        state = self.state
        point, state.point = state.point | (more or {}), {}
        if point and self.module.ranks.first:
            point = {**self._position(), **point, "time/train_s": state.train_seconds}
            self._append(point)
            self.logger.log(point)

    def _write_from_callback(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Write a callback's metrics to metrics.jsonl. Lightning hands them to the other loggers itself."""
        values = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in metrics.items()}
        numbers = {
            key: value if isinstance(value, int) else float(value)
            for key, value in values.items()
            if isinstance(value, Real)
        }
        if numbers:
            self._append({**numbers, **self._position(), LIGHTNING_STEP: self.state.step if step is None else step})

    def _position(self) -> dict[str, Any]:
        return {"step": self.state.step, AXIS: self.state.progress}

    def _append(self, point: dict[str, Any]) -> None:
        with writing(self.folder.metrics_file), self.folder.metrics_file.open("ab") as file:
            file.write(to_json(point).encode() + b"\n")
            self.state.metrics_bytes = file.tell()

    def _add(self, amounts: dict[str, float]) -> None:
        for key, amount in amounts.items():
            self.state.since_logged[key] = self.state.since_logged.get(key, 0) + amount

    def _not_finite(self, slot: Slot, total: float) -> RunError:
        window = slot.step.window
        ids = window.table[ID].take(window.items.rows[slot.step.batches[slot.index].items]).to_pylist()
        return RunError(
            f"The loss is {total} at step {slot.step.epoch_step} of epoch {window.epoch}, on the rows with ids "
            f"{excerpt(', '.join(ids), 600)}. Earlier checkpoints are kept. Lower optim.lr, or look at those rows."
        )
