"""Work beside the training: a thread that runs ahead, and processes for Python code."""

import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, Generic, TypeVar

from runner.errors import RunError

T = TypeVar("T")
_END = object()


def cores() -> int:
    """Count the cores that this job may use. Launchers share them out through OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable, int(given))) if given.isdigit() else usable


class Prefetcher(Generic[T]):
    """Yields the items of `source`, which a thread makes up to `depth` ahead. An error is raised in its item's turn."""

    def __init__(self, source: Iterator[T], depth: int) -> None:
        self._made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(source,), daemon=True)
        self._thread.start()

    def _fill(self, source: Iterator[T]) -> None:
        try:
            while self._room.acquire() and not self._closed:
                self._made.put((next(source), None))
        except StopIteration:
            pass
        except BaseException as error:
            self._made.put((None, error))
        finally:
            self._made.put((_END, None))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        item, error = self._made.get()
        if error is not None:
            raise error
        if item is _END:
            self._made.put((_END, None))
            raise StopIteration
        self._room.release()
        return item

    def close(self) -> None:
        self._closed = True
        self._room.release()

    def wait(self, seconds: float) -> None:
        """Join the thread after `close`: one that is still inside Arrow or torch at exit can abort the process."""
        self._thread.join(seconds)


def in_order(
    executor: Executor, function: Callable[..., T], jobs: Iterable[tuple], ahead: int
) -> Generator[T, None, None]:
    """Map like Executor.map, but with at most `ahead` jobs and results in memory."""
    pending: deque[Future[T]] = deque()
    for arguments in jobs:
        pending.append(executor.submit(function, *arguments))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


class Workers:
    """Processes that start at first use and serve the whole run. With a count of 0, the caller does the work."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def map(self, function: Callable[..., T], jobs: Iterable[tuple]) -> list[T]:
        if self.count == 0:
            return [function(*arguments) for arguments in jobs]
        # Unlike multiprocessing's pools, loky's neither forks a threaded process nor runs __main__ again.
        from joblib.externals.loky import ProcessPoolExecutor

        with self._lock:
            if self._closed:
                raise RunError("The workers have been stopped.")
            if self._pool is None:
                environment = {"OMP_NUM_THREADS": "1"}
                self._pool = ProcessPoolExecutor(
                    self.count, initializer=_serve, initargs=(os.getpid(),), env=environment
                )
        try:
            return list(in_order(self._pool, function, jobs, 4 * self.count))
        except BrokenExecutor:
            raise RunError(
                "A worker process died, as it does when memory runs out or a library crashes. "
                "Lower data.window_rows, or set refresh.workers=0 to see the crash itself."
            ) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._pool is not None:
                self._pool.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Have a worker end with its parent, which must save first, and not by a signal sent to the whole group."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    exit_with(parent)


def exit_with(parent: int) -> None:
    """End this process once `parent` is gone, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
