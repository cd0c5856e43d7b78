"""Timing a new Python process from outside."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks.clock import now

_SECONDS_BETWEEN_LOOKS = 0.01
_LOOKS_BETWEEN_WEIGHINGS = 10


def launch(
    arguments: Sequence[object], log: Path, until: Callable[[], bool] | None = None, weigh: bool = False
) -> dict[str, float]:
    """Seconds to the process's end, or to `until`, when it is asked to stop.

    With `weigh`, also `gigabytes`: the most that it and its descendants were seen to hold together.
    """
    with log.open("ab") as output:
        started = now()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output)
    looks, most = 0, 0
    try:
        while not (reached := bool(until and until())) and process.poll() is None:
            if weigh and looks % _LOOKS_BETWEEN_WEIGHINGS == 0:
                most = max(most, _resident_bytes(process.pid))
            looks += 1
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        seconds = now() - started
    finally:
        process.terminate()
        process.wait()
    if not (reached or until() if until else process.returncode == 0):
        raise RuntimeError(f"python {' '.join(map(str, arguments))} ended with code {process.returncode}.")
    return {"seconds": seconds, **({"gigabytes": most / 1e9} if weigh else {})}


def _resident_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (root := psutil.Process(pid), *root.children(recursive=True)):
            total += each.memory_info().rss
    return total
