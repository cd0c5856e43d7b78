"""The one way to run a model on a batch, for training, checks, scoring, `predict` and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch
from runner.models.base import ModelOutput
from runner.models.precision import FLOAT32, autocast, in_precision
from runner.tasks.base import Scored, Task


@dataclass
class ForwardPass:
    """What a model made of a batch. All logits are in float32 and in the shape that the task expects."""

    task: Task
    batch: Batch  # on the model's device
    logits: Any
    members: list[Any]  # the logits of each member of an ensemble, in training
    extra_loss: Tensor | None  # what a user's model adds to the task's loss in training, as a mean for the batch

    def score(self) -> Scored:
        with autocast(self.batch.rows.device, FLOAT32):
            return self.task.score(self.logits, self.batch)

    def training_losses(self) -> tuple[Tensor, Tensor]:
        """Return each item's loss to train on, and the number of terms in it.

        Each member learns from a loss of its own. That adds to the gradient and not to the value, so that the loss
        which is logged is that of the prediction.
        """
        with autocast(self.batch.rows.device, FLOAT32):
            losses, counts = self.task.training_losses(self.logits, self.batch)
            for member in self.members:
                own = self.task.training_losses(member, self.batch)[0] / len(self.members)
                losses = losses + (own - own.detach())
        return losses, counts


def run_model(
    model: nn.Module, task: Task, batch: Batch, precision: str = FLOAT32, needs_logits: bool = False
) -> ForwardPass:
    """Run the model on its own device, in the mode that it is in. The batch may hold numpy arrays or tensors."""
    device = device_of(model)
    batch = batch.map(partial(torch.as_tensor, device=device))
    # Such a model has no use for the target but to work out the losses itself, and then it gives no logits.
    given = replace(batch, target=None) if task.model_may_score and (needs_logits or task.needs_logits) else batch
    with in_precision(model, device, precision):
        output = task.target.run(model, given)
    logits, members, extra_loss = output if isinstance(output, ModelOutput) else ModelOutput(output)
    with autocast(device, FLOAT32):
        shaped, *of_members = (task.shaped(each, batch) for each in (logits, *members))
    return ForwardPass(task, batch, shaped, of_members, extra_loss)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and afterwards put each layer back into the mode that it was in."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training
