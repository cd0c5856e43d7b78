"""Schedules, optimizers and models with their own losses, as a user would write them."""

import signal
from pathlib import Path

import pytorch_lightning as lightning
import torch
from own_models import Bag


def halfway(done, low: float = 0.25):
    return 1.0 if done < 0.5 else low


class HeadOnly(torch.optim.SGD):
    """Makes two groups by itself, the first at a rate of 0."""

    def __init__(self, parameters, lr):
        super().__init__([{"params": parameters[:1], "lr": 0.0}, {"params": parameters[1:]}], lr=lr)


class Regularised(Bag):
    def forward(self, input_ids, attention_mask):
        return {"logits": super().forward(input_ids, attention_mask), "extra_loss": self.head.weight.square().sum()}


class OwnLoss(Bag):
    def loss(self, logits, labels):
        return logits.sum()


class ReturnsLoss(Bag):
    def forward(self, input_ids, attention_mask):
        logits = super().forward(input_ids, attention_mask)
        return {"logits": logits, "loss": logits.sum()}


class OwnStep(Bag, lightning.LightningModule):
    def training_step(self, batch, index):
        return self(**batch).sum()


class StopOnce(lightning.Callback):
    """Sends SIGTERM in the eighth step, the first time that it gets there."""

    def __init__(self, marker: str):
        self.marker = Path(marker)

    def on_train_batch_start(self, trainer, *hook_arguments):
        if trainer.global_step == 7 and not self.marker.exists():
            self.marker.touch()
            signal.raise_signal(signal.SIGTERM)
