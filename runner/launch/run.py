"""One run from its config to its results, whether it is new, resumed, or a job of a sweep."""

import contextlib
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.compose import Composed
from runner.config.hydra_callbacks import with_callbacks
from runner.config.search_path import write_snapshot
from runner.config.secrets import refuse_secrets
from runner.console import muted
from runner.errors import Interrupted, RunError, UsageError, require
from runner.inference.lineage import write_record
from runner.launch.fork import inherit_data_files, plan_fork
from runner.launch.hardware import resume_facts, threads_to_keep, with_steps_as_begun
from runner.launch.results import ResultsFile, Run, identity, parentage, provenance, record_failed_ranks
from runner.launch.spawn import spawn_ranks
from runner.launch.spec import RunSpec
from runner.launch.start import Launch, refuse_other_splits, settle_start
from runner.runs.atomic import remove, replacing
from runner.runs.folder import RunFolder, flatten
from runner.runs.hub_commits import commits_used_by, pinning, stored_commits
from runner.runs.own_code import own_code
from runner.runs.same_run import affects_results, moved_keys
from runner.training.experiment import Prepared
from runner.training.loggers import RunIdentity
from runner.training.loggers.console import ConsoleLog
from runner.training.memory import reset_peaks
from runner.training.process import StopRequest, importing_lightning, keep_freed_memory
from runner.training.ranks.group import (
    LOST,
    SAME_ON_ALL_RANKS,
    Ranks,
    Topology,
    find_topology,
    is_lost_rank,
    joined,
    set_rank_environment,
)

if TYPE_CHECKING:
    from runner.training.job import Job


def run(composed: Composed, launch: Launch) -> Run:
    """Train, go on with the run that the folder holds, or return that run as it is if it has finished.

    This process trains alone, is one of the ranks that torchrun or srun started, or starts the ranks and watches them.
    A mistake that shows before training leaves no folder.
    """
    refuse_secrets(composed.config)
    topology = find_topology()
    if topology.is_rank:
        set_rank_environment()
    spec = RunSpec.build(composed).with_ranks(topology)
    folder = RunFolder(composed.folder).parent_to_fork(composed.config) or RunFolder(composed.folder)
    if folder.exists() and "choice" in folder.config():
        launch.commits.update(stored_commits(folder.results()))
    with pinning(launch.commits):
        return with_callbacks(composed, lambda: _run_on(topology, spec, launch))


def _run_on(topology: Topology, spec: RunSpec, launch: Launch) -> Run:
    settings = spec.experiment.trainer
    if topology.is_rank:
        with joined(topology, settings) as ranks:
            try:
                return _run_rank(spec, launch, ranks)
            except RuntimeError as error:
                if is_lost_rank(error):
                    raise RunError(LOST) from None
                raise
    if settings.ranks == 1:
        return _run_rank(spec, launch, Ranks())
    return _run_through_ranks(spec, launch, topology)


def _run_through_ranks(spec: RunSpec, launch: Launch, topology: Topology) -> Run:
    from runner.training.devices import choose_accelerator

    choose_accelerator(spec.experiment.trainer)
    if topology.nodes == 1:  # other nodes would be left waiting if this one found nothing to do
        started = time.monotonic()
        start = settle_start(spec, launch)
        if start.finished:
            return Run(start.folder, start.earlier)
        spec, corpus = launch.data.open(spec.with_origin(start.origin))
        with Prepared(with_steps_as_begun(spec, start.begun).experiment, corpus, start.fitted) as prepared:
            prepared.encode()  # once and on every core; the ranks find it in the cache
        del prepared
        launch = replace(launch, data=launch.data.for_ranks(spec), prepared_in_s=time.monotonic() - started)
    try:
        finished = spawn_ranks(partial(_run_spawned, spec.composed, launch), spec.experiment.trainer, topology)
    except (UsageError, RunError) as error:
        if topology.node == 0:
            record_failed_ranks(RunFolder(spec.composed.folder), error)
        raise
    return finished or Run(spec.composed.folder, {})


def _run_spawned(composed: Composed, launch: Launch, ranks: Ranks) -> Run:
    with pinning(launch.commits):
        return _run_rank(RunSpec.build(composed), launch, ranks)


