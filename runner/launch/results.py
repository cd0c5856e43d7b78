"""The one owner of results.json. Every state that a run can be left in is written here."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.compose import Composed
from runner.console import notice, redacted
from runner.errors import Interrupted, RunError, UsageError
from runner.runs.folder import RunFolder
from runner.runs.migrate import stamped
from runner.runs.own_code import PREFIX
from runner.training.ranks.group import LOST, is_lost_rank

_KEPT_ON_RESUME = ("run_id", "name", "variant", "group", "command", "overrides", "cwd", "commit", "time/prepare_s")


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
            outcome = {"status": "finished"}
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
            if outcome["status"] == "finished":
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
