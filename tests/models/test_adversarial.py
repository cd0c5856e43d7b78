"""model.adversarial, against transformers alone and where it meets other features."""

import pytest
import torch
from support import prepare, refuse, train
from tiny_checkpoints import fine_tuning, write_checkpoint, write_sentence_encoder

from runner.data.held_out import HeldOut


def plain_adversarial_logits(network, ids, size):
    """One unpadded text, through the encoder's parts, against the log odds of the model's answer."""

    def logits_of(vectors):
        return network.classifier(network.bert.pooler(network.bert.encoder(vectors)[0]))[0]

    vectors = network.bert.embeddings(ids[None]).detach().requires_grad_()
    torch.logit(logits_of(vectors).double().softmax(0).max()).backward()
    return logits_of(vectors - size * vectors.norm() * vectors.grad / vectors.grad.norm())


@pytest.mark.parametrize("target", ["shop", "mood"])
def test_training_sees_each_text_moved_against_its_answer_and_scoring_does_not(reviews, tmp_path, target):
    settings = [*fine_tuning(reviews, write_checkpoint(tmp_path / "base"), target), "trainer.shortcuts=false"]
    with prepare(*settings, "model.dropout=0", "model.adversarial=0.1") as prepared:
        model = prepared.experiment.make_model(prepared.sizes(prepared.experiment.make_task(prepared.encoding)))
        batch = next(HeldOut.of(prepared.corpus.train, prepared.encoding, prepared.eval_padding).batches()).tensors()
    (field,) = batch.fields.values()
    moved, still = model(batch), model.eval()(batch)
    assert not field.mask.all() and all(weight.grad is None for weight in model.parameters())
    for size, found in ((0.1, moved), (0, still)):
        rows = zip(field.values, field.mask, strict=True)
        expected = torch.stack([plain_adversarial_logits(model.network, ids[real], size) for ids, real in rows])
        torch.testing.assert_close(found, expected.diff(dim=1) if target == "mood" else expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("write", "size"), [(write_sentence_encoder, 0.05), (write_checkpoint, 0)])
def test_auto_is_on_only_for_a_head_that_starts_from_the_class_means(reviews, tmp_path, write, size):
    settings = fine_tuning(reviews, write(tmp_path / "base"))
    auto, same, other = (
        train(tmp_path / str(value), *settings, f"model.adversarial={value}").results()["weights/digest"]
        for value in ("auto", size, 0.05 - size)
    )
    assert auto == same != other


@pytest.mark.parametrize("more", ["objective=rdrop", "model.lora.rank=2", "model.freeze=1"])
def test_recomputed_layers_learn_the_same(reviews, tmp_path, more):
    settings = [*fine_tuning(reviews, write_sentence_encoder(tmp_path / "base"), "shop"), more]
    kept, recomputed = (
        train(tmp_path / str(value), *settings, f"model.gradient_checkpointing={value}").results()
        for value in (False, True)
    )
    assert kept["val/loss"] == pytest.approx(recomputed["val/loss"], abs=1e-5) != kept["start/val/loss"]


@pytest.mark.parametrize(
    ("family", "target", "more"),
    [("bert", "price", "seed=0"), ("bert", "mood", "model.head=null"), ("llama", "mood", "seed=0")],
)
def test_it_is_refused_where_it_cannot_apply(reviews, tmp_path, family, target, more):
    settings = fine_tuning(reviews, write_checkpoint(tmp_path / "base", family), target)
    assert "model.adversarial cannot apply" in refuse(*settings, more, "model.adversarial=0.05")
