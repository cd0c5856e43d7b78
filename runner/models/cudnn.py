"""Two defaults of cuDNN that harm sequence models: RNNs in float16, and a plan of attention for each shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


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
