"""Each quicker path against the plain one of torch or transformers."""

import copy

import pytest
import torch
import transformers
from chat_support import small_tokenizer, write_model
from support import prepare, write_reviews
from tiny_checkpoints import FAMILIES, ROBERTA, SIZES, fine_tuning, write_checkpoint
from torch.nn import functional

from runner.data.batch import Padded
from runner.models.base import StepLosses
from runner.models.pretrained import dropout, speed, step_losses
from runner.models.pretrained.dropout import QuickDropout, draw_mask
from runner.tasks.language_model.task import LanguageModel
from runner.tasks.running import run_model


def gradients(output, tensors):
    weights = torch.rand(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((output * weights).sum(), list(tensors), materialize_grads=True)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.99])
def test_dropout_has_its_rate_keeps_the_mean_and_follows_torchs_seed(rate):
    ones = torch.ones(1001, 999, requires_grad=True)
    with QuickDropout():
        torch.manual_seed(0)
        first, second = torch.nn.Dropout(rate)(ones), functional.dropout(ones, rate)
        torch.manual_seed(0)
        assert torch.equal(functional.dropout(ones, p=rate), first)
        assert functional.dropout(ones, rate, training=False) is ones
    torch.manual_seed(0)
    assert not torch.equal(functional.dropout(ones, rate), first)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=2e-3)
    for one, other in (dropped, second == 0), (dropped[:, 1:], dropped[:, :-1]):
        assert (one & other).float().mean() == pytest.approx(rate**2, abs=2e-3)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)


@pytest.mark.parametrize("kind", ["none", "causal", "flags", "bias"])
def test_attention_is_torchs_under_the_same_mask(kind):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, 5, 4, requires_grad=True) for _ in range(3)]
    visible = torch.rand(2, 1, 5, 5) < 0.6
    visible[0, 0, 0] = False  # as for padding on the left
    bias = torch.randn(2, 3, 5, 5).masked_fill(~visible, -torch.inf).requires_grad_()
    settings = {"attn_mask": {"flags": visible, "bias": bias}.get(kind), "is_causal": kind == "causal"}
    settings |= {"scale": 0.3} if kind == "bias" else {}
    torch.manual_seed(1)
    with QuickDropout():
        ours = functional.scaled_dot_product_attention(*inputs, dropout_p=0.25, **settings)
    torch.manual_seed(1)
    kept, _ = draw_mask(bias.shape, 0.25)
    weights = functional.scaled_dot_product_attention(*inputs[:2], torch.eye(5).expand(2, 3, 5, 5), **settings)
    plain = (weights * kept / 0.75) @ inputs[2]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(gradients(ours, [*inputs, bias]), gradients(plain, [*inputs, bias]))


@pytest.mark.parametrize("case", ["alike", "weighted", "bias", "frozen", "capped", "bf16", "empty"])
def test_the_output_layer_in_chunks_gives_the_plain_loss_and_gradients(case, tmp_path, monkeypatch):
    tokenizer = small_tokenizer(None)
    settings = {"family": "gemma2", "final_logit_softcapping": 2.0} if case == "capped" else {}
    network = transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path, tokenizer, **settings))
    layer = network.get_output_embeddings().requires_grad_(case != "frozen")
    if case == "bias":
        layer.bias = torch.nn.Parameter(torch.randn(len(tokenizer)))
    in_chunks = step_losses.ends_in_its_output_layer(network)
    assert in_chunks == (case != "capped")
    monkeypatch.setattr(step_losses, "LOGITS_AT_ONCE", 4 * len(tokenizer))
    ids, wanted = torch.randint(len(tokenizer), (2, 3, 12))
    mask = torch.rand(3, 12) < (0 if case == "empty" else 0.5)
    weights = torch.rand(3, 1) if case in ("weighted", "frozen") else 0.3
    heights, linear = [], functional.linear

    def watched(hidden, weight, bias):
        if len(weight) == len(tokenizer):
            heights.append(hidden.shape[:-1].numel())
        return linear(hidden, weight, bias)

    with torch.autocast("cpu", enabled=case == "bf16"):
        logits = network(ids).logits.float()
        monkeypatch.setattr(functional, "linear", watched)
        ours = step_losses.step_losses(network, {"input_ids": ids}, Padded(wanted, mask), in_chunks)
    plain = functional.cross_entropy(logits.transpose(1, 2), wanted, reduction="none") * mask
    torch.testing.assert_close(ours, plain)
    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    expected = torch.autograd.grad((plain * weights).sum(), trainable)
    for again in False, True:
        found = torch.autograd.grad((ours * weights).sum(), trainable, retain_graph=True)
        for one, other in zip(found, expected, strict=True):
            assert (one - other).norm() <= (0.03 if case == "bf16" else 1e-5) * other.norm()
        if in_chunks and not again:  # the network itself gives one step's logits
            assert max(heights) <= 4 and sum(heights) == 1 + mask.sum() * (2 if case == "weighted" else 1)


