"""Lightning's module and strategy for a sharded model.

Lightning's own sharded checkpoints have no checksums and are written in place, so the strategy writes ours.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor

from runner.errors import require
from runner.training.loop.checkpoints import Checkpoint, SaveOptions, load_weights, save_sharded, shaped_like
from runner.training.loop.module import Module
from runner.training.loop.state import own_shard
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding.model import OR_DDP, ShardedModel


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
        return self.model.state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        load_weights(self.model, checkpoint["state_dict"])

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            states = {
                number: {key: shaped_like(weights[number], value) for key, value in state.items()}
                for number, state in stored["state"].items()
            }
            optimizer.load_state_dict(stored | {"state": states})

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Any, storage_options: Any = None) -> None:
        save_sharded(checkpoint, Path(filepath), storage_options or SaveOptions({}), self.ranks)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Checkpoint:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)
