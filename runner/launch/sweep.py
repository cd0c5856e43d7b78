"""A sweep: check every job, run them all whatever fails, and end with the comparison."""

import contextlib
import csv
import os
import secrets
import shlex
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.compose import Composed, tell_of_changed_defaults
from runner.config.multirun import Launcher, Sweep, multirun, plan_sweep
from runner.config.overrides import override_key
from runner.config.search_path import DEFAULT_ROOT, Root, write_snapshot
from runner.console import excerpt, notice, unless_closed
from runner.errors import Interrupted, RunError, UsageError
from runner.launch.parallel import JobJournal, ParallelJobs, in_a_child, is_our_process, jobs_at_once, supervise
from runner.launch.results import Run, command_line, record_failed_ranks, record_failed_start
from runner.launch.run import run
from runner.launch.search import Search
from runner.launch.start import Launch
from runner.launch.sweep_plan import check_every_job, stored_sweep, with_earlier_seeds
from runner.runs.atomic import write_text
from runner.runs.folder import SWEEP_FILE, RunFolder, to_json
from runner.runs.hub_commits import pinning
from runner.runs.migrate import stamped
from runner.runs.same_run import REPEAT_KEYS
from runner.training.experiment import Experiment
from runner.training.loggers import RunIdentity
from runner.training.loggers.comparison import log_comparison
from runner.training.process import StopRequest
from runner.training.ranks.group import find_topology

if TYPE_CHECKING:
    from runner.analysis.comparison import Comparison
    from runner.analysis.folds import Pooled

_WAIT_FOR_REQUEUE_S = 60


@dataclass(frozen=True)
class SweepOutcome:
    folder: Path
    comparison: "Comparison | None"
    failed: dict[Path, str]  # the error, or else the status, of each job that did not finish
    planned: int  # 0 where a search or a sweeper plugin chooses the jobs as it goes
    unstarted: int
    broke_off: bool
    out_of_fold: "list[Pooled]"
    search: dict[str, Any] | None = None  # what search.json holds, once the search has ended

    @property
    def complete(self) -> bool:
        return not (self.failed or self.unstarted or self.broke_off)


@dataclass
class SweepJob:
    """Runs one job, perhaps in another process, and returns its score, or None for a sweeper to skip the job."""

    launch: Launch
    total: int
    submitted: bool
    sharing: ParallelJobs | None
    on_finished: Callable[[Run], None]
    journal: JobJournal | None = None
    call: str = ""  # a search launches a job several times, and this tells which time it is

    def __call__(self, composed: Composed, number: int) -> float | None:
        work, death = partial(self._run, composed, number), None
        if self.journal is not None:
            name = f"{self.call}/{composed.folder.name}" if self.call else str(number)
            death = self.journal.deaths.get(name)
            if name not in self.journal.tried:
                with self.journal.running(name):
                    work()
        elif self.sharing is not None:
            death = self.sharing.run(work)
        elif self.submitted:
            death = _run_submitted(work)
        else:
            work()
        if death is not None:
            _record_death(composed, death)
        return _score(RunFolder(composed.folder).results())

    def _run(self, composed: Composed, number: int) -> None:
        varying = [line for line in composed.overrides if override_key(line) in self.launch.swept]
        notice(f"Job {number + 1}{f' of {self.total}' if self.total else ''}: {' '.join(varying)}")
        folder = RunFolder(composed.folder)
        try:
            finished = run(composed, self.launch)
        except (Exception, SystemExit) as error:
            expected = isinstance(error, UsageError | RunError)
            notice(f"Error: {error}" if expected else traceback.format_exc())
            if not folder.exists() and find_topology().node == 0:
                record_failed_start(composed, error)
            elif folder.results().get("status") == "finished":  # but on other data or settings than this job's
                raise
            return
        with unless_closed(sys.stdout):
            self.on_finished(finished)
            sys.stdout.flush()  # or it would be lost if the next job is killed


def _run_submitted(work: Callable[[], None]) -> str | None:
    try:
        return in_a_child(work)
    except Interrupted:
        if "SLURM_JOB_ID" in os.environ:
            # Saved. A pre-emption's SIGTERM may come before the signal that requeues, and on the other nodes an early
            # exit could end the first one's task before it has asked for that.
            time.sleep(_WAIT_FOR_REQUEUE_S)
        raise


def _record_death(composed: Composed, death: str) -> None:
    folder = RunFolder(composed.folder)
    if find_topology().node == 0 and folder.results().get("status") in (None, "running"):
        error = RunError(f"The job's process {death}. Earlier checkpoints are kept: resume goes on from them.")
        notice(f"Error in {folder.path}: {error}")
        if folder.exists():
            record_failed_ranks(folder, error)
        else:
            record_failed_start(composed, error)


def _score(results: dict[str, Any]) -> float | None:
    score = results.get(results.get("monitor", "")) if results.get("status") == "finished" else None
    return None if score is None else float(score)


