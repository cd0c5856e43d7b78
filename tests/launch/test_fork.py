"""`fork`, against a run that had the fork's length from its start."""

import json
import shlex
import shutil
import signal

import pytest
import torch
from own_going_on import WATCHED, noted_steps
from rank_support import succeed_as_ranks
from support import TESTS, TINY, refuse, repeatable, run, slow_but, succeed, table, train

from runner.runs.folder import RunFolder

CONSTANT = ["optim.warmup=0", "optim.decay=none"]


@pytest.fixture(scope="module")
def settings(reviews):
    return [
        *table(reviews),
        *TINY,
        WATCHED,
        "padding.batch_size=16",
        "baseline.linear=false",
        "trainer.log_every_n_steps=1",
    ]


@pytest.fixture(scope="module")
def parent(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("parent"), *settings, "trainer.max_epochs=2")


def fork(parent, folder, *overrides):
    return train(folder, "fork", parent.path, *overrides)


def interrupted(folder, after, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AFTER", after)
        assert run(*arguments, f"hydra.run.dir={folder}").code == 128 + signal.SIGTERM
    return RunFolder(folder)


def assert_same_training(forked, whole):
    results = {key: value for key, value in forked.results().items() if not key.startswith("parent/")}
    assert repeatable(results) == repeatable(whole.results())
    for name in ("model/model.safetensors", "predictions.csv", "rows/val.csv"):
        assert (forked.path / name).read_bytes() == (whole.path / name).read_bytes()


def files_of(folder):
    return {file: file.read_bytes() for file in folder.path.rglob("*") if file.is_file()}


# In the first, the best validation is one of the parent's.
MORE = ["refresh=augment monitor.metric=val/loss monitor.mode=max", "refresh=hard_examples", "callbacks=ema"]


@pytest.mark.parametrize("more", slow_but(MORE, *MORE[:2]))
def test_two_epochs_forked_to_four_are_a_run_of_four(more, settings, tmp_path):
    command = [*settings, *CONSTANT, *more.split(), "refresh.workers=0"]
    short, whole = (train(tmp_path / str(epochs), *command, f"trainer.max_epochs={epochs}") for epochs in (2, 4))
    before = files_of(short)
    forked = fork(short, tmp_path / "fork", "trainer.max_epochs=4")
    assert_same_training(forked, whole)
    assert repeatable(forked.metrics()) == repeatable(whole.metrics()) and files_of(short) == before
    assert ("mode=max" not in more) or whole.results()["best/epoch"] <= 2


@pytest.mark.parametrize("how", ["signal", "max_steps"])
def test_a_fork_goes_on_from_within_an_epoch_and_resumes_without_its_parent(how, settings, tmp_path, monkeypatch):
    command = [*settings, *CONSTANT, "trainer.max_epochs=2"]
    if how == "signal":
        short = interrupted(tmp_path / "short", "0 3", monkeypatch, *command)
    else:
        short = train(tmp_path / "short", *command, "trainer.max_steps=3")
    forked = interrupted(tmp_path / "fork", "1 2", monkeypatch, "fork", short.path, "trainer.max_steps=null")
    shutil.rmtree(short.path)
    succeed("resume", forked.path)
    assert forked.results()["weights/digest"] == train(tmp_path / "whole", *command).results()["weights/digest"]
    assert forked.results()["parent/step"] == 3


def test_an_epoch_begins_again_if_the_fork_has_other_batches(settings, tmp_path, monkeypatch):
    short = interrupted(tmp_path / "short", "0 3", monkeypatch, *settings, "trainer.max_epochs=1")
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setenv("NOTES", str(notes))
    forked = fork(short, tmp_path / "fork", "padding.batch_size=40", "optim.optimizer=torch.optim.SGD")
    ids = [row for rows in noted_steps(notes).values() for row in rows]
    assert len(ids) == len(set(ids)) == forked.results()["data/train_rows"]


@pytest.mark.parametrize("more", [[], ["optim.warmup_steps=3"]])
def test_the_rate_follows_the_new_length_and_peak(more, parent, settings, tmp_path):
    changes = ["trainer.max_epochs=4", "optim.lr=0.02", *more]
    forked, whole = fork(parent, tmp_path / "fork", *changes), train(tmp_path / "whole", *settings, *changes)
    rates = [
        [point["train/lr"] for point in folder.metrics() if point["progress/epoch"] > 2] for folder in (forked, whole)
    ]
    assert rates[0] == pytest.approx(rates[1], rel=0.05 if more else 1e-12) and len(set(rates[0])) > 4


def test_each_weight_keeps_its_optimizer_state_in_other_groups(parent, tmp_path):
    same_rate = "optim.groups={head:{weight_decay:0.01}}"
    assert parent.config()["optim"]["weight_decay"] == 0.01
    plain, grouped = (
        fork(parent, tmp_path / str(len(more)), "trainer.max_epochs=3", *more) for more in ([], [same_rate])
    )
    assert plain.results()["weights/digest"] == grouped.results()["weights/digest"]
    stored = [torch.load(folder.last_checkpoint)["optimizer_states"][0] for folder in (plain, grouped)]
    assert len(stored[0]["param_groups"]) < len(stored[1]["param_groups"])


def test_a_sweep_of_forks_names_each_parent_and_command(parent, tmp_path):
    succeed(
        "fork", parent.path, "-m", "optim.lr=0.001,0.01", "trainer.max_epochs=3", f"hydra.sweep.dir={tmp_path / 's'}"
    )
    first, second = (RunFolder(tmp_path / "s" / number) for number in "01")
    results, facts = second.results(), json.loads((second.model_dir / "model.json").read_text())
    assert results["weights/digest"] != first.results()["weights/digest"]
    assert (results["parent/run_id"], results["parent/folder"]) == (parent.results()["run_id"], str(parent.path))
    assert results["parent/step"] == parent.results()["progress/steps"] and " fork " in results["command/sweep"]
    assert all(facts[key] == results[key] for key in ("run_id", "parent/run_id", "command"))
    again = train(tmp_path / "again", *shlex.split(results["command"])[3:])
    assert again.results()["weights/digest"] == results["weights/digest"]


def test_a_whole_command_forks_with_the_key(parent, settings, tmp_path):
    results = train(tmp_path, *settings, f"fork_from={parent.path}", "trainer.max_epochs=3").results()
    assert results["parent/step"] == parent.results()["progress/steps"] == results["progress/steps"] * 2 / 3


def test_init_from_names_its_parent(parent, settings, tmp_path):
    child = train(tmp_path, *settings, f"init_from={parent.path}", "trainer.max_epochs=0")
    assert [child.results()[f"parent/{key}"] for key in ("run_id", "folder")] == [
        parent.results()["run_id"],
        str(parent.path),
    ]


def test_the_advice_to_train_longer_is_a_command_that_works(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    told = succeed(*settings, "trainer.max_epochs=2", "monitor.metric=val/loss", "hydra.run.dir=a run").out
    command = told.partition("python -m runner ")[2].splitlines()[0]
    assert "Forking at epoch 2" in succeed(*shlex.split(command)).err


def test_a_config_file_repeats_its_run_or_trains_on_all_rows(parent, tmp_path):
    again = train(tmp_path / "again", "--config-name", parent.config_file)
    assert again.results()["weights/digest"] == parent.results()["weights/digest"]
    final = train(tmp_path / "all", "--config-name", parent.config_file, "data.val_size=0", "data.test_size=0")
    assert final.results()["data/train_rows"] == 120
    assert "no such file" in refuse("--config-name", tmp_path / "missing" / "config.yaml")


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("optim.lr=0.1", "a higher trainer.max_epochs"),
        ("model.hidden=4", "model.hidden cannot change"),
        ("init_weights=random", "init_weights"),
        ("data.split_seed=5", "data.split_seed cannot change"),
    ],
)
def test_what_a_fork_cannot_do_is_refused_and_leaves_no_folder(override, told, parent, tmp_path):
    assert told in refuse("fork", parent.path, override, f"hydra.run.dir={tmp_path / 'new'}")
    assert not (tmp_path / "new").exists()


