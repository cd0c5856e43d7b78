"""One job from its config to its results.json, whether it is new, resumed, or one of a sweep."""

import contextlib
import errno
import importlib.metadata
import math
import platform
import secrets
import shlex
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import runner
from runner.commands.opening import OpenData, sample_name, sample_warning
from runner.commands.spawn import spawn_ranks
from runner.config.build import build_experiment, refuse_what_cannot_apply
from runner.config.compose import Composed
from runner.config.secrets import refuse_secrets
from runner.console import muted, notice, printable, redacted
from runner.errors import Interrupted, RunError, UsageError, require
from runner.runs.atomic import replacing
from runner.runs.folder import FORMAT, SWEEP_FILE, RunFolder, flatten, write_yaml
from runner.runs.settings import REPEAT_KEYS, affects_results, refuse_changes
from runner.training.experiment import Prepared
from runner.training.loggers import RunIdentity
from runner.training.peaks import reset_peaks
from runner.training.place import Place, find_place, settle_ranks
from runner.training.process import importing_lightning
from runner.training.ranks import LOST, SAME_ON_ALL_RANKS, Ranks, is_lost_rank, joined
from runner.training.settings import TrainerSettings
from runner.training.signals import StopRequest

_LIBRARIES = ("torch", "pytorch-lightning", "hydra-core", "pyarrow", "tokenizers", "transformers", "wandb")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_KEPT_ON_RESUME = ("run_id", "name", "variant", "group", "command", "overrides", "cwd", "time/prepare_s")


@dataclass
class Launch:
    """What the jobs of one command share."""

    arguments: list[str]
    sweep_folder: Path | None = None
    swept: list[str] = field(default_factory=list)
    data: OpenData = field(default_factory=OpenData)
    prepared_in_s: float | None = None  # by the process that started this rank


def run_job(composed: Composed, launch: Launch) -> dict[str, Any]:
    """Gives the results, which are empty away from the first rank. A mistake that shows before training leaves no
    folder."""
    refuse_secrets(composed.config)
    place, settings = find_place(), build_experiment(composed.config, composed.given).trainer
    settled = settle_ranks(settings, composed.given, place)
    composed.config["trainer"] |= settled
    settings = replace(settings, **settled)  # type: ignore[arg-type]
    if place.is_rank:
        with joined(place, settings) as ranks:
            try:
                return run_rank(composed, launch, ranks)
            except RuntimeError as error:
                if is_lost_rank(error):
                    raise RunError(LOST) from None
                raise
    if settings.ranks_a_node * settings.num_nodes == 1:
        return run_rank(composed, launch, Ranks())
    return _run_through_ranks(composed, launch, place, settings)


def _run_through_ranks(composed: Composed, launch: Launch, place: Place, settings: TrainerSettings) -> dict[str, Any]:
    from runner.training.devices import choose_accelerator

    choose_accelerator(settings)
    if place.nodes == 1:  # other nodes would be left waiting if this one found nothing to do
        started, start = time.monotonic(), _settle_start(composed, launch)
        if start.finished:
            return start.earlier
        experiment = build_experiment(composed.config, composed.given)
        with Prepared(experiment, launch.data.open(experiment, composed.config), start.fitted) as prepared:
            prepared.encode()  # once and on every core; the ranks find it in the cache
        del prepared, experiment
        launch = replace(launch, prepared_in_s=time.monotonic() - started)
    try:
        report = spawn_ranks((composed, launch), place, settings.ranks_a_node)
    except (UsageError, RunError) as error:
        if place.node == 0:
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


@dataclass
class _Start:
    """What the first rank finds and decides for all."""

    folder: Path
    origin: str
    earlier: dict[str, Any]  # the results of the run that this launch goes on with
    fitted: Path | None  # and its saved encoding

    @property
    def finished(self) -> bool:
        return self.earlier.get("status") == "finished"


def _settle_start(composed: Composed, launch: Launch) -> _Start:
    config, folder = composed.config, RunFolder(composed.folder)
    require(not (folder.path / SWEEP_FILE).exists(), f"{folder.path} holds a sweep. Set another hydra.run.dir.")
    launch.data.settle_origin(config)
    earlier = _earlier_results(folder, config)
    corpus = launch.data.open(build_experiment(config, composed.given), config)
    refuse_what_cannot_apply(composed.given, corpus)
    require(
        earlier.get("data/digest", corpus.digest) == corpus.digest,
        f"The data has changed since the run in {folder.path} began: data/digest was "
        f"{earlier.get('data/digest')}, and is "
        f"{corpus.digest} now. Put the earlier data back, point data.path at it, or use another hydra.run.dir.",
    )
    fitted = folder.encoding_dir if folder.exists() and folder.encoding_dir.is_dir() else None
    start = _Start(folder.path, corpus.origin, earlier, fitted)
    if start.finished:
        notice(f"The run in {folder.path} is finished, and is left as it is.")
    return start


