"""Keeps a sweep going when its process dies in a job, as it does when the machine's memory runs out.

The command forks before torch is imported. The child runs the whole sweep, so its jobs share the imports and the open
data. The parent only waits, and if the child dies in a job, forks another that passes over the jobs already tried.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from runner.data.background import exit_with
from runner.training.process import StopRequest

_ORPHANS_END_S = 1.0  # the dead child's workers hold its locks until they notice


@dataclass
class JobJournal:
    """The child notes in `file` when each job begins and ends. The rest is what the parent read of earlier children."""

    file: IO[bytes]
    tried: set[int] = field(default_factory=set)
    deaths: dict[int, str] = field(default_factory=dict)  # how the process ended, by the number of its job

    @contextmanager
    def running(self, number: int) -> Iterator[None]:
        self.file.write(b"%d " % number)
        try:
            yield
        finally:
            with suppress(OSError):
                self.file.write(b"\n")

    def take_unfinished_job(self) -> int | None:
        """Empty the file into `tried`, and return the job that began and did not end, if any."""
        self.file.seek(0)
        notes = self.file.read()
        self.file.seek(0)
        self.file.truncate()
        self.tried.update(map(int, notes.split()))
        return int(notes.split()[-1]) if notes.endswith(b" ") else None


def is_our_process() -> bool:
    """Tell whether this is `python -m runner`. Another program that calls our code must not be forked."""
    return getattr(sys.modules["__main__"].__spec__, "name", None) == "runner.__main__"


def supervise() -> JobJournal:
    """Return in a child process, which goes on with the command. The parent exits as its last child does."""
    journal, parent = JobJournal(tempfile.TemporaryFile(buffering=0)), os.getpid()  # noqa: SIM115
    while child := os.fork():
        code, stopped_by = _wait_for(child)
        number = journal.take_unfinished_job()
        if number is None or stopped_by:
            sys.exit(128 + stopped_by if stopped_by and code else code if code >= 0 else 128 - code)
        journal.deaths[number] = how_it_ended(code)
        time.sleep(_ORPHANS_END_S)
    exit_with(parent)
    return journal


def _wait_for(child: int) -> tuple[int, int]:
    """Return the child's exit code, and the signal that asked for a stop meanwhile, or 0."""
    # Never SIGINT: a terminal sends the child that too, and a second one would skip the save.
    with StopRequest(lambda: _terminate(child)) as stop:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), stop.number


def _terminate(child: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGTERM)


def how_it_ended(code: int) -> str:
    """Describe the exit code of a process, which is negative if a signal ended it."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when the machine's memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
