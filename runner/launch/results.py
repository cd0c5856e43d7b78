"""The one owner of results.json: what a run is called, how it was made, and every state that it can be left in."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import secrets
import shlex
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.analysis.settings import settings_of, shortened
from runner.config.compose import Composed
from runner.config.defaults import changed_keys
from runner.config.overrides import override_key
from runner.console import excerpt, notice, redacted
from runner.errors import Interrupted, RunError, UsageError
from runner.launch.open_data import sample_name
from runner.launch.start import Launch
from runner.runs.folder import MODEL_FACTS, RunFolder, read_versioned
from runner.runs.migrate import stamped
from runner.runs.own_code import PREFIX
from runner.runs.same_run import REPEAT_KEYS, affects_results
from runner.training.ranks.group import LOST, is_lost_rank
from runner.version import __version__

_KEPT_ON_RESUME = (
    *("run_id", "name", "variant", "group", "command", "command/sweep", "overrides", "cwd", "commit", "time/prepare_s"),
    *("parent/run_id", "parent/name", "parent/folder", "parent/step"),
)
_LIBRARIES = ("torch", "pytorch-lightning", "hydra-core", "pyarrow", "tokenizers", "transformers", "wandb")
_GROUPS_IN_A_VARIANT = ("data", "model", "padding", "refresh")


@dataclass(frozen=True)
class Run:
    """A finished run. `results` is what results.json holds; it is empty in a process other than the first rank."""

    folder: Path
    results: dict[str, Any]


class ResultsFile:
    """The results of one run, from its start to however it ends. The caller holds the folder's lock."""

    def __init__(self, composed: Composed, facts: dict[str, Any], earlier: dict[str, Any]) -> None:
        """`facts` are known before training. A resumed run keeps its identity from its `earlier` results."""
        self.folder = RunFolder(composed.folder)
        kept = {key: value for key, value in earlier.items() if key in _KEPT_ON_RESUME or key.startswith(PREFIX)}
        self.values: dict[str, Any] = stamped({"status": "running", **facts, **kept})

    def write(self) -> None:
        self.folder.write_results(self.values)

    @contextlib.contextmanager
    def recording_the_end(self, measured: Callable[[], dict[str, Any]], resume_from: Path) -> Iterator[None]:
        """Write how the block ended, with all that has been `measured` by then."""
        outcome = {"status": "failed"}
        try:
            yield
            outcome = {"status": measured().get("status", "finished")}  # a search's trial may be pruned
        except Interrupted:
            outcome = {"status": "interrupted"}
            notice(f"Stopped. To go on: python -m runner resume {shlex.quote(str(resume_from))}")
            raise
        except Exception as error:
            told = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
            outcome["error"] = LOST if is_lost_rank(error) else redacted(told)
            raise
        finally:
            self.values |= measured() | outcome
            if outcome["status"] in ("finished", "pruned"):
                self.write()
            else:
                with contextlib.suppress(OSError):  # a full disk must not hide the error that ended the run
                    self.write()


def record_failed_ranks(folder: RunFolder, error: Exception) -> None:
    """Write the cause that a parent process found. The first rank may be dead, or know only that it lost another."""
    with contextlib.suppress(UsageError, OSError):
        if folder.results().get("status") in ("running", "failed"):
            with folder.held():
                folder.write_results(folder.results() | {"status": "failed", "error": redacted(str(error))})


def record_failed_start(composed: Composed, error: BaseException) -> None:
    """Leave a trace of a sweep's job that failed before it had a folder, so that the sweep can list it."""
    folder = RunFolder(composed.folder)
    if "results.json" in folder.in_the_way():
        return
    folder.write_results(
        {
            "status": "failed",
            "error": redacted(f"{type(error).__name__}: {error}"),
            "overrides": composed.overrides,
        }
    )


def command_line(arguments: list[str]) -> str:
    return shlex.join(["python", "-m", "runner", *arguments])


def identity(composed: Composed, launch: Launch, origin: str, data_digest: str) -> dict[str, Any]:
    """Return the run's id and names. It is named by what varies in its sweep, or else by its overrides."""
    settings = {override_key(line): line.lstrip("+") for line in composed.overrides}
    keys = launch.swept or [key for key in settings if affects_results(key)]
    own_name, suffix = composed.config.get("name"), f" ({sample_name(composed.config)})" if origin == "sample" else ""
    parts = [str(own_name)] if own_name else []
    if launch.swept or not own_name:
        parts += [settings[key] for key in keys if key in settings]
    name = shortened(" ".join(parts)) or f"data={composed.config['choice'].get('data')}"
    # A W&B agent gives each of its runs an id. The jobs of a sweep of ours cannot share one.
    given_id = None if launch.sweep_folder else os.environ.get("WANDB_RUN_ID")
    return {
        "run_id": given_id or secrets.token_hex(5),
        "name": name[:200] + suffix,
        "variant": variant_name(composed, data_digest) + suffix,
        "group": launch.sweep_folder.name if launch.sweep_folder else None,
        "command": _own_command(composed) if launch.sweep_folder else launch.command,
        **({"command/sweep": launch.command} if launch.sweep_folder else {}),
        "overrides": composed.overrides,
        "cwd": str(Path.cwd()),
    }


def _own_command(composed: Composed) -> str:
    """Return the command that makes a sweep's job as a single run."""
    own = [line for line in composed.overrides if override_key(line).partition(".")[0] not in ("cluster", "search")]
    return command_line([*composed.root.flags(), *own])


def parentage(config: dict[str, Any]) -> dict[str, Any]:
    """Name the run that this one was forked from, or else whose model it starts from."""
    if not (named := config.get("fork_from") or config.get("init_from")):
        return {}
    parent = RunFolder(named)
    facts = read_versioned(file) if (file := parent.path / MODEL_FACTS).is_file() else {}
    if facts and RunFolder(parent.path.parent).exists():  # a model/ in its run's folder
        parent = RunFolder(parent.path.parent)
    facts = facts if "run_id" in facts else parent.results()
    return {"parent/run_id": facts.get("run_id"), "parent/name": facts.get("name"), "parent/folder": str(parent.path)}


def variant_name(composed: Composed, data_digest: str) -> str:
    """Name the runs that `compare` takes for repeats: what was changed, the main options, and a hash of all settings.

    The name is the same in any sweep, and whether or not a default was spelled out.
    """
    settings = {key: value for key, value in settings_of(composed.config).items() if key not in REPEAT_KEYS}
    digest = hashlib.sha256(json.dumps([settings, data_digest], sort_keys=True).encode()).hexdigest()[:8]
    options = tuple(f"{group}={settings[group]}" for group in _GROUPS_IN_A_VARIANT if group in settings)
    changed = [key for key in changed_keys(composed, options) if key in settings and key not in _GROUPS_IN_A_VARIANT]
    # A dashboard shows a label's start, and the keys that say where the data is seldom differ.
    changed.sort(key=lambda key: (key.startswith("data."), "." in key))
    return " ".join([*(f"{key}={excerpt(shortened(settings[key]), 40)}" for key in changed), *options, digest])


def provenance() -> dict[str, Any]:
    facts: dict[str, Any] = {"version/runner": __version__, "version/python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[f"version/{library}"] = importlib.metadata.version(library)
    return facts | {"commit": _commit()}


def _commit() -> str | None:
    """Name the commit of the user's project, or else of our own checkout."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    for place in (Path.cwd(), Path(__file__).parent):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(command, cwd=place, stderr=subprocess.DEVNULL, text=True, timeout=10).strip()
    return None
