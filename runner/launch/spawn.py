"""Starts this machine's ranks of one job, and watches them. The job ends as they do, with the first cause told once.

The watcher is no rank itself, so a rank that dies or hangs in NCCL takes neither it nor its sweep along.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from runner.console import notice, unless_closed
from runner.data.background import cores, exit_with
from runner.errors import Interrupted, RunError, UsageError
from runner.launch.results import Run
from runner.runs.atomic import replacing
from runner.training.process import REQUEUE, STOPPING, StopRequest
from runner.training.ranks.group import LOST, QUIET_TORCH, Ranks, Topology, find_topology, is_lost_rank, joined
from runner.training.settings import TrainerSettings

_RANK_PROGRAM = "from runner.launch.spawn import rank_main; rank_main()"
_GRACE_S = 90  # for the others to write their results and close W&B, once a rank has ended in an error


@dataclass
class Report:
    """How a rank ended. One that was killed, or that only lost another, has nothing to say."""

    run: Run | None = None
    error: BaseException | None = None
    traceback: str = ""


def spawn_ranks(work: Callable[[Ranks], Run], settings: TrainerSettings, topology: Topology) -> Run | None:
    """Call `work` in a new process for each rank, and return what it gave in this node's first."""
    devices = settings.ranks_a_node
    processes: list[subprocess.Popen[bytes]] = []

    def ask_to_stop() -> None:
        for process in processes:
            process.terminate()  # never SIGINT: a terminal sends them that too, and a second one would skip the save

    with tempfile.TemporaryDirectory(prefix="runner-") as name, StopRequest(ask_to_stop) as stop:
        mailbox = Path(name)
        # cloudpickle also sends the classes of a notebook or a script, which a rank could not import.
        (mailbox / "job").write_bytes(cloudpickle.dumps((work, settings)))
        try:
            for local_rank in range(devices):
                command = [sys.executable, "-c", _RANK_PROGRAM, name, str(os.getpid())]
                environment = _environment(Topology(topology.node, topology.nodes, local_rank, devices))
                processes.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            if stop.number:
                ask_to_stop()
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.05)
            ask_to_stop()
            deadline = time.monotonic() + _GRACE_S
            while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        files = [mailbox / str(local_rank) for local_rank in range(devices)]
        reports = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        _raise_the_cause(reports, codes, stop.number, topology.node * devices)
        return reports[0].run if reports[0] else None


def _environment(topology: Topology) -> dict[str, str]:
    devices = topology.per_node or 1
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} if topology.nodes == 1 else {}
    numbers = {
        "RANK": topology.rank,
        "WORLD_SIZE": topology.world_size,
        "LOCAL_RANK": topology.local_rank,
        "LOCAL_WORLD_SIZE": devices,
        "OMP_NUM_THREADS": max(1, cores() // devices),
    }
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # the user's modules are found as they are here
    fixed = {key: str(value) for key, value in numbers.items()} | {"PYTHONPATH": paths}
    return {**loopback, **QUIET_TORCH, **os.environ, **fixed}


def _raise_the_cause(reports: list[Report | None], codes: list[int | None], asked: int, first_rank: int) -> None:
    """Raise the first cause, if a rank failed.

    `codes` are from the moment when the first rank failed: later deaths only follow from it.
    """
    if not any(codes) and not asked:
        return
    failures = [report for report in reports if report and report.error]
    for report in failures:
        if not isinstance(report.error, Interrupted) and report.error:
            if report.traceback:
                notice(report.traceback)
            raise report.error
    silent = [(rank, code) for rank, code in enumerate(codes) if code and reports[rank] is None]
    signals = [asked, *(-code for _, code in silent if -code in STOPPING)]
    signals += [report.error.signal_number for report in failures if isinstance(report.error, Interrupted)]
    if number := next(filter(None, signals), None):
        raise Interrupted(number)
    if silent:
        rank, code = silent[0]
        how = how_it_ended(code)
        raise RunError(f"Rank {first_rank + rank} {how}. Earlier checkpoints are kept: resume goes on from them.")
    raise RunError(LOST)


def how_it_ended(code: int) -> str:
    """Describe the exit code of a process, which is negative if a signal ended it."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when the machine's memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def rank_main() -> None:
    """Be one rank. It tells how it ended in a file, and prints no error itself."""
    mailbox, parent = Path(sys.argv[1]), int(sys.argv[2])
    exit_with(parent)
    for number in STOPPING:  # until there is something to save; a Python handler would wait for the rendezvous
        signal.signal(number, signal.SIG_DFL)
    signal.signal(REQUEUE, signal.SIG_IGN)  # the parent's to act on
    topology = find_topology()
    work, settings = pickle.loads((mailbox / "job").read_bytes())

    def tell(report: Report) -> None:
        with replacing(mailbox / str(topology.local_rank)) as draft:
            draft.write_bytes(pickle.dumps(report))

    meeting_file = str(mailbox / "meeting") if topology.nodes == 1 else None
    with joined(topology, settings, meeting_file) as ranks:
        try:
            tell(Report(work(ranks)))
        except BaseException as error:
            tell(_report_of(error, topology.rank))
            with unless_closed(sys.stdout):
                sys.stdout.flush()
            os._exit(1)  # the run has closed its files, and tearing down a broken group can hang


def _report_of(error: BaseException, rank: int) -> Report:
    if isinstance(error, UsageError | RunError | Interrupted):
        return Report(error=error)
    if is_lost_rank(error):
        return Report()
    summary = RunError(f"Rank {rank} failed with {type(error).__name__}: {error}")
    return Report(error=summary, traceback=traceback.format_exc())
