"""What the first release stored, on generated data. Every release keeps these tests, and never rewrites the folders."""

import csv
import hashlib
import io
import json
import shutil
import signal

import pytest
import torch
from support import TESTS, read_csv, refuse, run, succeed

import runner
from runner.config.compose import compose
from runner.runs import migrate
from runner.runs.folder import RunFolder

RELEASE_1 = migrate.built_in_snapshot({})
COMMAND = """data=table data.path=reviews.csv data.text=review data.target=mood data.categorical=shop
    data.numeric=weight tokenizer=word model.embedding=4 model.hidden=4 logger=none trainer=cpu padding.batch_size=8
    trainer.max_epochs=2 refresh=augment refresh.workers=0"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "format_1", tmp_path / "stored"))
    return tmp_path / "stored"


def assert_ends_like_the_finished_run(folder):
    """To 1e-4, since another CPU sums in another order."""
    resumed, finished = RunFolder(folder).results(), RunFolder("finished").results()
    assert finished.keys() <= resumed.keys() and resumed["status"] == "finished"
    for key in ("val/loss", "test/loss", "progress/steps", "padding/share"):
        assert resumed[key] == pytest.approx(finished[key], abs=1e-4)


def test_predict_opens_each_kind_of_model():
    out = succeed("predict", "finished", "reviews.csv").out
    predicted = {row["id"]: float(row["sad"]) for row in csv.DictReader(io.StringIO(out))}
    expected = {row["id"]: float(row["sad"]) for row in read_csv("finished/predictions.csv")}
    assert {key: predicted[key] for key in expected} == pytest.approx(expected, abs=1e-5) and expected
    assert runner.load("language_model").predict(["good w1 w2"]) == [pytest.approx({"loss": 5.8385048, "tokens": 10})]
    assert runner.load("speech_model").predict(["tone.wav"]) == ["a"]


def test_compare_opens_finished_and_interrupted_runs():
    comparison = json.loads(succeed("compare", "finished", "interrupted", "--json", "--metric", "val/loss").out)
    assert [each["mean"] for each in comparison["variants"]] == [RunFolder("finished").results()["val/loss"]]
    assert [each["status"] for each in comparison["left_out"]] == ["interrupted"]


def test_resume_and_the_same_command_go_on_with_an_interrupted_run(stored, change_defaults):
    change_defaults()
    shutil.copytree("interrupted", "again")
    moved = [f"data.path={stored / 'reviews.csv'}", f"cache_dir={stored / 'cache'}"]
    assert "after step 8" in succeed("resume", "interrupted", *moved).err
    assert "after step 8" in succeed(*COMMAND.split(), "hydra.run.dir=again").err
    assert_ends_like_the_finished_run("interrupted")
    assert_ends_like_the_finished_run("again")


def test_resume_goes_on_with_an_interrupted_sweep(stored, change_defaults):
    change_defaults()
    assert "after step 8" in succeed("resume", "sweep", f"data.path={stored / 'reviews.csv'}").err
    assert RunFolder("sweep/0").results()["status"] == "finished"
    assert_ends_like_the_finished_run("sweep/1")
    assert "is finished" in succeed("resume", "sweep").err


def test_a_run_keeps_release_1s_defaults_when_it_is_interrupted_again(stored, change_defaults, monkeypatch):
    change_defaults()
    save = torch.save

    def save_and_stop(*arguments, **keywords):
        save(*arguments, **keywords)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_and_stop)
        assert run(*COMMAND.split(), "checkpoint.every_n_steps=1", "hydra.run.dir=interrupted").code == 143
    assert RunFolder("interrupted").results()["status"] == "interrupted"
    assert "format is not a setting" in refuse("resume", "interrupted", "format=2")
    succeed(*COMMAND.split(), "hydra.run.dir=interrupted")
    assert_ends_like_the_finished_run("interrupted")


def test_a_users_conf_goes_in_front_of_release_1s_and_may_hold_its_root_file(stored):
    (stored / "conf").mkdir()
    root = json.loads(RELEASE_1.read_text())["files"]["runner.yaml"]
    (stored / "conf/runner.yaml").write_text(root.replace("every_n_minutes: 10", "every_n_minutes: 7"))
    old, new = (compose([*COMMAND.split(), f"hydra.run.dir={name}"]) for name in ("interrupted", "new"))
    assert [run.config["checkpoint"]["every_n_minutes"] for run in (old, new)] == [7, 7]
    assert [run.config["tokenizer"]["compose_accents"] for run in (old, new)] == [False, True]
    succeed(*COMMAND.split(), "trainer.max_epochs=0", "hydra.run.dir=new")


def test_release_1s_defaults_never_change():
    files = json.dumps(json.loads(RELEASE_1.read_text()), sort_keys=True)
    assert hashlib.sha256(files.encode()).hexdigest()[:16] == "9da5c300a700bc6b"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("finished/model/model.json", "predict finished reviews.csv"),
        ("finished/results.json", "compare finished"),
        ("interrupted/results.json", "resume interrupted"),
        ("sweep/sweep.json", "resume sweep"),
        ("interrupted/checkpoints/last.ckpt", f"{COMMAND} hydra.run.dir=interrupted"),
    ],
    ids=["model", "compare", "run", "sweep", "checkpoint"],
)
def test_a_newer_format_is_refused(stored, file, command):
    if file.endswith(".ckpt"):
        torch.save(torch.load(file, weights_only=True) | {"format": 1000}, file)
    else:
        (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | {"format": 1000}))
    assert "Upgrade runner" in refuse(*command.split())


def test_seeds_added_to_a_stored_sweep_keep_its_defaults(stored, change_defaults):
    change_defaults()
    succeed("resume", "sweep", f"data.path={stored / 'reviews.csv'}", "seed=5")
    first, added = RunFolder("sweep/0"), RunFolder("sweep/2")
    assert added.config()["seed"] == 5
    assert all(added.config()[key] == first.config()[key] for key in ("model", "optim", "tokenizer", "trainer"))
    assert_ends_like_the_finished_run("sweep/1")
