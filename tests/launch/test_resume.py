import json
import shutil
import signal

import pytest
import torch
from contract_cases import every_case
from forks import Forked, forked
from rank_support import assert_same_run, session_ends
from support import TINY, refuse, run, succeed, table, train, write_reviews

from runner.runs.folder import RunFolder


def demanding(reviews):
    """Dropout, accumulation, workers, several windows, a refresh every second epoch, and a stage at epoch 3."""
    return [
        *table(reviews), *TINY, "model.dropout=0.3", "padding.batch_size=7", "data.window_rows=50",
        "trainer.max_epochs=4", "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=3",
        "checkpoint.every_n_steps=2", "refresh.every_n_epochs=2", "refresh.workers=2",
        "refresh.transforms=[own_code.fan_out,runner.data.transforms.text.token_dropout]",
        "refresh.batch_transforms=[own_batch_code.send_signal,runner.data.transforms.batches.mask_tokens]",
        "refresh.stages=[{epoch:3,padding:{option:fixed,max_length:20},transforms:[]}]",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def undisturbed(reviews, tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), *demanding(reviews))


@pytest.mark.parametrize(
    ("number", "place"),
    [
        pytest.param(signal.SIGKILL, "0 6", id="SIGKILL in mid-epoch"),
        pytest.param(signal.SIGTERM, "1 last", id="SIGTERM on the last batch", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "1 5", id="SIGKILL between refreshes", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "3 1", id="SIGTERM at a change of stage", marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_to_the_undisturbed_one(reviews, undisturbed, tmp_path, number, place):
    process = Forked(*demanding(reviews), f"hydra.run.dir={tmp_path}", env={"STOP_AT": f"{number} {place}"})
    outcome = process.outcome()
    folder = RunFolder(tmp_path)
    expected = (143, "interrupted") if number == signal.SIGTERM else (-9, "running")
    assert (outcome.code, folder.results()["status"]) == expected, outcome.err
    assert session_ends(process)
    run_id, saved = folder.results()["run_id"], torch.load(folder.last_checkpoint, weights_only=True)
    assert 0 < saved["global_step"] < undisturbed.results()["progress/steps"]

    assert f"after step {saved['global_step']}" in succeed("resume", tmp_path).err
    assert_same_run(folder, undisturbed)
    assert folder.results()["run_id"] == run_id


@pytest.mark.slow
@every_case
def test_every_task_and_model_family_survives_a_real_kill(case, tmp_path):
    settings = [*case.overrides(tmp_path), "checkpoint.every_n_steps=1", "padding.batch_size=8"]
    settings.append("refresh.batch_transforms=[own_batch_code.send_signal]")
    killed = forked(*settings, f"hydra.run.dir={tmp_path / 'killed'}", env={"STOP_AT": f"{signal.SIGKILL} 1 last"})
    assert killed.code == -signal.SIGKILL, killed.err
    assert "Resuming at epoch 1" in succeed("resume", tmp_path / "killed").err
    assert_same_run(RunFolder(tmp_path / "killed"), train(tmp_path / "whole", *settings))


@pytest.fixture(scope="module")
def stopped_by_ctrl_c(reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    outcome = forked(*demanding(reviews), f"hydra.run.dir={folder}", env={"STOP_AT": "2 2 3", "STOP_GROUP": "1"})
    assert outcome.code == 130 and "Traceback" not in outcome.err and "runner resume" in outcome.err, outcome.err
    return folder


@pytest.fixture
def stopped(stopped_by_ctrl_c, tmp_path):
    return RunFolder(shutil.copytree(stopped_by_ctrl_c, tmp_path / "moved"))


def test_the_same_command_goes_on_with_any_number_of_workers_and_an_empty_cache(
    reviews, stopped, undisturbed, tmp_path
):
    train(stopped.path, *demanding(reviews), "refresh.workers=0", f"cache_dir={tmp_path / 'cache'}")
    assert_same_run(stopped, undisturbed)


def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(stopped, undisturbed):
    stopped.last_checkpoint.write_bytes(stopped.last_checkpoint.read_bytes()[:2000])
    assert "last.ckpt is damaged" in succeed("resume", stopped.path, "refresh.workers=0").err
    assert_same_run(stopped, undisturbed)


def test_changed_settings_are_refused_with_what_differs(reviews, stopped):
    before = stopped.results_file.read_bytes()
    assert "optim.lr: 0.008 then, 0.5 now" in refuse(
        *demanding(reviews), "optim.lr=0.5", f"hydra.run.dir={stopped.path}"
    )
    assert "seed: 0 then, 1 now" in refuse("resume", stopped.path, "seed=1")
    assert stopped.results_file.read_bytes() == before
    stopped.config_file.write_text(stopped.config_file.read_text().replace("lr: 0.008", "lr: 0.5"))
    assert "optim.lr: 0.008 then, 0.5 now" in refuse("resume", stopped.path)


def test_data_may_move_but_not_change(reviews, stopped, undisturbed, tmp_path):
    assert "data has changed" in refuse(
        "resume", stopped.path, f"data.path={write_reviews(tmp_path / 'other.csv', seed=1)}"
    )
    succeed("resume", stopped.path, f"data.path={shutil.copy(reviews, tmp_path / 'moved.csv')}", "refresh.workers=0")
    assert_same_run(stopped, undisturbed)


def test_two_processes_cannot_hold_one_folder(stopped):
    with stopped.held():
        outcome = forked("resume", stopped.path)
    assert outcome.code == 2 and "Another process" in outcome.err


def test_a_finished_run_is_left_alone(reviews, undisturbed):
    def files():
        return {path: path.stat().st_mtime_ns for path in undisturbed.path.rglob("*")}

    before = files()
    assert "left as it is" in succeed("resume", undisturbed.path).err
    assert "left as it is" in succeed(*demanding(reviews), f"hydra.run.dir={undisturbed.path}").err
    assert files() == before


def test_the_best_score_and_the_early_stopping_count_carry_over(reviews, tmp_path, monkeypatch):
    # The loss falls, so by this monitor the first validation is the best and the fourth ends the run.
    command = [
        *table(reviews), *TINY, "trainer.max_epochs=9", "monitor={metric:val/loss,mode:max,patience:3}",
        "refresh.batch_transforms=[own_batch_code.send_signal]",
    ]  # fmt: skip
    whole = train(tmp_path / "whole", *command)
    assert (whole.results()["best/epoch"], whole.results()["progress/epoch"]) == (1, 4)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "15 2 2")
        assert run(*command, f"hydra.run.dir={tmp_path / 'parts'}").code == 143
    succeed("resume", tmp_path / "parts")
    assert_same_run(RunFolder(tmp_path / "parts"), whole)


def test_time_alone_brings_checkpoints(reviews, tmp_path):
    command = [*table(reviews), *TINY, "padding.batch_size=8", "refresh.batch_transforms=[own_batch_code.send_signal]"]
    forked(*command, "checkpoint.every_n_minutes=0", f"hydra.run.dir={tmp_path}", env={"STOP_AT": "9 0 5"})
    assert torch.load(RunFolder(tmp_path).last_checkpoint, weights_only=True)["global_step"] == 4
    assert json.loads(RunFolder(tmp_path).results_file.read_text())["status"] == "running"
