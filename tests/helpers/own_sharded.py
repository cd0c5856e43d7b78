"""Models and an optimizer of a user's that are hard to shard."""

import os

import torch
from torch import nn


def _block(width):
    return nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1), nn.Unflatten(1, (1, width)), nn.Flatten())


class Awkward(nn.Module):
    """It has running statistics, a weight that one rank alone uses, one that none uses, and blocks that are not free.

    In evaluation it takes the rows one by one, so ranks with batches of other heights call its blocks unequally often.
    """

    def __init__(self, vocab_size, num_outputs, skips=False):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocab_size, 8), nn.BatchNorm1d(8)
        self.blocks = nn.ModuleList(_block(8) for _ in range(4))
        self.tied, self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, num_outputs)
        self.tied.weight = self.blocks[2][0].weight
        self.shift = nn.Parameter(torch.zeros(8))
        self.skips = skips

    def forward(self, input_ids, attention_mask):
        values = self.norm((self.embedding(input_ids) * attention_mask[..., None]).sum(1))
        is_second_rank = self.training and os.environ.get("RANK") == "1"
        if is_second_rank:
            values = values + self.shift
        rows = []
        for part in [values] if self.training else values.split(1):
            for block in self.blocks[1:] if self.skips and is_second_rank else self.blocks:
                part = part + block(part).tanh_()  # in place, on a view
            rows.append(part)
        return self.head(self.tied(torch.cat(rows)) + self.blocks[3][0].bias)


class ByColumn(torch.optim.Optimizer):
    """Its state has one number for each column of a weight."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["scale"] = weight.grad.abs().sum(0)
