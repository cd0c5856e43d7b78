"""Lightning's own loggers, and any that a `_target_` names."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UsageError, import_extra
from runner.runs.folder import AXIS
from runner.training.loggers.base import LIGHTNING_STEP, Logger, RunIdentity
from runner.training.settings import require_lightning_object


def _numbers(point: Mapping[str, Any]) -> dict[str, Any]:
    """Return the finite numbers, which are all that every Lightning logger takes."""
    return {key: value for key, value in point.items() if isinstance(value, int | float) and math.isfinite(value)}


class LightningLogger(Logger):
    """A logger of Lightning's, which is made when the run starts. It gets the config, the curves and the scores."""

    _made: Any = None
    _borrows_wandb_run = False  # a WandbLogger logs into a run that the user has open, which is not ours to end

    @property
    def native(self) -> Any:
        return self._made

    def make(self, identity: RunIdentity) -> Any:
        raise NotImplementedError

    def start(self, identity: RunIdentity, config: Mapping[str, Any]) -> None:
        self._borrows_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None
        self._made = self.make(identity)
        with warnings.catch_warnings():  # CSVLogger deletes its earlier file, which `resume` writes again
            warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
            self._made.log_hyperparams(_plain({**config, "variant": identity.variant}))

    def log(self, point: Mapping[str, Any]) -> None:
        metrics = _numbers(point)
        step = metrics.pop("step")
        self._made.log_metrics(metrics, step=step)
        self._made.save()

    def resume(self, points: Sequence[Mapping[str, Any]]) -> None:
        from pytorch_lightning.loggers import CSVLogger

        if not isinstance(self._made, CSVLogger):  # the others add to what they hold
            return
        for point in points:
            metrics = _numbers(point)
            step = metrics.pop("step")
            if LIGHTNING_STEP in metrics:
                step = metrics.pop(LIGHTNING_STEP)
                del metrics[AXIS]
            self._made.log_metrics(metrics, step=step)
        self._made.save()

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        from pytorch_lightning.loggers import WandbLogger

        made, self._made = self._made, None
        if made is None:
            return
        if not exit_code:
            scores = {key: value for key, value in summary.items() if key.startswith(("test/", "best/"))}
            # Under their own names, the best checkpoint's scores would look like the last point of their curves.
            scores |= {f"best/{key}": value for key, value in summary.items() if key.startswith("val/")}
            made.log_metrics(_numbers(scores), step=summary["progress/steps"])
        made.save()
        made.finalize("failed" if exit_code else "success")
        # A WandbLogger leaves its run open, and a sweep's next job would log into that.
        if isinstance(made, WandbLogger) and not self._borrows_wandb_run:
            made.experiment.finish(exit_code=exit_code)


def _plain(value: Any) -> Any:
    """Return a frozen config as the plain dicts and lists that loggers write as YAML."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


@dataclass(kw_only=True)
class AnyLightningLogger(LightningLogger):
    """What a `_target_` of the user's names."""

    key: str
    target: Callable[..., Any]
    arguments: dict[str, Any]
    in_run_folder: bool  # it takes a save_dir, and was given none

    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning import loggers

        defaults: dict[str, Any] = {"save_dir": str(identity.folder)} if self.in_run_folder else {}
        if self.target is loggers.WandbLogger:  # the id lets a resumed run go on in the same W&B run
            defaults |= {"id": identity.run_id, "name": identity.name, "group": identity.group}
        unset = {name: value for name, value in defaults.items() if self.arguments.get(name) is None}
        try:
            made = self.target(**self.arguments | unset)
        except ImportError as error:
            raise UsageError(f"{self.key} needs a package that is not installed. {error}") from None
        require_lightning_object(made, loggers.Logger, self.key)
        return made


@dataclass(kw_only=True)
class _FileLogger(LightningLogger):
    save_dir: str | None = None

    def place(self, identity: RunIdentity, name: str) -> dict[str, Any]:
        """Return the arguments that give each run a folder of its own, and the same one when it is resumed."""
        if self.save_dir is None:
            return {"save_dir": identity.folder, "name": name, "version": ""}
        return {"save_dir": Path(self.save_dir).expanduser(), "name": "", "version": identity.run_id}


class Csv(_FileLogger):
    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning.loggers import CSVLogger

        return CSVLogger(**self.place(identity, "csv"))


@dataclass(kw_only=True)
class TensorBoard(_FileLogger):
    def __post_init__(self) -> None:
        import_extra("tensorboard", "tensorboard")

    def make(self, identity: RunIdentity) -> Any:
        from pytorch_lightning.loggers import TensorBoardLogger

        return TensorBoardLogger(**self.place(identity, "tensorboard"))
