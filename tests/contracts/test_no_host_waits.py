"""In a training step the host never waits for the device, so on a GPU it can queue work ahead."""

import pytest
import torch
from contract_cases import CASES
from host_waits import as_on_a_gpu
from support import prepare

from runner.data.epoch import steps_from
from runner.models.host import on_host, send
from runner.models.pretrained.base import pretrained_parts
from runner.training.batches import Batches
from runner.training.loop.module import Module
from runner.training.loop.state import RunState
from runner.training.ranks.group import Ranks

_PRETRAINED = ("bert", "sentence encoder", "gpt2 writer", "llama writer", "qwen3 writer", "flan-t5 writer", "whisper")


def step(module, batch):
    module.zero_grad()
    loss = module.training_step(batch.map(lambda tensor: send(tensor, module.device)), 0)
    loss.backward()
    return loss.detach(), [weight.grad for weight in module.parameters()]


@pytest.mark.parametrize("case", [one for one in CASES if not one.is_pretrained or one.model in _PRETRAINED], ids=str)
def test_a_step_does_not_wait_for_the_device_and_learns_as_on_a_cpu(case, tmp_path):
    with prepare(*case.overrides(tmp_path)) as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
        model = prepared.experiment.make_model(prepared.sizes(task))
        for part in pretrained_parts(model):
            part.quick_dropout = False  # which only a CPU uses
        module = Module(model, task, prepared, RunState(), Ranks())
        batches = Batches(prepared, Ranks(), prepare=model.prepare if model.prepares else None)
        start = batches.start_of(0)
        (batch,) = batches.of_steps([next(steps_from(start, batches.windows(start, 1)))])
        module.seed_for(batch)
        expected = step(module, batch)
        module.seed_for(batch)
        with as_on_a_gpu(model.parameters()) as waits:
            found = step(module, batch)
    # transformers looks at each attention mask, to choose its kernel.
    assert [wait for wait in waits if "transformers/masking_utils.py" not in wait] == []
    torch.testing.assert_close(found, expected)


def test_a_tensor_that_was_changed_on_the_device_is_fetched_from_there():
    with as_on_a_gpu([]) as waits:
        sent = send(torch.zeros(2), torch.device("cpu"))
        assert on_host(sent).tolist() == [0, 0] and not waits
        assert torch.equal(on_host(sent.add_(1)), torch.ones(2))
        sent[sent > 0]
    assert [wait.split()[0] for wait in waits] == ["cpu", "equal", "index"]