def run_rank(composed: Composed, launch: Launch, ranks: Ranks) -> dict[str, Any]:
    """One rank's part of a job; a single process is the first and only rank."""
    started, config = time.monotonic() - (launch.prepared_in_s or 0), composed.config
    reset_peaks()
    with contextlib.ExitStack() as stack:
        stack.enter_context(muted(not ranks.first))
        with muted(launch.prepared_in_s is not None):  # or the user would hear of the data twice
            start = ranks.from_first(lambda: _settle_start(composed, launch))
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
            **_identity(composed, launch, corpus.origin),
            "seed": experiment.seed,
            **prepared.corpus.facts(),
            **job.facts(),
            "time/prepare_s": prepare_seconds,
            **_provenance(),
            **{key: start.earlier[key] for key in _KEPT_ON_RESUME if key in start.earlier},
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


def _earlier_results(folder: RunFolder, config: dict[str, Any]) -> dict[str, Any]:
    if not folder.exists():
        return {}
    saved, results = folder.config(), folder.results()
    require("choice" in saved, f"{folder.path} holds a config.yaml that is not a run's. Set another hydra.run.dir.")
    if results.get("status") != "finished":
        with folder.held():  # refuses at once if the run is still going
            pass
    if "origin" in config["data"] and config["data"]["origin"] is None and config["data"].get("path") is None:
        config["data"]["origin"] = saved["data"].get("origin")
    refuse_other_run(saved, config, folder)
    return results


def refuse_other_run(saved: dict[str, Any], config: dict[str, Any], folder: RunFolder) -> None:
    then, now = ([each["trainer"].get(key, 1) for key in ("devices", "num_nodes")] for each in (saved, config))
    require(
        math.prod(then) == math.prod(now),
        f"The run in {folder.path} began with {math.prod(then)} rank(s), and cannot go on with {math.prod(now)}: the "
        "number of ranks decides which batches make a step, so the saved position would skip some rows and repeat "
        f"others. Resume with trainer.devices={then[0]} trainer.num_nodes={then[1]}, or use another hydra.run.dir.",
    )
    refuse_changes(saved, config, folder)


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
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise RunError(
                f"Cannot write to {folder.path}: {error.strerror}. Mend that, then resume the run."
            ) from None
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


def _identity(composed: Composed, launch: Launch, origin: str) -> dict[str, Any]:
    """A run is named by what varies in its sweep, or else by its overrides."""
    settings = {line.partition("=")[0].lstrip("+"): line.lstrip("+") for line in composed.overrides}
    keys = launch.swept or [key for key in settings if affects_results(key)]
    own_name, suffix = composed.config.get("name"), f" ({sample_name(composed.config)})" if origin == "sample" else ""

    def named(chosen: list[str]) -> str:
        parts = [str(own_name)] * bool(own_name) + [
            settings[key] for key in chosen if key in settings and (launch.swept or not own_name)
        ]
        return (" ".join(parts) or f"data={composed.config['choice'].get('data')}")[:200] + suffix

    return {
        "run_id": secrets.token_hex(5),
        "name": named(keys),
        "variant": named([key for key in keys if key not in REPEAT_KEYS]),
        "group": launch.sweep_folder.name if launch.sweep_folder else None,
        "command": shlex.join(["python", "-m", "runner", *launch.arguments]),
        "overrides": composed.overrides,
        "cwd": str(Path.cwd()),
    }


def _provenance() -> dict[str, Any]:
    facts: dict[str, Any] = {"version/runner": runner.__version__, "version/python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[f"version/{library}"] = importlib.metadata.version(library)
    facts["commit"] = None
    for place in (Path.cwd(), Path(runner.__file__).parent):  # the user's project, else our own checkout
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return facts | {
                "commit": subprocess.run(
                    command, cwd=place, capture_output=True, text=True, check=True, timeout=10
                ).stdout.strip()
            }
    return facts


def show_summary(results: dict[str, Any], path: Path) -> None:
    if not results:  # the first rank, on another node, has them
        return

    def shown(key: str) -> str:
        value = results[key]
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    lines = [f"Finished: {results['name']}"]
    for prefix in ("val/", "test/", "samples/"):
        keys = [key for key in results if key.startswith(prefix) and key.count("/") == 1]
        if keys:
            lines.append(f"  {prefix[:-1]:<8}" + "  ".join(f"{key.removeprefix(prefix)} {shown(key)}" for key in keys))
    if undefined := [key for key in results if key.startswith("test/auc/") and results[key] is None]:
        lines.append(f"  Of one class in the test rows, so left out of the mean: {', '.join(undefined[:8])}")
    if results["progress/steps"]:
        lines.append(
            f"  {results['progress/epoch']:.4g} epochs in {results['time/train_s']:.0f} s, best at "
            f"{results['best/epoch']:.4g}; "
            f"{results['speed/real_tokens_per_s']:,.0f} real tokens/s; padding share {shown('padding/share')}"
        )
    folder = RunFolder(path)
    if results["data/origin"] == "sample":
        lines.append(f"  {sample_warning(folder.config())}")
    print(printable("\n".join([*lines, f"  {folder.path}"])))
