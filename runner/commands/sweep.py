"""`python -m runner -m ...`: check every job, run them all whatever fails, and end with the comparison."""

import math
import os
import secrets
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from runner.commands.job import Launch, run_job, show_summary
from runner.config.build import build_experiment, refuse_what_cannot_apply
from runner.config.compose import Composed, compose
from runner.config.loader import Loader
from runner.config.sweep import Sweep, launch_sweep, plan_sweep
from runner.console import excerpt, notice, printable
from runner.data.background import cores, exit_with
from runner.errors import RunError, UsageError, require
from runner.runs.atomic import write_text
from runner.runs.folder import FORMAT, SWEEP_FILE, RunFolder, read_versioned, to_json
from runner.runs.settings import REPEAT_KEYS, refuse_changes
from runner.training.experiment import Experiment
from runner.training.loggers import RunIdentity


@dataclass
class SweepJob:
    """Runs in the launcher's process, which may be another one."""

    launch: Launch
    total: int
    threads: int | None
    parent: int

    def __call__(self, composed: Composed, number: int) -> float:
        if self.threads and os.getpid() != self.parent:
            import torch

            os.environ["OMP_NUM_THREADS"] = str(self.threads)
            torch.set_num_threads(self.threads)
            exit_with(self.parent)
        varying = [line for line in composed.overrides if line.partition("=")[0].lstrip("+") in self.launch.swept]
        notice(f"Job {number + 1}{f' of {self.total}' if self.total else ''}: {' '.join(varying)}")
        folder = RunFolder(composed.folder)
        try:
            results = run_job(composed, self.launch)
        except Exception as error:
            expected = isinstance(error, UsageError | RunError)
            print(f"Error: {printable(str(error))}" if expected else traceback.format_exc(), file=sys.stderr)
            if not folder.exists():
                failure = f"{type(error).__name__}: {error}"
                folder.write_results({"status": "failed", "error": failure, "overrides": composed.overrides})
            elif folder.results().get("status") == "finished":  # but on other data or settings than this job's
                raise
            return math.nan
        show_summary(results, folder.path)
        score = results.get(results["monitor"])
        return math.nan if score is None else float(score)


def run_sweep(overrides: list[str]) -> int:
    sweep = plan_sweep(overrides)
    require(not RunFolder(sweep.folder).exists(), f"{sweep.folder} holds a single run. Set another hydra.sweep.dir.")
    launch = Launch(["-m", *overrides], sweep.folder, sweep.swept)
    experiment = _check_every_job(sweep, launch)
    record = sweep.folder / SWEEP_FILE
    earlier = read_versioned(record) if record.exists() else {}
    require(
        len(earlier.get("jobs", [])) <= len(sweep.jobs),
        f"{sweep.folder} holds a sweep of more jobs than this one. Resume it, or set another hydra.sweep.dir.",
    )
    with RunFolder(sweep.folder).held():
        sweep_id = earlier.get("id") or secrets.token_hex(5)
        stored = {"format": FORMAT, "id": sweep_id, "overrides": overrides, "cwd": str(Path.cwd()), "jobs": sweep.jobs}
        write_text(record, to_json(stored, indent=2))
        launch_sweep(sweep, SweepJob(launch, len(sweep.jobs), _threads_a_job(sweep), os.getpid()))
        _compare(sweep, experiment, sweep_id)
    folders = [RunFolder(path.parent) for path in sorted(sweep.folder.glob("*/results.json"))]
    failed = [folder for folder in folders if folder.results()["status"] != "finished"]
    for folder in failed:
        notice(f"Failed: {folder.path}: {excerpt(folder.results().get('error', folder.results()['status']), 200)}")
    print(printable(str(sweep.folder)))
    return int(bool(failed))


def _check_every_job(sweep: Sweep, launch: Launch) -> Experiment:
    loader, checked = Loader(), []
    for number, overrides in enumerate(sweep.jobs or [sweep.fixed]):
        composed = compose(overrides, loader)
        try:
            checked.append((build_experiment(composed.config, composed.given), composed))
        except UsageError as error:
            raise UsageError(f"{error}\nThis is job {number}: {' '.join(overrides)}") from None
        if sweep.jobs and (folder := RunFolder(sweep.folder / str(number))).exists():
            saved = folder.config()
            refuse_changes(saved, composed.config, folder)
            launch.data.keep_origin(composed.config, saved["data"].get("origin"))
    # Last, since it is the slow part; backwards, so that the first job's data is the one left open.
    for _, composed in reversed(checked):
        launch.data.settle_origin(composed.config)
        experiment = build_experiment(composed.config, composed.given)
        refuse_what_cannot_apply(composed.given, corpus := launch.data.open(experiment, composed.config))
        if epochs := experiment.trainer.epochs(corpus.epoch_rows):
            experiment.refresh.within(epochs)
    return experiment


def _threads_a_job(sweep: Sweep) -> int | None:
    """The cores shared out, under a launcher that runs jobs side by side on this machine."""
    if "n_jobs" not in sweep.launcher:
        return None
    wanted = sweep.launcher["n_jobs"]
    at_once = min(wanted if wanted > 0 else cores() + 1 + wanted, len(sweep.jobs) or cores())
    return max(1, cores() // max(at_once, 1))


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
