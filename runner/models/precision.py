"""The device and the precision that a model runs in, and the kernels that it has to avoid there."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from runner.errors import require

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


def keep_rnns_out_of_float16(model: nn.Module, accelerator: str, precision: str) -> None:
    """Make the model's RNN layers run in float32 if it is to run in bf16 on a GPU.

    cuDNN runs them in float16 under any autocast. Under bf16 nothing scales the loss, so small gradients would vanish.
    """
    if (accelerator, precision) != ("cuda", "bf16-mixed"):
        return
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase) and getattr(layer.forward, "func", None) is not _without_autocast:
            layer.forward = partial(_without_autocast, layer, layer.forward)  # a partial follows a deep copy


def _without_autocast(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = next(layer.parameters())

    def cast(value: Any) -> Any:
        if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.is_floating_point()):
            return value.to(weight.dtype)
        return tuple(map(cast, value)) if type(value) in (tuple, list) else value  # an LSTM's state is a pair

    with torch.autocast(weight.device.type, enabled=False):
        return forward(*cast(args), **{name: cast(value) for name, value in kwargs.items()})


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Leave attention to torch's other kernels. cuDNN's builds a plan for each new shape, and batches have hundreds."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
