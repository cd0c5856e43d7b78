"""The `logger` section as loggers. Lightning is imported only if a `_target_` of the user's imports it."""

import inspect
from typing import Any

from runner.config.arguments import arguments_for, locate, section
from runner.errors import require
from runner.training.loggers import AnyLightningLogger, Logger, Loggers
from runner.training.other_lightning import refuse_other_lightning


def build_loggers(values: Any) -> Loggers:
    """Build the section's one logger, or the several that it names, as logger=[wandb,csv] does."""
    values = section(values, "logger")
    if "_target_" in values:
        return Loggers([_build_logger(values, "logger")])
    named = {f"logger.{name}": inner for name, inner in values.items() if inner is not None}
    for key, inner in named.items():
        require(
            isinstance(inner, dict),
            f"{key} cannot apply: with several loggers, each has its own keys, as in logger.wandb.project.",
        )
    return Loggers([_build_logger(section(inner, key), key) for key, inner in named.items()])


def _build_logger(values: dict[str, Any], key: str) -> Logger:
    refuse_other_lightning(values.get("_target_"), key)
    target = locate(values.pop("_target_", None), f"{key}._target_")
    refuse_other_lightning(target, key)
    if inspect.isclass(target) and issubclass(target, Logger):
        return target(**arguments_for(target, values, key))
    require(
        not inspect.isclass(target) or hasattr(target, "log_metrics"),
        f"{key}._target_ must name a Lightning logger, such as pytorch_lightning.loggers.CSVLogger.",
    )
    in_run_folder = "save_dir" in inspect.signature(target).parameters and values.get("save_dir") is None
    if in_run_folder:
        values.pop("save_dir", None)
    arguments = arguments_for(target, values, key, supplied=["save_dir"] if in_run_folder else [])
    return AnyLightningLogger(key=key, target=target, arguments=arguments, in_run_folder=in_run_folder)
