"""Where a step of the product's own command goes: the time within a few of its functions, and the rest."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.optim import adam

from benchmarks.clock import own_time
from benchmarks.ours.training import train
from runner.data.tokenizers.ngrams import Ngrams
from runner.models.recurrent import Recurrent
from runner.training.loop.callback import RunCallback
from runner.training.loop.datamodule import DataModule
from runner.training.loop.module import Module

_PHASES = {
    "making the batch": (DataModule, "_fetch"),
    "finding n-grams, which a run does in the background": (Ngrams, "matrices"),
    "seeding, learning rate": (Module, "on_train_batch_start"),
    "forward: the RNN": (Recurrent, "forward"),
    "forward: embedding, pooling, loss": (Module, "training_step"),
    "backward": (Module, "backward"),
    "clipping": (Module, "configure_gradient_clipping"),
    "AdamW": (adam, "adam"),
    "logging, progress": (RunCallback, "after_batch"),
}
_REST = "Lightning's loop and hooks"


class _Stopwatch:
    """Each moment after the first step counts for the innermost phase that is running."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._running, self._since, self._warm = [_REST], 0.0, False

    def _lap(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        before, self._since = self._since, own_time()
        if self._warm:
            self.seconds[self._running[-1]] += self._since - before  # type: ignore[assignment]

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **named: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return function(*arguments, **named)
            self._lap()
            self._running.append(phase)
            result = function(*arguments, **named)
            self._lap()
            self._warm |= self._running.pop() == "AdamW"
            return result

        return wrapper


def profile(repeat: int, overrides: list[str], steps: int) -> dict[str, Any]:
    stopwatch = _Stopwatch()
    with ExitStack() as patches:
        for phase, (owner, name) in _PHASES.items():
            patches.enter_context(patch.object(owner, name, stopwatch.timed(phase, getattr(owner, name))))
        sample = train(repeat, overrides, steps)
    return {**sample, "phases": {phase: stopwatch.seconds[phase] / steps for phase in (*_PHASES, _REST)}}
