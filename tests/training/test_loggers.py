import io
import re
import signal
import subprocess
import sys

import own_loggers
import pytest
import pytorch_lightning as lightning
import torch
import wandb
import yaml
from support import TINY, read_csv, refuse, repeatable, run, succeed, table, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from runner.config.compose import compose
from runner.config.experiment import build_experiment
from runner.runs.folder import RunFolder
from runner.training.loggers.console import ConsoleLog
from runner.training.loop.module import Module

REPORTER = "+callbacks.reporter._target_=own_loggers.Reporter"


def brief(reviews, *more):
    tiny = [setting for setting in TINY if setting != "logger=none"]
    return [*table(reviews), *tiny, "trainer.max_epochs=2", "padding.batch_size=16", *more]


def csv_points(file):
    return [{key: float(cell) for key, cell in row.items() if cell} for row in read_csv(file)]


def curve(points, key):
    return [point[key] for point in points if key in point]


def test_several_loggers_get_the_config_the_curves_the_scores_and_what_a_callback_logs(reviews, tmp_path):
    folder = train(tmp_path, *brief(reviews, "logger=[csv,tensorboard]", REPORTER, "trainer.log_every_n_steps=4"))
    rows, results = csv_points(tmp_path / "csv/metrics.csv"), folder.results()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert curve(folder.metrics(), "own/step") == [4, 8, 12] and curve(folder.metrics(), "own/epoch") == [0, 1]
    for key in ("train/loss", "val/auc", "own/step", "own/epoch"):
        assert curve(rows, key) == curve(folder.metrics(), key) != []
        assert [event.value for event in events.Scalars(key)] == pytest.approx(curve(rows, key))
    assert (rows[-1]["test/auc"], rows[-1]["best/val/loss"]) == (results["test/auc"], results["val/loss"])
    assert [event.value for event in events.Scalars("test/loss")] == pytest.approx([results["test/loss"]])
    for name in ("csv", "tensorboard"):
        logged = yaml.safe_load((tmp_path / name / "hparams.yaml").read_text())
        assert logged == folder.config() | {"variant": results["variant"]}
    assert "The first logger is a CSVLogger." in (tmp_path / "console.log").read_text()


def test_a_logger_of_the_users_own_is_named_by_its_target(reviews, tmp_path):
    folder = train(tmp_path, *brief(reviews, "logger._target_=own_loggers.Keeper"))
    logger = own_loggers.Keeper.latest
    assert logger.config["padding"]["batch_size"] == 16 and logger.status == "success"
    assert curve(logger.points, "val/loss") == curve(folder.metrics(), "val/loss")
    assert logger.points[-1]["test/auc"] == folder.results()["test/auc"]


def test_a_logger_may_be_given_as_a_mapping(reviews, tmp_path):
    train(tmp_path, *brief(reviews, "logger={_target_:pytorch_lightning.loggers.CSVLogger,name:mine}"))
    assert list(tmp_path.glob("mine/*/metrics.csv"))


@pytest.mark.parametrize("logger", ["logger=csv", "logger=[wandb,csv]", "logger._target_=own_loggers.Keeper"])
def test_text_is_allowed_by_the_same_key_for_any_loggers(logger):
    for allowed in (False, True):
        config = compose([logger, *["logger.upload_text=true"] * allowed]).config
        assert {one.upload_text for one in build_experiment(config).logger.members} == {allowed}


def test_a_loggers_missing_package_is_a_short_error(reviews, tmp_path):
    settings = brief(reviews, "logger._target_=pytorch_lightning.loggers.MLFlowLogger", f"hydra.run.dir={tmp_path}")
    assert re.search("logger needs a package that is not installed.*mlflow", refuse(*settings))


def test_a_callback_finds_the_wandb_run_as_the_loggers_experiment_and_adds_to_its_config(reviews, tmp_path):
    found = {}

    class Adding(lightning.Callback):
        def on_test_end(self, trainer, module):
            trainer.logger.log_hyperparams({"own": 3})
            found.update(run=trainer.logger.experiment, own=trainer.logger.experiment.config["own"])

    runner.train([*brief(reviews, "logger=[wandb,csv]"), f"hydra.run.dir={tmp_path}"], callbacks=[Adding()])
    assert isinstance(found["run"], wandb.Run) and found["own"] == 3


