"""Starting from a checkpoint: what is loaded, which head is kept, and every common family, against `transformers`."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import hub_model, prepare, refuse, slow_but, succeed, train
from tiny_checkpoints import FAMILIES, fine_tuning, write_checkpoint

import runner
from runner.console import recorded_notices
from runner.data.held_out import HeldOut
from runner.errors import UsageError
from runner.models.pretrained.classifier import match_labels
from runner.tasks.predictor import Predictor

CLASSIFIER = "AutoModelForSequenceClassification"
TEXTS = ["good w1 w2", "bad", "w3 w4 w5 w6 w7 good w9 w1"]
PAIR = ["data.text=null", "data.pair=[review,title]"]


def untrained(*overrides):
    """The model as a run would start with it, and what building it printed."""
    with prepare(*overrides) as prepared, recorded_notices() as notices:
        task = prepared.experiment.make_task(prepared.encoding)
        model = prepared.experiment.make_model(prepared.sizes(task))
        return Predictor(model, task, prepared.eval_padding), " ".join(notices)


@torch.no_grad()
def one_at_a_time(checkpoint, *columns):
    """The logits that `transformers` gives with no padding at all."""
    network = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return torch.cat([network(**tokenizer(*row, return_tensors="pt")).logits for row in zip(*columns, strict=True)])


@pytest.mark.parametrize("family", slow_but(FAMILIES, "bert", "xlnet", "llama", "t5"))
def test_each_family_answers_as_in_transformers_with_padding_on_either_side(reviews, tmp_path, family):
    checkpoint = write_checkpoint(tmp_path, family, CLASSIFIER, ["SAD", "Happy"])
    for side, pair in (("left", []), ("right", []), ("left", PAIR)):
        columns = [TEXTS, ["w1", "w2 w3", "good"]][: 2 if pair else 1]
        predictor, said = untrained(*fine_tuning(reviews, checkpoint), f"padding.side={side}", "padding=longest", *pair)
        answers = predictor.predict(dict(zip(["review", "title"], columns, strict=False)))
        expected = one_at_a_time(checkpoint, *columns).softmax(1)
        np.testing.assert_allclose([[each["sad"], each["happy"]] for each in answers], expected, atol=1e-5)
        assert "None are new" in said and "matched by name" in said and expected.std(0)[0] > 1e-4


@pytest.mark.parametrize("precision", slow_but(["32-true", "bf16-mixed"], "32-true"))
@pytest.mark.parametrize("family", slow_but(FAMILIES, "bert", "llama", "t5"))
def test_each_family_trains(reviews, tmp_path, family, precision):
    checkpoint = write_checkpoint(tmp_path / "base", family)
    folder = train(tmp_path / "run", *fine_tuning(reviews, checkpoint), f"trainer.precision={precision}")
    assert math.isfinite(folder.results()["test/loss"])
    before = transformers.AutoModel.from_pretrained(checkpoint).get_input_embeddings().weight
    after = runner.load(folder.path).model.network.get_input_embeddings().weight
    assert 0 < (after - before).abs().max() < 0.1


@pytest.mark.parametrize("family", ["t5", "xlnet", "gemma3_text"])
def test_our_own_head_takes_several_columns_and_says_when_they_could_be_a_pair(reviews, tmp_path, family):
    overrides = [*fine_tuning(reviews, write_checkpoint(tmp_path, family)), "data.text=[review,title]"]
    predictor, said = untrained(*overrides)
    assert "'data.pair=[review,title]'" in said and "Loaded" in said
    assert len({each["sad"] for each in predictor.predict({"review": TEXTS, "title": TEXTS})}) == 3


def test_a_language_model_may_have_a_token_that_it_cannot_embed(reviews, tmp_path):
    checkpoint = write_checkpoint(tmp_path, "gemma3_text", "AutoModelForCausalLM")
    predictor, _ = untrained(*fine_tuning(reviews, checkpoint, "null"), "data.task=language_model")
    rows = predictor._table(["good w1 w2"])
    ids = next(HeldOut.of(rows, predictor.task.encoding, predictor.padding).batches()).tensors()
    ids = torch.cat([ids.fields["review"].values, ids.target.values[:, -1:]], dim=1)
    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(ids, labels=ids).loss.item()
    assert predictor.score(rows).loss == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UsageError, match="contains <image>"):
        predictor.score(predictor._table(["good <image> bad"]))


def test_a_checkpoint_whose_names_do_not_match_is_refused(reviews, tmp_path):
    file = write_checkpoint(tmp_path / "base") / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    safetensors.torch.save_file({f"module.{name}": weight for name, weight in weights.items()}, file)
    for head in ("model.head=auto", "model.pooling=mean"):
        message = refuse(*fine_tuning(reviews, file.parent), head, f"hydra.run.dir={tmp_path / head[-4:]}")
        assert "lacks weights" in message and "instead: module." in message


@pytest.mark.parametrize(
    ("ours", "theirs", "order"),
    [
        ("neg pos", "POS NEG", [1, 0]),
        ("0 1", "NEGATIVE POSITIVE", [0, 1]),
        ("1 -1", "NEGATIVE POSITIVE", [1, 0]),
        ("false true", "NEGATIVE POSITIVE", [0, 1]),
        ("ham spam", "LABEL_0 LABEL_1", [0, 1]),
        ("0 1", "1 0", [1, 0]),
        ("a c", "c b a", [2, 0]),
        ("a A", "A a", [1, 0]),
        ("ham spam", "NEGATIVE POSITIVE", None),
        ("0 1", "0 1 2", None),
        ("a b c", "a b", [0, 1]),
    ],
)
def test_labels_match_by_name_and_else_by_position(ours, theirs, order):
    assert (list(match_labels(ours.split(), theirs.split())[0].values()) or None) == order


@pytest.mark.parametrize(
    ("auto_class", "labels", "overrides", "reason"),
    [
        (CLASSIFIER, ["ham", "spam"], [], "it has the labels ham, spam, and the data has"),
        (CLASSIFIER, ["happy", "sad"], ["model.head=new"], "model.head=new"),
        (CLASSIFIER, ["LABEL_0", "LABEL_1"], ["data.target=[liked,long]"], "and this is multi_label"),
        ("AutoModelForTokenClassification", ["happy", "sad"], [], "New, and so untrained: bert.pooler.dense, classif"),
    ],
)
def test_a_head_of_the_same_size_for_something_else_is_replaced(
    reviews, tmp_path, auto_class, labels, overrides, reason
):
    checkpoint = write_checkpoint(tmp_path, "bert", auto_class, labels)
    predictor, said = untrained(*fine_tuning(reviews, checkpoint), *overrides)
    theirs = safetensors.torch.load_file(checkpoint / "model.safetensors")["classifier.weight"]
    assert reason in said and "classifier.weight" in predictor.model.new_weights
    assert not torch.isin(predictor.model.network.classifier.weight, theirs).any()


def test_a_kept_head_gives_its_own_outputs_for_some_of_its_labels_and_for_quantities(reviews, tmp_path):
    three = write_checkpoint(tmp_path / "three", "bert", CLASSIFIER, ["sad", "neutral", "happy"])
    answers = untrained(*fine_tuning(reviews, three))[0].predict(TEXTS)
    expected = one_at_a_time(three, TEXTS)[:, [0, 2]].softmax(1)
    np.testing.assert_allclose([[each["sad"], each["happy"]] for each in answers], expected, atol=1e-5)
    one = write_checkpoint(tmp_path / "one", "bert", CLASSIFIER, ["LABEL_0"])
    answers = untrained(*fine_tuning(reviews, one, "price"))[0].predict(TEXTS)
    np.testing.assert_allclose(answers, one_at_a_time(one, TEXTS)[:, 0], atol=1e-4)


@pytest.mark.slow
def test_a_published_classifier_gives_the_probabilities_of_its_pipeline(tmp_path):
    name = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A gorgeous, witty film.", "It was not bad, I suppose.", "Dull.", "It is a film about a dog and a car."]
    lines = "".join(f'"{texts[row % 4]} {row}",{row % 2}\n' for row in range(20))
    (tmp_path / "films.csv").write_text(f"sentence,label\n{lines}")
    data = ["data=table", f"data.path={tmp_path / 'films.csv'}", "data.text=sentence", "data.target=label"]
    run = ["trainer.max_epochs=0", "logger=none", f"hydra.run.dir={tmp_path / 'run'}"]
    outcome = succeed(*data, "model=pretrained", f"model.name={name}", *run)
    assert "by position: 0 = NEGATIVE, 1 = POSITIVE" in outcome.err
    theirs = transformers.pipeline("text-classification", name, top_k=None, device="cpu")(texts)
    expected = [next(each["score"] for each in row if each["label"] == "POSITIVE") for row in theirs]
    np.testing.assert_allclose(
        [each["1"] for each in runner.load(tmp_path / "run").predict(texts)], expected, atol=1e-5
    )
