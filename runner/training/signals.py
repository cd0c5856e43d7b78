"""SIGTERM and Ctrl-C ask the run to save and stop. Lightning's own handler would save nothing and exit 0."""

import signal
import threading
from typing import Any

from runner.errors import Interrupted

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """A context manager. `number` is the signal that came, or 0. A second Ctrl-C stops without saving."""

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        self._before = {each: signal.getsignal(each) for each in _STOPPING}
        self.listen()
        return self

    def __exit__(self, *error: object) -> None:
        self._install(self._before)

    def listen(self) -> None:
        self._install(dict.fromkeys(_STOPPING, self._note))

    def _install(self, handlers: dict[int, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.number == number == signal.SIGINT:
            raise Interrupted(number)
        self.number = number
