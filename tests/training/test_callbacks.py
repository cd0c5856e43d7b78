import inspect
import json
import logging
import warnings

import own_callbacks
import pytest
import pytorch_lightning as lightning
import safetensors.torch
import torch
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from rank_support import as_ranks, assert_same_run
from support import TINY, refuse, run, slow_but, succeed, table, train

from runner.config.compose import compose
from runner.errors import Interrupted, UsageError
from runner.launch.run import run as run_composed
from runner.launch.start import Launch
from runner.runs.folder import RunFolder

STOCK = "pytorch_lightning.callbacks"
DIARY = "+callbacks.diary._target_=own_callbacks.Diary"
SIGNAL = "refresh.batch_transforms=[own_batch_code.send_signal]"


@pytest.fixture
def base(reviews):
    return [*table(reviews), *TINY, "padding.batch_size=16", "trainer.max_epochs=3"]


def load(path):
    return torch.load(path, weights_only=True)


def diary(folder):
    return load(folder.last_checkpoint)["callbacks"]["Diary"]["calls"]


def points(folder, key):
    lines = map(json.loads, folder.metrics_file.read_text().splitlines())
    return [line for line in lines if key in line]


def test_the_hooks_come_as_under_a_stock_trainer(base, tmp_path):
    schedule = {"max_epochs": 4, "check_val_every_n_epoch": 2, "val_check_interval": 2, "accumulate_grad_batches": 2}
    folder = train(tmp_path, *base, DIARY, *(f"trainer.{key}={value}" for key, value in schedule.items()))
    calls = diary(folder)
    batches = [call for call in calls if call[0] == "batch"]
    assert all(call[1] == call[4] for call in batches)

    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            return self.weight**2

        def validation_step(self, batch, index):
            self.log("val/loss", 0.0, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class PlainDiary(own_callbacks.Diary):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            self.note("batch", trainer, index, trainer.current_epoch, trainer.is_last_batch)

    stock = PlainDiary()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(callbacks=[stock], accelerator="cpu", num_sanity_val_steps=0, **schedule, **quiet)
    trainer.fit(Plain(), range(len(batches) // 4), range(1))

    def without_scores(calls):
        return [call[:3] if call[0] in ("val", "end") else call for call in calls]

    assert without_scores(calls) == without_scores(stock.calls)
    assert [call[3] for call in calls if call[0] == "val"] == [each["val/loss"] for each in points(folder, "val/loss")]


def demanding(base):
    return [
        *base, "callbacks=ema", "callbacks.ema.decay=0.8", DIARY, "model.dropout=0.3", "padding.batch_size=8",
        "refresh.every_n_epochs=2", "refresh.workers=0", "checkpoint.every_n_steps=2",
        "refresh.transforms=[runner.data.transforms.text.token_dropout]", "optim.groups={head:{lr:0.001}}",
    ]  # fmt: skip


def assert_same_state(folder, whole):
    assert_same_run(folder, whole)
    assert diary(folder) == diary(whole)
    resumed, undisturbed = load(folder.last_checkpoint), load(whole.last_checkpoint)
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(resumed[key], undisturbed[key], atol=0, rtol=0)


@pytest.mark.parametrize("ranks", slow_but([1, 2], 1))
def test_a_killed_run_resumes_with_its_average_and_its_callbacks_state(base, tmp_path, ranks):
    command = [*demanding(base), "refresh.batch_transforms=[own_batch_code.disturb_ranks]"]
    whole, killed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "killed")

    def codes(folder, **env):
        return [each.code for each in as_ranks(ranks, *command, f"hydra.run.dir={folder.path}", env=env)]

    assert codes(whole) == [0] * ranks
    assert -9 in codes(killed, DISTURB="all 9 1 4")
    assert load(killed.last_checkpoint)["run"]["position"]["epoch_steps"] > 0
    assert codes(killed) == [0] * ranks
    assert_same_state(killed, whole)
    assert len(load(killed.last_checkpoint)["optimizer_states"][0]["param_groups"]) == 2


@pytest.mark.slow
def test_a_run_stopped_around_a_validation_calls_no_hook_twice(base, tmp_path, monkeypatch):
    command = [*demanding(base), SIGNAL, "+callbacks.signal._target_=own_callbacks.SignalInValidation"]
    command += ["trainer.val_check_interval=0.5", "trainer.accumulate_grad_batches=2"]
    whole, parts = train(tmp_path / "whole", *command), RunFolder(tmp_path / "parts")
    for place in ("0 last", None, "2 1", "2 last"):
        with monkeypatch.context() as patch:
            if place:
                patch.setenv("STOP_AT", f"15 {place}")
            patch.setattr(own_callbacks.SignalInValidation, "armed", not place)
            assert run(*command, f"hydra.run.dir={parts.path}").code == 143
    succeed("resume", parts.path)
    assert_same_state(parts, whole)

    # As after a kill in the test, when no step is left.
    parts.results_file.write_text(json.dumps(parts.results() | {"status": "running"}))
    succeed("resume", parts.path)
    assert_same_state(parts, whole)


def test_the_averaged_weights_are_scored_and_saved(base, tmp_path, monkeypatch):
    monkeypatch.setattr(own_callbacks.Weights, "steps", steps := [])
    command = [*base, "trainer.max_epochs=1"]
    folder = train(
        tmp_path / "ema", *command, "callbacks=ema", "callbacks.ema.decay=0.75",
        "+callbacks.weights._target_=own_callbacks.Weights",
    )  # fmt: skip
    average = steps[0]
    for weights in steps[1:]:
        average = {name: 0.75 * average[name] + 0.25 * value for name, value in weights.items()}
    torch.testing.assert_close(safetensors.torch.load_file(folder.model_dir / "model.safetensors"), average)

    class Averaged(lightning.Callback):
        def setup(self, trainer, module, stage):
            module.model.load_state_dict(average)

    overrides = [*command, "trainer.max_epochs=0", f"hydra.run.dir={tmp_path / 'scored'}"]
    scored = run_composed(compose(overrides), Launch("test", callbacks=(Averaged(),))).results
    for key in ("val/loss", "test/loss"):
        assert folder.results()[key] == pytest.approx(scored[key], abs=1e-6)


def test_stock_callbacks_and_one_that_logs(base, tmp_path):
    filters, level = list(warnings.filters), logging.getLogger("pytorch_lightning").level
    with pytest.warns() as told:
        folder = train(
            tmp_path, *base, "trainer.max_epochs=9", "trainer.log_every_n_steps=1",
            # The loss falls, so by this mode the first epoch is the best and the third is the last.
            f"+callbacks.stop={{_target_:{STOCK}.EarlyStopping,monitor:val/loss,mode:max,patience:2}}",
            f"+callbacks.keep={{_target_:{STOCK}.ModelCheckpoint,monitor:val/loss,save_last:true}}",
            f"+callbacks.rates={{_target_:{STOCK}.LearningRateMonitor,logging_interval:step}}",
            "+callbacks.logs._target_=own_callbacks.Logs",
        )  # fmt: skip
    assert folder.results()["progress/epoch"] == 3
    messages = {str(each.message) for each in told}
    assert len(messages) == 2 and any("own/whole" in message for message in messages), messages
    assert (warnings.filters, logging.getLogger("pytorch_lightning").level) == (filters, level)

    assert [each["own/epoch"] for each in points(folder, "own/epoch")] == [0, 1, 2]
    assert len(points(folder, "own/rows")) == 3
    rates = [each["train/lr"] for each in points(folder, "train/lr")]
    assert [each["lr-AdamW"] for each in points(folder, "lr-AdamW")] == pytest.approx(rates)

    kept = sorted((folder.path / "checkpoints" / "lightning").iterdir())
    assert [path.name for path in kept] == [f"epoch=2-step={folder.results()['progress/steps']}.ckpt", "last.ckpt"]
    ours = load(folder.last_checkpoint)
    torch.testing.assert_close(load(kept[0])["state_dict"], ours["state_dict"])
    assert ours["pytorch-lightning_version"] == lightning.__version__
    assert ours["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"] == 3
    assert [state["wait_count"] for key, state in ours["callbacks"].items() if "Early" in key] == [2]
    assert ours["callback_metrics"]["own/epoch"] == 2


def test_stock_callbacks_that_only_watch_change_no_weight(base, tmp_path):
    command = [*base, "trainer.max_epochs=1"]
    names = ("TQDMProgressBar", "ModelSummary", "DeviceStatsMonitor", "Timer")
    watched = train(tmp_path / "watched", *command, *(f"callbacks.{name}._target_={STOCK}.{name}" for name in names))
    assert watched.results()["weights/digest"] == train(tmp_path / "plain", *command).results()["weights/digest"]


def test_without_validation_rows_the_last_average_is_saved(base, tmp_path):
    folder = train(tmp_path, *base, "callbacks=ema", "data.val_size=0", "trainer.max_steps=9")
    saved, last = safetensors.torch.load_file(folder.model_dir / "model.safetensors"), load(folder.last_checkpoint)
    torch.testing.assert_close(saved, last["state_dict"])
    assert not any(torch.equal(saved[name], last["current_model_state"][name]) for name in saved)


def test_a_stream_that_runs_out_starts_no_empty_epoch_and_is_validated(reviews, tmp_path):
    folder = train(
        tmp_path, *TINY, "data=text", f"data.path={reviews}", "data.text=review", "tokenizer=word", "model=gru", DIARY,
        "data.on_end=stop", "data.epoch_rows=70", "trainer.max_epochs=9", "trainer.check_val_every_n_epoch=9",
    )  # fmt: skip
    calls, results = diary(folder), folder.results()
    assert [call[1] for call in calls if call[0] == "start"] == list(range(int(results["progress/epoch"])))
    assert results["progress/epoch"] < 9 and results["best/step"] == results["progress/steps"]


def test_a_callback_stops_the_run_at_the_end_of_a_whole_step(base, tmp_path):
    stop = "+callbacks.stop={_target_:own_callbacks.StopAt,batch:2}"
    results = train(tmp_path, *base, stop, "trainer.accumulate_grad_batches=2").results()
    assert results["progress/steps"] == results["best/step"] == 2


def test_callbacks_from_python_must_come_again_to_resume(base, tmp_path, monkeypatch):
    composed = compose([*base, SIGNAL, f"hydra.run.dir={tmp_path}"])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("STOP_AT", "15 1 2")
        run_composed(composed, Launch("test", callbacks=(own_callbacks.Diary(),)))
    with pytest.raises(UsageError, match=r"began with the callbacks \[Diary\]"):
        run_composed(composed, Launch("test"))
    run_composed(composed, Launch("test", callbacks=(again := own_callbacks.Diary(),)))
    assert [call[1] for call in again.calls if call[0] == "start"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("+callbacks.it._target_=own_callbacks.FromTheOtherPackage", "import pytorch_lightning as L"),
        ("+callbacks.it._target_=pathlib.Path", "must be an instance of pytorch_lightning's Callback"),
        ("+callbacks.it._target_=own_callbacks.KeepsAnArray", "numpy.ndarray"),
        ("+callbacks.it={_target_:own_callbacks.StopAt,bach:1}", "callbacks.it.bach is not a key"),
        (f"+callbacks.it._target_={STOCK}.BatchSizeFinder", "padding.batch_size"),
        (f"+callbacks.it={{_target_:{STOCK}.ModelCheckpoint,dirpath:'RUN/checkpoints'}}", "another dirpath"),
        ("trainer.strategy=fsdp", "trainer.strategy=ddp"),
        ("trainer.strategy={_target_:pytorch_lightning.strategies.DDPStrategy}", "trainer.devices=2"),
    ],
)
def test_what_cannot_work_is_refused(base, tmp_path, override, told):
    assert told in refuse(*base, override.replace("RUN", str(tmp_path)), f"hydra.run.dir={tmp_path}")


def test_checkpoints_go_through_the_users_strategy(base, tmp_path):
    def command(name):
        strategy = f"trainer.strategy={{_target_:own_callbacks.{name},path:'{tmp_path / name}.json'}}"
        return [*base, "trainer.max_epochs=1", strategy, f"hydra.run.dir={tmp_path / name}"]

    succeed(*command("NotingOne"))
    assert json.loads((tmp_path / "NotingOne.json").read_text()) == [1, "last.ckpt"]
    assert [each.code for each in as_ranks(2, *command("NotingMany"))] == [0, 0]
    assert json.loads((tmp_path / "NotingMany.json").read_text()) == [2, "last.ckpt"]


def test_a_fast_dev_run_takes_few_steps_and_rows(base, tmp_path):
    results = train(tmp_path, *base, "trainer.fast_dev_run=true", "data.test_size=0.4").results()
    assert (results["progress/steps"], results["data/test_rows"], results["fast_dev_run"]) == (1, 32, True)


def test_overfitting_repeats_the_same_batches(base, tmp_path):
    notes = tmp_path / "notes"
    noting = f"refresh.batch_transforms=[{{_target_:own_batch_code.note_rows,path:'{notes}'}}]"
    train(tmp_path / "run", *base, "trainer.overfit_batches=2", noting)
    seen = [json.loads(line) for line in notes.read_text().splitlines()]
    assert [each["epoch"] for each in seen] == [0, 0, 1, 1, 2, 2]
    assert [each["ids"] for each in seen] == [seen[0]["ids"], seen[1]["ids"]] * 3 != [seen[0]["ids"]] * 6


def test_a_changed_byte_of_the_optimizers_state_counts_as_damage(base, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "15 1 2")
        assert run(*base, SIGNAL, f"hydra.run.dir={tmp_path}").code == 143
    checkpoint = load(path := RunFolder(tmp_path).last_checkpoint)
    checkpoint["optimizer_states"][0]["state"][0]["exp_avg"] += 1
    torch.save(checkpoint, path)
    assert "last.ckpt is damaged" in succeed("resume", tmp_path).err


def test_the_private_names_of_lightning_are_where_we_expect_them():
    """Overriding or setting a name that has moved would do nothing, without an error."""
    epoch_loop, fit_loop = inspect.getsource(_TrainingEpochLoop), inspect.getsource(_FitLoop)
    for use in (
        "_should_check_val_fx(", "_broadcast_sigterm_tensor(", "_batches_that_stepped", "advance(", "on_advance_end(",
        "reset(", "done",
    ):  # fmt: skip
        assert f"self.{use}" in epoch_loop
    for use in ("_restarting", "skip", "done", "setup_data(", "on_advance_end(", "restarted_mid_epoch"):
        assert f"self.{use}" in fit_loop
    assert "self._signal_connector.register_signal_handlers()" in inspect.getsource(lightning.Trainer)


def test_a_setting_of_a_callback_that_was_not_picked_gets_advice_that_works():
    advice = refuse("--cfg", "callbacks.ema.decay=0.5").split()[-1]
    assert "decay: 0.5" in succeed("--cfg", "callbacks.ema.decay=0.5", advice).out


def test_a_value_that_a_stock_callback_rejects_is_a_usage_error(reviews, tmp_path):
    given = [*table(reviews), *TINY, f"hydra.run.dir={tmp_path / 'run'}", "callbacks=ema", "callbacks.ema.decay=2"]
    assert "callbacks.ema: " in refuse(*given)
