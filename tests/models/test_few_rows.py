"""A pretrained classifier on few rows: the head from class means, the scores at the start, and the frozen baseline."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import hub_model, prepare, read_csv, refuse, train
from tiny_checkpoints import fine_tuning, write_checkpoint, write_sentence_encoder

from runner.tasks.classification import target
from runner.tasks.embedding.recipe import PLAIN, write_recipe
from runner.training.loop.callback import RunCallback


def layers_of(folder):
    return transformers.AutoConfig.from_pretrained(folder.model_dir / "pretrained").num_hidden_layers


@torch.no_grad()
def means_and_labels(checkpoint, path, folder, split):
    """The mean of the last layer for each row of a split, from transformers alone and one text at a time."""
    tokenizer, network = (
        kind.from_pretrained(checkpoint) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    ids = {row["id"] for row in read_csv(folder.rows_dir / "split.csv") if row["split"] == split}
    rows = [row for row in read_csv(path) if row["id"] in ids]
    inputs = (tokenizer(row["review"], truncation=True, max_length=16, return_tensors="pt") for row in rows)
    return np.array([network(**one)[0][0].mean(0) for one in inputs]), np.array([row["shop"] for row in rows])


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_the_head_of_a_sentence_encoder_starts_as_the_cosine_to_each_class_mean(reviews, tmp_path, family):
    base = write_sentence_encoder(tmp_path / "base", family)
    folder = train(tmp_path / "run", *fine_tuning(reviews, base, "shop"), "optim.lr=0", "data.test_size=0.3")
    (seen, labels), (unseen, _) = (means_and_labels(base, reviews, folder, split) for split in ("train", "test"))
    seen, unseen = ((rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True) for rows in (seen, unseen))
    centres = pd.DataFrame(seen).groupby(labels).mean()
    directions = (centres - centres.mean()).to_numpy()
    expected = (unseen - centres.mean().to_numpy()) @ (directions.T / np.linalg.norm(directions, axis=1))
    logits = np.log(pd.read_csv(folder.predictions_file)[centres.index].to_numpy())
    centred = [(values - values.mean(1, keepdims=True)).ravel() for values in (expected, logits)]
    assert layers_of(folder) == 2 and np.corrcoef(*centred)[0, 1] > 0.98
    assert folder.results()["start/val/loss"] == pytest.approx(folder.results()["val/loss"])


@pytest.mark.parametrize(
    ("setting", "scales"),
    [("seed=0", [1, 2, 4, 8, 1]), ("model.boost_top_layers=false", [1] * 5), ("model.lora.rank=2", [1] * 5)],
)
def test_the_top_layers_under_the_added_one_learn_faster(reviews, tmp_path, setting, scales):
    base = write_sentence_encoder(tmp_path / "base", num_hidden_layers=4)
    with prepare(*fine_tuning(reviews, base), "optim.lr=1e-4", setting) as prepared:
        model = prepared.experiment.make_model(prepared.sizes(prepared.experiment.make_task(prepared.encoding)))
        groups = prepared.experiment.optim.build(model).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    found = [
        {rates[weight] for weight in layer.parameters() if weight in rates} for layer in model.backbone.encoder.layer
    ]
    assert found == [{scale * 1e-4} for scale in scales]


def test_many_rows_a_plain_encoder_a_trained_head_or_the_key_leave_the_architecture_alone(
    reviews, tmp_path, monkeypatch
):
    sentences, plain = write_sentence_encoder(tmp_path / "sentences"), write_checkpoint(tmp_path / "plain")
    assert layers_of(train(tmp_path / "a", *fine_tuning(reviews, plain))) == 1
    assert layers_of(train(tmp_path / "b", *fine_tuning(reviews, sentences), "model.class_means=false")) == 1
    write_checkpoint(tmp_path / "tuned", auto_class="AutoModelForSequenceClassification", labels=["happy", "sad"])
    write_recipe(PLAIN, tmp_path / "tuned", 16, 16)
    assert layers_of(train(tmp_path / "d", *fine_tuning(reviews, tmp_path / "tuned"))) == 1
    monkeypatch.setattr(target, "_FEW_ROWS", 10)
    assert layers_of(train(tmp_path / "c", *fine_tuning(reviews, sentences))) == 1


@pytest.mark.parametrize("write", [write_checkpoint, write_sentence_encoder])
def test_the_frozen_baseline_and_the_start_are_of_the_model_before_training(reviews, tmp_path, write):
    base = write(tmp_path / "base")
    folder = train(tmp_path / "run", *fine_tuning(reviews, base, "shop"))
    results = folder.results()
    (seen, labels), (unseen, truth) = (means_and_labels(base, reviews, folder, split) for split in ("train", "test"))
    centre = seen.mean(0)
    spread = np.linalg.norm(seen - centre, axis=1).mean()
    fitted = LogisticRegression(C=10).fit((seen - centre) / spread, labels)
    expected = log_loss(truth, fitted.predict_proba((unseen - centre) / spread), labels=fitted.classes_)
    assert results["baseline/frozen/test/loss"] == pytest.approx(expected, abs=2e-3)
    still = train(tmp_path / "still", *fine_tuning(reviews, base, "shop"), "optim.lr=0").results()
    assert results["start/val/loss"] == pytest.approx(still["val/loss"]) != results["val/loss"]


def test_the_head_starts_from_the_labels_that_the_transforms_leave(reviews, tmp_path):
    settings = [*fine_tuning(reviews, write_sentence_encoder(tmp_path / "base")), "optim.lr=0", "refresh.workers=0"]
    plain = train(tmp_path / "plain", *settings).results()
    swapped = train(tmp_path / "swapped", *settings, "refresh.transforms=[own_code.swap_moods]").results()
    assert swapped["test/auc"] == pytest.approx(1 - plain["test/auc"]) != 0.5


def test_keys_that_cannot_apply_are_refused(reviews):
    settings = ["data=table", f"data.path={reviews}", "data.text=review", "data.target=mood", "logger=none"]
    assert "baseline.frozen=true cannot apply" in refuse(*settings, "baseline.frozen=true")
    assert "monitor.min_rows cannot apply" in refuse(*settings, "monitor.min_rows=50", "monitor.metric=val/loss")


@pytest.mark.parametrize(
    ("scores", "setting", "best"),
    [
        ([0.9, 0.8, 0.8], "seed=0", 3),  # on 7 rows, the standard error is up to 0.19
        ([0.9, 0.75, 0.6], "seed=0", 2),  # small losses do not add up
        ([0.9, 0.8, 0.8], "monitor.metric=val/accuracy", 1),
        ([0.9, 0.8, 0.8], "monitor.min_rows=7", 1),
    ],
)
def test_a_tiny_validation_split_keeps_later_weights_unless_they_are_clearly_worse(
    reviews, tmp_path, monkeypatch, scores, setting, best
):
    def scripted(run, trainer, module, score=RunCallback.on_validation_epoch_end):
        score(run, trainer, module)
        run._scores["val/accuracy"] = scores[run.state.epoch]

    monkeypatch.setattr(RunCallback, "on_validation_epoch_end", scripted)
    settings = fine_tuning(reviews, write_checkpoint(tmp_path / "base"), "shop")
    results = train(tmp_path / "run", *settings, "trainer.max_epochs=3", setting).results()
    assert (results["data/val_rows"], results["best/epoch"], results["val/accuracy"]) == (7, best, scores[best - 1])


@pytest.mark.slow
def test_ten_rows_a_class_beat_the_frozen_regression(real_data, tmp_path):
    rows = pd.read_csv(real_data / "banking77/train.csv").groupby("category").sample(10, random_state=0)
    rows.to_csv(tmp_path / "few.csv", index=False)
    data = [f"data.path={tmp_path}/few.csv", f"data.test_path={real_data}/banking77/test.csv", "data.target=category"]
    model = ["model=pretrained", f"model.name={hub_model('sentence-transformers/all-MiniLM-L6-v2')}", "logger=none"]
    results = train(tmp_path / "run", "data=table", "data.text=text", *data, *model).results()
    assert results["test/accuracy"] >= max(0.86, results["baseline/frozen/test/accuracy"])
