"""All that is settled before a sweep's first job starts: which jobs it has, and that each of them can run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from runner.config.compose import Composed, compose
from runner.config.multirun import Sweep
from runner.config.secrets import refuse_secrets
from runner.console import notice
from runner.errors import UsageError, require
from runner.launch.spec import RunSpec
from runner.launch.start import Launch, refuse_foreign_files, refuse_other_run
from runner.runs.folder import SWEEP_FILE, WRITTEN_BY_A_SWEEP, RunFolder, read_versioned
from runner.runs.hub_commits import stored_commits
from runner.training.experiment import Experiment, Prepared
from runner.training.loggers import Wandb
from runner.training.ranks.group import Topology, find_topology, settle_ranks
from runner.training.settings import TrainerSettings


def stored_sweep(folder: Path) -> dict[str, Any]:
    """Return the record of the sweep that the folder holds, which is empty for a new one."""
    return read_versioned(folder / SWEEP_FILE) if (folder / SWEEP_FILE).exists() else {}


def check_every_job(sweep: Sweep, launch: Launch, gpus_a_job: int = 0) -> Experiment:
    """Return the first job's experiment. `gpus_a_job` is set where jobs share out this machine's GPUs."""
    require(
        find_topology().world_size == 1,
        "A sweep is started by one process, not by torchrun or srun. Set trainer.devices, or use cluster=slurm.",
    )
    _refuse_to_replace_files(sweep)
    specs = []
    for number, overrides in enumerate(sweep.jobs or sweep.examples):
        composed = compose(overrides, sweep.loader)
        refuse_secrets(composed.config)
        with _naming_the_job(sweep, number, composed):
            specs.append(RunSpec.build(replace(composed, folder=sweep.folder / str(number))))
        folder = RunFolder(sweep.folder / str(number))
        if folder.exists():
            saved = folder.config()
            if specs[-1].experiment.trainer.devices == "auto":  # the machine that runs the job will settle it
                composed = composed.with_settings("trainer", {"devices": saved["trainer"]["devices"]})
            if sweep.jobs or (sweep.search and not number):
                refuse_other_run(saved, composed.config, folder)
            launch.data.keep_origin(composed.config, saved["data"].get("origin"))
            launch.commits.update(stored_commits(folder.results()))
        elif parent := folder.parent_to_fork(composed.config):
            launch.commits.update(stored_commits(parent.results()))
    # The data comes last, since it is the slow part, and backwards, so that the first job's is the one left open.
    for number, spec in reversed(list(enumerate(specs))):
        with _naming_the_job(sweep, number, spec.composed):
            experiment = spec.experiment
            corpus = launch.data.open(spec)[1]
            if epochs := experiment.epochs(corpus):
                experiment.refresh.within(epochs)
            require(
                len(corpus.val) or not (sweep.search or sweep.direction),
                "A search steers by the validation score, and there are no validation rows.",
            )
            _check_hardware(experiment.trainer, sweep, gpus_a_job)
    if sweep.direction is not None:
        _point_the_search(sweep, specs[0], launch)
    first = specs[0].experiment
    require(
        "WANDB_SWEEP_ID" not in os.environ or not any(isinstance(one, Wandb) for one in first.logger.members),
        "A W&B agent takes one run from each command, so all jobs of this sweep would be logged as one. Leave out "
        "-m, and list the values in the W&B sweep's parameters.",
    )
    require(
        len(stored_sweep(sweep.folder).get("jobs", [])) <= len(sweep.jobs),
        f"{sweep.folder} holds a sweep of more jobs than this one. Resume it, or set another hydra.sweep.dir.",
    )
    return first


def _refuse_to_replace_files(sweep: Sweep) -> None:
    require(not RunFolder(sweep.folder).exists(), f"{sweep.folder} holds a single run. Set another hydra.sweep.dir.")
    if not (sweep.folder / SWEEP_FILE).exists():
        taken = ", ".join(name for name in WRITTEN_BY_A_SWEEP if (sweep.folder / name).exists())
        require(
            not taken,
            f"{sweep.folder} is no sweep, and holds {taken}, which a sweep replaces. Set another hydra.sweep.dir.",
        )
    for path in sweep.folder.glob("[0-9]*"):
        if path.name.isdecimal() and (int(path.name) < len(sweep.jobs) or not sweep.jobs):
            require(path.is_dir(), f"{path} is a file, where a job needs its folder. Set another hydra.sweep.dir.")
            refuse_foreign_files(RunFolder(path), "hydra.sweep.dir")


@contextmanager
def _naming_the_job(sweep: Sweep, number: int, composed: Composed) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        which = f"job {number}" if sweep.jobs else "a point of the search"
        raise UsageError(f"{error}\nThis is {which}: {' '.join(composed.overrides)}") from None


def _check_hardware(settings: TrainerSettings, sweep: Sweep, gpus_a_job: int) -> None:
    if sweep.submits:
        nodes, gpus = sweep.launcher["nodes"], sweep.launcher["gpus_per_node"]
        require(
            sweep.launcher["tasks_per_node"] == 1,
            "hydra.launcher.tasks_per_node must be 1: each node's task starts its own ranks. Set trainer.devices.",
        )
        require(
            nodes == settings.num_nodes,
            f"hydra.launcher.nodes={nodes} and trainer.num_nodes={settings.num_nodes} must be equal in every job.",
        )
        require(
            gpus is None or settings.devices == "auto" or (isinstance(gpus, int) and gpus >= settings.devices),
            f"trainer.devices={settings.devices} needs hydra.launcher.gpus_per_node={settings.devices}, not {gpus}.",
        )
        require(gpus != "auto", "trainer.devices=auto cannot tell SLURM how many GPUs to give. Set a number.")
        require(
            not gpus or settings.accelerator != "cpu",
            "This job would hold GPUs and train on the CPU. Set hydra.launcher.gpus_per_node=null.",
        )
        return
    settled = replace(settings, **settle_ranks(settings, (), Topology()))  # type: ignore[arg-type]
    from runner.training.devices import choose_accelerator

    require(
        choose_accelerator(settled) != "cuda"
        or settings.devices == "auto"
        or not 0 < gpus_a_job < settled.ranks_a_node,
        f"trainer.devices={settings.devices}, and each parallel job gets {gpus_a_job} GPU(s). "
        "Lower hydra.launcher.n_jobs.",
    )


def _point_the_search(sweep: Sweep, spec: RunSpec, launch: Launch) -> None:
    """Set the search's direction from the metric. Optuna minimises unless told, and would look for the worst AUC."""
    spec, corpus = launch.data.open(spec)
    experiment, metric = spec.experiment, spec.experiment.monitor.metric
    directions = {}
    if metric is None or experiment.monitor.mode is None:
        with Prepared(experiment, corpus) as prepared:
            task = experiment.make_task(prepared.encoding)
        metric, directions = metric or task.monitor, task.all_directions
    metric = metric.removeprefix("val/")
    wanted = {"min": "minimize", "max": "maximize"}[experiment.monitor.mode_of(metric, directions)]
    if sweep.direction != wanted:
        require(
            sweep.direction == "minimize" and not sweep.sets("hydra.sweeper.direction"),
            f"hydra.sweeper.direction={sweep.direction}, but a job returns val/{metric} alone, to {wanted}. "
            "Remove that key, or choose another monitor.metric.",
        )
        sweep.overrides.append(f"hydra.sweeper.direction={wanted}")
    notice(f"The search will {wanted} val/{metric}.")


