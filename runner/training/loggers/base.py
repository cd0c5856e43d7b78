"""The one interface through which a run logs, and several loggers as one.

It is ours and not Lightning's, which has no tables, models or resumes, and takes seconds to import.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.training.loggers import private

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

    upload_text: bool = False

    @property
    def native(self) -> Any:
        """The library's own object, once the run has started.

        Callbacks find a Lightning logger among `trainer.loggers`, and anything else as that entry's `experiment`.
        """
        return None

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None: ...

    def log(self, point: Mapping[str, Any]) -> None:
        """Take a point of the curves. It may hold examples of a refresh, which are for metrics.jsonl alone."""

    def log_from_callback(self, metrics: Mapping[str, Any], position: Mapping[str, Any], step: int) -> None:
        """Take what a callback logged. `position` has the run's step and epoch, and `step` is Lightning's."""
        self.log({**metrics, **position})

    def log_config(self, more: Any) -> None:
        """Take the hyperparameters that a callback logged."""

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def log_model(self, files: Sequence[Path], folder: Path) -> None:
        """Take those files of a model's `folder` that may leave it."""

    def log_console(self, line: str) -> None: ...

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        """Take in the points of metrics.jsonl up to the checkpoint from which the run goes on."""

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        """End the run. One that a signal stopped has the `exit_code` 128 plus the signal's number."""


@dataclass
class Loggers:
    """Several loggers as one, which get the data's text only if they ask for it. Callbacks reach each by itself."""

    members: list[Logger]

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.start(identity, config)

    def log(self, point: Mapping[str, Any]) -> None:
        for logger in self.members:
            logger.log(point)

    def log_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        for logger in self.members:
            if logger.upload_text or name in private.TABLES:
                logger.log_table(name, header, rows)

    def log_model(self, folder: Path) -> None:
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        for logger in self.members:
            logger.log_model([file for file in files if logger.upload_text or file.name in private.MODEL_FILES], folder)

    def log_console(self, line: str) -> None:
        for logger in self.members:
            if logger.upload_text:  # anyone's code may print a row
                logger.log_console(line)

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        for logger in self.members:
            logger.resume(points)

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        with ExitStack() as stack:  # so that one logger's error leaves no other open
            for logger in self.members:
                shown = summary if logger.upload_text else private.without_text(summary)
                stack.callback(logger.finish, shown, exit_code)
