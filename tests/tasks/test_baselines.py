import csv
import random
from collections import Counter

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from support import TINY, prepare, refuse, succeed, table, train

from runner.commands.summary import verdicts
from runner.runs.folder import RunFolder
from runner.tasks import baselines, tfidf


def score(prepared):
    task, splits = prepared.experiment.make_task(prepared.encoding), {"val": prepared.plain_val, "test": prepared.test}
    return baselines.score_baselines(task, prepared.corpus, splits, prepared.experiment.cache, "val/loss")


def scores_of(*overrides):
    with prepare(*overrides, *TINY) as prepared:
        corpus = prepared.corpus
        return score(prepared), corpus.train.to_pydict(), corpus.test.to_pydict()


def on_tfidf(model):
    words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), token_pattern=r"\w+")
    characters = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 4), analyzer="char_wb")
    return make_pipeline(make_union(words, characters), model)


def write(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.mark.parametrize("target", ["mood", "shop"])
def test_the_baselines_of_classes_are_scikit_learns(reviews, target):
    scores, seen, test = scores_of(*table(reviews, target))
    models = {
        "constant": DummyClassifier(),
        "linear": on_tfidf(OneVsRestClassifier(LogisticRegression(C=10, solver="liblinear"))),
    }
    for name, model in models.items():
        model.fit(seen["review"], seen[target])
        loss = metrics.log_loss(test[target], model.predict_proba(test["review"]))
        assert scores[f"baseline/{name}/test/loss"] == pytest.approx(loss, abs=1e-5 if name == "constant" else 0.01)
        assert scores[f"baseline/{name}/test/accuracy"] == pytest.approx(model.score(test["review"], test[target]))
    assert scores["baseline/constant/val/auc"] == 0.5


def test_the_baselines_of_quantities_and_flags_are_scikit_learns(reviews):
    scores, seen, test = scores_of(*table(reviews, "price"))
    linear = on_tfidf(Ridge()).fit(seen["review"], seen["price"]).predict(test["review"])
    for name, predicted in {"constant": np.full(len(linear), np.mean(seen["price"])), "linear": linear}.items():
        expected = metrics.root_mean_squared_error(test["price"], predicted)
        assert scores[f"baseline/{name}/test/rmse"] == pytest.approx(expected, rel=1e-3)

    scores, seen, test = scores_of(*table(reviews, "[liked,long]"))
    flags, true_flags = (np.array([rows["liked"], rows["long"]]).T for rows in (seen, test))
    model = on_tfidf(OneVsRestClassifier(LogisticRegression(C=10, solver="liblinear"))).fit(seen["review"], flags)
    expected = metrics.roc_auc_score(true_flags, model.predict_proba(test["review"]))
    assert scores["baseline/linear/test/auc"] == pytest.approx(expected, abs=0.02)
    expected = metrics.log_loss(true_flags.ravel(), np.tile(flags.mean(axis=0), len(true_flags)))
    assert scores["baseline/constant/test/loss"] == pytest.approx(expected, abs=1e-5)


def test_the_linear_model_compares_a_pair_and_reads_other_columns(reviews, tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(201)]
    rows = [[words[n], words[n + n % 2], n % 2] for n in range(200)]
    pairs = write(tmp_path / "pairs.csv", ["one", "other", "differ"], rows)
    scores = scores_of("data=table", f"data.path={pairs}", "data.pair=[one,other]", "data.target=differ")[0]
    assert scores["baseline/linear/test/accuracy"] == 1
    for column in ("data.categorical=stars", "data.numeric=[price,weight]"):
        assert scores_of(*table(reviews), "data.text=title", column)[0]["baseline/linear/test/auc"] > 0.95


def test_the_constant_answers_of_a_language_model_and_a_tagger(tmp_path):
    lines = write(tmp_path / "lines.csv", ["text"], [["a " * n + "b"] for n in range(1, 41)])
    with prepare(
        "data=table", f"data.path={lines}", "data.text=text", "data.task=language_model", "tokenizer=word", *TINY
    ) as prepared:
        scores, size = score(prepared), prepared.encoding.tokenizer.size
        seen, test = (
            [w for text in rows["text"].to_pylist() for w in [*text.split(), "end"]]
            for rows in (prepared.corpus.train, prepared.corpus.test)
        )
    counts = Counter(seen)
    expected = -np.mean([np.log((counts[word] + 1) / (len(seen) + size)) for word in test])
    assert scores["baseline/constant/test/loss"] == pytest.approx(expected)

    (tmp_path / "tags.conll").write_text("".join(f"n{n} B-PER\nwent O\nto O\ntown O\n\n" for n in range(40)))
    scores = scores_of("data=tagging", f"data.path={tmp_path / 'tags.conll'}")[0]
    assert (scores["baseline/constant/test/accuracy"], scores["baseline/constant/test/f1"]) == (0.75, 0)


def test_the_linear_model_is_bounded_cached_and_cannot_fail_a_run(reviews, tmp_path, monkeypatch, capsys):
    settings = [*table(reviews), f"cache_dir={tmp_path}"]
    monkeypatch.setattr(baselines, "MOST_CHARACTERS", 100)
    assert "over the limit of 100" in scores_of(*settings)[0]["baseline/linear/skipped"]
    assert not any("linear" in key for key in scores_of(*settings, "baseline.linear=false")[0])
    fitted = scores_of(*settings, "baseline.linear=true")[0]
    monkeypatch.setattr(tfidf, "fit_and_predict", lambda *arguments: 1 / 0)
    assert scores_of(*settings, "baseline.linear=true", "seed=1")[0] == fitted and "baseline/linear/val/auc" in fitted
    failed = scores_of(*settings, "baseline.linear=true", "data.split_seed=1")[0]
    assert "baseline/constant/test/auc" in failed and "linear baseline is left out" in capsys.readouterr().err


def test_random_labels_end_with_a_warning_and_the_baseline_changes_nothing(reviews, tmp_path):
    settings = [*table(reviews, "shop"), *TINY, "trainer.max_epochs=1"]
    out = succeed(*settings, f"hydra.run.dir={tmp_path / 'with'}").out
    assert "test of the TF-IDF linear model: loss" in out and "Warning: the model does not" in out.splitlines()[-2]
    one, other = (
        RunFolder(tmp_path / "with").results(),
        train(tmp_path / "without", *settings, "baseline.linear=false").results(),
    )
    assert (one["weights/digest"], one["variant"]) == (other["weights/digest"], other["variant"])
    as_text = [*table(reviews, "null"), "data.task=language_model", *TINY, f"hydra.run.dir={tmp_path / 'text'}"]
    assert "baseline.linear=true cannot apply" in refuse(*as_text, "baseline.linear=true")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, None),
        ({"baseline/constant/test/rmse": 1.0}, "does not beat the constant"),
        ({"baseline/constant/test/rmse": 1.05}, "does not clearly beat the constant"),
        ({"baseline/linear/test/rmse": 0.5}, "loses to the TF-IDF"),
        ({"best/step": 9}, "still improving"),
    ],
)
def test_what_the_summary_says(tmp_path, changes, said):
    results = {"monitor": "val/rmse", "monitor/mode": "min", "data/test_rows": 9, "progress/steps": 9, "best/step": 3}
    results |= {"test/rmse": 1.0, "interval/test/rmse/low": 0.9, "interval/test/rmse/high": 1.1}
    results |= {"baseline/constant/test/rmse": 2.0, "baseline/linear/test/rmse": 1.5}
    (tmp_path / "metrics.jsonl").write_text('{"val/rmse": 2}\n{"val/rmse": 1}\n')
    assert [said in line for line in verdicts(results | changes, RunFolder(tmp_path))] == ([True] if said else [])
    for val, trained, advises in ((2, 1.9, True), (4, 3.9, False), (2, 1, False)):  # the last two overfit
        last = f'{{"val/rmse": 1, "val/loss": {val}, "train/loss": {trained}}}'
        (tmp_path / "metrics.jsonl").write_text(f'{{"val/rmse": 2, "val/loss": 3}}\n{last}\n')
        assert ("still improving" in str(verdicts(results | {"best/step": 9}, RunFolder(tmp_path)))) == advises
