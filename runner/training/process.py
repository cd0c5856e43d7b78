"""What a run does to its process: it listens for signals, and changes settings that hold for all code in it.

The command line tunes those settings for speed, and a call from Python puts them back.
"""

import contextlib
import ctypes
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from runner.errors import Interrupted

_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
STOPPING = (signal.SIGINT, signal.SIGTERM) if _UNDER_NOHUP else (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REQUEUE = signal.SIGUSR2  # submitit's, at pre-emption and before the time limit

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_is_guest = ContextVar("is_guest", default=False)  # the process is a user's script or notebook, and not ours to tune
_one_at_a_time = threading.RLock()


class StopRequest:
    """Within it, SIGTERM, SIGHUP and Ctrl-C ask the run to save and stop. Lightning would save nothing and exit 0.

    `number` is the first signal that came, or 0. A second Ctrl-C stops without saving.
    submitit's handler requeues and exits at once, so its signal is held back until the block has saved and ended.
    """

    def __init__(self, on_signal: Callable[[], object] = lambda: None) -> None:
        self.number = 0
        self._on_signal = on_signal
        self._seen: set[int] = set()
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        heard = [*STOPPING, REQUEUE] if callable(signal.getsignal(REQUEUE)) else list(STOPPING)
        self._before = {number: signal.getsignal(number) for number in heard}
        self._install(dict.fromkeys(heard, self._note))
        return self

    def __exit__(self, *error: object) -> None:
        self._install(self._before)
        if REQUEUE in self._seen:
            signal.raise_signal(REQUEUE)

    def _install(self, handlers: dict[int, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._seen:
            raise Interrupted(number)
        self._seen.add(number)
        self.number = self.number or number
        self._on_signal()


@contextlib.contextmanager
def importing_lightning() -> Iterator[None]:
    """The import makes objects that all stay, and looking for garbage among them takes a sixth of its time."""
    if _is_guest.get() or "pytorch_lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.collect()  # or what is garbage now would be frozen too
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def ask_for_huge_pages() -> None:
    """Fresh memory for a large tensor costs a fifth as much in pages of 2 MB. Call this before torch is imported."""
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory(of_any_size: bool = False) -> None:
    """glibc would hand each step's tensors back to the system, and take a page fault for every 4 KB in the next.

    `of_any_size` is for training a large model on a CPU, whose gradients are over any threshold that glibc takes.
    """
    if sys.platform == "linux" and not _is_guest.get():
        with contextlib.suppress(AttributeError, OSError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # what glibc raises it to by itself, until the other is set
            mallopt(_M_TRIM_THRESHOLD, -1 if of_any_size else 1 << 30)  # -1: never
            mallopt(_M_MMAP_MAX, 0 if of_any_size else 65536)  # its default


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    """Put back whatever a run, or a library that it calls, changes in the process, and skip what cannot be undone.

    Threads take turns, since two runs that shared the global random generators could not be repeated.
    """
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.callback(_is_guest.reset, _is_guest.set(True))
        stack.callback(_restore_environment, dict(os.environ))
        stack.enter_context(warnings.catch_warnings())
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                stack.callback(_restore_level, logger, logger.level)
        _keep_generators_and_torch_flags(stack)
        if "WANDB_SERVICE" not in os.environ:
            stack.callback(_stop_wandb_service)
        if "" not in sys.path and (here := os.getcwd()) not in sys.path:  # as `python -m runner` finds own modules
            sys.path.append(here)
            stack.callback(sys.path.remove, here)
        yield


def _keep_generators_and_torch_flags(stack: contextlib.ExitStack) -> None:
    import numpy as np
    import torch

    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    # Asking for a GPU's generator would start CUDA, after which the process can no longer fork its own ranks.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    stack.callback(torch.use_deterministic_algorithms, deterministic, warn_only=warn_only)
    stack.enter_context(torch.enable_grad())


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _restore_level(logger: logging.Logger, level: int) -> None:
    if logger.level != level:  # setting a level clears the cache of every logger
        logger.setLevel(level)


def _stop_wandb_service() -> None:
    """W&B names its background process in this variable, and would keep it until Python exits."""
    if "WANDB_SERVICE" in os.environ:
        import wandb

        wandb.teardown()
