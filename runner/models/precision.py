"""Running a model on a device, in the precision that one of Lightning's names stands for."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from runner.errors import require
from runner.models.cudnn import keep_rnns_out_of_float16, without_cudnn_attention

FLOAT32 = "32-true"
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@contextmanager
def kernels_for(accelerator: str, precision: str) -> Iterator[None]:
    """Use torch's own LSTM under autocast, where it would ask oneDNN for bf16 even on a CPU that has none."""
    onednn: Any = torch.backends.mkldnn
    before = onednn.enabled
    if accelerator == "cpu" and precision == "bf16-mixed" and onednn.is_available():
        onednn.enabled = before and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    try:
        with without_cudnn_attention():
            yield
    finally:
        onednn.enabled = before


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Compute in this precision, whatever the one around it is. As under Lightning, no cast weight is kept."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, _MIXED.get(precision), enabled=precision in _MIXED, cache_enabled=False)


@contextmanager
def in_precision(model: torch.nn.Module, device: torch.device, precision: str) -> Iterator[None]:
    """Set up the model's forward passes, inside a Trainer or outside one."""
    keep_rnns_out_of_float16(model, device.type, precision)
    with kernels_for(device.type, precision), autocast(device, precision):
        yield


def find_device(name: str | None) -> torch.device:
    """Return the device that --device names. Without a name, it is a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    require(re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name), f"--device {name}: give cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[device.type]
    require(found > (device.index or 0), f"--device {name}: torch sees {found} such GPU(s). Try --device cpu.")
    return device


def can_run(device: torch.device, precision: str) -> bool:
    if device.type == "cuda":
        return precision != "bf16-mixed" or torch.cuda.is_bf16_supported()
    return device.type != "cpu" or precision != "16-mixed"
