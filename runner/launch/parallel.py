"""The processes that a sweep's jobs run in on this machine.

Jobs that joblib runs at once share out the cores and GPUs, and stop together: see `ParallelJobs`. A launcher gives up
when one of its processes dies, so under joblib and submitit each job runs in a child: see `in_a_child`.

Jobs that run one after another are supervised, so that the sweep goes on if its process dies in one, as it does when
memory runs out. The command forks before torch is imported. The child runs the whole sweep, so its jobs share the
imports and the open data. The parent only waits, and if the child dies in a job, forks another that passes over the
jobs already tried.
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from runner.console import unless_closed
from runner.data.background import cores, exit_with
from runner.errors import Interrupted
from runner.launch.spawn import how_it_ended
from runner.training.process import REQUEUE, STOPPING, StopRequest, importing_lightning

_held: dict[Path, FileLock] = {}  # a worker keeps its share for life, since CUDA reads CUDA_VISIBLE_DEVICES once
_ORPHANS_END_S = 1.0  # the dead child's workers hold its locks until they notice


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

    def run(self, job: Callable[[], object]) -> str | None:
        """Run a job as `in_a_child` does. A stop is not raised, or joblib would kill the other workers as they save."""
        self._take_share()
        for number in STOPPING:
            signal.signal(number, signal.SIG_IGN)

        def watch() -> None:
            while not self.stopping:
                time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)

        def until_stopped() -> None:
            threading.Thread(target=watch, daemon=True).start()
            job()

        try:
            return None if self.stopping else in_a_child(until_stopped)
        except Interrupted:
            self.stop_all()
            return None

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
        with importing_lightning():  # once, for all the jobs that this worker forks
            import runner.training.job  # noqa: F401


@dataclass
class JobJournal:
    """The child notes in `file` when each job begins and ends. The rest is what the parent read of earlier children."""

    file: IO[bytes]
    tried: set[str] = field(default_factory=set)
    deaths: dict[str, str] = field(default_factory=dict)  # how the process ended, by the name of its job

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """`name` holds no white space."""
        self.file.write(f"{name} ".encode())
        try:
            yield
        finally:
            with suppress(OSError):
                self.file.write(b"\n")

    def take_unfinished_job(self) -> str | None:
        """Empty the file into `tried`, and return the job that began and did not end, if any."""
        self.file.seek(0)
        notes = self.file.read().decode()
        self.file.seek(0)
        self.file.truncate()
        self.tried.update(notes.split())
        return notes.split()[-1] if notes.endswith(" ") else None


def is_our_process() -> bool:
    """Tell whether this is `python -m runner`. Another program that calls our code must not be forked."""
    return getattr(sys.modules["__main__"].__spec__, "name", None) == "runner.__main__"


def supervise() -> JobJournal:
    """Return in a child process, which goes on with the command. The parent exits as its last child does."""
    journal, parent = JobJournal(tempfile.TemporaryFile(buffering=0)), os.getpid()  # noqa: SIM115
    while child := os.fork():
        code, stopped_by = _wait_for(child)
        name = journal.take_unfinished_job()
        if name is None or stopped_by:
            sys.exit(128 + stopped_by if stopped_by and code else code if code >= 0 else 128 - code)
        journal.deaths[name] = how_it_ended(code)
        time.sleep(_ORPHANS_END_S)
    exit_with(parent)
    return journal


def in_a_child(work: Callable[[], object]) -> str | None:
    """Call `work` in a fork of this process, and raise what it raises. If that process dies, return how."""
    parent = os.getpid()
    with tempfile.TemporaryFile(buffering=0) as report:
        if child := os.fork():
            code, stopped_by = _wait_for(child)
            report.seek(0)
            if code == 0 and (error := report.read()):
                raise pickle.loads(error)
            if stopped_by:
                raise Interrupted(stopped_by)
            return how_it_ended(code) if code else None
        code = 1
        try:
            exit_with(parent)
            signal.signal(REQUEUE, signal.SIG_IGN)  # the parent's to act on
            try:
                for number in STOPPING:
                    signal.signal(number, _interrupt)
                work()
            except BaseException as raised:
                report.write(pickle.dumps(raised))
            code = 0
            with unless_closed(sys.stdout):
                sys.stdout.flush()
        finally:
            os._exit(code)  # the rest of the program is the parent's


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


def _wait_for(child: int) -> tuple[int, int]:
    """Return the child's exit code, and the signal that asked for a stop meanwhile, or 0."""
    # Never SIGINT: a terminal sends the child that too, and a second one would skip the save.
    with StopRequest(lambda: _terminate(child)) as stop:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), stop.number


def _terminate(child: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGTERM)
