"""One rank that runner.launch.spawn has started. It tells how it ended in a file, and prints no error itself."""

import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

from runner.console import unless_closed
from runner.data.background import exit_with
from runner.errors import Interrupted, RunError, UsageError
from runner.launch.run import run_rank
from runner.launch.spawn import Report
from runner.launch.spec import RunSpec
from runner.runs.atomic import replacing
from runner.training.process import REQUEUE, STOPPING
from runner.training.ranks.group import find_topology, is_lost_rank, joined


def main(mailbox: Path, parent: int) -> int:
    exit_with(parent)
    for number in STOPPING:  # until there is something to save; a Python handler would wait for the rendezvous
        signal.signal(number, signal.SIG_DFL)
    signal.signal(REQUEUE, signal.SIG_IGN)  # the parent's to act on
    topology = find_topology()
    composed, launch = pickle.loads((mailbox / "job").read_bytes())

    def tell(report: Report) -> None:
        with replacing(mailbox / str(topology.local_rank)) as draft:
            draft.write_bytes(pickle.dumps(report))

    spec = RunSpec.build(composed)
    meeting_file = str(mailbox / "meeting") if topology.nodes == 1 else None
    with joined(topology, spec.experiment.trainer, meeting_file) as ranks:
        try:
            tell(Report(run_rank(spec, launch, ranks)))
        except BaseException as error:
            tell(_report_of(error, topology.rank))
            with unless_closed(sys.stdout):
                sys.stdout.flush()
            os._exit(1)  # the run has closed its files, and tearing down a broken group can hang
    return 0


def _report_of(error: BaseException, rank: int) -> Report:
    if isinstance(error, UsageError | RunError | Interrupted):
        return Report(error=error)
    if is_lost_rank(error):
        return Report()
    summary = RunError(f"Rank {rank} failed with {type(error).__name__}: {error}")
    return Report(error=summary, traceback=traceback.format_exc())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
