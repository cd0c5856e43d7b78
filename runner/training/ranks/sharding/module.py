"""Lightning's module for a sharded model: what looks at all the weights has to ask the other ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from runner.errors import require
from runner.tasks.answers.task import Seq2Seq
from runner.training.loop.module import Module
from runner.training.loop.state import own_shard
from runner.training.ranks.sharding.checks import OR_DDP
from runner.training.ranks.sharding.model import ShardedModel


class ShardedModule(Module):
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
        if not isinstance(self.task, Seq2Seq) or self.task.generation.rows == 0:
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
