"""The Lightning loggers through which callbacks, and `self.log`, reach metrics.jsonl and our own loggers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers.logger import DummyLogger, Logger


class ForwardingLogger(Logger):
    """Hands each set of metrics and its step to `receive`."""

    def __init__(
        self, receive: Callable[[Mapping[str, Any], int | None], None], folder: Path, experiment: Any = None
    ) -> None:
        super().__init__()
        self._receive, self._folder = receive, folder
        # Callbacks call methods of this without looking, so where there is none they get Lightning's silent stand-in.
        self.experiment = DummyLogger().experiment if experiment is None else experiment

    # ModelCheckpoint's default folder is made of these three. It must not be checkpoints/, which holds the run's own.
    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @property
    def name(self) -> str:
        return "lightning_logs"

    @property
    def version(self) -> int:
        return 0

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._receive(metrics, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the run stores and logs its whole config when it starts."""


class WandbRunLogger(ForwardingLogger):
    """What `trainer.logger` is under logger=wandb. Its `experiment` is the W&B run."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(self.experiment.config, "update"):  # not so if W&B failed to start
            self.experiment.config.update(params, allow_val_change=True)
