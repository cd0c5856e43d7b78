"""What a run asks of a logger, and several loggers as one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Position = Callable[[], dict[str, Any]]  # gives the run's current step and progress/epoch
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

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None: ...

    def log(self, point: Mapping[str, Any]) -> None: ...

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def log_model(self, folder: Path) -> None: ...

    def log_console(self, line: str) -> None: ...

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        """Take in the points of metrics.jsonl up to the checkpoint from which the run goes on."""

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None: ...

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        """Return the Lightning loggers through which callbacks reach this one."""
        from runner.training.loggers.forwarding import ForwardingLogger

        return [ForwardingLogger(lambda metrics, step: self.log({**metrics, **position()}), folder)]


@dataclass
class Loggers(Logger):
    """All the loggers of a run, as one."""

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

    def for_trainer(self, folder: Path, position: Position) -> list[Any]:
        return [made for logger in self.members for made in logger.for_trainer(folder, position)]
