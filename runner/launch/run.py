"""One job from its config to its results.json, whether it is new, resumed, or one of a sweep."""

import contextlib
import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.build import build_experiment
from runner.config.compose import Composed
from runner.config.secrets import refuse_secrets
from runner.console import muted, notice, redacted
from runner.errors import Interrupted, RunError, UsageError, require
from runner.launch.provenance import identity, provenance
from runner.launch.spawn import spawn_ranks
from runner.launch.start import Launch, settle_start
from runner.runs.atomic import replacing
from runner.runs.folder import FORMAT, RunFolder, flatten, write_yaml
from runner.runs.own_code import PREFIX, own_code
from runner.runs.same_run import affects_results
from runner.training.experiment import Prepared
from runner.training.loggers import RunIdentity
from runner.training.peaks import reset_peaks
from runner.training.process import importing_lightning
from runner.training.ranks import LOST, SAME_ON_ALL_RANKS, Ranks, is_lost_rank, joined
from runner.training.settings import TrainerSettings
from runner.training.signals import StopRequest
from runner.training.topology import Topology, find_topology, settle_ranks

_KEPT_ON_RESUME = ("run_id", "name", "variant", "group", "command", "overrides", "cwd", "commit", "time/prepare_s")


def run_job(composed: Composed, launch: Launch) -> dict[str, Any]:
    """Gives the results, which are empty away from the first rank. A mistake that shows before training leaves no
    folder."""
    refuse_secrets(composed.config)
    topology, settings = find_topology(), build_experiment(composed.config, composed.given).trainer
    settled = settle_ranks(settings, composed.given, topology)
    composed.config["trainer"] |= settled
    settings = replace(settings, **settled)  # type: ignore[arg-type]
    if topology.is_rank:
        with joined(topology, settings) as ranks:
            try:
                return run_rank(composed, launch, ranks)
            except RuntimeError as error:
                if is_lost_rank(error):
                    raise RunError(LOST) from None
                raise
    if settings.ranks_a_node * settings.num_nodes == 1:
        return run_rank(composed, launch, Ranks())
    return _run_through_ranks(composed, launch, topology, settings)


def _run_through_ranks(
    composed: Composed, launch: Launch, topology: Topology, settings: TrainerSettings
) -> dict[str, Any]:
    from runner.training.devices import choose_accelerator

    choose_accelerator(settings)
    if topology.nodes == 1:  # other nodes would be left waiting if this one found nothing to do
        started, start = time.monotonic(), settle_start(composed, launch)
        if start.finished:
            return start.earlier
        experiment = build_experiment(composed.config, composed.given)
        with Prepared(experiment, launch.data.open(experiment, composed.config), start.fitted) as prepared:
            prepared.encode()  # once and on every core; the ranks find it in the cache
        del prepared, experiment
        launch = replace(launch, prepared_in_s=time.monotonic() - started)
    try:
        report = spawn_ranks((composed, launch), topology, settings.ranks_a_node)
    except (UsageError, RunError) as error:
        if topology.node == 0:
            _note_failure(RunFolder(composed.folder), error)
        raise
    composed.folder = report.folder or composed.folder
    return report.results


def _note_failure(folder: RunFolder, error: Exception) -> None:
    """The first rank may be dead, or know only that it lost another."""
    with contextlib.suppress(UsageError, OSError):
        if folder.results().get("status") in ("running", "failed"):
            with folder.held():
                folder.write_results(folder.results() | {"status": "failed", "error": redacted(str(error))})