def _run_rank(spec: RunSpec, launch: Launch, ranks: Ranks) -> Run:
    """Do one rank's part of a run. A single process is the first and only rank."""
    started = time.monotonic() - (launch.prepared_in_s or 0)
    reset_peaks()
    with contextlib.ExitStack() as stack:
        stack.enter_context(muted(not ranks.first))
        console = stack.enter_context(ConsoleLog(keeps=ranks.first).capturing())
        with muted(launch.prepared_in_s is not None):  # or the user would hear of the data twice
            start = ranks.from_first(lambda: settle_start(spec, launch))
            folder = RunFolder(start.folder)
            if start.finished:
                return Run(folder.path, start.earlier if ranks.first else {})
            require(
                start.fitted is None or start.fitted.is_dir(),
                f"Rank {ranks.rank} cannot see {folder.path}. To resume, every node needs that folder.",
            )
            placed = spec.with_folder(folder.path).with_origin(start.origin)
            launch.data.share_stream(placed, ranks)
            settled, corpus = launch.data.open(placed)
            _refuse_unlike_ranks(settled.config, corpus.digest, ranks)
            settled = with_steps_as_begun(settled, start.begun)
            prepared = stack.enter_context(Prepared(settled.experiment, corpus, start.fitted))
            refuse_other_splits(start, prepared.corpus)
            prepared.encode()
        prepare_seconds = time.monotonic() - started
        job = _make_job(prepared, ranks, launch, start.earlier, stack)
        if start.parent:
            job.start_as(plan_fork(settled.config, start.parent))
        stop = stack.enter_context(StopRequest())
        fitted = ranks.gather(prepared.encoding.tokenizer_files)  # from here on, a signal to any rank is safe
        require(fitted == fitted[:1] * ranks.count, f"The ranks fitted different vocabularies. {SAME_ON_ALL_RANKS}")
        if not ranks.first:
            job.run(folder, settled.config, stop)
            return Run(folder.path, {})
        facts = {
            **identity(settled.composed, launch, corpus.origin, corpus.digest),
            **parentage(settled.config),
            "seed": settled.experiment.seed,
            **prepared.corpus.facts(),
            **job.facts(),
            **({"search/share": launch.pause_at} if launch.pause_at else {}),
            "time/prepare_s": prepare_seconds,
            **provenance(),
            **own_code(settled.config),
            **commits_used_by(settled.config),
        }
        facts |= resume_facts(spec.config, settled, start.earlier, facts)
        results = ResultsFile(settled.composed, facts, start.earlier)
        existed = folder.exists()
        with folder.held():
            require(
                folder.exists() == existed and folder.results().get("status") != "finished",
                f"Another process has used {folder.path} meanwhile. Run the command again.",
            )
            _train_in_folder(job, settled.composed, results, stop, launch.sweep_folder, console)
        return Run(folder.path, results.values)


def _refuse_unlike_ranks(config: dict[str, Any], digest: str, ranks: Ranks) -> None:
    own = {key: value for key, value in flatten(config).items() if affects_results(key)} | {"data/digest": digest}
    first = ranks.from_first(lambda: own)
    differences = ranks.gather([key for key in own | first if own.get(key) != first.get(key)])
    for rank, keys in enumerate(differences):
        require(
            not keys,
            f"Rank {rank} differs from rank 0 in {', '.join(keys[:10])}. Give every node the same command and data.",
        )


def _make_job(
    prepared: Prepared,
    ranks: Ranks,
    launch: Launch,
    earlier: dict[str, Any],
    stack: contextlib.ExitStack,
) -> "Job":
    """Import Lightning and build the model. A resumed run keeps its threads if it can."""
    with importing_lightning():
        import torch

        from runner.training.job import Job

        kind = Job
        if prepared.experiment.trainer.strategy == "fsdp":
            from runner.training.ranks.sharding.job import ShardedJob

            kind = ShardedJob

    if threads := threads_to_keep(earlier, ranks.count):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    job = kind(prepared, ranks, launch.callbacks)
    job.pause_at = launch.pause_at
    keep_freed_memory(of_any_size=job.device == "cpu" and prepared.experiment.model_needs.pretrained is not None)
    job.results |= {key: earlier[key] for key in job.peaks() if key in earlier}
    return job


def _train_in_folder(
    job: "Job",
    composed: Composed,
    results: ResultsFile,
    stop: StopRequest,
    sweep_folder: Path | None,
    console: ConsoleLog,
) -> None:
    folder, logger, facts = results.folder, job.experiment.logger, results.values
    home = sweep_folder or folder.path
    try:
        with results.recording_the_end(lambda: job.results | job.peaks(), resume_from=home):
            if not folder.exists() or not folder.encoding_dir.is_dir():
                with replacing(folder.encoding_dir) as draft:
                    draft.mkdir()
                    job.prepared.encoding.save(draft)
            if composed.conf_files and not folder.exists():
                write_snapshot(folder.path, composed.conf_files)
            if parent := folder.parent_to_fork(composed.config):
                inherit_data_files(composed.config, parent, folder)
            results.write()
            # A model's new place is noted only once it has proved to be the right one.
            if not (moved := folder.exists() and moved_keys(folder.config(), composed.config)):
                folder.write_config(composed.config)
            write_record(folder, composed.config, job.prepared.corpus, job.prepared.epochs)
            name = RunIdentity(facts["run_id"], facts["name"], facts["variant"], folder.path, facts["group"])
            logger.start(replace(name, sweep_folder=sweep_folder), composed.config)
            console.write_to(folder.path / "console.log", logger.log_console)
            job.run(folder, composed.config, stop)
            if moved:
                folder.write_config(composed.config)
        if results.values["status"] != "pruned":  # a search may yet have it go on
            for surplus in folder.checkpoints[job.experiment.checkpoint.count(finished=True) :]:
                remove(surplus)
    finally:
        if error := results.values.get("error"):  # it is printed only after the run's log is closed
            console.add(f"Error: {error}")
        codes = {"finished": 0, "pruned": 0, "interrupted": 128 + (stop.number or signal.SIGTERM)}
        logger.finish(results.values, codes.get(results.values["status"], 1))
    if stop.number:  # it came after the last step that looks for one
        raise Interrupted(stop.number)
