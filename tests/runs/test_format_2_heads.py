"""The default classifier of release 2, with three heads. Every release keeps these tests, and the folders as they are.

`three_heads` was trained in one process, and `fsdp` was sharded over two ranks. Each is there finished, and interrupted
after step 9 of 18.
"""

import csv
import io
import shutil

import pytest
from rank_support import succeed_as_ranks
from support import TESTS, read_csv, repeatable, succeed

from runner.runs.folder import RunFolder

STORED = TESTS / "format_2"
CLASSES = ["1", "2", "4", "5"]


def probabilities(rows):
    return {(row["id"], name): float(row[name]) for row in rows for name in CLASSES}


def resuming(kind, tmp_path):
    """Return a copy of an interrupted run, and the arguments that resume it."""
    folder = RunFolder(shutil.copytree(STORED / kind / "interrupted", tmp_path / "run"))
    return folder, ["resume", folder.path, f"data.path={STORED / 'reviews.csv'}", f"cache_dir={tmp_path / 'cache'}"]


def assert_ends_like(folder, finished):
    """Compare to 1e-4, since another CPU sums in another order."""
    results, expected = folder.results(), finished.results()
    assert results["status"] == "finished"
    for key in ("val/loss", "test/loss", "best/step", "progress/steps", "padding/share", "model/parameters"):
        assert results[key] == pytest.approx(expected[key], abs=1e-4), key
    for point, wanted in zip(folder.metrics(), repeatable(finished.metrics()), strict=True):
        assert {key: point[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
    predicted, stored = (probabilities(read_csv(each.predictions_file)) for each in (folder, finished))
    assert predicted == pytest.approx(stored, abs=1e-4)


@pytest.mark.parametrize("kind", ["three_heads", "fsdp"])
def test_a_finished_run_repeats_its_stored_predictions(kind, tmp_path):
    folder = RunFolder(shutil.copytree(STORED / kind / "finished", tmp_path / "run"))
    predicted = probabilities(csv.DictReader(io.StringIO(succeed("predict", folder.path, STORED / "reviews.csv").out)))
    stored = probabilities(read_csv(folder.predictions_file))
    assert len(stored) == 20 and {key: predicted[key] for key in stored} == pytest.approx(stored, abs=1e-5)


def test_an_interrupted_run_ends_with_the_results_of_release_2(tmp_path, change_defaults):
    change_defaults()
    folder, command = resuming("three_heads", tmp_path)
    assert "after step 9" in succeed(*command).err
    assert_ends_like(folder, RunFolder(STORED / "three_heads/finished"))


def test_a_sharded_checkpoint_ends_with_the_results_of_release_2(tmp_path):
    folder, command = resuming("fsdp", tmp_path)
    assert "after step 9" in succeed_as_ranks(2, *command)[0].err
    assert_ends_like(folder, RunFolder(STORED / "fsdp/finished"))
