"""A run whose model is sharded from before the first step until model/ is written, and what it has to refuse."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ModelPruning, WeightAveraging
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from runner.console import notice
from runner.data.held_out import HeldOut
from runner.errors import UsageError, require
from runner.models.base import Model
from runner.models.pretrained.base import pretrained_parts
from runner.runs.folder import RunFolder
from runner.training.experiment import Prepared
from runner.training.job import Job
from runner.training.loop.callback import RunCallback
from runner.training.loop.checkpoints import Checkpoint, load_checkpoint
from runner.training.loop.module import Module
from runner.training.loop.optim import Optim
from runner.training.process import StopRequest
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding.model import OR_DDP, ShardedModel, find_blocks
from runner.training.ranks.sharding.strategy import ShardedModule, ShardedStrategy

_SHARDED = (Shard(0),)


class ShardedJob(Job):
    def __init__(self, prepared: Prepared, ranks: Ranks, callbacks: Sequence[Any] = ()) -> None:
        _check_launch(ranks.count)
        super().__init__(prepared, ranks, callbacks)
        _check_callbacks(self.callbacks)
        row = HeldOut.of(prepared.corpus.train.slice(0, 1), prepared.encoding, prepared.eval_padding)
        blocks = find_blocks(self.model, next(row.batches()).tensors())
        _check_model(self.model, blocks)
        mesh, optim = init_device_mesh(self.device, (ranks.count,)), self.experiment.optim
        optimizer = optim.build(self.model)
        if optimizer.defaults.get("fused") and not isinstance(optimizer, torch.optim.Adam):
            optim.arguments = {"fused": False} | optim.arguments  # of the fused kernels, only Adam's take shards
        _check_optimizer(optim, mesh)
        total, in_blocks = _size([self.model]), _size(blocks)
        notice(
            f"The weights are sharded over {ranks.count} ranks. {in_blocks / total:.0%} of them are gathered block by "
            f"block, in {len(blocks)} block(s), and the rest for a whole pass."
        )
        in_bf16 = self.precision == self.test_precision == "bf16-mixed"  # the policy holds in evaluation too
        self.sharded = ShardedModel(self.model, blocks, mesh, ranks, in_bf16)
        self.strategy = ShardedStrategy(ranks)

    def run(self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest) -> None:
        self.ranks.wait_for_all()
        require(
            all(self.ranks.gather(folder.exists())),
            f"Under trainer.strategy=fsdp every rank writes its own shards, and not all can see {folder.path}. Put "
            f"hydra.run.dir on a file system that the nodes share, {OR_DDP}",
        )
        with warnings.catch_warnings():
            # No task changes the logits in place, and an RNN's weights are kept apart on purpose.
            warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(self.model).__name__}\) returned a view")
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            super().run(folder, config, stop)

    def _make_module(self) -> Module:
        module = ShardedModule(self.model, self.task, self.prepared, self.state, self.ranks)
        module.sharded = self.sharded
        return module

    def _train(self, trainer: Any, run: RunCallback) -> None:
        super()._train(trainer, run)
        self.results |= trainer.lightning_module.shares()

    def _load_checkpoint(self, path: Path) -> Checkpoint | None:
        return load_checkpoint(path, self.model, self.ranks)

    def _load_best(self, path: Path) -> dict[str, Any] | None:
        checkpoint = self._load_checkpoint(path)
        return checkpoint and checkpoint["run"]["best"]

    def _whole_model(self) -> Model:
        whole = self.sharded.gather(torch.device("cpu") if self.ranks.first else None)
        return self.model if whole is None else whole


def _size(modules: Sequence[torch.nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _check_launch(ranks: int) -> None:
    require(
        ranks > 1,
        f"trainer.strategy=fsdp divides a model among ranks, and there is only one. Set trainer.devices=2, {OR_DDP}",
    )
    require(
        hasattr(FSDPModule, "set_reduce_scatter_unused_params"),
        f"trainer.strategy=fsdp needs a newer torch than {torch.__version__}. Install torch 2.13 or later, {OR_DDP}",
    )


def _check_callbacks(callbacks: Sequence[Any]) -> None:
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


def _check_model(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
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


def _check_optimizer(optim: Optim, mesh: DeviceMesh) -> None:
    """Take steps on a small layer, whole and sharded. They have to agree, and the state has to be sharded alike."""
    values = torch.linspace(-1, 2, 15, device=mesh.device_type).view(5, 3)
    whole, sharded = (nn.Linear(3, 5, bias=False, device=mesh.device_type) for _ in range(2))
    for layer in whole, sharded:
        layer.load_state_dict({"weight": values.sin()})  # not drawn, since the ranks' generators may differ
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
