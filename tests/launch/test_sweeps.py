import json

import pytest
import torch
import yaml
from forks import forked
from hydra.core.plugins import Plugins
from hydra_plugins.own_sweeper import Steps
from rank_support import assert_same_run, session_ends, wait_until
from support import TINY, refuse, repeatable, run, start, succeed, table, train

from runner.data.parsers.table import Table
from runner.data.tokenizers.backoff import Backoff
from runner.launch.parallel import deal_gpus
from runner.runs.folder import RunFolder
from runner.training.memory import host_peak_mb, reset_peaks

HOW = "refresh.batch_transforms.0.how"
Plugins.instance().register(Steps)  # Hydra may have looked for plugins before the helpers were on the path


def brief(reviews):
    return [
        *table(reviews), *TINY, "model.dropout=0.3", "padding.batch_size=16", "trainer.max_epochs=2",
        "refresh.batch_transforms=[{_target_:own_batch_code.misbehave}]",
    ]  # fmt: skip


def jobs(sweep):
    return [RunFolder(path.parent) for path in sorted(sweep.glob("*/results.json"))]


def statuses(sweep):
    return [job.results()["status"] for job in jobs(sweep)]


def test_each_job_is_the_run_it_would_be_alone_and_the_data_is_read_once(reviews, tmp_path, monkeypatch):
    calls = []

    def count_calls(owner, name):
        original = getattr(owner, name)

        def counted(self, *arguments, **more):
            calls.append((name, len(arguments[0]) if arguments else None))
            return original(self, *arguments, **more)

        monkeypatch.setattr(owner, name, counted)

    count_calls(Table, "open")
    count_calls(Backoff, "encode")
    settings = [*brief(reviews), f"cache_dir={tmp_path / 'cache'}"]
    outcome = succeed(
        "-m", *settings, "model=transformer,gru", "model.hidden=16", "seed=0,1", f"hydra.sweep.dir={tmp_path / 'sweep'}"
    )
    assert calls.count(("open", None)) == calls.count(("encode", 96)) == 1
    assert "Job 4 of 4: model=gru seed=1" in outcome.err and "95% interval" in outcome.out
    alone = forked(*settings, "model=gru", "model.hidden=16", "seed=1", f"hydra.run.dir={tmp_path / 'alone'}")
    assert alone.code == 0, alone.err
    assert_same_run(jobs(tmp_path / "sweep")[3], RunFolder(tmp_path / "alone"))
    assert len({job.results()["weights/digest"] for job in jobs(tmp_path / "sweep")}) == 4


