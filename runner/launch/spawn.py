"""Start this machine's ranks of one job, and watch them. The job ends as they do, with the first cause told once.

The watcher is no rank itself, so a rank that dies or hangs in NCCL takes neither it nor its sweep along.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from runner.console import notice
from runner.data.background import cores
from runner.errors import Interrupted, RunError
from runner.launch.results import Run
from runner.launch.supervisor import how_it_ended
from runner.training.process import STOPPING, StopRequest
from runner.training.ranks.group import LOST, QUIET_TORCH, Topology

_GRACE_S = 90  # for the others to write their results and close W&B, once a rank has ended in an error


@dataclass
class Report:
    """How a rank ended. One that was killed, or that only lost another, has nothing to say."""

    run: Run | None = None
    error: BaseException | None = None
    traceback: str = ""


def spawn_ranks(job: object, topology: Topology, devices: int) -> Report:
    """Start the ranks, and return the report of this node's first. `job` is pickled for runner.launch.rank_main."""
    processes: list[subprocess.Popen[bytes]] = []

    def ask_to_stop() -> None:
        for process in processes:
            process.terminate()  # never SIGINT: a terminal sends them that too, and a second one would skip the save

    with tempfile.TemporaryDirectory(prefix="runner-") as name, StopRequest(ask_to_stop) as stop:
        mailbox = Path(name)
        # cloudpickle also sends the classes of a notebook or a script, which a rank could not import.
        (mailbox / "job").write_bytes(cloudpickle.dumps(job))
        try:
            for local_rank in range(devices):
                command = [sys.executable, "-m", "runner.launch.rank_main", name, str(os.getpid())]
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
        return reports[0] or Report()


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