def run_sweep(
    overrides: list[str], on_finished: Callable[[Run], None], command: str | None = None, root: Root = DEFAULT_ROOT
) -> SweepOutcome:
    """Run a sweep, or go on with the one that its folder holds.

    `on_finished` is called in the process that ran the job, so it must be something that can be pickled.
    """
    sweep = with_earlier_seeds(plan_sweep(overrides, root))
    launch = Launch(command or command_line(["-m", *overrides]), sweep.folder, sweep.swept)
    in_parallel = jobs_at_once(n_jobs := sweep.launcher.get("n_jobs", 1), None) > 1
    in_this_process = sweep.launcher["_target_"].endswith((".BasicLauncher", ".JoblibLauncher")) and not in_parallel
    journal = supervise() if in_this_process and is_our_process() else None
    # Only now, since the process that takes over after a job's death has to read how far the search has come.
    search = Search(sweep, sweep.search) if sweep.search else None
    sweep = replace(sweep, examples=search.examples()) if search else sweep
    with tempfile.TemporaryDirectory(prefix="runner-") as shared:
        sharing = ParallelJobs.of(Path(shared), jobs_at_once(n_jobs, len(sweep.jobs))) if in_parallel else None
        with pinning(launch.commits):
            experiment = check_every_job(sweep, launch, len(sharing.gpus[0]) if sharing else 0)
        tell_of_changed_defaults(sweep.loader, sweep.folder, "hydra.sweep.dir")
        with RunFolder(sweep.folder).held():
            sweep_id = _store(sweep, overrides)
            job = SweepJob(launch, len(sweep.jobs), sweep.submits, sharing, on_finished, journal)
            launched = _launch(sweep, job, search)
            found = search.record if search and launched else None
            comparison = _compare(sweep, experiment, sweep_id, search) if found or not search else None
            pooled = _pool_folds(sweep)
    started = _results_of_jobs(sweep.folder)
    ended = ("finished", "pruned")
    failed = {path: each.get("error", each["status"]) for path, each in started.items() if each["status"] not in ended}
    unstarted = max(0, len(sweep.jobs) - len(started))
    return SweepOutcome(sweep.folder, comparison, failed, len(sweep.jobs), unstarted, not launched, pooled, found)


def _store(sweep: Sweep, overrides: list[str]) -> str:
    """Write what `resume` needs into the sweep's folder, and return the sweep's id."""
    loader, sweep_id = sweep.loader, stored_sweep(sweep.folder).get("id") or secrets.token_hex(5)
    stored = stamped({"id": sweep_id, "overrides": overrides}, like=loader.snapshot)
    stored |= {"root": asdict(loader.root)} if loader.root != DEFAULT_ROOT else {}
    write_text(sweep.folder / SWEEP_FILE, to_json(stored | {"cwd": str(Path.cwd()), "jobs": sweep.jobs}, indent=2))
    # After the record, without which this file would count as the user's.
    write_snapshot(sweep.folder, loader.stored | loader.used, like=loader.snapshot)
    return sweep_id


def _results_of_jobs(sweep_folder: Path) -> dict[Path, dict[str, Any]]:
    folders = [RunFolder(file.parent) for file in sorted(sweep_folder.glob("*/results.json"))]
    return {folder.path: folder.results() for folder in folders if folder.exists() or folder.failed_to_start()}


def _launch(sweep: Sweep, job: SweepJob, search: Search | None) -> bool:
    """Return False if the launcher or the sweeper gave up, as submitit does when a job is cancelled."""
    resume, sharing = f"python -m runner resume {shlex.quote(str(sweep.folder))}", job.sharing
    if sweep.submits:
        notice(f"Submitting. The jobs' output goes to {sweep.folder / '.submitit'}; `compare` reads a sweep under way.")
    with StopRequest(sharing.stop_all) if sharing else contextlib.nullcontext() as stop:
        try:
            with multirun(sweep) as launcher:
                if search:
                    search.run(partial(_run_trials, launcher, job))
                else:
                    launcher(job, sweep.jobs)
            launched = True
        except Interrupted:
            if not (sharing and sharing.stopping):
                raise
        except (UsageError, RunError):
            raise
        except Exception as error:
            launched = False
            if not (sharing and sharing.stopping):
                notice(f"The sweep broke off with {type(error).__name__}: {excerpt(error, 600)}\nTo go on: {resume}")
    if stop and sharing and sharing.stopping:
        notice(f"The sweep is stopped. To go on: {resume}")
        raise Interrupted(stop.number or signal.SIGTERM)
    return launched


def _run_trials(launcher: Launcher, job: SweepJob, jobs: dict[str, list[str]], share: float | None, call: str) -> None:
    """Run some jobs of a search. Without a `share` they are its confirming runs, which differ in their seeds too."""
    swept = job.launch.swept if share else [*job.launch.swept, "seed"]
    launch = replace(job.launch, pause_at=None if share == 1 else share, swept=swept)
    placed = [[*overrides, f"hydra.sweep.subdir='{folder}'"] for folder, overrides in jobs.items()]
    launcher(replace(job, launch=launch, total=len(jobs), call=call), placed)
    if job.sharing and job.sharing.stopping:  # or the jobs that were stopped would count as failed
        raise Interrupted(signal.SIGTERM)


def _pool_folds(sweep: Sweep) -> "list[Pooled]":
    from runner.analysis.folds import pool_folds

    try:
        return pool_folds(sweep.folder) if "data.fold" in sweep.swept else []
    except (UsageError, ValueError, csv.Error) as error:  # a job's files were removed or changed
        notice(f"No out-of-fold predictions: {error}")
        return []


def _compare(sweep: Sweep, experiment: Experiment, sweep_id: str, search: Search | None) -> "Comparison | None":
    """Compare the jobs, or a search's confirming runs, and log the comparison as a run of its own."""
    from runner.analysis.comparison import compare, first_value

    is_repeated, comparison = bool(set(sweep.swept) & set(REPEAT_KEYS)), None  # without repeats there is no verdict
    try:
        comparison = search.comparison if search else compare([sweep.folder])
        if comparison and comparison.axes and is_repeated and not search:
            comparison = compare([sweep.folder], [first_value(comparison.runs, comparison.axes[0])])
    except UsageError as error:
        notice(f"No {'verdicts' if comparison else 'comparison'}: {error}")
    if search or (comparison and is_repeated):
        identity = RunIdentity(sweep_id, "comparison", "comparison", sweep.folder, sweep.folder.name, "comparison")
        log_comparison(experiment.logger, identity, comparison, search.record if search else {})
    return comparison
