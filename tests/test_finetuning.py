"""Losses, precision, freezing, LoRA and init_from, on tiny models and against plain versions of each."""

import re

import pytest
import safetensors.torch
import torch
import transformers
from support import TINY, read_csv, refuse, succeed, table, train
from torch.nn import functional

import runner
from runner.tasks.class_loss import ClassLoss
from runner.tasks.classify import Multiclass

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *(f"w{number}" for number in range(40))]


def write_bert(folder, seed=0):
    transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(seed)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(reviews, tmp_path_factory):
    folder = write_bert(tmp_path_factory.mktemp("bert"))
    columns = ["data=table", f"data.path={reviews}", "data.text=review", "data.target=mood", "padding.batch_size=32"]
    return [*columns, "model=pretrained", f"model.name={folder}", "logger=none", "trainer=cpu", "trainer.max_epochs=2"]


def test_smoothing_is_torchs_and_focal_loss_is_the_papers():
    torch.manual_seed(0)
    logits, truth, flags = 3 * torch.randn(9, 4), torch.randint(4, (9,)), torch.randint(2, (9, 4)).float()
    smooth, focal, weights = ClassLoss(label_smoothing=0.2), ClassLoss(focal_gamma=2), torch.rand(4)
    expected = functional.cross_entropy(logits, truth, label_smoothing=0.2, reduction="none")
    torch.testing.assert_close(smooth.of_classes(logits, truth), expected)
    soft = 0.8 * flags + 0.1
    expected = functional.binary_cross_entropy_with_logits(logits, soft, pos_weight=weights, reduction="none")
    torch.testing.assert_close(smooth.of_flags(logits, flags, weights), expected)
    right = logits.softmax(1)[range(9), truth]
    torch.testing.assert_close(focal.of_classes(logits, truth), -((1 - right) ** 2) * right.log())
    right = torch.where(flags == 1, logits, -logits).sigmoid()
    torch.testing.assert_close(focal.of_flags(logits, flags), -((1 - right) ** 2) * right.log())


def test_a_sure_answer_has_a_finite_focal_gradient():
    logits = torch.tensor([[200.0, -200.0]], requires_grad=True)
    loss = ClassLoss(focal_gamma=0.5)
    (loss.of_classes(logits, torch.tensor([0])).sum() + loss.of_flags(logits, torch.eye(2)[:1]).sum()).backward()
    assert logits.grad.isfinite().all()


def test_the_reported_loss_stays_plain_and_other_tasks_refuse_the_keys(reviews, tmp_path):
    folder = train(tmp_path / "a", *table(reviews), *TINY, "trainer.max_epochs=1", "loss.focal_gamma=2")
    moods = {row["id"]: row["mood"] for row in read_csv(reviews)}
    right = torch.tensor([float(row[moods[row["id"]]]) for row in read_csv(folder.path / "predictions.csv")])
    assert folder.results()["test/loss"] == pytest.approx(-right.log().mean().item(), abs=1e-4)
    assert "loss.focal_gamma cannot apply" in refuse(*table(reviews, "price"), *TINY, "loss.focal_gamma=2")


def test_a_default_does_not_replace_the_loss_of_an_own_task():
    assert type("Renamed", (Multiclass,), {}).takes_class_loss
    assert not type("Hinge", (Multiclass,), {"losses": lambda *_: None}).takes_class_loss


def test_auto_trains_a_pretrained_model_in_bf16_and_scores_it_in_float32(bert, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("runner.training.devices._WORTH_BF16_ON_CPU", 0)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    auto = train(tmp_path / "auto", *bert, "optim.lr=0.01")
    told = train(tmp_path / "told", *bert, "optim.lr=0.01", "trainer.precision=bf16-mixed")
    assert auto.results()["weights/digest"] == told.results()["weights/digest"]
    assert (auto.results()["precision"], auto.results()["precision/evaluation"]) == ("bf16-mixed", "32-true")
    texts, rows = {row["id"]: row["review"] for row in read_csv(reviews)}, read_csv(auto.path / "predictions.csv")
    again = runner.load(auto.path).predict([texts[row["id"]] for row in rows])
    assert [float(row["sad"]) for row in rows] == pytest.approx([answer["sad"] for answer in again], abs=2e-6)
    assert train(tmp_path / "gru", *table(reviews), *TINY, "trainer.max_epochs=1").results()["precision"] == "32-true"


def saved_weights(folder):
    return safetensors.torch.load_file(folder.model_dir / "model.safetensors")


def test_new_layers_get_a_higher_rate(bert, tmp_path):
    told = succeed(*bert, "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}").err
    assert re.search(r"default: .* lr 5e-05", told) and re.search(r"classifier: 34 weights .* lr 0.002", told)


@pytest.mark.parametrize("more", [[], ["model.pooling=mean"], ["model.dtype=bfloat16"]])
def test_lora_trains_its_adapters_and_the_head_and_predicts_the_same_again(bert, reviews, tmp_path, more):
    start = saved_weights(train(tmp_path / "start", *bert, *more, "model.lora.rank=2", "trainer.max_epochs=0"))
    folder = train(tmp_path / "end", *bert, *more, "model.lora.rank=2", "optim.lr=0.01")
    changed = [name for name, tensor in saved_weights(folder).items() if not torch.equal(tensor, start[name])]
    assert sum("lora_" in name for name in changed) == 2 * 6 * 3 and sum("lora_" not in name for name in changed) == 2
    texts, rows = {row["id"]: row["review"] for row in read_csv(reviews)}, read_csv(folder.predictions_file)
    again = runner.load(folder.path).predict([texts[row["id"]] for row in rows])
    assert [float(row["sad"]) for row in rows] == pytest.approx([answer["sad"] for answer in again], abs=1e-5)
