"""Runs that release 1 began on data that it read otherwise than we do today, each interrupted after step 4.

release_1/ has their generated data and folders, and ends.json has what release 1 got without the interruption.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import refuse, succeed

from runner.runs.folder import RunFolder

EXAMPLES = Path(__file__).with_name("release_1")
ENDS = json.loads((EXAMPLES / "ends.json").read_text())
KINDS = {
    "odd": "a split's word anywhere in a file's name",
    "partial": "rows that lack one of their targets",
    "spelled": "True and 3.0 as categories",
    "pipes": "a|b as one class",
    "hidden": "a test file labelled -1",
    "labelled": "a ClassLabel as numbers",
    "corpus": "every file of a folder as lines",
    "own": "a transform with an epoch, and an optimizer with its own rates",
    "mix": "a mixture with the files of odd",
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Copy the examples, and tell them where they lie now."""
    here = shutil.copytree(EXAMPLES, tmp_path / "stored")
    monkeypatch.chdir(here)
    (here / "corpus/notes").rename(here / "corpus/notes.py")  # kept under a name that no tool takes for code
    monkeypatch.delitem(sys.modules, "own", raising=False)
    for file in here.glob("runs/**/*"):
        if file.name in ("config.yaml", "results.json", "sweep.json"):
            file.write_text(file.read_text().replace("/tmp/example_1", str(here)))
        elif file.suffix == ".ckpt":
            saved = torch.load(file, weights_only=True)
            torch.save(saved | {"settings": saved["settings"].replace("/tmp/example_1", str(here))}, file)
    return here


def assert_ends_as_in_release_1(name, within=1e-4):
    results = RunFolder(f"runs/{name}").results()
    assert {key: results[key] for key in ENDS[name]} == pytest.approx(ENDS[name], abs=within)


@pytest.mark.parametrize("name", KINDS, ids=KINDS.values())
def test_a_run_goes_on_with_its_own_rows(name):
    assert "after step 4" in succeed("resume", f"runs/{name}").err
    assert_ends_as_in_release_1(name)


def test_a_job_that_had_not_started_reads_the_data_as_the_others_did():
    succeed("resume", "runs/sweep")
    assert ENDS["sweep/1"]["task"] == "regression"  # today, the numbers 0 to 24 would be classes
    assert_ends_as_in_release_1("sweep/0")
    assert_ends_as_in_release_1("sweep/1")


def test_a_pretrained_model_keeps_its_rates_whatever_the_clock_says():
    saved = torch.load("runs/bert/checkpoints/last.ckpt", weights_only=True)
    saved["run"]["train_seconds"] = 12.0  # of its 20
    torch.save(saved, "runs/bert/checkpoints/last.ckpt")
    succeed("resume", "runs/bert")
    assert not RunFolder("runs/bert").config()["optim"]["follow_max_time"]
    assert_ends_as_in_release_1("bert", within=1e-6)


def test_a_model_that_read_class_numbers_is_given_them_again():
    succeed("resume", "runs/labelled")
    lines = succeed("predict", "runs/labelled", "labelled.parquet").out.splitlines()
    stored = Path("runs/labelled/predictions.csv").read_text().splitlines()[1:]
    given = {line.partition(",")[0]: line.split(",")[1] for line in lines}
    assert stored and all(
        float(given[line.partition(",")[0]]) == pytest.approx(float(line.split(",")[1]), abs=1e-5) for line in stored
    )


def test_a_run_whose_rows_would_be_split_otherwise_is_refused():
    file = Path("runs/pipes/results.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data/val_digest": "0123456789abcdef"}))
    assert "other splits than it began with" in refuse("resume", "runs/pipes")