def test_a_fork_needs_its_parents_data_and_last_checkpoint(parent, reviews, tmp_path):
    (other := tmp_path / "other.csv").write_text(reviews.read_text().replace("good", "fine"))
    new = ["trainer.max_epochs=3", f"hydra.run.dir={tmp_path / 'new'}"]
    assert "The data has changed" in refuse("fork", parent.path, f"data.path={other}", *new)
    slim = shutil.copytree(parent.path, tmp_path / "slim", ignore=shutil.ignore_patterns("last.ckpt", "previous.ckpt"))
    assert "init_from" in refuse("fork", slim, *new)
    assert "holds no run" in refuse("fork", tmp_path / "nothing", *new)


STORED = ["format_1/{}", "format_2/table/{}", "format_2/fsdp/{}"]


@pytest.mark.parametrize("place", STORED)
def test_runs_of_earlier_releases_fork(place, tmp_path):
    stored = shutil.copytree(TESTS / place.partition("/")[0], tmp_path / place.partition("/")[0])
    stopped, finished = (RunFolder(tmp_path / place.format(name)) for name in ("interrupted", "finished"))
    here = [f"data.path={stored / 'reviews.csv'}", f"cache_dir={tmp_path / 'cache'}"]
    if "fsdp" in place:
        here += ["trainer.devices=1", "trainer.strategy=auto", "trainer.accumulate_grad_batches=2"]
    forked = fork(stopped, tmp_path / "same", *here).results()
    for key in ("val/loss", "test/loss", "progress/steps"):
        assert forked[key] == pytest.approx(finished.results()[key], abs=1e-4)
    epochs = round(forked["progress/epoch"])
    longer = fork(finished, tmp_path / "longer", *here, f"trainer.max_epochs={2 * epochs}").results()
    assert (longer["parent/step"], longer["progress/steps"]) == (forked["progress/steps"], 2 * forked["progress/steps"])


@pytest.mark.slow
def test_a_sharded_fork_of_a_sharded_run_is_exact(settings, tmp_path):
    command = [*settings, *CONSTANT, "trainer.strategy=fsdp"]
    for epochs in (1, 2):
        succeed_as_ranks(2, *command, f"trainer.max_epochs={epochs}", f"hydra.run.dir={tmp_path / str(epochs)}")
    succeed_as_ranks(2, "fork", tmp_path / "1", "trainer.max_epochs=2", f"hydra.run.dir={tmp_path / 'fork'}")
    assert_same_training(RunFolder(tmp_path / "fork"), RunFolder(tmp_path / "2"))
