"""Wall time, or CPU time for tuning on a busy machine. The choice travels to other processes in the environment."""

import contextlib
import os
import time

import psutil

VARIABLE = "BENCHMARKS_CLOCK"


def counts_cpu() -> bool:
    return os.environ.get(VARIABLE) == "cpu"


def own_time() -> float:
    """Cheap enough for every step: CPU time is that of this process alone."""
    return time.process_time() if counts_cpu() else time.perf_counter()


def now() -> float:
    """CPU time includes all descendants, running or ended."""
    if not counts_cpu():
        return time.perf_counter()
    seconds = os.times().children_user + os.times().children_system
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds + time.process_time()
