"""A run's life: it is built once, and keeps the defaults that it began with."""

import shutil

import pytest
from rank_support import assert_same_run
from support import TINY, refuse, run, succeed, table, train

from runner.config.compose import compose
from runner.config.loader import Loader
from runner.config.multirun import multirun, plan_sweep
from runner.launch import spec
from runner.launch.run import run as run_composed
from runner.launch.start import Launch
from runner.runs.folder import RunFolder


@pytest.fixture
def command(reviews, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        *table(reviews), *TINY, "trainer.max_epochs=2", "refresh.workers=0",
        "refresh.batch_transforms=[own_batch_code.send_signal]",
    ]  # fmt: skip


def interrupt(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "15 0 last")
        assert run(*arguments).code == 143


def test_a_run_needs_no_command_line_prints_no_result_and_is_built_once(command, tmp_path, monkeypatch, capsys):
    builds, build = [], spec.build_experiment
    monkeypatch.setattr(spec, "build_experiment", lambda *arguments: builds.append(1) or build(*arguments))
    callback = "+hydra.callbacks.diary={_target_:hydra_parts.Diary,file:diary}"
    finished = run_composed(compose([*command, callback, "hydra.run.dir=run"]), Launch("a notebook"))
    folder = RunFolder(tmp_path / "run")
    assert (finished.folder, finished.results) == (folder.path, folder.results())
    assert len(builds) == 1 and capsys.readouterr().out == ""
    assert folder.config()["data"]["origin"] == "path"
    assert (tmp_path / "diary").read_text().split() == ["run_start", "job_start:0", "job_end:COMPLETED", "run_end"]


def test_jobs_that_share_a_loader_get_the_configs_of_single_runs():
    jobs = [
        ["optim.lr=0.5", "+width=3", "model.hidden=${width}", "padding.eval=fixed"],
        ["model._target_=mine.Net", "~trainer.gradient_clip_val"],
        ["data=smiles", "logger=[csv,none]"],
        [],
    ]
    loader = Loader()
    assert [compose(job, loader).config for job in jobs] == [compose(job).config for job in jobs]


def test_the_launcher_gets_the_jobs_of_hydras_own_grid_in_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/part").mkdir(parents=True)
    for name in "ab":
        (tmp_path / f"conf/part/{name}.yaml").write_text(f"kind: {name}")
    overrides = ["+part@model.first=a,b", "+part@model.second=a,b", "hydra.sweeper.max_batch_size=3"]
    sweep, seen = plan_sweep([*overrides, f"hydra.sweep.dir={tmp_path}"]), []

    def job(composed, number):
        model = composed.config["model"]
        seen.append((number, composed.folder.name, model["first"]["kind"] + model["second"]["kind"]))

    with multirun(sweep) as launch:
        launch(job, sweep.jobs)
    assert seen == [(0, "0", "aa"), (1, "1", "ab"), (2, "2", "ba"), (3, "3", "bb")]


def test_a_changed_default_reaches_new_runs_only(command, change_defaults, monkeypatch):
    whole = train("whole", *command)
    interrupt(monkeypatch, *command, "hydra.run.dir=parts")
    change_defaults()
    assert compose([*command, "hydra.run.dir=new"]).config["optim"]["weight_decay"] == 0.25
    assert "then, 0.25 now" in refuse(*command, "optim.weight_decay=0.25", "hydra.run.dir=parts")
    assert "have changed since: optim/adamw.yaml." in succeed(*command, "hydra.run.dir=parts").err
    assert_same_run(RunFolder("parts"), whole)


def test_a_changed_default_reaches_no_job_of_a_stored_sweep(command, change_defaults, monkeypatch):
    alone = train("alone", *command, "seed=1")
    interrupt(monkeypatch, "-m", *command, "seed=0,1", "hydra.sweep.dir=resumed")
    assert not RunFolder("resumed/1").exists()
    shutil.copytree("resumed", "typed")
    change_defaults()
    succeed("resume", "resumed")
    succeed("-m", *command, "seed=0,1", "hydra.sweep.dir=typed")
    assert_same_run(RunFolder("resumed/1"), alone)
    assert_same_run(RunFolder("typed/1"), alone)
    assert "left as it is" in succeed(*command, "seed=1", "hydra.run.dir=typed/1").err


def test_an_edit_of_the_users_own_conf_is_refused_and_not_ignored(command, tmp_path):
    (tmp_path / "conf/optim").mkdir(parents=True)
    mine = tmp_path / "conf/optim/mine.yaml"
    mine.write_text("defaults: [adamw, _self_]\nlr: 0.125\n")
    train("run", *command, "optim=mine", "trainer.max_epochs=0")
    mine.write_text("defaults: [adamw, _self_]\nlr: 0.5\n")
    assert "optim.lr: 0.125 then, 0.5 now" in refuse(
        *command, "optim=mine", "trainer.max_epochs=0", "hydra.run.dir=run"
    )
