"""Losses, precision, freezing, LoRA and init_from, on tiny models and against plain versions of each."""

import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from support import TESTS, TINY, prepare, read_csv, refuse, run, slow_but, succeed, table, train, write_reviews
from torch.nn import functional

import runner
from runner.runs.folder import RunFolder
from runner.tasks.classification.task import Multiclass
from runner.tasks.settings import ClassLoss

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
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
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


@pytest.mark.parametrize("more", slow_but([[], ["model.pooling=mean"], ["model.dtype=bfloat16"]], []))
def test_lora_trains_its_adapters_and_the_head_and_predicts_the_same_again(bert, reviews, tmp_path, more):
    start = saved_weights(train(tmp_path / "start", *bert, *more, "model.lora.rank=2", "trainer.max_epochs=0"))
    folder = train(tmp_path / "end", *bert, *more, "model.lora.rank=2", "optim.lr=0.01")
    changed = [name for name, tensor in saved_weights(folder).items() if not torch.equal(tensor, start[name])]
    assert sum("lora_" in name for name in changed) == 2 * 6 * 3 and sum("lora_" not in name for name in changed) == 2
    texts, rows = {row["id"]: row["review"] for row in read_csv(reviews)}, read_csv(folder.predictions_file)
    again = runner.load(folder.path).predict([texts[row["id"]] for row in rows])
    assert [float(row["sad"]) for row in rows] == pytest.approx([answer["sad"] for answer in again], abs=1e-5)


@pytest.mark.parametrize(
    ("setting", "frozen"),
    [
        ("model.freeze=2", ("embeddings", "layer.0.", "layer.1.")),
        ("model.freeze=[layer.1,pooler]", ("layer.1.", "pooler")),
    ],
)
def test_frozen_weights_neither_change_nor_stand_in_a_checkpoint(bert, tmp_path, setting, frozen):
    start = saved_weights(train(tmp_path / "start", *bert, "trainer.max_epochs=0"))
    folder = train(tmp_path / "end", *bert, setting, "optim.lr=0.01")
    changed = {name for name, tensor in saved_weights(folder).items() if not torch.equal(tensor, start[name])}
    assert changed == {name for name in start if not any(part in name for part in frozen)}
    assert torch.load(folder.last_checkpoint, weights_only=True)["state_dict"].keys() == changed


@pytest.mark.parametrize(
    "more",
    [
        ["data.text=[review,title]", "tokenizer=word"],
        ["data=seq2seq", "generate.rows=0"],
        pytest.param([], marks=pytest.mark.xfail(strict=True, reason="The three heads' `balance` is frozen too.")),
    ],
)
def test_a_frozen_layer_of_a_gru_is_frozen_in_both_directions_and_every_column(reviews, more):
    with prepare(*table(reviews), *TINY, *more, "model.layers=2", "model.freeze=1") as prepared:
        model = prepared.experiment.make_model(prepared.sizes(prepared.experiment.make_task(prepared.encoding)))
    for name, parameter in model.named_parameters():
        is_lowest = re.match(r"front|embedding|(backbones\.\d|encoder)\.(forwards|backwards)\.0\.", name)
        assert parameter.requires_grad == (not is_lowest), name


def test_a_lora_run_resumes_exactly_but_not_on_other_frozen_weights(bert, tmp_path):
    base = write_bert(tmp_path / "base")
    settings = [*bert, f"model.name={base}", "model.lora.rank=2", "padding.batch_size=16"]
    whole = train(tmp_path / "whole", *settings, "checkpoint.keep=1")
    assert [file.name for file in whole.checkpoints if file.exists()] == ["best.ckpt"]
    stop = f"callbacks.stop={{_target_: own_optim.StopOnce, marker: '{tmp_path}/marker'}}"
    assert run(*settings, stop, f"hydra.run.dir={tmp_path}/cut").code == 143
    write_bert(base, seed=1)
    assert "is no longer what the run began with" in refuse("resume", tmp_path / "cut")
    write_bert(base)
    succeed("resume", tmp_path / "cut")
    assert RunFolder(tmp_path / "cut").results()["weights/digest"] == whole.results()["weights/digest"]


def test_gradient_checkpointing_changes_no_weight(bert, tmp_path):
    plain = train(tmp_path / "plain", *bert, "model.freeze=1")
    saving = train(tmp_path / "saving", *bert, "model.freeze=1", "model.gradient_checkpointing=true")
    torch.testing.assert_close(saved_weights(saving), saved_weights(plain))


def test_what_cannot_be_frozen_is_refused(reviews):
    assert "Did you mean 'head'" in refuse(*table(reviews), *TINY, "model.freeze=heads")
    assert "nothing to train" in refuse(*table(reviews), *TINY, "model.freeze='*'")


@pytest.mark.parametrize("kind", slow_but(["gru", "bert", "lora", "regression"], "gru", "lora"))
def test_init_from_gives_the_earlier_models_answers_on_other_data(bert, reviews, tmp_path, kind):
    target = "price" if kind == "regression" else "shop"
    settings = [*table(reviews), *TINY, "data.categorical=stars"] if kind in ("gru", "regression") else bert
    lora = ["model.lora.rank=2", "model.head=new"] * (kind == "lora")
    first = train(
        tmp_path / "first", *settings, *lora, f"data.target={target}", "optim.lr=0.01", "trainer.max_epochs=2"
    )
    other = [
        *table(write_reviews(tmp_path / "other.csv", 60, seed=1), target),
        "logger=none",
        "trainer.max_epochs=0",
    ]
    other += [line for line in settings if line.startswith("data.categorical")]
    other += ["data.labels=[c,a,b]"] * (target == "shop")
    start = f"model.name={first.model_dir}" if kind == "bert" else f"init_from={first.path}"
    assert "None are new" in succeed(*other, start, f"hydra.run.dir={tmp_path}/second").err
    rows = read_csv(reviews)[:5]
    expected = runner.load(first.path).predict(rows)
    shutil.rmtree(first.path)
    for found, wanted in zip(runner.load(tmp_path / "second").predict(rows), expected, strict=True):
        assert found == pytest.approx(wanted, abs=1e-4)


def test_init_from_a_language_model_or_a_run_of_format_1_lists_what_is_new(reviews, tmp_path):
    classifier = [*table(reviews), "logger=none", "trainer.max_epochs=1"]
    source = TESTS / "format_1" / "language_model"
    told = succeed(*classifier, f"init_from={source}", f"hydra.run.dir={tmp_path}").err
    assert re.search(r"New, and so untrained: .*head", told)
    vocabulary = "tokenizer/tokenizer.json"
    assert (tmp_path / "model" / vocabulary).read_text() == (source / vocabulary).read_text()
    assert "keeps the earlier run's vocabulary" in refuse(*classifier, f"init_from={source}", "tokenizer=char")
    assert "not the folder of a finished run" in refuse(*classifier, f"init_from={reviews}")
