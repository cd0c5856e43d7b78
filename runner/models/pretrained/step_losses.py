"""The loss of a causal network at the steps that count, without its logits for the whole batch.

The output layer is most of a small model's work, and its logits are most of any model's memory.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from runner.data.batch import Padded
from runner.models.host import Counted, on_host

LOGITS_AT_ONCE = 1 << 24  # 64 MB in float32
_LOGITS_AT_ONCE_ON_GPU = 1 << 28  # 1 GB, so that a vocabulary of 150,000 still gives products of 1,800 rows


@torch.no_grad()
def ends_in_its_output_layer(network: Any) -> bool:
    """Tell whether the network's logits are that layer's, and are not capped or scaled after it as Gemma 2's are."""
    layer, given = network.get_output_embeddings(), []

    def give_a_ramp(layer: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        given.append(torch.linspace(-50, 50, logits.numel()).view(logits.shape).to(logits))
        return given[-1].clone()

    if layer is None:
        return False
    was_training = network.training
    with layer.register_forward_hook(give_a_ramp):
        logits = network.eval()(input_ids=torch.zeros((1, 2), dtype=torch.long), use_cache=False).logits
    network.train(was_training)
    return len(given) == 1 and torch.equal(logits.float(), given[0].float())


def step_losses(network: Any, inputs: dict[str, Any], target: Padded, in_chunks: bool) -> Tensor:
    """Return the cross-entropy of each step as [B, T], with 0 where the target's mask is false.

    `in_chunks` needs a network that `ends_in_its_output_layer`. Any other gives the counted steps' logits at once.
    """
    steps = Counted(target.mask)
    layer, wanted, counted = network.get_output_embeddings(), steps.of(target.values).long(), []
    in_chunks = in_chunks and type(layer) is nn.Linear  # an adapter on it has to be called

    def keep_counted(layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        counted.append(steps.of(given[0]))
        return (given[0][:1, :1] if in_chunks else counted[0][None],)

    with (layer or nn.Identity()).register_forward_pre_hook(keep_counted):
        logits = network(**inputs).logits
    if not in_chunks:
        logits = logits[0] if counted else steps.of(logits)
        losses = functional.cross_entropy(logits.float(), wanted, reduction="none")
    elif torch.is_grad_enabled():
        is_on_host = on_host(target.mask) is target.mask
        losses = _OutputLoss.apply(counted[0], layer.weight, layer.bias, wanted, logits.dtype, is_on_host)
    else:
        losses, _ = _in_chunks(counted[0], layer.weight, layer.bias, wanted, logits.dtype, (False, False, False))
    return steps.spread(losses)


class _OutputLoss(torch.autograd.Function):
    """A linear layer and the cross-entropy of each step, which finds its gradients while a chunk's logits are at hand.

    The layer's gradient is a sum over the steps, made as if all of them counted alike. Where they turn out not to,
    as under row weights, the backward pass goes through the chunks again. On a GPU it always does if the layer is
    trained, since the host would have to wait to learn how the steps count.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        wanted: Tensor,
        dtype: torch.dtype,
        is_on_host: bool,
    ) -> Tensor:
        context.save_for_backward(hidden, weight, bias, wanted)
        context.dtype = dtype
        needed = context.needs_input_grad[:3]
        now = is_on_host or not any(needed[1:])
        losses, gradients = _in_chunks(hidden, weight, bias, wanted, dtype, needed if now else (False, False, False))
        context.gradients = gradients if now else None
        return losses

    @staticmethod
    @once_differentiable
    def backward(context: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None  # they are scaled in place, and so serve once
        needed = context.needs_input_grad[:3]
        if gradients is None or not len(factors) or (any(needed[1:]) and not (factors == factors[0]).all()):
            hidden, weight, bias, wanted = context.saved_tensors
            _, gradients = _in_chunks(hidden, weight, bias, wanted, context.dtype, needed, factors)
        else:
            for gradient, factor in zip(gradients, (factors[:, None], factors[0], factors[0]), strict=True):
                if gradient is not None:
                    gradient.mul_(factor)
        return *gradients, None, None, None


def _logits_at_once(device: torch.device) -> int:
    """On a GPU a chunk's logits take at most a 64th of the memory, at four bytes each."""
    if device.type != "cuda":
        return LOGITS_AT_ONCE
    return min(_LOGITS_AT_ONCE_ON_GPU, int(torch.cuda.get_device_properties(device).total_memory) // 256)


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Tensor,
    dtype: torch.dtype,
    needed: tuple[bool, ...],
    factors: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return each step's loss, and the `needed` gradients of their sum for `hidden`, `weight` and `bias`.

    The products of matrices are in `dtype`, and all else is in float32. `factors` weigh the steps in that sum.
    """
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    of_hidden, of_weight, of_bias = (
        torch.zeros_like(tensor, dtype=torch.float32) if is_needed and tensor is not None else None
        for tensor, is_needed in zip((hidden, weight, bias), needed, strict=True)
    )
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    most = max(1, _logits_at_once(weight.device) // len(weight))
    chunks = max(1, math.ceil(len(hidden) / most))
    size = max(1, math.ceil(len(hidden) / chunks))  # even chunks, since a small one still reads the whole layer
    for start in range(0, len(hidden), size):
        steps = slice(start, start + size)
        places = wanted[steps, None]
        logits = functional.linear(hidden[steps], weight, bias).float()
        picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, places)
        totals = logits.exp_().sum(1, keepdim=True)
        losses[steps] = (totals.log() - picked)[:, 0]
        if not any(needed):
            continue
        of_logits = logits.div_(totals).scatter_add_(1, places, torch.full_like(picked, -1))
        if factors is not None:
            of_logits *= factors[steps, None]
        if of_bias is not None:
            of_bias += of_logits.sum(0)
        of_logits = of_logits.to(dtype)
        if of_hidden is not None:
            of_hidden[steps] = of_logits @ weight
        if of_weight is not None and dtype == torch.float32:
            of_weight.addmm_(of_logits.T, hidden[steps])
        elif of_weight is not None:
            of_weight += of_logits.T @ hidden[steps]
    return losses, [of_hidden, of_weight, of_bias]
