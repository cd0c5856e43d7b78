"""Dropout for a CPU, where torch takes longer to draw a mask than to do the rest of the layer's elementwise work."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 1 << 16  # each element draws 16 bits, so a rate is rounded to a multiple of 1 / 65,536


class QuickDropout(TorchFunctionMode):
    """Within this context, torch's dropout and its attention with dropout use `draw_mask` on a CPU.

    Networks call both as functions, so replacing their `nn.Dropout` modules would miss most of the work.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(func)
        result = replacement(*args, **kwargs) if replacement else None
        return func(*args, **kwargs) if result is None else result


def draw_mask(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """Return a byte for each element, which is 1 if it is kept, and the factor that restores the mean.

    The seed comes from torch's generator, so a resumed run and a recomputed layer draw the same masks.
    """
    dropped, count = min(round(rate * _LEVELS), _LEVELS - 1), shape.numel()
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((count + 3) // 4).view(np.uint16)[:count]
    return torch.from_numpy((draws >= dropped).view(np.uint8)).view(shape), _LEVELS / (_LEVELS - dropped)


def _applies(values: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and values.is_cpu and values.numel() > 0


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """Drop out, or return None to leave the call to torch. The parameters have torch's names."""
    if inplace or not training or not _applies(input, p):
        return None
    kept, factor = draw_mask(input.shape, p)
    return (input * kept).mul_(factor)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Do as `scaled_dot_product_attention`, which has no fused kernel with dropout on a CPU, in fewer passes."""
    if enable_gqa or (is_causal and attn_mask is not None) or not _applies(query, dropout_p):
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    kept, factor = draw_mask(scores.shape, dropout_p)
    factors = scores.new_full((), factor, dtype=torch.float32)
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        sees_any = (bias > -torch.inf).any(-1, keepdim=True)  # a step that sees nothing gives zeros, and not NaN
        scores += bias.where(sees_any, 0).clamp(min=torch.finfo(scores.dtype).min / 2).to(scores.dtype)
        factors = factors * sees_any
    attended = (scores.softmax(-1) * kept) @ value
    return (attended * factors).to(attended.dtype)


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}
