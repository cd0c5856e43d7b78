"""Lightning's Trainer, set up to do the loop and the device work, and nothing that the run does itself."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
from pytorch_lightning import strategies
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from runner.errors import UsageError, require
from runner.training.loggers import Logger
from runner.training.loop.callback import RunCallback
from runner.training.loop.checkpoints import CheckpointFiles
from runner.training.loop.internals import take_over_loops, tear_down_in_place
from runner.training.loop.metrics_log import MetricsLog
from runner.training.ranks.group import Ranks
from runner.training.settings import require_lightning_object

# What Lightning says about the way we set it up, which the user can do nothing about.
_OUR_WARNINGS = (
    r"[GT]PU available but not used",
    r"Found \d+ module\(s\) in eval mode",  # a pretrained model's frozen parts
    r"The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Checkpoint directory .*lightning exists and is not empty",  # after a resume
)
_OUR_NOTES = re.compile(
    r"[GT]PU available|💡|Using \w+ Automatic Mixed|LOCAL_RANK|`Trainer\(|Restor(ing|ed all) states|"
    r"Found current_model_state|You are using a CUDA device"
)
_NOTE_LOGGERS = (
    "pytorch_lightning.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
)


@contextmanager
def lightning_quieted() -> Iterator[None]:
    """Hide Lightning's remarks on our own setup, but not on the user's code. Its refusals become usage errors."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _OUR_NOTES.match(record.getMessage())

    with warnings.catch_warnings(), ExitStack() as stack:
        for message in _OUR_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for name in _NOTE_LOGGERS:
            logging.getLogger(name).addFilter(is_news)
            stack.callback(logging.getLogger(name).removeFilter, is_news)
        try:
            yield
        except MisconfigurationException as error:
            raise UsageError(f"Lightning refuses this setup: {error}") from error


class _Joined(LightningEnvironment):
    """Ranks that exist and have met. Left to itself, Lightning would run the command line again for each, and under
    SLURM would requeue by itself."""

    def __init__(self, ranks: Ranks, per_node: int) -> None:
        super().__init__()
        self._node, self._local_rank = divmod(ranks.rank, per_node)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node

    def teardown(self) -> None:
        """Leave the environment as it is. The base class would delete WORLD_SIZE."""


class _ForCallbacks(lightning.loggers.Logger):
    """One of the run's loggers in Lightning's form, so that callbacks and `self.log` reach it."""

    # ModelCheckpoint's default folder is made of these and `save_dir`. It must not be checkpoints/, which is the run's.
    name, version = "lightning_logs", 0

    def __init__(self, logger: Logger, log: MetricsLog, folder: Path) -> None:
        super().__init__()
        self._logger, self._log, self._folder = logger, log, folder
        # Callbacks call methods of this without looking, so where there is none they get Lightning's silent stand-in.
        self.experiment = DummyLogger().experiment if logger.native is None else logger.native

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._logger.log_from_callback(metrics, self._log.position, self._log.state.step if step is None else step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._logger.log_config(params)


def _lightning_loggers(log: MetricsLog, folder: Path) -> list[lightning.loggers.Logger]:
    """Callbacks may ask for a logger's class, so one that is Lightning's own goes to the Trainer as it is."""
    return [
        one.native if isinstance(one.native, lightning.loggers.Logger) else _ForCallbacks(one, log, folder)
        for one in log.loggers.members
    ] or [DummyLogger()]


def choose_strategy(own: Any, ranks: Ranks) -> strategies.Strategy | str:
    """Check the strategy that trainer.strategy._target_ built, or return the default if `own` is None."""
    if own is None:
        # Looking for unused parameters lets a model skip some (a pooler, LayerDrop). It also keeps DDP from regrouping
        # the gradients after its first step, which would make a resumed run of three ranks add them in another order.
        return strategies.DDPStrategy(find_unused_parameters=True) if ranks.count > 1 else "auto"
    require_lightning_object(own, strategies.Strategy, "trainer.strategy")
    is_ddp = isinstance(own, strategies.DDPStrategy) and not isinstance(own, strategies.DeepSpeedStrategy)
    require(
        is_ddp or isinstance(own, strategies.SingleDeviceStrategy),
        f"trainer.strategy: {type(own).__name__} is not supported. Use trainer.strategy=ddp or fsdp, or a subclass "
        "of DDPStrategy or SingleDeviceStrategy.",
    )
    require(
        is_ddp == (ranks.count > 1),
        f"trainer.strategy: {type(own).__name__} cannot apply to {ranks.count} rank(s). "
        f"Set trainer.devices={2 if is_ddp else 1}, or trainer.strategy=auto.",
    )
    strategy: strategies.Strategy = own
    return strategy


def make_trainer(
    run: RunCallback,
    callbacks: list[lightning.Callback],
    strategy: strategies.Strategy | str,
    files: CheckpointFiles,
    accelerator: str,
    precision: str,
) -> lightning.Trainer:
    """Build the Trainer. The user's `callbacks` come after ours, so that they see the latest rates and scores."""
    settings, prepared, folder = run.experiment.trainer, run.module.prepared, run.folder.path
    profiler: Any = None
    if settings.profiler:
        profilers = lightning.profilers
        kinds = {
            "simple": profilers.SimpleProfiler,
            "advanced": profilers.AdvancedProfiler,
            "pytorch": profilers.PyTorchProfiler,
        }
        profiler = kinds[settings.profiler](dirpath=folder, filename="profile")
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=settings.ranks_a_node,
        num_nodes=settings.num_nodes,
        precision=precision,  # type: ignore[arg-type]
        plugins=[_Joined(run.ranks, settings.ranks_a_node), files],
        accumulate_grad_batches=settings.batches_a_rank,
        deterministic=settings.deterministic,
        detect_anomaly=settings.detect_anomaly,
        profiler=profiler,
        callbacks=[run.module.schedule, run, *callbacks],
        default_root_dir=folder,
        max_epochs=prepared.epochs,
        max_steps=settings.max_steps or -1,
        check_val_every_n_epoch=settings.check_val_every_n_epoch,
        val_check_interval=settings.val_check_interval,
        log_every_n_steps=settings.log_every_n_steps,
        reload_dataloaders_every_n_epochs=1,
        limit_val_batches=None if len(prepared.corpus.val) else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        inference_mode=False,
        logger=_lightning_loggers(run.metrics, folder),
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
    )
    # For callbacks to read. As an argument it would cut the evaluation short in the middle of the planned rows.
    trainer.fast_dev_run = settings.fast_dev_run  # type: ignore[attr-defined]
    take_over_loops(trainer, run)
    tear_down_in_place(trainer, run.module)
    return trainer
