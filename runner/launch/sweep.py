"""`python -m runner -m ...`: check every job, run them all whatever fails, and end with the comparison."""

import contextlib
import os
import secrets
import shlex
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from runner.commands.summary import show_summary
from runner.config.compose import Composed
from runner.config.multirun import Sweep, launch_sweep, plan_sweep
from runner.console import excerpt, notice, printable, redacted
from runner.errors import Interrupted, RunError, UsageError, require
from runner.launch.parallel import ParallelJobs, jobs_at_once
from runner.launch.run import run_job
from runner.launch.start import Launch
from runner.launch.sweep_check import check_every_job
from runner.runs.atomic import write_text
from runner.runs.folder import FORMAT, SWEEP_FILE, RunFolder, read_versioned, to_json
from runner.runs.same_run import REPEAT_KEYS
from runner.training.experiment import Experiment
from runner.training.loggers import RunIdentity
from runner.training.signals import StopRequest
from runner.training.topology import find_topology

_WAIT_FOR_REQUEUE_S = 60


@dataclass
class SweepJob:
    """Runs in the launcher's process, which may be another one. Gives the score, or None for a sweeper to skip."""

    launch: Launch
    total: int
    submitted: bool
    sharing: ParallelJobs | None

    def __call__(self, composed: Composed, number: int) -> float | None:
        if self.sharing is not None:
            with self.sharing.job():
                return None if self.sharing.stopping else self._run(composed, number)
            return None
        try:
            return self._run(composed, number)
        except Interrupted:
            if self.submitted and "SLURM_JOB_ID" in os.environ:
                # Saved. A pre-emption's SIGTERM may come before the signal that requeues, and on the other nodes an
                # early exit could end the first one's task before it has asked for that.
                time.sleep(_WAIT_FOR_REQUEUE_S)
            raise

    def _run(self, composed: Composed, number: int) -> float | None:
        varying = [line for line in composed.overrides if line.partition("=")[0].lstrip("+") in self.launch.swept]
        notice(f"Job {number + 1}{f' of {self.total}' if self.total else ''}: {' '.join(varying)}")
        folder = RunFolder(composed.folder)
        try:
            results = run_job(composed, self.launch)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and self.submitted:  # submitit's way to requeue; else the user's code
                raise
            expected = isinstance(error, UsageError | RunError)
            notice(f"Error: {error}" if expected else traceback.format_exc())
            if not folder.exists() and find_topology().node == 0:
                failure = redacted(f"{type(error).__name__}: {error}")
                folder.write_results({"status": "failed", "error": failure, "overrides": composed.overrides})
            elif folder.results().get("status") == "finished":  # but on other data or settings than this job's
                raise
            return None
        show_summary(results, folder.path)
        score = results.get(results.get("monitor", ""))
        return None if score is None else float(score)


def run_sweep(overrides: list[str], arguments: list[str] | None = None) -> int:
    """`arguments` are the command line as it was typed."""
    sweep = plan_sweep(overrides)
    require(not RunFolder(sweep.folder).exists(), f"{sweep.folder} holds a single run. Set another hydra.sweep.dir.")
    launch = Launch(arguments or ["-m", *overrides], sweep.folder, sweep.swept)
    with tempfile.TemporaryDirectory(prefix="runner-") as shared:
        sharing = None
        if jobs_at_once(n_jobs := sweep.launcher.get("n_jobs", 1), None) > 1:
            sharing = ParallelJobs.of(Path(shared), jobs_at_once(n_jobs, len(sweep.jobs)))
        experiment = check_every_job(sweep, launch, len(sharing.gpus[0]) if sharing else 0)
        record = sweep.folder / SWEEP_FILE
        earlier = read_versioned(record) if record.exists() else {}
        require(
            len(earlier.get("jobs", [])) <= len(sweep.jobs),
            f"{sweep.folder} holds a sweep of more jobs than this one. Resume it, or set another hydra.sweep.dir.",
        )
        with RunFolder(sweep.folder).held():
            stored = {"format": FORMAT, "id": earlier.get("id") or secrets.token_hex(5), "overrides": overrides}
            write_text(record, to_json(stored | {"cwd": str(Path.cwd()), "jobs": sweep.jobs}, indent=2))
            launched = _launch(sweep, SweepJob(launch, len(sweep.jobs), sweep.submits, sharing))
            _compare(sweep, experiment, str(stored["id"]))
    return _conclude(sweep, launched)


def _launch(sweep: Sweep, job: SweepJob) -> bool:
    """False if the launcher or the sweeper gave up, as they do when a job's process is killed."""
    resume, sharing = f"python -m runner resume {shlex.quote(str(sweep.folder))}", job.sharing
    if sweep.submits:
        notice(f"Submitting. The jobs' output goes to {sweep.folder / '.submitit'}; `compare` reads a sweep under way.")
    with StopRequest(sharing.stop_all) if sharing else contextlib.nullcontext() as stop:
        try:
            launch_sweep(sweep, job)
            launched = True
        except UsageError:
            raise
        except Exception as error:
            launched = False
            if not (sharing and sharing.stopping):
                notice(f"The sweep broke off with {type(error).__name__}: {excerpt(error, 600)}\nTo go on: {resume}")
    if stop and sharing and sharing.stopping:
        notice(f"The sweep is stopped. To go on: {resume}")
        raise Interrupted(stop.number or signal.SIGTERM)
    return launched


def _compare(sweep: Sweep, experiment: Experiment, sweep_id: str) -> None:
    from runner.analysis.comparison import compare
    from runner.analysis.terminal import show

    try:
        comparison = compare([sweep.folder])
    except UsageError as error:
        notice(f"No comparison: {error}")
        return
    show(comparison)
    if set(sweep.swept) & set(REPEAT_KEYS):  # without them it holds no interval and no verdict
        name = sweep.folder.name
        experiment.logger.start(RunIdentity(sweep_id, "comparison", "comparison", sweep.folder, name, "comparison"), {})
        experiment.logger.log_table("comparison", *comparison.table())
        experiment.logger.finish({}, 0)


def _conclude(sweep: Sweep, launched: bool) -> int:
    outcomes = {path.parent: RunFolder(path.parent).results() for path in sorted(sweep.folder.glob("*/results.json"))}
    failed = {path: results for path, results in outcomes.items() if results["status"] != "finished"}
    for path, results in failed.items():
        notice(f"Failed: {path}: {excerpt(results.get('error', results['status']), 200)}")
    if (unstarted := len(sweep.jobs) - len(outcomes)) > 0:
        notice(f"{unstarted} of the {len(sweep.jobs)} jobs did not start.")
    if (best := sweep.folder / "optimization_results.yaml").is_file():
        notice(f"The search's best settings are in {best}")
    print(printable(str(sweep.folder)))
    return int(bool(failed) or unstarted > 0 or not launched)
