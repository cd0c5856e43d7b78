"""What release 3 stored, on generated data. Every release keeps these tests, and never rewrites the folders.

`table` is the default model with an objective and a least confidence, `fsdp` was sharded over two ranks, and `search`
has three trials. Each is there finished and interrupted.
"""

import json
import shutil

import pytest
from support import TESTS, read_csv, succeed

import runner
from runner.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "format_3", tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.mark.parametrize("kind, runs", [("table", [""]), ("fsdp", [""]), ("search", ["0", "1", "2"])])
def test_what_was_interrupted_ends_as_it_would_have(kind, runs, stored, change_defaults):
    """Compare to 1e-4, since another CPU sums in another order."""
    change_defaults()
    moved = [f"data.path={stored / 'reviews.csv'}", f"cache_dir={stored / 'cache'}"]
    succeed("resume", f"{kind}/interrupted", *moved, *["trainer.devices=1"] * (kind == "fsdp"))
    for run in runs:
        resumed, finished = (RunFolder(f"{kind}/{state}/{run}").results() for state in ("interrupted", "finished"))
        assert resumed["status"] == finished["status"]
        for key in ("val/loss", "progress/steps"):
            assert resumed[key] == pytest.approx(finished[key], abs=1e-4)


@pytest.mark.parametrize("kind", ["table", "fsdp"])
def test_a_classifier_repeats_its_stored_predictions(kind):
    texts = {row["id"]: row["review"] for row in read_csv("reviews.csv")}
    stored = read_csv(f"{kind}/finished/predictions.csv")
    predicted = runner.load(f"{kind}/finished").predict([texts[row["id"]] for row in stored])
    assert stored and [one["sad"] for one in predicted] == pytest.approx(
        [float(row["sad"]) for row in stored], abs=1e-5
    )


def test_a_run_knows_the_rows_that_it_has_seen():
    scores = json.loads(succeed("evaluate", "table/finished", "reviews.csv", "--json").out)
    results = RunFolder("table/finished").results()
    assert "seen/loss" in scores and scores["data/test_rows"] <= results["data/test_rows"] + results["data/val_rows"]


def test_the_other_models_give_what_they_gave():
    vector = runner.load("embedding_model").embed(["good w1 w2"])[0]
    assert vector[:4].tolist() == pytest.approx([0.010783, 0.087067, 0.009177, -0.145305], abs=1e-5)
    masked = runner.load("masked_model").predict(["good w1 w2 w3 w4 w5 bad w7"])
    assert masked == [pytest.approx({"loss": 3.997529, "tokens": 2})]
