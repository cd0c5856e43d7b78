"""Any model with any task, as Lightning's module."""

import copy
import random
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytorch_lightning as lightning
import torch
from torch import Tensor

from runner.data.batch import Batch
from runner.data.epoch import Slot
from runner.data.seeds import Purpose, integer_seed
from runner.models.base import Model, ModelOutput
from runner.models.precision import FLOAT32, in_precision
from runner.models.user_model import UserModel
from runner.tasks.base import Scored, Task
from runner.tasks.running import ForwardPass, run_model
from runner.training.experiment import Prepared
from runner.training.loop.feedback import ItemLosses
from runner.training.loop.objective import ObjectiveCall
from runner.training.loop.schedule import Schedule
from runner.training.loop.state import RunState
from runner.training.ranks.group import Ranks


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Dropout draws from torch's global generator, Wav2Vec2's masking from numpy's, and users' code from any."""
    # torch.manual_seed would also record a stack trace for each kind of accelerator, which takes a millisecond.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """Return the norm of all gradients together. It stays on their device, so the host does not wait for it."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return torch.nn.utils.get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in gradients])


def clip_by_norm(parameters: Iterable[Tensor], most: float) -> Tensor:
    """Clip like torch's `clip_grad_norm_`. On a CPU, a norm under the limit spares the pass over the gradients."""
    parameters = list(parameters)
    norm = gradient_norm(parameters)
    if not (norm.is_cpu and most / (norm + 1e-6) >= 1):
        torch.nn.utils.clip_grads_with_norm_(parameters, most, norm)
    return norm


