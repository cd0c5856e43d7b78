import itertools
import json
import os
import random
import signal
import time

import pytest
from forks import Forked, forked
from rank_support import assert_same_run, wait_until
from support import PATHS, TINY, refuse, repeatable, run, succeed, table, train

from runner.config.multirun import plan_sweep
from runner.launch import sampling
from runner.runs.folder import RunFolder, flatten

pytest.importorskip("optuna")

HOW = "refresh.batch_transforms.0.how"
LR = "optim.lr=tag(log,interval(1e-5,0.1))"


def brief(reviews):
    """12 steps, so the cuts come after steps 2 and 4, and neither is at an epoch's end."""
    return [
        *table(reviews), *TINY, "model.dropout=0.3", "padding.batch_size=16", "trainer.max_epochs=2",
        "baseline.linear=false", "refresh.batch_transforms=[{_target_:own_batch_code.misbehave}]",
    ]  # fmt: skip


def searching(reviews, folder, *more):
    search = ["search=halving", "search.trials=5", "search.confirm_seeds=2", LR, "model.pooling=max,last"]
    return ["-m", *brief(reviews), *search, *more, f"hydra.sweep.dir={folder}"]


def record(folder):
    return json.loads((folder / "search.json").read_text())


def ending(folder):
    runs = {file.parent.name: RunFolder(file.parent) for file in folder.glob("*/results.json")}
    results = {name: (repeatable(each.results()), repeatable(each.metrics())) for name, each in runs.items()}
    return record(folder), (folder / "best.yaml").read_text(), results


@pytest.fixture(scope="module")
def searched(reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    return folder, succeed(*searching(reviews, folder))


def test_the_best_third_goes_on_at_each_cut_by_score_and_then_by_loss(searched):
    folder, _ = searched
    trials = record(folder)["trials"]
    assert sorted((trial["steps"], trial["status"]) for trial in trials) == [
        *[(2, "pruned")] * 3, (4, "pruned"), (12, "finished"),
    ]  # fmt: skip
    for rung in (0, 1):
        there = [trial for trial in trials if len(trial["scores"]) > rung]
        there.sort(key=lambda trial: (-trial["scores"][rung], trial["losses"][rung]))
        goes_on = [len(trial["scores"]) > rung + 1 for trial in there]
        assert goes_on == sorted(goes_on, reverse=True)
    for trial in trials:
        results = RunFolder(folder / trial["folder"]).results()
        assert (results["status"], results["progress/steps"]) == (trial["status"], trial["steps"])
        assert results["val/auc"] == trial["scores"][-1] and ("test/auc" in results) == (trial["status"] == "finished")


def test_a_promoted_trial_is_the_run_of_best_yaml_in_one_go(searched, tmp_path):
    folder, _ = searched
    found = record(folder)
    again = train(tmp_path / "again", "--config-path", folder, "--config-name", "best")
    assert_same_run(RunFolder(folder / found["best_trial"]), again)
    assert found["best"] == {key: flatten(again.config())[key] for key in ("optim.lr", "model.pooling")}


def test_the_verdict_is_compares_on_the_new_seeds_alone(searched):
    folder, outcome = searched
    confirmed, best = record(folder)["confirmed"], record(folder)["best_trial"]
    scores = {name: RunFolder(folder / name).results()["val/auc"] for name in confirmed["runs"]}
    gains = [scores[f"confirm_{best}_seed{seed}"] - scores[f"confirm_start_seed{seed}"] for seed in (1, 2)]
    assert len(scores) == 4 and confirmed["difference"] == pytest.approx(sum(gains) / 2)
    assert confirmed["verdict"] in outcome.out and str(folder / "best.yaml") in outcome.out

    baseline = [f"--baseline={condition}" for condition in confirmed["baseline"]]
    compared = json.loads(succeed("compare", folder, "--json", *baseline).out)
    (difference,) = compared["differences"]
    assert (difference["pairs"], difference["verdict"]) == (2, confirmed["verdict"])
    assert [variant["n"] for variant in compared["variants"]] == [2, 2]
    assert sorted(each["status"] for each in compared["left_out"]) == ["finalist", *["pruned"] * 4]


def test_an_ended_search_is_left_as_it_is_and_takes_no_other_settings(reviews, searched):
    folder, _ = searched
    before = ending(folder), (folder / "sweep.json").read_text()
    assert "other ranges" in refuse(*searching(reviews, folder, "search.cuts=1"))
    assert "model.dropout: 0.3 then" in refuse("resume", folder, "model.dropout=0.1")
    assert (folder / "sweep.json").read_text() == before[1]
    assert "Job" not in succeed("resume", folder).err and ending(folder) == before[0]


def kill_and_resume(reviews, folder, delays):
    """Kill all of the search's processes at once, each time this long after it has started a job."""

    def jobs_started():
        return {file: file.stat().st_mtime_ns for file in folder.glob("*/config.yaml")}

    kills = 0
    for delay in delays:
        before = jobs_started()
        process = Forked(*(["resume", folder] if before else searching(reviews, folder)))
        assert wait_until(lambda: jobs_started() != before or process.poll() is not None)  # noqa: B023
        time.sleep(delay)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        kills += process.outcome().code == -signal.SIGKILL
    assert kills
    succeed("resume", folder)


def test_a_search_killed_at_a_random_moment_ends_as_if_it_had_never_stopped(reviews, searched, tmp_path):
    delay = random.uniform(0, 1.5)
    kill_and_resume(reviews, tmp_path, [delay])
    assert ending(tmp_path) == ending(searched[0]), delay


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_so_does_one_that_is_killed_again_and_again(reviews, searched, tmp_path, seed):
    rng = random.Random(seed)
    kill_and_resume(reviews, tmp_path, [rng.uniform(0, 1) for _ in range(15)])
    assert ending(tmp_path) == ending(searched[0])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["cluster=local"], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]])
