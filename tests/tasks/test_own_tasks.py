"""Tasks from outside the package: a new one, and built-in ones with one method changed."""

import json

import numpy as np
import pytest
from own_subclasses import PowerCut
from sklearn.metrics import roc_auc_score
from support import TINY, read_csv, refuse, succeed, table, train

import runner
from runner.runs.folder import RunFolder


def sketch(reviews, *overrides):
    task = [*table(reviews, "null"), "data.task=own_vectors.Sketch", "callbacks.cut._target_=own_subclasses.PowerCut"]
    return [*task, *TINY, "padding.batch_size=16", "checkpoint.every_n_steps=2", "trainer.max_epochs=3", *overrides]


@pytest.fixture(scope="module")
def sketched(reviews, tmp_path_factory):
    return train(tmp_path_factory.mktemp("sketch") / "trained", *sketch(reviews))


def test_a_task_without_a_target_trains_and_is_compared(sketched, reviews, tmp_path):
    results, untrained = sketched.results(), train(tmp_path / "untrained", *sketch(reviews, "trainer.max_epochs=0"))
    assert (results["task"], results["monitor"], results["direction/distance"]) == ("sketch", "val/distance", "min")
    assert results["interval/test/distance/low"] < results["test/distance"] < results["interval/test/distance/high"]
    assert results["interval/test/distance/high"] < untrained.results()["test/distance"]
    compared = succeed("compare", sketched.path, untrained.path, "--rows", "--metric", "test/distance", "--json").out
    assert json.loads(compared)["metric"] == "test/distance"
    assert str(results["test/distance"])[:8] in compared and str(untrained.results()["test/distance"])[:8] in compared


def test_it_resumes_to_the_same_weights(sketched, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(PowerCut, "at_step", 9)
    with pytest.raises(SystemExit):
        train(tmp_path / "run", *sketch(reviews))
    monkeypatch.setattr(PowerCut, "at_step", None)
    assert "after step 8" in succeed("resume", tmp_path / "run").err
    assert RunFolder(tmp_path / "run").results()["weights/digest"] == sketched.results()["weights/digest"]


def test_every_way_to_predict_gives_its_vectors(sketched, reviews, tmp_path):
    tested = {row["id"]: json.loads(row["prediction"]) for row in read_csv(sketched.predictions_file)}
    assert np.shape(list(tested.values())) == (sketched.results()["data/test_rows"], 6)
    texts = {row["id"]: row["review"] for row in read_csv(reviews)}
    loaded = runner.load(sketched.path, trust_code=True).predict([texts[name] for name in tested])
    np.testing.assert_allclose(loaded, list(tested.values()), atol=1e-5)
    for number, files in enumerate([[reviews], []]):
        succeed("predict", sketched.path, *files, "--trust-code", "--out", tmp_path / f"{number}.csv")
        written = {row["id"]: json.loads(row["prediction"]) for row in read_csv(tmp_path / f"{number}.csv")}
        np.testing.assert_allclose([written[name] for name in tested], loaded, atol=1e-5)


def test_an_output_may_have_any_shape(reviews, tmp_path):
    task = "data.task={_target_:own_vectors.Sketch,shape:[2,3]}"
    folder = train(tmp_path / "run", *table(reviews, "null"), task, *TINY, "trainer.max_steps=1")
    assert np.shape(runner.load(folder.path, trust_code=True).predict(["good", "bad w1"])) == (2, 2, 3)


def test_a_task_without_a_target_refuses_one(reviews):
    assert "data.target cannot apply to a sketch task" in refuse("inspect", *sketch(reviews, "data.target=mood"))


@pytest.mark.parametrize(
    ("target", "task", "added", "changed"),
    [
        ("mood", "WithMcc", {"val/mcc", "test/mcc"}, "accuracy"),
        ("price", "WithBias", {"val/bias", "test/bias", "interval/test/bias/low", "interval/test/bias/high"}, None),
    ],
)
def test_a_subclass_keeps_the_other_metrics_and_files(target, task, added, changed, reviews, tmp_path):
    overrides = [*table(reviews, target), *TINY, "trainer.max_epochs=1"]
    plain, own = (
        train(tmp_path / "a", *overrides),
        train(tmp_path / "b", *overrides, f"data.task=own_subclasses.{task}"),
    )

    def scores(folder):
        kept = ("val/", "test/", "interval/", "baseline/", "weights/")
        return {
            key: value for key, value in folder.results().items() if key.startswith(kept) and f"/{changed}" not in key
        }

    assert scores(own).keys() - scores(plain).keys() == added and scores(plain).items() <= scores(own).items()
    assert {file.name for file in own.path.glob("*.csv")} == {file.name for file in plain.path.glob("*.csv")}
    if changed:  # the built-in interval is not that of the subclass's number
        assert own.results()["test/accuracy"] == 7 and "interval/test/accuracy/low" not in own.results()
        moods, predicted = {row["id"]: row["mood"] for row in read_csv(reviews)}, read_csv(own.predictions_file)
        auc = roc_auc_score([moods[row["id"]] == "sad" for row in predicted], [float(row["sad"]) for row in predicted])
        assert own.results()["test/auc"] == pytest.approx(auc, abs=1e-12)
