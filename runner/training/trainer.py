"""Lightning's Trainer, set up to do the loop and the device work, and nothing that the run does itself."""

import logging
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from runner.training.devices import choose_device
from runner.training.ranks import Ranks
from runner.training.settings import TrainerSettings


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
        """The base class deletes WORLD_SIZE."""


def make_trainer(
    settings: TrainerSettings, ranks: Ranks, callbacks: list[lightning.Callback], validates: bool, folder: Path
) -> lightning.Trainer:
    for name in ("pytorch_lightning", "lightning_fabric", "lightning", "lightning_utilities"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric)(\.|$)")
    accelerator, precision = choose_device(settings)
    profiler: Any = None
    if settings.profiler:
        profilers = lightning.profilers
        kinds = {
            "simple": profilers.SimpleProfiler,
            "advanced": profilers.AdvancedProfiler,
            "pytorch": profilers.PyTorchProfiler,
        }
        profiler = kinds[settings.profiler](dirpath=folder, filename="profile")
    # Looking for unused parameters lets a model skip some (a pooler, LayerDrop). It also keeps DDP from regrouping the
    # gradients after its first step, which would make a resumed run of three or more ranks add them in another order.
    strategy = DDPStrategy(find_unused_parameters=True) if ranks.count > 1 else "auto"
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=settings.ranks_a_node,
        num_nodes=settings.num_nodes,
        precision=precision,  # type: ignore[arg-type]
        plugins=[_Joined(ranks, settings.ranks_a_node)],
        accumulate_grad_batches=settings.accumulate_grad_batches,
        deterministic=settings.deterministic,
        detect_anomaly=settings.detect_anomaly,
        profiler=profiler,
        callbacks=callbacks,
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        limit_val_batches=None if validates else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        inference_mode=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Lightning has no switch for its SIGTERM handling. The handler starts a broadcast that the other ranks do not
    # expect, and the look for that broadcast makes the host wait for the GPU before every batch.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
