"""Lightning's module and strategy for a sharded model.

A checkpoint is a folder of one file a rank. Each is an ordinary checkpoint of that rank's shards. Lightning's own
format has no checksums, is written in place, and is read with pickle.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor, nn

from runner.errors import require
from runner.runs.atomic import remove, replacing
from runner.training.loop.checkpoints import Checkpoint, SaveOptions, load_checkpoint
from runner.training.loop.module import Module
from runner.training.loop.state import own_shard
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding.model import OR_DDP, OwnShards, ShardedModel, shaped_like


class ShardedModule(Module):
    """What looks at all the weights has to ask the other ranks."""

    sharded: ShardedModel

    def configure_model(self) -> None:
        """Do nothing. Lightning requires this hook, but we shard before the largest batches are tried."""

    def on_train_start(self) -> None:
        own = set(self.model.parameters())
        require(
            all(weight in own or not weight.requires_grad for weight in self.parameters()),
            "A callback has put layers on the LightningModule, whose gradients trainer.strategy=fsdp would not share "
            f"between the ranks. Make them part of the model, {OR_DDP}",
        )
        self.sharded.drop_unused_gradients()  # what the trial batches used does not count for the first step

    def on_validation_start(self) -> None:
        self.sharded.share_buffers()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.sharded.drop_unused_gradients()
        super().on_before_optimizer_step(optimizer)

    @torch.no_grad()
    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        settings = self.prepared.experiment.trainer
        shards = [own_shard(weight.grad) for weight in self.model.parameters() if weight.grad is not None]
        own_norm = torch.nn.utils.get_total_norm(shards).to(self.device, torch.float32)
        self.gradient_norm = self.ranks.sum(own_norm**2).sqrt()
        if not (most := settings.gradient_clip_val):
            return
        factor = (most / (self.gradient_norm + 1e-6)).clamp(max=1)
        for shard in shards:
            if settings.gradient_clip_algorithm == "norm":
                shard.mul_(factor)
            else:
                shard.clamp_(-most, most)

    def _decode(self, split: str, rows: Any) -> None:
        """Each rank decodes with a whole copy, since its answers take other numbers of steps than the others' do."""
        if not self.task.decodes:
            return
        whole: Any = self.sharded.gather(self.device)
        self.model = whole
        try:
            super()._decode(split, rows)
        finally:
            self.model = self.sharded.model

    def shares(self) -> dict[str, float]:
        """Measure how much of the weights, and of the optimizer's state, the fullest rank holds."""
        states = [state for optimizer in self.trainer.optimizers for state in optimizer.state.values()]
        held: dict[str, list[Any]] = {
            "memory/weights_share": list(self.model.parameters()),
            "memory/optimizer_share": [value for state in states for value in state.values() if torch.is_tensor(value)],
        }
        return {key: max(self.ranks.gather(_own_share(tensors))) for key, tensors in held.items() if tensors}


@torch.no_grad()
def _own_share(tensors: Iterable[Tensor]) -> float:
    sizes = [(own_shard(tensor).untyped_storage().nbytes(), tensor.numel() * tensor.itemsize) for tensor in tensors]
    return sum(own for own, _ in sizes) / sum(whole for _, whole in sizes)


class ShardedStrategy(ModelParallelStrategy):
    # As under DDP, callbacks have their states back by `on_fit_start`, and Lightning hands over the optimizer's.
    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(data_parallel_size=ranks.count, tensor_parallel_size=1)
        self.ranks = ranks

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return OwnShards(self.model).state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        OwnShards(self.model).load_state_dict(checkpoint["state_dict"])

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        stored = optimizer.state_dict()
        shards = {
            number: {key: own_shard(value) for key, value in state.items()} for number, state in stored["state"].items()
        }
        return stored | {"state": shards}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(stored)
            for weight, state in optimizer.state.items():
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.dim():  # the others are counts, the same on every rank
                        state[key] = shaped_like(weight, value)

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Any, storage_options: Any = None) -> None:
        """The ranks fill a draft, and the first renames it. One folder cannot take another's place in one step, so the
        old one is moved aside before, where a resume finds it."""
        path, options = Path(filepath), storage_options or SaveOptions({})
        with ExitStack() as stack:
            draft = self.ranks.from_first(lambda: stack.enter_context(replacing(path)))
            self.checkpoint_io.save_checkpoint(
                checkpoint, _own_file(draft, self.ranks), replace(options, previous=None)
            )
            self.ranks.wait_for_all()
            if self.ranks.first and path.exists():
                remove(aside := options.previous or _aside(path))
                os.replace(path, aside)
        if self.ranks.first:
            remove(_aside(path))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Checkpoint:
        return self.checkpoint_io.load_checkpoint(_own_file(Path(checkpoint_path), self.ranks))


def load_shards(path: Path, model: nn.Module, ranks: Ranks) -> Checkpoint | None:
    """Read this rank's file into its shards. Return None, on every rank, if any file is missing or damaged."""
    checkpoint = load_checkpoint(_own_file(path, ranks), OwnShards(model))
    steps = set(ranks.gather(checkpoint and checkpoint["global_step"]))
    return checkpoint if len(steps) == 1 else None


def settle_interrupted_save(path: Path) -> None:
    """Put the old folder back if a kill came between the two renamings, or remove it if the new one is in place."""
    if _aside(path).exists() and not path.exists():
        os.replace(_aside(path), path)
    remove(_aside(path))


def _own_file(folder: Path, ranks: Ranks) -> Path:
    return folder / f"rank-{ranks.rank}.pt"


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")
