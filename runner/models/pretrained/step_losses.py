"""The loss of a causal network at the steps that count, without its logits for the whole batch.

The output layer is most of a small model's work, and its logits are most of any model's memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from runner.data.batch import Padded

LOGITS_AT_ONCE = 1 << 24  # 64 MB in float32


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
    layer, wanted, counted = network.get_output_embeddings(), target.values[target.mask], []

    def keep_counted(layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        counted.append(given[0][target.mask])
        return (given[0][:1, :1] if in_chunks else counted[0][None],)

    with (layer or nn.Identity()).register_forward_pre_hook(keep_counted):
        logits = network(**inputs).logits
    if in_chunks:
        losses = _in_chunks(layer, counted[0], wanted, max(1, LOGITS_AT_ONCE // logits.shape[-1]))
    else:
        losses = _cross_entropy(logits[0] if counted else logits[target.mask], wanted)
    return losses.new_zeros(target.mask.shape).masked_scatter(target.mask, losses)


def _in_chunks(layer: nn.Module, hidden: Tensor, wanted: Tensor, steps: int) -> Tensor:
    def losses_of(hidden: Tensor, wanted: Tensor) -> Tensor:
        return _cross_entropy(layer(hidden), wanted)

    chunks = zip(hidden.split(steps), wanted.split(steps), strict=True)
    if not torch.is_grad_enabled() or len(wanted) <= steps:
        return torch.cat([losses_of(*chunk) for chunk in chunks])
    if any(weight.requires_grad for weight in layer.parameters()):
        return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([_with_gradient_now(losses_of, *chunk) for chunk in chunks])


def _with_gradient_now(losses_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, wanted: Tensor) -> Tensor:
    """Spare a frozen layer, as under LoRA, its second pass: each step's gradient is kept in place of its logits."""
    leaf = hidden.detach().requires_grad_()
    losses = losses_of(leaf, wanted)
    (gradient,) = torch.autograd.grad(losses.sum(), leaf)
    return losses.detach() + ((hidden - leaf.detach()) * gradient).sum(1)


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), wanted, reduction="none")
