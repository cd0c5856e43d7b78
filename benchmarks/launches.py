"""Timing a new Python process from outside, and weighing a process."""

import contextlib
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks.clock import now

_SECONDS_BETWEEN_LOOKS = 0.01
_LOOKS_BETWEEN_WEIGHINGS = 5


def launch(
    arguments: Sequence[object], log: Path, until: Callable[[], bool] | None = None, weigh: bool = False
) -> dict[str, float]:
    """Seconds to the process's end, or to `until`, when it is asked to stop.

    With `weigh`, also `gigabytes`: the most that it and its descendants were seen to hold together, and
    `anonymous_gigabytes`: the same without the pages of mapped files, which the system can drop at any time.
    """
    with log.open("ab") as output:
        started = now()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output)
    looks, most, most_anonymous = 0, 0, 0
    try:
        while not (reached := bool(until and until())) and process.poll() is None:
            if weigh and looks % _LOOKS_BETWEEN_WEIGHINGS == 0:
                resident, anonymous = _resident_bytes(process.pid)
                most, most_anonymous = max(most, resident), max(most_anonymous, anonymous)
            looks += 1
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        seconds = now() - started
    finally:
        process.terminate()
        process.wait()
    if not (reached or until() if until else process.returncode == 0):
        raise RuntimeError(f"python {' '.join(map(str, arguments))} ended with code {process.returncode}.")
    memory = {"gigabytes": most / 1e9, "anonymous_gigabytes": most_anonymous / 1e9}
    return {"seconds": seconds, **(memory if weigh else {})}


def own_peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts ru_maxrss at the peak of the process that launched this one.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _resident_bytes(pid: int) -> tuple[int, int]:
    """Return all resident bytes, and those that no file backs (RssAnon). Only Linux tells them apart."""
    resident = anonymous = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            memory = process.memory_info()
            resident += memory.rss
            anonymous += memory.rss - getattr(memory, "shared", 0)
    return resident, anonymous
