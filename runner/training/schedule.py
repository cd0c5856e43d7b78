"""Sets the learning rates before each step."""

from typing import Any

import pytorch_lightning as lightning
import torch
from torch import nn

from runner.data.batch import Batch
from runner.training.experiment import Prepared
from runner.training.ranks import Ranks
from runner.training.state import RunState


class Schedule(lightning.Callback):
    """Makes the optimizer and sets its rates. It goes before all other callbacks, so that they see the true rates."""

    def __init__(self, prepared: Prepared, state: RunState, ranks: Ranks) -> None:
        self.prepared, self.state, self.ranks = prepared, state, ranks
        self.learning_rate = 0.0
        self.tokens_are_spent = False  # once the step that is under way has ended

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.prepared.experiment.optim.build(model)
        return optimizer

    def on_train_batch_start(self, trainer: lightning.Trainer, module: Any, batch: Batch, batch_idx: int) -> None:
        experiment, step = self.prepared.experiment, batch.position.step
        # The middle of the step, so that neither the first nor the last is taken at a rate of 0.
        done = (step.progress_before + step.progress) / 2 / self.prepared.epochs
        if experiment.trainer.max_steps:
            done = max(done, (self.state.step + 0.5) / experiment.trainer.max_steps)
        if budget := experiment.trainer.max_tokens:
            before, tokens = self.state.counts.get("real_tokens", 0), step.counts()["real_tokens"]
            self.tokens_are_spent = before + tokens >= budget
            done = max(done, (before + min(before + tokens, budget)) / 2 / budget)
        self.learning_rate = experiment.optim.rate(done)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate
