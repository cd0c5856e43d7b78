"""The one interface through which a run logs, and several loggers as one.

It is ours and not Lightning's, which has no tables, models or resumes, and takes seconds to import.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIGHTNING_STEP = "trainer/global_step"  # in the points that callbacks logged: the step that Lightning gave them


@dataclass(frozen=True)
class RunIdentity:
    run_id: str
    name: str
    variant: str  # the same for all runs that differ only in seed and fold
    folder: Path  # the run's
    group: str | None = None
    job_type: str = "train"
    sweep_folder: Path | None = None


@dataclass(kw_only=True)
class Logger:
    """Logs nothing, and is the base of the other loggers."""

    @property
    def native(self) -> Any:
        """The library's own object, once the run has started.

        Callbacks find a Lightning logger among `trainer.loggers`, and anything else as that entry's `experiment`.
        """
        return None

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None: ...

    def log(self, point: Mapping[str, Any]) -> None: ...

    def log_from_callback(self, metrics: Mapping[str, Any], position: Mapping[str, Any], step: int) -> None:
        """Take what a callback logged. `position` has the run's step and epoch, and `step` is Lightning's."""
        self.log({**metrics, **position})

    def log_config(self, more: Any) -> None:
        """Take the hyperparameters that a callback logged."""

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def log_model(self, folder: Path) -> None: ...

    def log_console(self, line: str) -> None: ...

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        """Take in the points of metrics.jsonl up to the checkpoint from which the run goes on."""

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None: ...


@dataclass
class Loggers(Logger):
    """Several loggers as one. Callbacks reach each of the members by itself."""

    members: list[Logger]

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.start(identity, config)

    def log(self, point: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.log(point)

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        for logger in self.members:
            logger.log_table(name, header, rows)

    def log_model(self, folder: Path) -> None:
        for logger in self.members:
            logger.log_model(folder)

    def log_console(self, line: str) -> None:
        for logger in self.members:
            logger.log_console(line)

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        for logger in self.members:
            logger.resume(points)

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        with ExitStack() as stack:  # so that one logger's error leaves no other open
            for logger in self.members:
                stack.callback(logger.finish, summary, exit_code)
