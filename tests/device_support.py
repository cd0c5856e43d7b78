"""Models and a task that watch what they are given, or run out of memory on purpose."""

import torch
from torch import nn

from runner.tasks.classify import Binary

SEEN = []


class Watched(nn.Module):
    def __init__(self, vocab_size, num_outputs, room: int = 10**9, normalised: bool = False):
        super().__init__()
        self.table, self.head, self.room = nn.Embedding(vocab_size, 8), nn.Linear(8, num_outputs), room
        self.norm = nn.BatchNorm1d(8) if normalised else nn.Identity()

    def forward(self, input_ids):
        if input_ids.numel() > self.room:
            torch.empty(2**60, dtype=torch.uint8, device=input_ids.device)  # more than any allocator has
        logits = self.head(self.norm(self.table(input_ids).mean(1)))
        SEEN.append({"training": self.training, "shape": tuple(input_ids.shape), "dtype": logits.dtype})
        return logits


class WatchedBinary(Binary):
    def losses(self, logits, batch):
        SEEN.append({"loss_dtype": (logits @ logits.T).dtype})  # autocast, if still on, would make this bfloat16
        return super().losses(logits, batch)