@pytest.mark.slow
def test_a_stream_that_jobs_share_keeps_no_position(reviews, tmp_path):
    settings = [
        "data=text",
        f"data.path={reviews}",
        "data.text=review",
        "tokenizer=word",
        "data.epoch_rows=70",
        "model.hidden=8",
    ]
    settings += [
        "model.layers=1",
        "logger=none",
        "trainer=cpu",
        "refresh=augment",
        "refresh.workers=0",
        "samples.count=0",
    ]
    succeed("-m", *settings, "seed=0,1", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert_same_run(jobs(tmp_path / "sweep")[1], train(tmp_path / "alone", *settings, "seed=1"))


def test_peak_memory_is_the_jobs_own():
    reset_peaks()
    before = host_peak_mb()
    assert len(b"x" * 2**28) and host_peak_mb() > before + 200
    reset_peaks()
    assert host_peak_mb() < before + 50


def test_a_sweep_with_a_crash_killed_and_resumed_ends_like_an_undisturbed_one(reviews, tmp_path):
    command = ["-m", *brief(reviews), f"{HOW}=no,crash,kill,exit,wait"]
    whole = run(*command, f"hydra.sweep.dir={tmp_path / 'whole'}")
    assert whole.code == 1 and statuses(tmp_path / "whole") == ["finished", "failed", "finished", "failed", "finished"]
    assert f"Failed: {tmp_path / 'whole' / '1'}: ValueError: a bug" in whole.err and "Traceback" in whole.err

    sweep = tmp_path / "parts"
    (tmp_path / "go").touch()
    killed = forked(*command, f"hydra.sweep.dir={sweep}", env={"MISBEHAVE": str(tmp_path)})
    assert killed.code == 1 and statuses(sweep) == ["finished", "failed", "failed", "failed", "finished"], killed.err
    assert "killed by SIGKILL" in jobs(sweep)[2].results()["error"]
    assert [killed.err.count(f"Job {number} of 5") for number in range(1, 6)] == [1] * 5
    first = jobs(sweep)[0].results_file.stat().st_mtime_ns
    threads = torch.get_num_threads()
    crashed = jobs(sweep)[1]  # as if it had begun on more cores: that must not stay on for the next jobs
    crashed.write_results(crashed.results() | {"threads": threads + 1})

    resumed = run("resume", sweep)
    assert resumed.code == 1 and "Resuming at epoch 1" in resumed.err
    assert statuses(sweep) == statuses(tmp_path / "whole") and jobs(sweep)[0].results_file.stat().st_mtime_ns == first
    for number in (0, 2, 4):
        assert_same_run(jobs(sweep)[number], jobs(tmp_path / "whole")[number])
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (["padding.side=right,lft"], "This is job 1"),
        (["data.text=review,reveiw"], "'review'"),
        (["trainer.devices=1,auto"], "This is job 1"),
        (["hydra/sweeper=steps", "optim.lrr=interval(0.1,1)"], "'optim.lr'"),
        (["hydra/sweeper=steps", "model.dropout=interval(0.1,1.5)"], "model.dropout=1.5"),
        (["hydra/sweeper=steps", "optim.lr=interval(0.1,1)", "hydra.sweeper.direction=minimize"], "to maximize"),
    ],
)
def test_a_mistake_in_any_job_is_told_before_the_first_starts(reviews, tmp_path, mistake, told):
    assert told in refuse("-m", *brief(reviews), *mistake, f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert not (tmp_path / "sweep").exists()


def test_keys_of_the_other_mode_are_refused(reviews, tmp_path):
    assert "hydra.sweep.dir" in refuse("-m", *brief(reviews), f"hydra.run.dir={tmp_path}")
    assert "Add -m" in refuse(*brief(reviews), f"hydra.sweep.dir={tmp_path}")
    assert "Add -m" in refuse(*brief(reviews), "hydra/launcher=joblib")


@pytest.mark.slow
def test_joblib_runs_jobs_at_once_and_a_signal_saves_them_all(reviews, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    sweep, meeting = tmp_path / "sweep", tmp_path / "meeting"
    meeting.mkdir()
    settings = [*brief(reviews), f"{HOW}=wait"]
    command = [
        "-m",
        *settings,
        "seed=0,1,2",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        f"hydra.sweep.dir={sweep}",
    ]
    process = start(*command, env={"MISBEHAVE": str(meeting), "OMP_NUM_THREADS": "2"})
    try:
        assert wait_until(lambda: len(list(meeting.iterdir())) == 2 or process.poll() is not None)
        process.terminate()
        wait_until(lambda: False, 3)  # the workers look for a stop five times a second
        (meeting / "go").touch()
        error = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    assert (process.returncode, statuses(sweep)) == (143, ["interrupted", "interrupted"]), error
    assert "Traceback" not in error and session_ends(process)
    assert [(job.results()["threads"], job.results()["progress/steps"]) for job in jobs(sweep)] == [(1, 9), (1, 9)]

    succeed("resume", sweep, "hydra.launcher.n_jobs=1")
    assert statuses(sweep) == ["finished"] * 3
    assert_same_run(jobs(sweep)[1], train(tmp_path / "alone", *settings, "seed=1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    ["hydra/launcher=joblib hydra.launcher.n_jobs=2", "hydra/launcher=joblib hydra.launcher.n_jobs=1", "cluster=local"],
)
def test_a_killed_job_ends_neither_its_sweep_nor_the_jobs_beside_it(reviews, tmp_path, launcher):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    sweep = tmp_path / "sweep"
    command = ["-m", *brief(reviews), f"{HOW}=kill,no", *launcher.split(), f"hydra.sweep.dir={sweep}"]
    outcome = forked(*command, env={"MISBEHAVE": str(tmp_path)})
    assert (outcome.code, statuses(sweep)) == (1, ["failed", "finished"]), outcome.err
    assert "killed by SIGKILL" in jobs(sweep)[0].results()["error"]
    assert "broke off" not in outcome.err and "Resuming" not in outcome.err


def test_gpus_are_dealt_out_evenly():
    assert deal_gpus(["4", "5", "6", "7", "9"], 2) == [["4", "5"], ["6", "7"]]
    assert deal_gpus(["0", "1"], 3) == [["0"], ["1"], ["0"]]
    assert deal_gpus([], 2) == [[], []]


def test_a_sweeper_plugin_looks_for_the_best_score_past_a_failed_job_and_resumes(reviews, tmp_path):
    search = ["hydra/sweeper=steps", "optim.lr=interval(0.0001,0.1)", f"{HOW}=no,crash,wait"]
    outcome = run("-m", *brief(reviews), *search, f"hydra.sweep.dir={tmp_path}")
    assert outcome.code == 1 and "will maximize val/auc" in outcome.err and "broke off" not in outcome.err, outcome.err
    assert statuses(tmp_path) == ["finished", "failed", "finished"]
    scores = {
        job.config()["optim"]["lr"]: job.results()["val/auc"]
        for job in jobs(tmp_path)
        if job.results()["status"] == "finished"
    }
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert min(scores.values()) < max(scores.values()) == found["best_value"] == scores[found["best_lr"]]

    before = [repeatable(job.results()) for job in jobs(tmp_path)]
    assert run("resume", tmp_path).err.count("left as it is") == len(scores)
    assert [repeatable(job.results()) for job in jobs(tmp_path)] == before
    assert json.loads((tmp_path / "sweep.json").read_text())["jobs"] == []
