"""What cannot be sharded is refused before training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ModelPruning, WeightAveraging
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from runner.errors import UsageError, require
from runner.models.pretrained.base import pretrained_parts
from runner.training.loop.optim import Optim

OR_DDP = "or set trainer.strategy=ddp."
_SHARDED = (Shard(0),)


def check_launch(ranks: int) -> None:
    require(
        ranks > 1,
        f"trainer.strategy=fsdp divides a model among ranks, and there is only one. Set trainer.devices=2, {OR_DDP}",
    )
    require(
        hasattr(FSDPModule, "set_reduce_scatter_unused_params"),
        f"trainer.strategy=fsdp needs a newer torch than {torch.__version__}. Install torch 2.13 or later, {OR_DDP}",
    )


def check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        require(
            not isinstance(callback, WeightAveraging | ModelPruning),
            f"callbacks: {type(callback).__name__} needs the whole model on every rank, and trainer.strategy=fsdp "
            f"gives each a shard. Leave the callback out, {OR_DDP}",
        )
        require(
            not (isinstance(callback, ModelCheckpoint) and "://" in str(callback.dirpath)),
            f"callbacks: trainer.strategy=fsdp cannot write to a remote folder. Give ModelCheckpoint a local dirpath, "
            f"{OR_DDP}",
        )


def check_model(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    for name, weight in model.named_parameters():
        require(weight.dim(), f"trainer.strategy=fsdp cannot divide {name}, a scalar. Give it the shape [1], {OR_DDP}")
    for name, layer in model.named_modules():
        require(
            not (isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.sparse or layer.max_norm)),
            f"trainer.strategy=fsdp cannot shard {name}, an embedding with `sparse` or `max_norm`. Build it without "
            f"them, {OR_DDP}",
        )
    # Some networks would skip other blocks on each rank. Others notice FSDP, and then never skip any.
    for part in pretrained_parts(model):
        for setting, rate in part.network.config.to_dict().items():
            require(
                not ("layerdrop" in setting and rate),
                f"{part.checkpoint.name} skips layers at random ({setting}={rate}), and under trainer.strategy=fsdp "
                f"every rank has to run them all. Set model.dropout=0, which turns off all its dropout, {OR_DDP}",
            )
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    others = [weight for weight in model.parameters() if weight not in in_blocks]
    for weights in (others, *(block.parameters() for block in blocks)):
        types = sorted({str(weight.dtype) for weight in weights if weight.requires_grad})
        fix = "Set model.dtype=float32" if pretrained_parts(model) else "Give them one type"
        require(
            len(types) < 2,
            f"trainer.strategy=fsdp cannot train weights of {' and '.join(types)} together. {fix}, {OR_DDP}",
        )


def check_optimizer(optim: Optim, mesh: DeviceMesh) -> None:
    """Take steps on a small layer, whole and sharded. They have to agree, and the state has to be sharded alike."""
    values = torch.linspace(-1, 2, 15, device=mesh.device_type).view(5, 3)
    whole, sharded = (nn.Linear(3, 5, bias=False, device=mesh.device_type) for _ in range(2))
    sharded.load_state_dict(whole.state_dict())
    fully_shard(sharded, mesh=mesh)
    plain = replace(optim, groups={})
    refusal = f"optim.optimizer={optim.optimizer} with optim.arguments={optim.arguments} cannot step sharded weights"
    fix = f"Leave optim.optimizer and optim.arguments at their defaults, {OR_DDP}"
    try:
        optimizers = plain.build(whole), plain.build(sharded)
        for gradient in (values, values.cos()):
            whole.weight.grad, sharded.weight.grad = gradient, distribute_tensor(gradient.clone(), mesh, _SHARDED)
            for optimizer in optimizers:
                optimizer.step()
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(f"{refusal}: {str(error).splitlines()[0]} {fix}") from None
    state = [value for value in optimizers[1].state[sharded.weight].values() if isinstance(value, torch.Tensor)]
    by_weight = all(
        (value.shape, value.placements) == (values.shape, _SHARDED) if isinstance(value, DTensor) else not value.dim()
        for value in state
    )
    weight: Any = sharded.weight
    require(
        by_weight and torch.allclose(weight.full_tensor(), whole.weight, atol=1e-6),
        f"{refusal}: it does not treat each number of a weight on its own. {fix}",
    )