def test_a_launcher_gives_the_same_search(reviews, searched, tmp_path, monkeypatch, launcher):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", PATHS)
    succeed(*searching(reviews, tmp_path, *launcher))
    assert record(tmp_path) == record(searched[0])


@pytest.mark.slow
def test_when_the_leader_keeps_dying_the_next_best_takes_its_place(reviews, tmp_path):
    search = ["search=halving", "search.cuts=1", "search.confirm_seeds=0", f"{HOW}=no,kill"]
    search += [f"hydra.sweep.dir={tmp_path}"]
    outcome = forked("-m", *brief(reviews), *search, env={"MISBEHAVE": str(tmp_path)})
    found = record(tmp_path)
    statuses = {trial["values"][HOW]: trial["status"] for trial in found["trials"]}
    assert found["trials"][0]["values"][HOW] == "kill", "the first of two equal trials leads"
    assert (outcome.code, statuses) == (1, {"kill": "failed", "no": "finished"}), outcome.err
    assert "killed by SIGKILL" in outcome.err and "only 2 different trials" in outcome.err
    assert (found["best"], found["confirmed"]) == ({HOW: "no"}, None)


@pytest.mark.slow
def test_the_clock_limits_the_trials_and_a_resume_can_add_more(reviews, tmp_path):
    succeed(*searching(reviews, tmp_path, "search.trials=1000", "search.max_minutes=1e-6", "search.confirm_seeds=0"))
    first = record(tmp_path)["trials"]
    assert sorted(trial["status"] for trial in first) == ["finished", "pruned", "pruned"]
    succeed("resume", tmp_path, "search.max_minutes=null", "search.trials=5", "search.confirm_seeds=1")
    found = record(tmp_path)
    assert found["trials"][:3] == first and [trial["round"] for trial in found["trials"]] == [0, 0, 0, 1, 1]
    assert len(found["confirmed"]["runs"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["callbacks=ema", "trainer.max_steps=9"], ["refresh=hard_examples"], ["trainer.devices=2"]]
)
def test_the_pauses_leave_no_trace_with_callbacks_feedback_or_ranks(reviews, tmp_path, monkeypatch, more):
    monkeypatch.setenv("PYTHONPATH", PATHS)
    succeed(*searching(reviews, tmp_path / "search", "search.trials=1", "search.confirm_seeds=0", *more))
    again = train(tmp_path / "again", "--config-path", tmp_path / "search", "--config-name", "best")
    assert_same_run(RunFolder(tmp_path / "search" / "0"), again)


