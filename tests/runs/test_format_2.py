"""What release 2 stored, on generated data. Every release keeps these tests, and never rewrites the folders.

`table` has averaged weights, feedback and calibration, `lora` adapts the checkpoint `base`, and `text` is a packed
language model. Each is there finished, and interrupted after step 9.
"""

import csv
import io
import json
import shutil

import pytest
import torch
from rank_support import succeed_as_ranks
from support import TESTS, read_csv, succeed

import runner
from runner.config.build import build_source
from runner.runs.folder import RunFolder

DATA = {"table": "reviews.csv", "lora": "reviews.csv", "text": "lines.txt"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "format_2", tmp_path / "stored"))
    return tmp_path / "stored"


def point_to_the_moved_base(folder, base):
    """A resume takes moved data but no other model.name, so the copy of the run is told where its base now is."""
    file = folder / "config.yaml"
    file.write_text(file.read_text().replace("/tmp/example/base", str(base)))
    checkpoint = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)
    checkpoint["settings"] = checkpoint["settings"].replace("/tmp/example/base", str(base))
    torch.save(checkpoint, folder / "checkpoints/last.ckpt")


def resume(folder, kind, stored):
    return succeed("resume", folder, f"data.path={stored / DATA[kind]}", f"cache_dir={stored / 'cache'}")


def assert_ends_like(folder, finished_folder):
    """Compare to 1e-4, since another CPU sums in another order."""
    resumed, finished = RunFolder(folder).results(), RunFolder(finished_folder).results()
    assert resumed["status"] == "finished"
    for key in ("val/loss", "test/loss", "progress/steps", "padding/share"):
        assert resumed[key] == pytest.approx(finished[key], abs=1e-4)


@pytest.mark.parametrize("kind", DATA)
def test_an_interrupted_run_goes_on_with_the_defaults_that_it_began_with(kind, stored, change_defaults):
    change_defaults()
    point_to_the_moved_base(stored / "lora/interrupted", stored / "base")
    assert "after step 9" in resume(f"{kind}/interrupted", kind, stored).err
    assert_ends_like(f"{kind}/interrupted", f"{kind}/finished")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sharded_run_goes_on_sharded_or_not(ranks, stored):
    moved = [f"data.path={stored / 'reviews.csv'}", f"cache_dir={stored / 'cache'}", f"trainer.devices={ranks}"]
    command = ["resume", stored / "fsdp/interrupted", *moved]
    told = succeed(*command) if ranks == 1 else succeed_as_ranks(ranks, *command)[0]
    assert "Resuming at epoch" in told.err
    assert_ends_like("fsdp/interrupted", "fsdp/finished")


def test_an_interrupted_sweep_goes_on(stored, change_defaults):
    change_defaults()
    resume("sweep", "table", stored)
    assert_ends_like("sweep/1", "table/finished")


@pytest.mark.parametrize("kind", ["table", "lora"])
def test_a_classifier_repeats_its_stored_predictions(kind):
    out = succeed("predict", f"{kind}/finished", "reviews.csv").out
    predicted = {row["id"]: float(row["sad"]) for row in csv.DictReader(io.StringIO(out))}
    expected = {row["id"]: float(row["sad"]) for row in read_csv(f"{kind}/finished/predictions.csv")}
    assert {key: predicted[key] for key in expected} == pytest.approx(expected, abs=1e-5) and expected


def test_the_other_models_give_what_they_gave():
    (tagged,) = runner.load("tagger_model").predict(["we go to New York City"])
    assert tagged["tags"] == ["O", "O", "O", "B-LOC", "B-LOC", "I-LOC"]
    assert runner.load("seq2seq_model").predict(["n1"]) == ["saappppp"]
    assert runner.load("text/finished").predict(["good w1 w2"]) == [pytest.approx({"loss": 3.938576, "tokens": 4})]


def test_compare_opens_the_runs_and_their_rows():
    comparison = json.loads(succeed("compare", "table", "lora", "--rows", "--json", "--metric", "test/loss").out)
    means = sorted(RunFolder(f"{kind}/finished").results()["test/loss"] for kind in ("table", "lora"))
    assert sorted(variant["mean"] for variant in comparison["variants"]) == means
    assert len(comparison["differences"]) == 1
    assert [run["status"] for run in comparison["left_out"]] == ["interrupted"] * 2


def test_a_stored_config_under_init_from_holds_out_no_learned_row(stored):
    moved = [f"data.path={stored / 'reviews.csv'}", f"cache_dir={stored / 'cache'}", "data.split_seed=1"]
    again = ["--config-name", "three_heads/finished/config.yaml", "init_from=three_heads/finished", *moved]
    assert "They go to training" in succeed("inspect", *again).err


def test_a_stored_run_keeps_the_rows_that_stray_quotes_merged(stored):
    lines = (stored / "reviews.csv").read_text().splitlines()
    lines[3:6] = [f"n{row},{text},w1,sad,2,1.5,0,0,b,1" for row, text in enumerate(['"opens', "between", 'closes"'], 2)]
    (stored / "reviews.csv").write_text("\n".join(lines))
    run = RunFolder("table/interrupted")
    config = run.config() | {"cache_dir": "cache"}
    config["data"]["path"] = "reviews.csv"
    with pytest.raises(runner.UsageError, match="two stray quotes"):
        build_source(config).open()
    corpus = build_source(run.as_begun(config)).open()
    assert len(corpus.train) + len(corpus.val) + len(corpus.test) == len(lines) - 3
