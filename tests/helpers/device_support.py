"""Models and a task that watch what they are given, or run out of memory on purpose."""

import weakref

import torch
from pytorch_lightning import Callback
from torch import nn

from runner.tasks.classification.task import Binary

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
        SEEN[-1] |= {
            "device": input_ids.device.type,
            "has_gradients": self.head.weight.grad is not None,
            "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
            "model": weakref.ref(self),
        }
        return logits


class Packing(nn.Module):
    """An LSTM as tutorials write it."""

    def __init__(self, vocab_size, num_outputs):
        super().__init__()
        self.table, self.before = nn.Embedding(vocab_size, 8), nn.Linear(8, 8)
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, num_outputs)

    def forward(self, input_ids, lengths):
        values = self.before(self.table(input_ids))
        packed = nn.utils.rnn.pack_padded_sequence(values, lengths, batch_first=True, enforce_sorted=False)
        start = values.new_zeros(1, len(values), 8)
        last = self.lstm(packed, hx=(start, start))[1][0][0]
        SEEN.append({"rnn_dtype": last.dtype})
        return self.head(last)


class AfterFit(Callback):
    def on_fit_end(self, trainer, module):
        (optimizer,) = trainer.optimizers
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        SEEN.append({"after_fit": [{each.device.type for each in group} for group in (module.parameters(), moments)]})


class WatchedBinary(Binary):
    def losses(self, logits, batch):
        SEEN.append({"loss_dtype": (logits @ logits.T).dtype})  # autocast, if still on, would make this bfloat16
        return super().losses(logits, batch)
