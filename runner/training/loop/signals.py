"""SIGTERM, SIGHUP and Ctrl-C ask the run to save and stop. Lightning's own handler would save nothing and exit 0."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from runner.errors import Interrupted

_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
STOPPING = (signal.SIGINT, signal.SIGTERM) if _UNDER_NOHUP else (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REQUEUE = signal.SIGUSR2  # submitit's, at pre-emption and before the time limit


class StopRequest:
    """A context manager. `number` is the first signal that came, or 0. A second Ctrl-C stops without saving.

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
