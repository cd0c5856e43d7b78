"""console.log: a copy of what a run prints, which also goes to the loggers that may have the data's text."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from runner.console import printable, redacted, unless_closed

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class ConsoleLog:
    """Holds the lines that are printed before the run has a folder, and passes them on once it has one."""

    def __init__(self, keeps: bool = True) -> None:
        """Of several ranks only the first `keeps` its lines. The others are only guarded against a closed pipe."""
        self._keeps = keeps
        self._held: list[str] = []
        self._destination: tuple[Path, Callable[[str], None]] | None = None

    def write_to(self, file: Path, listener: Callable[[str], None]) -> None:
        self._destination = file, listener
        held, self._held = self._held, []
        for line in held:
            self.add(line)

    def add(self, line: str) -> None:
        if self._destination is None:
            if self._keeps:
                self._held.append(line)
            return
        file, listener = self._destination
        line = printable(redacted(_TERMINAL_CODE.sub("", line)))
        # A full disk is reported by the writes that the run depends on, and not by a print.
        with contextlib.suppress(OSError), file.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(line + "\n")
        listener(line)

    @contextlib.contextmanager
    def capturing(self) -> Iterator["ConsoleLog"]:
        """Copy sys.stdout and sys.stderr during the block, and then put the original objects back."""
        out: Any = _Tee(sys.stdout, self.add)
        err: Any = _Tee(sys.stderr, self.add)
        with (
            contextlib.closing(out.copy),
            contextlib.closing(err.copy),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            yield self


class _Lines:
    """Joins written text into whole lines. Of a line that a progress bar redraws, it keeps the last state."""

    def __init__(self, receive: Callable[[str], None]) -> None:
        self._receive, self._unfinished = receive, ""
        self._process: int | None = os.getpid()

    def write(self, text: str) -> None:
        if self._process != os.getpid():  # a forked worker must not use its parent's connection to W&B
            return
        pieces = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        *lines, self._unfinished = (piece.rpartition("\r")[2] for piece in pieces)
        for line in lines:
            self._receive(line)

    def close(self) -> None:
        """Stop copying. A logging handler that was made during the run may keep the stream for good."""
        if _TERMINAL_CODE.sub("", self._unfinished):
            self.write("\n")
        self._process = None


class _Tee:
    def __init__(self, stream: TextIO, receive: Callable[[str], None]) -> None:
        self._stream, self.copy = stream, _Lines(receive)

    def write(self, text: str) -> int:
        with unless_closed(self._stream):
            self._stream.write(text)
        self.copy.write(text)
        return len(text)

    def flush(self) -> None:
        with unless_closed(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
