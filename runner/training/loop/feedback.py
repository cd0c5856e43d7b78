"""Collects what training finds out, and hands it to the pipeline between two epochs.

Every rank holds all of it and so does the checkpoint, which is why an epoch's batches are the same after a resume.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.console import notice
from runner.data.epoch import Slot
from runner.data.feedback import ADDED, Feedback
from runner.data.transforms.apply import apply_transforms
from runner.errors import require
from runner.tasks.predictor import Predictor
from runner.tasks.running import evaluating
from runner.training.experiment import Prepared
from runner.training.loop.state import RunState
from runner.training.ranks.group import Ranks

_ROWS_TO_TRY = 64


@dataclass(frozen=True)
class ItemLosses:
    """One batch's losses. They stay on the device until the run logs or saves, so that no step waits for them."""

    slot: Slot
    rows: Tensor  # [items]: places in the window's table
    losses: Tensor  # [items]: sums over what `counts` counts
    counts: Tensor  # [items]: 0 in a batch that only evens out the ranks

    def on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of each item's row in the corpus, and float32 [items, 2] of its loss and its count."""
        row_numbers = self.slot.step.window.row_numbers
        assert row_numbers is not None
        sums = torch.stack([self.losses.float(), self.counts.float()], dim=1)
        numbers = row_numbers[self.rows.cpu().numpy()]
        return numbers[numbers != ADDED], sums.cpu().numpy()[numbers != ADDED]