def test_a_resumed_run_neither_loses_nor_doubles_its_csv_rows(reviews, tmp_path, monkeypatch):
    stopping = "refresh.batch_transforms=[{_target_:own_batch_code.send_signal}]"
    settings = brief(reviews, "logger=csv", REPORTER, "trainer.log_every_n_steps=1", stopping)
    train(tmp_path / "whole", *settings)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", f"{signal.SIGTERM.value} 1 3")
        assert run(*settings, f"hydra.run.dir={tmp_path / 'parts'}").code == 128 + signal.SIGTERM
    # As after a kill, the CSV is ahead of the checkpoint that the run goes on from.
    RunFolder(tmp_path / "parts").last_checkpoint.unlink()
    succeed("resume", tmp_path / "parts")
    whole, parts = (repeatable(csv_points(tmp_path / name / "csv/metrics.csv")) for name in ("whole", "parts"))
    assert parts == whole and curve(whole, "own/step") == list(range(1, 13))
    console = (tmp_path / "parts/console.log").read_text()
    assert console.index("Saving, and then stopping.") < console.index("Resuming at epoch")


@pytest.mark.parametrize("clipping", ["trainer.gradient_clip_val=0.001", "trainer.gradient_clip_val=null"])
def test_the_curves_hold_the_norm_before_clipping_the_tokens_and_no_loss_of_a_refresh(
    reviews, tmp_path, monkeypatch, clipping
):
    norms, tokens = [], []
    monkeypatch.setattr(
        Module,
        "on_after_backward",
        lambda self: norms.append(float(torch.cat([weight.grad.flatten() for weight in self.parameters()]).norm())),
    )
    monkeypatch.setattr(
        Module,
        "on_train_batch_end",
        lambda self, outputs, batch, index: tokens.append(int(batch.fields["review"].mask.sum())),
    )
    points = train(tmp_path, *brief(reviews, "logger=none", "refresh=augment", "refresh.workers=0", clipping)).metrics()
    assert [point["step"] for point in points if "refresh/items" in point] == [1, 7]
    assert [point["step"] for point in points if "train/loss" in point] == [6, 12]
    assert curve(points, "train/grad_norm") == pytest.approx([norms[5], norms[11]], rel=1e-5)
    assert curve(points, "train/tokens") == [sum(tokens[:6]), sum(tokens)]


def test_a_variant_is_the_same_in_any_sweep_and_differs_with_any_setting(reviews, tmp_path):
    settings = brief(reviews, "logger=none", "trainer.max_epochs=0")
    settings.remove("trainer.max_epochs=2")
    streams = sys.stdout, sys.stderr
    succeed("-m", *settings, "optim.weight_decay=1e-2,0.51234567891234", f"hydra.sweep.dir={tmp_path / 'first'}")
    added = train(tmp_path / "added", *reversed(settings), "seed=7", "data.split_seed=3", "name=more")
    same, other = (RunFolder(tmp_path / "first" / job).results()["variant"] for job in "01")
    assert added.results()["variant"] == same != other
    assert set(other.split()[:-1]) - set(same.split()) == {"optim.weight_decay=0.512"}
    assert RunFolder(tmp_path / "first/1").results()["name"] == "optim.weight_decay=0.512"
    assert (sys.stdout, sys.stderr) == streams


def test_the_console_log_holds_whole_lines_without_secrets_or_redrawn_bars(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-some-length")
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    lines, text = [], "\r\x1b[2K10%\r\x1b[2K100%\nkey a-secret-of-some-length\nunfinished"
    with ConsoleLog().capturing() as console:
        print("before the folder")
        console.write_to(tmp_path / "console.log", lines.append)
        for character in text:
            sys.stderr.write(character)
        kept = sys.stderr
    kept.write("\nafterwards\n")
    assert lines == ["before the folder", "100%", "key ***", "unfinished"]
    assert (tmp_path / "console.log").read_text().splitlines() == lines
    assert sys.stderr is terminal and terminal.getvalue() == text + "\nafterwards\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("logger=csv logger.project=a", "logger.project is not a key"),
        ("logger=[wandb,csv] logger.project=a", "logger.wandb.project"),
        ("logger._target_=own_loggers.Reporter", "must name a Lightning logger"),
        ("logger._target_=lightning.pytorch.loggers.CSVLogger", "to `pytorch_lightning`"),
        ("logger._target_=pytorch_lightning.loggers.CSVLogger logger.nmae=a", "logger.name"),
    ],
)
def test_a_mistake_in_a_logger_is_refused_before_there_is_a_folder(reviews, tmp_path, settings, message):
    assert message in refuse(*brief(reviews, *settings.split()), f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_the_shipped_loggers_are_checked_without_importing_lightning():
    code = (
        "import sys; from runner.config.experiment import build_experiment;"
        "from runner.config.compose import compose;"
        "assert len(build_experiment(compose(['logger=[wandb,csv,tensorboard]']).config).logger.members) == 3;"
        "assert not {'torch', 'pytorch_lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
