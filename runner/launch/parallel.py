"""Jobs that joblib runs at once on this machine: their shares of the cores and GPUs, and stopping them together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.data.background import cores, exit_with
from runner.errors import Interrupted
from runner.training.process import STOPPING

_held: dict[Path, FileLock] = {}  # a worker keeps its share for life, since CUDA reads CUDA_VISIBLE_DEVICES once


def jobs_at_once(n_jobs: int, jobs: int | None) -> int:
    """Return how many jobs run at once. joblib counts a negative `n_jobs` back from the number of cores."""
    from joblib import effective_n_jobs

    return max(1, min(effective_n_jobs(n_jobs), jobs or 2**31))


def visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def deal_gpus(gpus: list[str], workers: int) -> list[list[str]]:
    """Give each worker an equal number of GPUs. With too few GPUs, workers share one."""
    share = max(1, len(gpus) // workers) if gpus else 0
    return [[gpus[(worker * share + place) % len(gpus)] for place in range(share)] for worker in range(workers)]


@dataclass
class ParallelJobs:
    """Each worker's share of the machine. The sweep's process makes this, and its workers use it."""

    folder: Path  # temporary, for the locks and the request to stop
    gpus: list[list[str]]  # of each worker
    threads: int
    parent: int

    @classmethod
    def of(cls, folder: Path, workers: int) -> "ParallelJobs":
        return cls(folder, deal_gpus(visible_gpus(), workers), max(1, cores() // workers), os.getpid())

    def stop_all(self) -> None:
        (self.folder / "stop").touch()

    @property
    def stopping(self) -> bool:
        return (self.folder / "stop").exists()

    @contextmanager
    def job(self) -> Iterator[None]:
        """Run a job in the block. A stop is not raised, or joblib would kill the other workers as they save."""
        self._take_share()
        over = threading.Event()

        def interrupt(number: int, frame: object) -> None:
            raise Interrupted(number)

        def watch() -> None:
            while not over.wait(0.2):
                if self.stopping:
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

        try:
            for number in STOPPING:
                signal.signal(number, interrupt)
            threading.Thread(target=watch, daemon=True).start()
            yield
        except Interrupted:
            self.stop_all()
        finally:
            over.set()
            for number in STOPPING:
                signal.signal(number, signal.SIG_IGN)

    def _take_share(self) -> None:
        if self.folder in _held:
            return
        exit_with(self.parent)
        os.environ["OMP_NUM_THREADS"] = str(self.threads)
        for worker, gpus in enumerate(self.gpus):
            with suppress(Timeout):
                (lock := FileLock(self.folder / str(worker))).acquire(blocking=False)
                _held[self.folder] = lock
                if gpus:
                    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
                break
        import torch

        torch.set_num_threads(self.threads)
