"""LoRA's default targets in blocks that are more than linear layers."""

import pytest
import torch
from chat_support import small_tokenizer, turns, write_chats, write_model
from support import prepare

from runner.errors import UsageError
from runner.runs import migrate
from runner.tasks.running import run_model

_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": (_EXPERTS, "experts"),
    "qwen3_moe": (_EXPERTS | {"moe_intermediate_size": 8}, "experts"),
    "mamba": ({"state_size": 4}, "in_proj"),
}


def built(folder, family, *more):
    base = write_model(folder / "base", small_tokenizer(None), family, 1024, **FAMILIES[family][0])
    chats = write_chats(folder / "chats.jsonl", [turns(f"w{number}", "good") for number in range(30)])
    settings = ["data=chat", f"data.path={chats}", "model=pretrained", f"model.name={base}", "model.lora.rank=2"]
    with prepare(*settings, "refresh.workers=0", *more) as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
        return prepared.experiment.make_model(prepared.sizes(task)), task, next(prepared.test.batches())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_learns_and_can_be_merged(family, tmp_path):
    model, task, batch = built(tmp_path, family)
    before = run_model(model, task, batch).training_losses()[0]
    before.sum().backward()
    adapters = {name: weight for name, weight in model.named_parameters() if "lora_B" in name}
    assert any(FAMILIES[family][1] in name for name in adapters)
    for name, weight in adapters.items():
        assert weight.grad is not None and weight.grad.any(), name
        weight.data -= 0.1 * weight.grad.sign()
    adapted = run_model(model.eval(), task, batch).training_losses()[0]
    model.merge_adapter()
    assert not torch.allclose(adapted, before)
    torch.testing.assert_close(run_model(model, task, batch).training_losses()[0], adapted, atol=1e-3, rtol=1e-4)


def test_a_stored_run_keeps_to_the_linear_layers(tmp_path):
    lora = {"rank": 2, "alpha": None, "dropout": 0.1, "targets": None}
    stored = {"format": 2, "model": {"_target_": "runner.models.options.pretrained", "lora": lora}}
    (targets,) = migrate.config(stored)["model"]["lora"]["targets"]
    model, _, _ = built(tmp_path, "mixtral", f"model.lora.targets=[{targets}]", "model.lora.dropout=0.1")
    adapted = {name.split(".lora_B")[0].rpartition(".")[2] for name, _ in model.named_parameters() if "lora_B" in name}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"}
    with pytest.raises(UsageError, match="cannot apply to the experts"):
        built(tmp_path, "mixtral", "model.lora.dropout=0.1")