def quick_and_plain(monkeypatch, *overrides):
    """Return a task, a batch, the model that a run builds, and the same one as transformers runs it."""
    with prepare(*overrides) as prepared:
        task, models = prepared.experiment.make_task(prepared.encoding), []
        for _ in range(2):
            torch.manual_seed(0)
            models.append(prepared.experiment.make_model(prepared.sizes(task)).eval())
            monkeypatch.setattr(speed, "speed_up", lambda model: None)
        return task, next(prepared.test.batches()).tensors(), *models


@pytest.mark.parametrize("family", speed._AFTER_ATTENTION)
def test_a_classifier_needs_only_the_first_step_of_its_last_layer(family, tmp_path, monkeypatch):
    sizes = {"dim": 16, "hidden_dim": 16, "n_heads": 2} if family == "distilbert" else SIZES
    monkeypatch.setitem(FAMILIES, family, (sizes | {"num_hidden_layers": 2}, ROBERTA))
    overrides = fine_tuning(write_reviews(tmp_path / "reviews.csv"), write_checkpoint(tmp_path / "start", family))
    _, batch, quick, plain = quick_and_plain(monkeypatch, *overrides)
    quick = copy.deepcopy(quick)  # as a callback that averages weights does
    assert quick.network.base_model(batch.fields["review"].values).last_hidden_state.shape[1] == 1
    torch.testing.assert_close(quick(batch), plain(batch))
    torch.testing.assert_close(*(gradients(model(batch), model.parameters()) for model in (quick, plain)))
    shapes = []
    monkeypatch.setattr(dropout, "draw_mask", lambda shape, rate: shapes.append(shape) or draw_mask(shape, rate))
    quick.train()(batch)
    assert {3, 4} <= set(map(len, shapes))  # of the layers' outputs, and of their attention


@pytest.mark.parametrize("padding", ["packed", "longest"])
def test_a_language_model_gives_its_losses_unless_the_task_reads_the_logits(padding, tmp_path, monkeypatch):
    start = write_model(tmp_path / "start", small_tokenizer(None), "gpt2")
    data = ["data=text", f"data.path={write_reviews(tmp_path / 'reviews.csv')}", "data.text=review", "data.limit=60"]
    model = ["model=pretrained", f"model.name={start}", f"padding={padding}", "padding.max_length=32"]
    task, batch, quick, plain = quick_and_plain(monkeypatch, *data, *model)
    assert isinstance(quick.network.transformer.h[0].mlp.act, torch.nn.GELU)
    outputs = [run_model(model, task, batch).logits for model in (quick, plain)]
    assert list(map(type, outputs)) == [StepLosses, torch.Tensor]
    ours, theirs = (task.losses(output, batch) for output in outputs)
    torch.testing.assert_close(ours, theirs)
    found = [
        torch.autograd.grad(losses.sum() / counts.sum(), list(model.parameters()))
        for (losses, counts), model in ((ours, quick), (theirs, plain))
    ]
    torch.testing.assert_close(*found)

    class Own(LanguageModel):
        def training_losses(self, logits, batch):
            return self.losses(logits / 2, batch)

    torch.testing.assert_close(run_model(quick, Own(task.encoding), batch).logits, outputs[1])
