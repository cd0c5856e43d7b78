"""Notices and progress. Both go to standard error, so that standard output holds results alone."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_?KEY)$")
_SECRET_SHAPE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)")
_SHORTEST_SECRET = 16  # a shorter value, such as "postgres", may be part of a path by chance
_SECONDS_BETWEEN_LINES = 15.0
_muted = False
_record: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@contextmanager
def muted(silent: bool = True) -> Iterator[None]:
    """Silence notices in the block, as on all ranks but the first."""
    global _muted
    before, _muted = _muted, _muted or silent
    try:
        yield
    finally:
        _muted = before


def redacted(text: str) -> str:
    """Return the text without the environment's secrets, the hub's and W&B's keys, and a URL's password."""
    for name in os.environ:
        if _SECRET_VARIABLE.search(name) and len(value := os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _SECRET_SHAPE.sub("***", text)


def printable(text: str) -> str:
    """Spell out the control characters of a text from the data, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def excerpt(text: object, width: int = 80) -> str:
    """Return the start of a cell, on one line."""
    line = " ".join(str(text)[: width * 4].split())
    return printable(line if len(line) <= width else line[: width - 3] + "...")


@contextmanager
def recorded_notices() -> Iterator[list[str]]:
    """Yield a list that collects the block's notices, so that work served from the cache can print them again."""
    messages: list[str] = []
    token = _record.set(messages)
    try:
        yield messages
    finally:
        _record.reset(token)


def notice(message: str) -> None:
    if (messages := _record.get()) is not None:
        messages.append(redacted(message))
    _print(message)


def _print(message: str) -> None:
    if not _muted:
        with unless_closed(sys.stderr):
            print(printable(redacted(message)), file=sys.stderr, flush=True)


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Let the block's writes to `stream` fail quietly, since a closed pipe or terminal must not cost the work."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):
            # From here on it swallows what libraries, new workers and Python's last flush write to it.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def progress(title: str, total: float, visible: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `update(done, detail="")`, which moves a bar in a terminal, and elsewhere prints a line now and then."""
    if _muted or not visible:
        yield lambda done, detail="": None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        detail_column = TextColumn("{task.fields[detail]}", markup=False)
        columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, detail_column, console=Console(stderr=True), transient=True, refresh_per_second=4,
                      redirect_stdout=False) as bar:  # fmt: skip
            task = bar.add_task(title, total=total, detail="")
            yield lambda done, detail="": bar.update(task, completed=done, detail=detail)
    else:
        last_line = time.monotonic()

        def update(done: float, detail: str = "") -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                _print(f"{title}: {done / max(total, 1e-9):.0%} {detail}".rstrip())

        yield update
