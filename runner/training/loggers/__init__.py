"""Where metrics go beside the run's folder, which is always the record.

These classes hold settings, which are checked before Lightning is imported. A run starts them on its first rank.
"""

from runner.training.loggers.base import LIGHTNING_STEP, Logger, Loggers, RunIdentity
from runner.training.loggers.stock import AnyLightningLogger, Csv, LightningLogger, TensorBoard
from runner.training.loggers.weights_and_biases import Wandb

__all__ = [
    "LIGHTNING_STEP",
    "AnyLightningLogger",
    "Csv",
    "LightningLogger",
    "Logger",
    "Loggers",
    "RunIdentity",
    "TensorBoard",
    "Wandb",
]
