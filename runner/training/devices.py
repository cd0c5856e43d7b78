"""Which device and precision a run gets."""

import torch

from runner.errors import UsageError, require
from runner.models.ensemble import NgramEnsemble
from runner.training.experiment import Prepared
from runner.training.settings import TrainerSettings

_WORTH_BF16_ON_CPU = 5_000_000  # parameters; a smaller model spends its time outside the products of matrices
_BYTES_WORTH_BF16 = 5_000_000  # of training rows, for the default model, whose steps then take a fifth less time
_ROOM_FOR_WEIGHTS = 0.6  # of a GPU's memory; the rest is for the checks' few rows, and for making shards


def choose_accelerator(settings: TrainerSettings) -> str:
    """Choose without taking GPU memory, so that the process that only starts others may call this."""
    gpus = torch.cuda.device_count()
    accelerator = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(settings.accelerator, settings.accelerator)
    found = {"cuda": gpus, "mps": int(torch.backends.mps.is_available())}.get(accelerator)
    require(
        found is None or found >= settings.ranks_a_node,
        f"trainer.accelerator={settings.accelerator} with trainer.devices={settings.devices}: torch "
        f"{torch.__version__} sees {found or 'no'} such GPU(s). "
        f"{'Lower trainer.devices, or set' if found else 'To train on the CPU, set'} trainer.accelerator=cpu.",
    )
    require(
        accelerator != "cpu" or settings.precision != "16-mixed",
        "trainer.precision=16-mixed needs a GPU. Use bf16-mixed.",
    )
    return accelerator


def choose_device(settings: TrainerSettings) -> tuple[str, str]:
    """Return Lightning's accelerator and precision."""
    accelerator = choose_accelerator(settings)
    require(
        accelerator != "cuda" or torch.cuda.is_available(),
        f"There is a GPU, but torch {torch.__version__} cannot use it. Check the driver, or set trainer=cpu.",
    )
    if accelerator == "cuda":
        _try_a_kernel()
    if settings.precision == "auto":
        fast_bf16 = accelerator == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return accelerator, "bf16-mixed" if fast_bf16 else "32-true"
    return accelerator, "32-true" if str(settings.precision) == "32" else str(settings.precision)


def _try_a_kernel() -> None:
    """Run one kernel, since torch calls a GPU available even if its build has no kernels for that card."""
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        fix = "Install a build of torch for this card" if "kernel image" in cause else "Check it with nvidia-smi"
        raise UsageError(
            f"torch {torch.__version__} cannot run on the GPU: {cause}. {fix}, or set trainer=cpu."
        ) from None


def move_for_checks(model: torch.nn.Module, accelerator: str) -> None:
    """Put the model on its GPU, where its first passes take seconds. One that fits only in shards stays on the host."""
    size = sum(weight.nbytes for weight in model.parameters())
    if accelerator == "cuda" and size < _ROOM_FOR_WEIGHTS * torch.cuda.get_device_properties(None).total_memory:
        model.to(accelerator)


def trains_in_bf16_on_cpu(prepared: Prepared, accelerator: str, model: torch.nn.Module) -> bool:
    """Tell whether trainer.precision=auto means bf16 for the training steps of this run on a CPU."""
    experiment = prepared.experiment
    if experiment.model_needs.pretrained is not None:
        is_worth_it = sum(parameter.numel() for parameter in model.parameters()) >= _WORTH_BF16_ON_CPU
    else:
        has_lstm = isinstance(model, NgramEnsemble) and any(isinstance(one, torch.nn.LSTM) for one in model.modules())
        is_worth_it = has_lstm and prepared.corpus.train.nbytes >= _BYTES_WORTH_BF16
    return (
        is_worth_it
        and experiment.trainer.shortcuts
        and (accelerator, experiment.trainer.precision) == ("cpu", "auto")
        and experiment.trainer.max_epochs != 0
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.cpu, "get_capabilities")  # older torch cannot tell
        and torch.cpu.get_capabilities().get("avx512_bf16", False)
    )
