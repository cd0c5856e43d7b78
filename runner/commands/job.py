"""One job from its config to its results.json, whether it is new, resumed, or one of a sweep."""

import contextlib
import errno
import importlib.metadata
import platform
import secrets
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import runner
from runner.commands.opening import OpenData, sample_name, sample_warning
from runner.config.build import build_experiment, refuse_what_cannot_apply
from runner.config.compose import Composed
from runner.console import notice, printable
from runner.errors import Interrupted, RunError, UsageError, require
from runner.runs.atomic import replacing
from runner.runs.folder import FORMAT, SWEEP_FILE, RunFolder, write_yaml
from runner.runs.settings import REPEAT_KEYS, affects_results, refuse_changes
from runner.training.experiment import Prepared
from runner.training.loggers import RunIdentity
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


def run_job(composed: Composed, launch: Launch) -> dict[str, Any]:
    """Gives the results. A mistake that shows before training leaves no folder."""
    started, config, folder = time.monotonic(), composed.config, RunFolder(composed.folder)
    require(not (folder.path / SWEEP_FILE).exists(), f"{folder.path} holds a sweep. Set another hydra.run.dir.")
    launch.data.settle_origin(config)
    earlier = _earlier_results(folder, config)
    experiment = build_experiment(config, composed.given)
    corpus = launch.data.open(experiment, config)
    refuse_what_cannot_apply(composed.given, corpus)
    require(
        earlier.get("data/digest", corpus.digest) == corpus.digest,
        f"The data has changed since the run in {folder.path} began: data/digest was "
        f"{earlier.get('data/digest')}, and is "
        f"{corpus.digest} now. Put the earlier data back, point data.path at it, or use another hydra.run.dir.",
    )
    if earlier.get("status") == "finished":
        notice(f"The run in {folder.path} is finished, and is left as it is.")
        return earlier
    fitted = folder.encoding_dir if folder.exists() and folder.encoding_dir.is_dir() else None
    with Prepared(experiment, corpus, fitted) as prepared:
        prepared.encode()
        prepare_seconds = time.monotonic() - started
        from runner.training.job import Job  # imports torch and Lightning, which takes seconds
        from runner.training.ranks import Ranks

        job = Job(prepared, Ranks(), earlier.get("threads"))
        results = {
            "status": "running",
            **_identity(composed, launch, corpus.origin),
            "seed": experiment.seed,
            **corpus.facts(),
            **job.facts(),
            "time/prepare_s": prepare_seconds,
            **_provenance(),
            **{key: earlier[key] for key in _KEPT_ON_RESUME if key in earlier},
        }
        existed = folder.exists()
        with folder.held(), StopRequest() as stop:
            require(
                folder.exists() == existed and folder.results().get("status") != "finished",
                f"Another process has used {folder.path} meanwhile. Run the command again.",
            )
            return _run_in_folder(job, folder, config, results, stop, launch.sweep_folder)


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
    refuse_changes(saved, config, folder)
    return results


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
        outcome["error"] = (
            str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
        )
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise RunError(
                f"Cannot write to {folder.path}: {error.strerror}. Mend that, then resume the run."
            ) from None
        raise
    finally:
        results = {"format": FORMAT, **results, **job.results, "memory/peak_mb": _peak_memory_mb(), **outcome}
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


def _peak_memory_mb() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def show_summary(results: dict[str, Any], path: Path) -> None:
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
