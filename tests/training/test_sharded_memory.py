"""What a rank keeps for the backward pass under FSDP in bf16, measured with torch's imitation of eight ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from runner.models.base import Model, unpadded
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding.model import ShardedModel


class Stack(Model):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 256)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256)) for _ in range(4))

    def forward(self, batch):
        hidden = self.embedding(batch.fields["text"].values)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden


@pytest.mark.parametrize(("in_bf16", "least", "most"), [(False, 2, 2.2), (True, 0, 0.1)])
def test_no_copy_of_the_whole_model_is_kept_for_the_backward_pass(in_bf16, least, most):
    model, saved = Stack(), []
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        ShardedModel(model, list(model.blocks), init_device_mesh("cpu", (8,)), Ranks(), in_bf16)
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one)
        with keeping, torch.autocast("cpu", cache_enabled=False):
            output = model(unpadded("text", torch.zeros(1, 2, dtype=torch.long)))
        held = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in saved}
        output.sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert least < sum(held.values()) / sum(weight.numel() for weight in model.parameters()) < most
    assert {(weight.dtype, weight.grad.dtype) for weight in model.parameters()} == {(torch.float32, torch.float32)}
