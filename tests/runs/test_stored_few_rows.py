"""A sentence encoder that was trained from the class means, finished and interrupted, as formats 3 and 4 stored it.

Only format 4 trained adversarially. Every release keeps these tests, and never rewrites the folders.
"""

import shutil

import pytest
from support import TESTS, read_csv, succeed

import runner
from runner.runs.folder import RunFolder

REVIEWS = TESTS / "format_3/reviews.csv"


@pytest.fixture(params=["format_3", "format_4"])
def stored(request, tmp_path):
    return shutil.copytree(TESTS / request.param / "few_rows", tmp_path / "stored")


def test_an_interrupted_run_ends_as_it_would_have(stored, change_defaults):
    """Compare to 1e-4, since another CPU sums in another order."""
    change_defaults()
    moved = [f"data.path={REVIEWS}", f"model.name={TESTS}/format_3/sentence_encoder", f"cache_dir={stored}/cache"]
    assert "after step 9" in succeed("resume", stored / "interrupted", *moved).err
    resumed, finished = (RunFolder(stored / state).results() for state in ("interrupted", "finished"))
    for key in ("start/val/loss", "val/loss", "test/loss", "baseline/frozen/test/loss", "progress/steps"):
        assert resumed[key] == pytest.approx(finished[key], abs=1e-4), key


def test_a_finished_run_repeats_its_stored_predictions(stored):
    texts = {row["id"]: row["review"] for row in read_csv(REVIEWS)}
    rows = read_csv(stored / "finished/predictions.csv")
    predicted = runner.load(stored / "finished").predict([texts[row["id"]] for row in rows])
    assert rows and predicted == [pytest.approx({name: float(row[name]) for name in "abc"}, abs=1e-5) for row in rows]