class Module(lightning.LightningModule):
    def __init__(self, model: Model, task: Task, prepared: Prepared, state: RunState, ranks: Ranks) -> None:
        super().__init__()
        self.model, self.task, self.prepared, self.state, self.ranks = model, task, prepared, state, ranks
        self.schedule = Schedule(prepared, state, ranks)
        # Each batch's "loss", "count", any "extra_loss" and an objective's "train/NAME". They stay on the device until
        # they are logged.
        self.losses: list[tuple[Slot, dict[str, Tensor]]] = []
        self.item_losses: list[ItemLosses] = []  # the same for each item, if the refresh asks for `loss`
        self.gradient_norm = torch.zeros(())  # the last step's, before clipping; it stays on the device too
        self.scored: list[Scored] = []
        self._written: dict[int, Any] = {}  # what this rank decoded of the split that is being evaluated, by row
        self.train_precision = self.test_precision = FLOAT32
        self._step_counts: list[Tensor] = []
        self._compiled: Any = None
        if prepared.experiment.trainer.compile:
            torch.compiler.reset()  # the graphs of a sweep's earlier jobs count towards the limit on recompiling
            # For any height and width, so that neither a new width nor a resume brings another graph.
            # Through `vars`, or the checkpoint would hold the weights under a second name.
            vars(self)["_compiled"] = torch.compile(model, dynamic=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Module":
        """Copy the model and share the rest of the run. Callbacks that average weights copy the whole module."""
        module = Module(copy.deepcopy(self.model, memo), self.task, self.prepared, self.state, self.ranks)
        module.train_precision, module.test_precision = self.train_precision, self.test_precision
        return module

    def forward(self, batch: Batch) -> Any:
        """Return the logits, for a callback that runs the model."""
        output = self.model(batch)
        return output.logits if isinstance(output, ModelOutput) else output

    def log(self, *arguments: Any, batch_size: int | None = None, **options: Any) -> None:
        """Weigh a callback's values by the batch's items. Lightning would search the batch's window for a size."""
        options["batch_size"] = batch_size or self.trainer.datamodule.batch_items  # type: ignore[attr-defined]
        super().log(*arguments, **options)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.schedule.make_optimizer(self.model, self.prepared.experiment.trainer.precision == "16-mixed")

    def seed_for(self, batch: Batch, passes: int = 0) -> None:
        """Seed the work on a batch, or the part of it that follows so many forward passes."""
        key = (*(batch.position.key if batch.position else ()), *([passes] if passes else ()))
        seed_everything(integer_seed(self.prepared.experiment.seed, Purpose.STEP, *key), self.device)

    def summed_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the terms to train on by name, each summed over the batch, and the count of its items or tokens."""
        by_item, counts, passes = self._losses_by_item(batch)
        if batch.position is not None:  # a trial batch has none
            self._note_skipped_rows(passes[0].logits, passes[0].batch)
            if batch.position.step.window.row_numbers is not None:
                counted = reduce(torch.add, by_item.values()).detach() * batch.weights, counts * batch.weights
                self.item_losses.append(ItemLosses(batch.position, batch.rows, *counted))
        weights = batch.weights if batch.row_weights is None else batch.weights * batch.row_weights
        terms = {name: (losses * weights).sum() for name, losses in by_item.items()}
        count = (counts * batch.weights).sum()
        if extras := [done.extra_loss for done in passes if done.extra_loss is not None]:
            # It is a mean, and the step divides by the count.
            terms["extra_loss"] = torch.stack(extras).mean() * count
        return terms, count

    def _losses_by_item(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor, list[ForwardPass]]:
        model = self.model if self._compiled is None else self._compiled
        run = partial(run_model, model, self.task, precision=self.train_precision)
        if (objective := self.prepared.experiment.objective) is None:
            result = run(batch)
            losses, counts = result.training_losses()
            return {"loss": losses}, counts, [result]
        offered = {
            "model": self.model.network if isinstance(self.model, UserModel) else self.model,
            "epoch": batch.position.key[0] if batch.position else 0,
            "progress": self.schedule.progress,
        }
        run = partial(run, needs_logits=self.state.objective_reads_logits)
        call = ObjectiveCall(objective, self.task, batch, run, partial(self.seed_for, batch), offered)
        try:
            terms = call.terms()
        except (TypeError, AttributeError):
            # A language model spares its logits, which take most of its memory, until an objective tries to read them.
            if self.state.objective_reads_logits or not call.lacks_logits:
                raise
        else:
            assert call.counts is not None
            return terms, call.counts, call.passes
        del call  # it holds the graph of each pass
        self.state.objective_reads_logits = True
        return self._losses_by_item(batch)

    def _note_skipped_rows(self, logits: Any, batch: Batch) -> None:
        for skipped in self.task.skipped_rows(logits, batch):
            new = [name for name in dict.fromkeys(skipped.names) if name not in self.state.skipped]
            self.state.skipped += new
            self.task.target.report_skipped(skipped)

    def score(self, batch: Batch) -> Scored:
        return run_model(self.model, self.task, batch, self.test_precision).score()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        terms, count = self.summed_losses(batch)
        sums = {name if name in ("loss", "extra_loss") else f"train/{name}": t.detach() for name, t in terms.items()}
        sums["loss"] = reduce(torch.add, (term for name, term in sums.items() if name != "extra_loss"))
        self.losses.append((batch.position, sums | {"count": count}))
        total = reduce(torch.add, terms.values())
        if self.prepared.pipeline.batches_a_step == 1:
            return total / count.clamp(min=1)
        self._step_counts.append(count)
        return total

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning has averaged the gradients of summed losses over the batches. Make that the mean over all items."""
        if self._step_counts:
            count = self.ranks.sum(torch.stack(self._step_counts).sum())
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            torch._foreach_mul_(gradients, self.prepared.pipeline.batches_a_step / count.clamp(min=1))
            self._step_counts.clear()

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Done here, since under mixed precision Lightning refuses to clip for a fused optimizer."""
        settings = self.prepared.experiment.trainer
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)
        most = settings.gradient_clip_val
        if most and settings.gradient_clip_algorithm == "norm":
            self.gradient_norm = clip_by_norm(self.model.parameters(), most)
            return
        self.gradient_norm = gradient_norm(self.model.parameters())
        if most:
            torch.nn.utils.clip_grad_value_(self.model.parameters(), most)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0:
            self._decode("val", self.prepared.val(self.state.epoch).table)
        self.scored.append(self.score(batch))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0:
            self._decode("test", self.prepared.corpus.test)
        self.scored.append(self.score(batch))

    def _decode(self, split: str, rows: Any) -> None:
        """Done within a step, where a callback's averaged weights are in place."""
        share = self.ranks.rank, self.ranks.count
        with in_precision(self.model, self.device, self.test_precision):
            self._written = self.task.decode_split(self.model, rows, self.prepared.eval_padding, split, share)

    def collect_scored(self) -> Scored:
        """Return every row of the split that was just evaluated, once, from all ranks."""
        parts, self.scored = self.ranks.gather(self.scored), []
        joined = self.task.join([scored for of_rank in parts for scored in of_rank])
        for of_rank in self.ranks.gather(self._written):
            for row, output in of_rank.items():
                joined.predictions[row] = output
        return joined