def with_earlier_seeds(sweep: Sweep) -> Sweep:
    """Where seeds are added to a stored sweep, put its jobs before the new ones, so that they keep their numbers.

    A job is known by its seed and by the place of its other overrides in the grid, since `resume` may change those
    that cannot affect a result. Whether each job still has its folder's settings is checked later.
    """
    earlier: list[list[str]] = stored_sweep(sweep.folder).get("jobs") or []
    before, now = _variants(earlier), _variants(sweep.jobs)
    if not earlier or len(before) > len(now) or not any(map(_is_seed, (*earlier[0], *sweep.jobs[0]))):
        return sweep
    templates = list(now.values())

    @cache
    def default_seed(variant: int) -> str:
        return str(compose(list(_without_seed(templates[variant])), sweep.loader).config["seed"])

    def identify(jobs: list[list[str]]) -> list[tuple[int, str]]:
        numbers = {variant: number for number, variant in enumerate(_variants(jobs))}
        variants = [numbers[_without_seed(job)] for job in jobs]
        return [(number, _seed(job) or default_seed(number)) for number, job in zip(variants, jobs, strict=True)]

    stored, asked = identify(earlier), identify(sweep.jobs)
    if asked[: len(stored)] == stored:
        return sweep
    known = set(stored)
    listed = stored + [job for job in asked if job not in known]
    jobs = [_with_seed(templates[variant], seed) for variant, seed in listed]
    return replace(sweep, jobs=jobs, swept=list(dict.fromkeys([*sweep.swept, "seed"])))


def _is_seed(line: str) -> bool:
    return line.lstrip("+").startswith("seed=")


def _seed(job: list[str]) -> str | None:
    return next((line.partition("=")[2] for line in job if _is_seed(line)), None)


def _without_seed(job: list[str]) -> tuple[str, ...]:
    return tuple(line for line in job if not _is_seed(line))


def _with_seed(job: list[str], seed: str) -> list[str]:
    return [f"seed={seed}" if _is_seed(line) else line for line in job] if _seed(job) else [*job, f"seed={seed}"]


def _variants(jobs: list[list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Return one job for each combination of the overrides other than the seed, in the order of the grid."""
    return {_without_seed(job): job for job in jobs}
