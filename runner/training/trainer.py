"""Lightning's Trainer, set up to do the loop and the device work, and nothing that the run does itself."""

import logging
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

from runner.errors import require
from runner.training.settings import TrainerSettings


def choose_device(settings: TrainerSettings) -> tuple[str, str]:
    """Lightning's accelerator and precision."""
    cuda = torch.cuda.is_available()
    accelerator = {"auto": "cuda" if cuda else "cpu", "gpu": "cuda"}.get(settings.accelerator, settings.accelerator)
    found = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}.get(accelerator)
    require(
        found is None or found >= settings.devices,
        f"trainer.accelerator={settings.accelerator} with trainer.devices={settings.devices}: torch sees "
        f"{found} such GPUs. "
        "Lower trainer.devices, or set trainer=cpu.",
    )
    require(
        accelerator != "cpu" or settings.precision != "16-mixed",
        "trainer.precision=16-mixed needs a GPU. Use bf16-mixed.",
    )
    if settings.precision == "auto":
        fast_bf16 = accelerator == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return accelerator, "bf16-mixed" if fast_bf16 else "32-true"
    return accelerator, "32-true" if str(settings.precision) == "32" else str(settings.precision)


def make_trainer(
    settings: TrainerSettings, callback: lightning.Callback, validates: bool, folder: Path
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
    return lightning.Trainer(
        accelerator=accelerator,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        precision=precision,  # type: ignore[arg-type]
        plugins=[LightningEnvironment()],  # or under SLURM Lightning would requeue, and handle signals, by itself
        accumulate_grad_batches=settings.accumulate_grad_batches,
        deterministic=settings.deterministic,
        detect_anomaly=settings.detect_anomaly,
        profiler=profiler,
        callbacks=[callback],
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
