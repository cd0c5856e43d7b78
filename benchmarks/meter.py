"""One stopwatch for every training loop: it listens to torch's optimizers, and is told each batch's real tokens."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.clock import own_time
from benchmarks.launches import own_peak_bytes

_latest_mask: list[torch.Tensor] = []


def feed(mask: torch.Tensor) -> None:
    """Call with the mask of the batch that is about to be trained on."""
    _latest_mask[:] = [mask]


def peak_gigabytes() -> float:
    """Return the most that torch has allocated on the GPU, if one is in use, or else that this process has held."""
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else own_peak_bytes()) / 1e9


class _Enough(BaseException):
    """Not an Exception, so that no loop handles it."""


class Meter:
    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps
        self.ends: list[Any] = []  # of each step: seconds, or on a GPU an event, which makes nothing wait
        self.masks: list[torch.Tensor] = []

    def stamp(self, *hook_arguments: Any) -> None:
        self.masks.append(mask := _latest_mask.pop())
        if mask.is_cuda:
            self.ends.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self.ends.append(own_time())
        if len(self.ends) == self.most_steps:
            raise _Enough

    def sample(self) -> dict[str, float]:
        """From the end of the first step, which allocates the optimizer's state, to the end of the last."""
        first, last, masks = self.ends[0], self.ends[-1], self.masks[1:]
        if not masks:
            raise ValueError("Timing takes two steps or more.")
        if masks[0].is_cuda:
            last.synchronize()
        seconds = first.elapsed_time(last) / 1000 if masks[0].is_cuda else last - first
        tokens, positions = sum(int(each.sum()) for each in masks), sum(each.numel() for each in masks)
        return {"seconds": seconds, "steps": len(masks), "rate": tokens / seconds, "padding": 1 - tokens / positions}


@contextmanager
def metered(most_steps: int | None = None) -> Iterator[Meter]:
    """Ends the block after `most_steps`."""
    meter = Meter(most_steps)
    with register_optimizer_step_post_hook(meter.stamp), suppress(_Enough):
        yield meter