class FeedbackTracker:
    lend_model: Callable[[], Predictor]  # set by the job. Every rank calls it, and the first can use what it gives.

    def __init__(self, prepared: Prepared, state: RunState, ranks: Ranks) -> None:
        self.pipeline, self.state, self.ranks = prepared.pipeline, state, ranks
        refresh = self.pipeline.refresh
        self.active = bool(refresh.depends_on_training) and not prepared.experiment.trainer.overfit_batches
        self.pipeline.feedback = Feedback(state.position.epoch)  # until a checkpoint's is loaded
        self.pipeline.from_model = {}
        require(
            self.active or not refresh.asks_for("model"),
            "trainer.overfit_batches cannot apply to a refresh that runs the model. Remove one of them.",
        )
        self.scores: dict[str, Any] = {}  # of the last validation
        self._sums: np.ndarray | None = None  # float32 [rows, 2]: each row's loss and count in this epoch so far
        if self.active and refresh.asks_for("loss"):
            self._sums = np.zeros((sum(prepared.corpus.row_counts().values()), 2), dtype=np.float32)
        self._stage_starts: dict[int, int] = {}  # the epoch at which each stage that waited for a plateau began

    @property
    def awaits_plateau(self) -> bool:
        """Whether the next stage starts on a plateau. Early stopping waits for that stage."""
        return self.active and self.pipeline.refresh.plateau_after(self.state.epoch) is not None

    def add_losses(self, batches: list[ItemLosses]) -> None:
        """Record the losses of a batch's items. Every rank calls this with its own batches of the same steps."""
        if self._sums is None:
            return
        # In the order of the batches, so that the rounding does not depend on how many were read at once.
        for of_all_ranks in zip(*self.ranks.gather([batch.on_host() for batch in batches]), strict=True):
            for rows, sums in of_all_ranks:
                np.add.at(self._sums, rows, sums)

    def start(self) -> None:
        """Give the pipeline what it lacks at the run's position, before the first step or after a resume."""
        if self.pipeline.feedback.epoch == self.state.position.epoch:
            self._ask_model(tries_stages=not self.state.step)
        self.begin_next_epoch()

    def begin_next_epoch(self) -> None:
        """If an epoch and its validation have just ended, give the pipeline what it needs for the next one."""
        pipeline, state, epoch = self.pipeline, self.state, self.state.position.epoch
        if not self.active or state.done or state.validation_due or epoch == pipeline.feedback.epoch:
            return
        self._start_stage_on_plateau(epoch)
        pipeline.feedback = Feedback(epoch, self.scores, self._latest_losses())
        if pipeline.refresh.refreshes_at(epoch):
            pipeline.refresh_feedback = pipeline.feedback
        self._ask_model()

    def _ask_model(self, tries_stages: bool = False) -> None:
        """Have the first rank make the epoch's items, if a transform runs the model.

        With `tries_stages`, those of later stages are tried on a few rows, so that a faulty one fails at the start.
        """
        pipeline, position = self.pipeline, self.state.position
        now, corpus = pipeline.refresh.stage(position.epoch), pipeline.corpus
        later = [stage for stage in pipeline.refresh.reachable if tries_stages and stage.transforms != now.transforms]
        if not any(stage.runs_model for stage in (now, *later)):
            pipeline.from_model = {}
            return
        predictor = self.lend_model()

        def ask() -> dict[tuple[int, ...], pa.Table]:
            with evaluating(predictor.model):
                for stage in filter(lambda stage: stage.runs_model, later):
                    rows, feedback = corpus.train.slice(0, _ROWS_TO_TRY), Feedback(model=predictor)
                    apply_transforms(stage.transforms, rows, corpus, pipeline.workers, 0, feedback=feedback)
                return pipeline.ask_model(position, predictor) if now.runs_model else {}

        pipeline.from_model = self.ranks.from_first(ask)

    def _latest_losses(self) -> np.ndarray | None:
        """Return each row's latest loss. A row that the epoch did not train on keeps the loss that it had."""
        if self._sums is None:
            return None
        losses = self.pipeline.feedback.losses_of(np.arange(len(self._sums)))
        totals, counts = self._sums.T
        np.divide(totals, counts, out=losses, where=counts > 0)
        self._sums.fill(0)
        return losses

    def _start_stage_on_plateau(self, epoch: int) -> None:
        refresh, state = self.pipeline.refresh, self.state
        number = refresh.plateau_after(epoch)
        if number is None:
            return
        if refresh.stage(epoch).epoch == epoch:  # the stage before it only begins now, and the count with it
            state.checks_without_gain = 0
        elif state.checks_without_gain >= refresh.stages[number].plateau:
            notice(
                f"The stage refresh.stages.{number - 1} starts at epoch {epoch}, after "
                f"{state.checks_without_gain} validation(s) without a better score."
            )
            self._stage_starts[number] = epoch
            self.pipeline.refresh = refresh.started(self._stage_starts)
            state.checks_without_gain = 0
            state.point["refresh/stage"] = number - 1

    def tell_of_unused_stages(self) -> None:
        for number, stage in enumerate(self.pipeline.refresh.stages):
            if self.active and stage.plateau and number not in self._stage_starts:
                notice(f"The stage refresh.stages.{number - 1} did not start: no plateau came in time.")

    def state_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, which `torch.load(weights_only=True)` reads."""
        return {
            "scores": self.scores,
            "sums": _as_tensor(self._sums),
            "stage_starts": self._stage_starts,
            "at_epoch": _stored(self.pipeline.feedback),
            "at_refresh": _stored(self.pipeline.refresh_feedback),
            "from_model": [(key, _as_bytes(table)) for key, table in (self.pipeline.from_model or {}).items()],
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        pipeline = self.pipeline
        self.scores, self._stage_starts = stored["scores"], stored["stage_starts"]
        if stored["sums"] is not None:  # a function may have been edited to ask for `loss` since
            self._sums = None if self._sums is None else _as_array(stored["sums"])
        pipeline.refresh = pipeline.refresh.started(self._stage_starts)
        pipeline.feedback, pipeline.refresh_feedback = _restored(stored["at_epoch"]), _restored(stored["at_refresh"])
        pipeline.from_model = {tuple(key): _as_table(data) for key, data in stored.get("from_model", ())}


def _as_bytes(table: pa.Table) -> Tensor:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return torch.tensor(np.frombuffer(sink.getvalue(), np.uint8))


def _as_table(data: Tensor) -> pa.Table:
    return pa.ipc.open_stream(data.numpy().tobytes()).read_all()


def _as_tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else torch.tensor(array)


def _as_array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()


def _stored(feedback: Feedback) -> dict[str, Any]:
    return {"epoch": feedback.epoch, "scores": dict(feedback.scores), "losses": _as_tensor(feedback.losses)}


def _restored(stored: dict[str, Any]) -> Feedback:
    return Feedback(stored["epoch"], stored["scores"], _as_array(stored["losses"]))