def run_rank(composed: Composed, launch: Launch, ranks: Ranks) -> dict[str, Any]:
    """One rank's part of a job; a single process is the first and only rank."""
    started, config = time.monotonic() - (launch.prepared_in_s or 0), composed.config
    reset_peaks()
    with contextlib.ExitStack() as stack:
        stack.enter_context(muted(not ranks.first))
        with muted(launch.prepared_in_s is not None):  # or the user would hear of the data twice
            start = ranks.from_first(lambda: settle_start(composed, launch))
            composed.folder, folder = start.folder, RunFolder(start.folder)
            if start.finished:
                return start.earlier if ranks.first else {}
            require(
                start.fitted is None or start.fitted.is_dir(),
                f"Rank {ranks.rank} cannot see {folder.path}. To resume, every node needs that folder.",
            )
            launch.data.keep_origin(config, start.origin)
            launch.data.settle_origin(config)
            experiment = build_experiment(config, composed.given)
            corpus = launch.data.open(experiment, config)
            _refuse_unlike_ranks(config, corpus.digest, ranks)
            prepared = stack.enter_context(Prepared(experiment, corpus, start.fitted))
            prepared.encode()
        prepare_seconds = time.monotonic() - started
        with importing_lightning():  # which takes seconds
            import torch

            from runner.training.job import Job

        if threads := start.earlier.get("threads"):  # sums come out a little differently with another number
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        job = Job(prepared, ranks)
        job.results |= {key: start.earlier[key] for key in job.peaks() if key in start.earlier}
        then = [start.earlier.get(key, now) for key, now in (("device", job.device), ("precision", job.precision))]
        require(
            then == [job.device, job.precision],
            f"The run in {folder.path} began on {then[0]} in {then[1]}, and would continue on {job.device} in "
            f"{job.precision}. Resume it on a machine like the first, or use another hydra.run.dir.",
        )
        stop = stack.enter_context(StopRequest())
        fitted = ranks.gather(prepared.encoding.tokenizer_files)  # from here on, a signal to any rank is safe
        require(fitted == fitted[:1] * ranks.count, f"The ranks fitted different vocabularies. {SAME_ON_ALL_RANKS}")
        if not ranks.first:
            job.run(folder, config, stop)
            return {}
        results = {
            "status": "running",
            **identity(composed, launch, corpus.origin),
            "seed": experiment.seed,
            **prepared.corpus.facts(),
            **job.facts(),
            "time/prepare_s": prepare_seconds,
            **provenance(),
            **own_code(config),
            **{key: each for key, each in start.earlier.items() if key in _KEPT_ON_RESUME or key.startswith(PREFIX)},
        }
        existed = folder.exists()
        with folder.held():
            require(
                folder.exists() == existed and folder.results().get("status") != "finished",
                f"Another process has used {folder.path} meanwhile. Run the command again.",
            )
            return _run_in_folder(job, folder, config, results, stop, launch.sweep_folder)


def _refuse_unlike_ranks(config: dict[str, Any], digest: str, ranks: Ranks) -> None:
    own = {key: value for key, value in flatten(config).items() if affects_results(key)} | {"data/digest": digest}
    first = ranks.from_first(lambda: own)
    differences = ranks.gather([key for key in own | first if own.get(key) != first.get(key)])
    for rank, keys in enumerate(differences):
        require(
            not keys,
            f"Rank {rank} differs from rank 0 in {', '.join(keys[:10])}. Give every node the same command and data.",
        )


def _run_in_folder(
    job: Any, folder: RunFolder, config: dict[str, Any], results: dict[str, Any], stop: StopRequest, sweep: Path | None
) -> dict[str, Any]:
    logger, outcome = job.experiment.logger, {"status": "failed"}
    try:
        if not folder.exists() or not folder.encoding_dir.is_dir():
            with replacing(folder.encoding_dir) as draft:
                draft.mkdir()
                job.prepared.encoding.save(draft)
        folder.write_results(results)
        write_yaml(folder.config_file, config)
        logger.start(
            RunIdentity(results["run_id"], results["name"], results["variant"], sweep or folder.path, results["group"]),
            config,
        )
        job.run(folder, config, stop)
        outcome = {"status": "finished"}
    except Interrupted:
        outcome = {"status": "interrupted"}
        notice(f"Stopped. To go on: python -m runner resume {shlex.quote(str(sweep or folder.path))}")
        raise
    except Exception as error:
        told = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
        outcome["error"] = LOST if is_lost_rank(error) else redacted(told)
        raise
    finally:
        results = {"format": FORMAT, **results, **job.results, **job.peaks(), **outcome}
        try:
            with contextlib.suppress(*([] if outcome["status"] == "finished" else [OSError])):
                folder.write_results(results)
        finally:
            logger.finish(results, int(outcome["status"] != "finished"))
    if stop.number:  # it came after the last step that looks for one
        raise Interrupted(stop.number)
    return results
