"""Models as a user would write them, and ones with the usual slips."""

import numpy as np
import torch
from torch import nn

from runner.tasks.regression.task import Regression


class Bag(nn.Module):
    def __init__(self, vocab_size, num_outputs, width: int = 8):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, num_outputs)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return self.head((self.embedding(input_ids) * mask).sum(1) / mask.sum(1).clamp(min=1))


class Terse(Bag):
    def forward(self, t):
        return super().forward(t, torch.ones_like(t))


class Misspelt(Bag):
    def forward(self, input_ids, attention_msk):
        return super().forward(input_ids, attention_msk)


class Unpooled(Bag):
    def forward(self, input_ids, attention_mask):
        return self.head(self.embedding(input_ids))


class Broken(Bag):
    def forward(self, input_ids, attention_mask):
        return {}["a slip of the user's"]


class Peeking(Bag):
    def forward(self, input_ids, attention_mask):
        return self.head(self.embedding(input_ids.flip(1)))


class Recording(Bag):
    seen = []

    def forward(self, input_ids, attention_mask):
        if self.training:
            self.seen.append(input_ids.tolist())
        return super().forward(input_ids, attention_mask)


class Normed(Bag):
    def __init__(self, vocab_size, num_outputs):
        super().__init__(vocab_size, num_outputs)
        self.head = nn.Sequential(nn.BatchNorm1d(8), self.head)


class MeanError(Regression):
    def metrics(self, scored, rows):
        return {"rmse": np.abs(scored.predictions - self.target.truth(rows)).mean()}


def poison(batch, rng, step: int):
    if batch.position is not None and batch.position.step.epoch_step == step:
        batch.dense["numeric"] = batch.dense["numeric"] * float("nan")
    return batch