@pytest.mark.slow
def test_trials_with_other_validation_rows_are_not_ranked(reviews, tmp_path):
    outcome = run("-m", *brief(reviews), "search=halving", "data.val_size=0.1,0.2", f"hydra.sweep.dir={tmp_path}")
    assert outcome.code == 2 and "data/val_digest" in outcome.err and not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (["search=halving", LR], "Add -m"),
        (["search=halving"], "Add -m"),
        (["-m", "search.trials=3", "optim.lr=0.1,0.2"], "search=halving"),
        (["-m", LR], "search=halving"),
        (["-m", "search=halving"], "needs a range or a choice"),
        (["-m", "search=halving", LR, "search.trails=3"], "'search.trials'"),
        (["-m", "search=halving", LR, "search.trials=3,4"], "one value"),
        (["-m", "search=halving", LR, "search.reduction=1"], "search.reduction"),
        (["-m", "search=halving", LR, "seed=0,1"], "luckiest"),
        (["-m", "search=halving", "name=a,b"], "cannot change a score"),
        (["-m", "search=halving", "optim.lr=tag(log,interval(0,1))"], "above 0"),
        (["-m", "search=halving", "model.dropout=interval(0.1,1.5)"], "model.dropout=1.5"),
        (["-m", "search=halving", LR, "data.val_size=0"], "no validation rows"),
    ],
)
def test_a_mistake_is_told_before_the_first_trial(reviews, tmp_path, monkeypatch, mistake, told):
    monkeypatch.chdir(tmp_path)
    assert told in refuse(*brief(reviews), *mistake)
    assert not list(tmp_path.iterdir())


def space_of(*overrides):
    return plan_sweep(["search=halving", *overrides]).search.space


def test_draws_take_the_values_that_a_grid_would_and_none_twice():
    swept = ["model.hidden=range(8,32,8)", "model.dropout=range(0,0.3,0.1)", "data.text=[a,b],c"]
    space = space_of(*swept)
    drawn = sampling.draw(space, [], 12, seed=0)
    drawn += sampling.draw(space, [(values, place) for place, values in enumerate(drawn)], 27, seed=0)
    grid = set(itertools.product((8, 16, 24), (0, 0.1, 0.2), ("['a', 'b']", "c")))
    assert len(drawn) == 18 and {(*list(values.values())[:2], str(values["data.text"])) for values in drawn} == grid


def test_the_key_that_decides_is_found_and_later_draws_lie_near_its_best_value():
    space = space_of(LR, "model.hidden=int(interval(8,64))", "model.pooling=max,last")
    drawn = sampling.draw(space, [], 27, seed=0)
    rates = sorted(values["optim.lr"] for values in drawn)
    assert 1e-4 < rates[13] < 1e-2 and all(rate == float(f"{rate:.3g}") for rate in rates)
    assert all(type(values["model.hidden"]) is int for values in drawn)
    ranked = [(values, rates.index(values["optim.lr"])) for values in drawn]
    shares = sampling.importance(space, ranked)
    assert shares["optim.lr"] > 0.8 and sum(shares.values()) == pytest.approx(1)
    assert sorted(values["optim.lr"] for values in sampling.draw(space, ranked, 9, seed=0))[4] < 1e-4
    assert sampling.importance(space, [(values, 0) for values in drawn]) == {}


def test_an_edge_is_judged_on_the_scale_of_its_range():
    rate, width, pooling = space_of(LR, "model.hidden=64,16,32", "model.pooling=max,last,mean").values()
    assert [rate.edge(value) for value in (2e-5, 1e-3, 0.05)] == ["low", None, "high"]
    assert [width.edge(value) for value in (16, 32, 64)] == ["low", None, "high"] and pooling.edge("max") is None


def test_a_searchs_folder_predicts_as_its_best_trial(searched, reviews):
    folder, _ = searched
    assert (
        succeed("predict", folder, reviews).out
        == succeed("predict", folder / record(folder)["best_trial"], reviews).out
    )


def test_a_fork_is_not_cut_before_it_has_trained(searched, tmp_path):
    parent = searched[0] / record(searched[0])["best_trial"]
    told = refuse(
        "fork", parent, "-m", "search=halving", "trainer.max_epochs=4", LR, f"hydra.sweep.dir={tmp_path / 'a'}"
    )
    assert "search.cuts=0" in told


def test_a_trial_goes_on_from_its_cut_though_no_checkpoint_is_kept(reviews, tmp_path):
    settings = ["search=halving", "search.trials=2", "search.cuts=1", "search.confirm_seeds=0", LR, "checkpoint.keep=0"]
    assert "Resuming at" in succeed("-m", *brief(reviews), *settings, f"hydra.sweep.dir={tmp_path}").err
    assert not list(tmp_path.glob("*/checkpoints/*.ckpt"))
