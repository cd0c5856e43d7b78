"""The points that a run logs: what they hold, and how they get to metrics.jsonl and the other loggers.

The sums behind them live in the RunState, so they resume.
"""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import pyarrow as pa
import xxhash
from torch import Tensor

from runner.console import excerpt, notice
from runner.data.cache import digest_texts
from runner.data.corpus import ID
from runner.data.epoch import Slot, Step
from runner.data.items import Items
from runner.data.padding.steps import padding_shares
from runner.data.split import as_plain_text
from runner.errors import RunError
from runner.runs.atomic import writing
from runner.runs.folder import AXIS, RunFolder, to_json
from runner.training.experiment import Prepared
from runner.training.loggers import LIGHTNING_STEP, Logger, Loggers
from runner.training.loop.module import Module
from runner.training.loop.state import RunState
from runner.training.memory import gpu_peak

_EXAMPLES = 3
_EPOCHS_SHOWN = 3


@dataclass
class MetricsFile(Logger):
    """metrics.jsonl, which is the record. A resume cuts it back to the checkpoint, so it holds each point once."""

    folder: RunFolder
    state: RunState

    def rewind(self) -> list[dict[str, Any]]:
        """Drop what was logged after the run's state, and return the points that stay."""
        path = self.folder.metrics_file
        with writing(path):
            path.touch()
            os.truncate(path, min(self.state.metrics_bytes, path.stat().st_size))
        return self.folder.metrics()

    def log(self, point: Mapping[str, Any]) -> None:
        with writing(self.folder.metrics_file), self.folder.metrics_file.open("ab") as file:
            file.write(to_json(point).encode() + b"\n")
            self.state.metrics_bytes = file.tell()

    def log_from_callback(self, metrics: Mapping[str, Any], position: Mapping[str, Any], step: int) -> None:
        values = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in metrics.items()}
        numbers = {
            key: value if isinstance(value, int) else float(value)
            for key, value in values.items()
            if isinstance(value, Real)
        }
        if numbers:
            self.log({**numbers, **position, LIGHTNING_STEP: step})


class MetricsLog:
    """Adds up the steps' figures on every rank. Only the first rank has `loggers`."""

    def __init__(self, module: Module, folder: RunFolder) -> None:
        self.module, self.state = module, module.state
        self.latest_loss: float | None = None
        self.loggers = Loggers([])
        if module.ranks.first:
            file, chosen = MetricsFile(folder, self.state), module.prepared.experiment.logger
            chosen.resume(file.rewind())
            self.loggers = Loggers([*chosen.members, file])

    @property
    def position(self) -> dict[str, Any]:
        return {"step": self.state.step, AXIS: self.state.progress}

    def add_step(self, step: Step, seconds: float, log: bool) -> None:
        state, counts = self.state, step.counts()
        state.counts = dict(Counter(state.counts) + counts)
        state.step_seconds += seconds
        self._add({**counts, "seconds": seconds})
        if step.report:
            state.source_report = dict(step.report)
        state.point |= {**step.report, **_training_refresh(self.module.prepared, state, step)}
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
                **{key: value / (sums["count"] or 1) for key, value in sums.items() if key.startswith("train/")},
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

    def add_validation(self, scores: Mapping[str, Any]) -> None:
        self.state.point |= {**scores, **_validation_refresh(self.module.prepared, self.state)}

    def write(self) -> None:
        """Log what has been added since the last point, if anything."""
        point, self.state.point = self.state.point, {}
        if point:
            self.loggers.log({**self.position, **point, "time/train_s": self.state.train_seconds})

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


def _training_refresh(prepared: Prepared, state: RunState, step: Step) -> dict[str, Any]:
    """Return the `refresh/*` keys once all windows of an epoch whose items were redrawn have been seen."""
    window, refresh = step.window, prepared.pipeline.refresh
    if "train" not in refresh.splits or not refresh.refreshes_at(window.epoch):
        return {}
    if step.number == 0:
        _add_items(state.refresh, prepared, window.table, window.items)
    if not state.refresh or not (window.source.end == 1 or step.ends_epoch):
        return {}
    sums, state.refresh = state.refresh, {}
    return _refresh_keys(sums, prepared, window.epoch, "Refresh", "refresh")


def _validation_refresh(prepared: Prepared, state: RunState) -> dict[str, Any]:
    """Return the keys under `refresh/val`, if this validation is the first on rows that were redrawn."""
    refresh = prepared.pipeline.refresh
    epoch = refresh.latest(state.epoch)
    if "val" not in refresh.splits or not refresh.refreshes_at(epoch) or epoch == state.val_refresh:
        return {}
    state.val_refresh = epoch
    held_out, sums = prepared.val(state.epoch), dict[str, Any]()
    _add_items(sums, prepared, held_out.table, held_out.items)
    return _refresh_keys(sums, prepared, epoch, "Refresh of the validation rows", "refresh/val")


def _add_items(sums: dict[str, Any], prepared: Prepared, table: pa.Table, items: Items) -> None:
    first_texts = table[prepared.corpus.columns.inputs[0]][:_EXAMPLES].to_pylist()
    sums.setdefault("examples", [excerpt(text, 100) for text in first_texts])
    sums["items"] = sums.get("items", 0) + len(table)
    sums["tokens"] = sums.get("tokens", 0) + int(items.lengths.sum())
    columns = [as_plain_text(table[name]) for name in table.column_names if not name.startswith("_")]
    # A sum, because the windows come in a new order each epoch.
    sums["digest"] = (sums.get("digest", 0) + xxhash.xxh32_intdigest(digest_texts(columns).encode())) % 2**32


def _refresh_keys(sums: dict[str, Any], prepared: Prepared, epoch: int, title: str, prefix: str) -> dict[str, Any]:
    sums["digest"] = f"{sums['digest']:08x}"
    if epoch < _EPOCHS_SHOWN or epoch == prepared.pipeline.refresh.stage(epoch).epoch:
        shown = "".join(f"\n  {example}" for example in sums["examples"])
        if epoch == _EPOCHS_SHOWN - 1:
            shown += "\n  Later refreshes are in metrics.jsonl only."
        notice(
            f"{title} at epoch {epoch}: {sums['items']:,} items, {sums['tokens']:,} tokens, digest "
            f"{sums['digest']}{shown}"
        )
    return {f"{prefix}/{key}": value for key, value in sums.items()}
