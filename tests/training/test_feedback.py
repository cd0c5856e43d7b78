"""Feedback from training to the data: what functions are handed, the presets, plateaus, and exact resumes."""

import signal
from collections import defaultdict
from unittest import mock

import numpy as np
import own_feedback
import pyarrow as pa
import pytest
import pytorch_lightning as lightning
import torch
from chat_support import conversations, write_chats
from rank_support import as_ranks, assert_same_run, succeed_as_ranks
from scipy.stats import rankdata
from support import TINY, inspect, prepare, read_csv, refuse, run, slow_but, succeed, table, train, write_reviews
from torch.nn import functional

import runner
from runner.config.compose import compose
from runner.config.frozen import thaw
from runner.config.refresh import build_refresh
from runner.data.transforms.apply import TransformError
from runner.data.transforms.losses import hard_examples
from runner.runs import migrate
from runner.runs.folder import RunFolder
from runner.training.batches import Batches
from runner.training.loop.feedback import ItemLosses
from runner.training.loop.module import Module

QUICK = [*TINY[1:], "refresh.workers=0", "baseline.linear=false", "padding.batch_size=14", "trainer.max_epochs=3"]
HARD = "runner.data.transforms.losses.hard_examples"
FOLLOW = "refresh.source_weights=runner.data.streams.weights.follow_validation_loss"
# The best checkpoint is then the one with the worst loss, so a model that learns is on a plateau from the start.
NO_GAIN = ["monitor.metric=val/loss", "monitor.mode=max", "optim.lr=0.02"]


@pytest.fixture
def handed():
    own_feedback.HANDED.clear()
    return own_feedback.HANDED


@pytest.fixture(scope="module")
def mix(reviews, tmp_path_factory):
    other = write_reviews(tmp_path_factory.mktemp("other") / "other.csv", rows=50, seed=1)
    sources = [f"+data.sources.a.path={reviews}", f"+data.sources.b.path={other}", "+data.sources.b.weight=3"]
    return ["data=mix", "data.text=review", "data.target=mood", "tokenizer=word", "data.epoch_rows=80", *sources]


@pytest.fixture(scope="module")
def text(reviews, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "lines.txt"
    path.write_text("\n".join(row["review"] for row in read_csv(reviews)[:50]))
    return ["data=text", f"data.path={path}", "tokenizer=word", "model.layers=1", "samples.count=0"]


def each_epoch(*transforms):
    return ["refresh.every_n_epochs=1", f"refresh.transforms=[{','.join(transforms)}]"]


def logged(folder, key):
    return [point[key] for point in folder.metrics() if key in point]


class PlainLosses(lightning.Callback):
    """Works out every term of the loss from the model's output, one at a time, and files it by epoch and row id."""

    def __init__(self):
        self.terms = defaultdict(list)

    def on_fit_start(self, trainer, module):
        module.model.register_forward_hook(self.note)

    def note(self, model, inputs, logits):
        (batch,) = inputs
        if batch.position is None or not batch.weights.any():
            return
        window, target, logits = batch.position.step.window, batch.target, logits.detach()
        for item, name in enumerate(window.table["_id"].take(batch.rows.numpy()).to_pylist()):
            if isinstance(target, torch.Tensor):
                pairs = [(logits[item], target[item])]
            else:
                own = target.mask & (target.segments == item)
                pairs = zip(logits[own], target.values[own], strict=True)
            self.terms[window.epoch, name] += [float(functional.cross_entropy(*pair)) for pair in pairs]

    def latest(self, name, before):
        earlier = [self.terms[epoch, name] for epoch in range(before) if self.terms[epoch, name]]
        return pytest.approx(np.mean(earlier[-1]), rel=1e-4) if earlier else None


@pytest.mark.parametrize("kind", ["windows", "mixture", "packed"])
def test_a_row_is_handed_its_latest_loss_and_the_last_scores(reviews, mix, text, handed, tmp_path, kind):
    classes = ["data.target=stars", "loss.label_smoothing=0"]
    data = {
        "windows": [*table(reviews)[:3], "tokenizer=word", *classes, "data.window_rows=40", "data.row_weight=stars"],
        "mixture": [*(line for line in mix if line != "data.target=mood"), *classes],
        "packed": [*text, "padding=packed", "padding.max_length=12"],
    }[kind]
    transforms, plain = each_epoch("own_feedback.note_feedback", "own_feedback.note_losses"), PlainLosses()
    settings = [*data, *QUICK, *transforms, "trainer.accumulate_grad_batches=3", f"hydra.run.dir={tmp_path}"]
    runner.train(settings, callbacks=[plain])
    val_losses = [None, *logged(RunFolder(tmp_path), "val/loss")]
    for epoch, name, scores, loss in handed:
        assert loss == plain.latest(name, before=epoch)
        assert scores is None or scores.get("val/loss") == val_losses[epoch]
    in_last = [(name, loss) for epoch, name, _, loss in handed if epoch == 2]
    assert any(loss is None for _, loss in in_last)
    assert any(loss is not None and not plain.terms[1, name] for name, loss in in_last)  # kept from epoch 0


def test_feedback_stays_between_refreshes_and_batches_get_each_epochs(reviews, handed, tmp_path):
    settings = ["refresh.every_n_epochs=2", "refresh.transforms=[own_feedback.note_feedback]", "data.window_rows=50"]
    settings += ["refresh.batch_transforms=[own_feedback.note_batch]", *QUICK[:-1], "trainer.max_epochs=4"]
    val_losses = [None, *logged(train(tmp_path, *table(reviews), *settings), "val/loss")]
    assert {(epoch, scores.get("val/loss")) for epoch, name, scores, _ in handed if not name} == {
        (epoch, val_losses[epoch]) for epoch in range(4)
    }
    of_rows = {(epoch, name, scores.get("val/loss"), loss) for epoch, name, scores, loss in handed if name}
    assert len(of_rows) == 2 * 96 and {row[::2] for row in of_rows} == {(0, None), (2, val_losses[2])}


def test_hard_examples_draws_by_rank_and_keeps_the_number_of_items():
    losses = np.array([0.1, np.nan, 900.0, 0.0, 0.1, 0.5, 2.0, np.nan], dtype=np.float32)
    rows, known = pa.table({"row": np.arange(8)}), ~np.isnan(losses)
    draws = [hard_examples(rows, np.random.default_rng(seed), losses)["row"].to_numpy() for seed in range(2000)]
    copies = np.stack([np.bincount(draw, minlength=8) for draw in draws])
    hardness = (rankdata(losses[known]) - 0.5) ** 2
    np.testing.assert_allclose(copies.mean(0)[known], 0.5 + 0.5 * hardness / hardness.mean(), atol=0.04)
    assert (copies.sum(1) == 8).all() and (copies[:, ~known] == 1).all() and copies.max() == 2


def test_item_losses_are_read_only_when_the_run_logs(reviews, tmp_path):
    steps, on_host = [], ItemLosses.on_host
    settings = [*table(reviews), *QUICK, "refresh=hard_examples", f"hydra.run.dir={tmp_path}"]

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, *more):
            steps.append(spy.call_count)

    with mock.patch.object(ItemLosses, "on_host", autospec=True, side_effect=on_host) as spy:
        runner.train(settings, callbacks=[Watch()])
    assert len(set(steps)) == 3 < len(steps)
    assert logged(RunFolder(tmp_path), "refresh/items") == [96] * 3
    assert len(set(logged(RunFolder(tmp_path), "refresh/digest"))) == 3


def test_weights_follow_each_sources_validation_loss(mix, tmp_path):
    unlike = "+data.sources.a.rename_labels={happy:sad,sad:happy}"
    folder = train(
        tmp_path, *mix, unlike, *QUICK, "refresh=hard_sources", "refresh.source_weights.power=10", "optim.lr=0.05"
    )
    ratios = np.array([logged(folder, f"val/loss/{name}") for name in "ab"]) / logged(folder, "val/loss")
    a, b = np.array([[1], [3]]) * np.clip(ratios**10, 0.25, 4)
    shares = [0.25, *(a / (a + b))[:2]]
    assert logged(folder, "source/a/weight") == pytest.approx(shares) and abs(shares[2] - 0.25) > 0.02
    assert np.diff(logged(folder, "source/a/rows"), prepend=0) == pytest.approx(80 * np.array(shares), abs=1)


def test_weights_can_ask_for_the_epoch_and_for_row_losses(mix, handed, tmp_path):
    facts = inspect(*mix, "refresh.source_weights={_target_:own_feedback.fade_out,source:b,start:3}", "--epoch", 2)
    assert facts["source/b/weight"] == 0.5 and not facts["epoch/depends_on_training"]
    train(tmp_path, *mix, *QUICK[:-1], "trainer.max_epochs=2", "refresh.source_weights=own_feedback.by_row_losses")
    # Epoch 0 took 20 rows of a, and went through all of b.
    assert np.isfinite(handed[-1]["a"]).sum() == 20 and np.isfinite(handed[-1]["b"]).all()


def test_stages_start_on_plateaus_and_early_stopping_waits_for_them(reviews, tmp_path):
    stages = "refresh.stages=[{plateau:2,padding:{batch_size:48}},{plateau:1,padding:{batch_size:96}}]"
    settings = [*table(reviews), *QUICK[:-2], *NO_GAIN, stages, "padding=longest", "padding.batch_size=24"]
    folder = train(tmp_path, *settings, "trainer.max_epochs=9", "monitor.patience=2")
    assert (np.diff(logged(folder, "val/loss")) < 0).all()
    assert [point["progress/epoch_step"] for point in folder.metrics() if "val/loss" in point] == [4, 4, 4, 2, 1, 1]
    assert [(point["step"], point["refresh/stage"]) for point in folder.metrics() if "refresh/stage" in point] == [
        (13, 0),
        (15, 1),
    ]


def test_a_stage_with_an_epoch_overtakes_one_that_still_waits(reviews, tmp_path):
    stages = "refresh.stages=[{plateau:5,padding:{batch_size:96}},{epoch:2,every_n_epochs:1}]"
    outcome = succeed(*table(reviews), *QUICK, "padding=longest", stages, f"hydra.run.dir={tmp_path}")
    assert "refresh.stages.0 did not start" in outcome.err
    assert logged(RunFolder(tmp_path), "progress/epoch_step") == [7, 7, 1]


def test_a_refresh_of_the_validation_rows_is_logged_once(reviews, tmp_path):
    settings = ["refresh=augment", "refresh.every_n_epochs=2", "refresh.splits=[val]", "trainer.val_check_interval=0.5"]
    settings += ["tokenizer=word"]  # so that the tokens can be counted here
    outcome = succeed(*table(reviews), *QUICK, *settings, f"hydra.run.dir={tmp_path}")
    points = [point for point in RunFolder(tmp_path).metrics() if "refresh/val/digest" in point]
    assert [int(point["progress/epoch"]) for point in points] == [0, 2]
    assert len({point["refresh/val/digest"] for point in points}) == 2
    with prepare(*table(reviews), *QUICK, *settings) as prepared:
        texts = prepared.val(2).table["review"].to_pylist()
    assert (points[1]["refresh/val/items"], points[1]["refresh/val/tokens"]) == (12, len(" ".join(texts).split()))
    assert "Refresh of the validation rows at epoch 2: 12 items" in outcome.err


@pytest.mark.parametrize(("transform", "builds_ahead"), [("own_feedback.add_epoch", True), (HARD, False)])
def test_only_a_run_that_depends_on_training_stops_building_ahead(reviews, tmp_path, transform, builds_ahead):
    with mock.patch.object(Batches, "windows", autospec=True, side_effect=Batches.windows) as windows:
        folder = train(tmp_path, *table(reviews), *QUICK, *each_epoch(transform))
    assert windows.call_count == (1 if builds_ahead else 3)
    assert ("feedback" in torch.load(folder.last_checkpoint, weights_only=True)) != builds_ahead
    assert "feedback" not in torch.load(folder.best_checkpoint, weights_only=True)


def test_a_parameter_with_a_value_of_its_own_keeps_it(reviews):
    for value in ("epoch:7", "_args_:[7]"):
        settings = [*table(reviews), *QUICK, f"refresh.transforms=[{{_target_:own_feedback.add_settings,{value}}}]"]
        outcome = succeed("inspect", "--json", *settings, "--epoch", 1)
        assert " 7 mse" in outcome.out
    config = thaw(compose(each_epoch("own_feedback.add_epoch")).config)
    stored = [migrate.config(config | {"format": number}) for number in (1, 2)]
    assert [build_refresh(each, ()).asks_for("epoch") for each in stored] == [False, True]


def test_inspect_says_which_epochs_depend_on_training(reviews):
    def dependent(*settings):
        with prepare(*table(reviews), *QUICK[:-1], "trainer.max_epochs=4", *settings) as prepared:
            return [epoch for epoch in range(4) if not prepared.pipeline.refresh.is_known_in_advance(epoch)]

    assert dependent(*each_epoch("own_feedback.add_epoch")) == []
    assert dependent("refresh=hard_examples", "refresh.every_n_epochs=2") == [2, 3]
    assert dependent("refresh=hard_examples", "refresh.stages=[{epoch:3,transforms:[]}]") == [1, 2]
    assert dependent("refresh.stages=[{epoch:1,padding:fixed},{plateau:1,padding:longest}]") == [2, 3]
    shown = succeed("inspect", *table(reviews), *QUICK, "refresh=hard_examples", "--epoch", 1).out
    assert "This epoch depends on training (hard_examples asks for `loss`)" in shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("refresh=hard_examples refresh.every_n_epochs=0", "Set refresh.every_n_epochs=1"),
        ("refresh=hard_examples refresh.splits=[val]", "only training rows have"),
        ("refresh=hard_sources", "the data has one source"),
        ("refresh.batch_transforms=[own_feedback.batch_by_loss]", "but not for `loss`"),
        ("refresh.stages=[{plateau:1}] data.val_size=0", "no validation rows, and refresh.stages.0 starts on a"),
        ("refresh.stages=[{plateau:1,epoch:1}]", "or else a `plateau`"),
        ("refresh.stages=[{plateau:0}]", "refresh.stages.0.plateau"),
        ("refresh.stages=[{epoch:2},{plateau:1}]", "cannot start before epoch 3"),
        ("refresh.stages=[{plateau:1},{epoch:1}]", "does not start after the stage before it"),
    ],
)
def test_feedback_that_cannot_come_is_refused(reviews, settings, message):
    assert message in refuse("inspect", *table(reviews), *QUICK, *settings.split())


@pytest.mark.parametrize(("every", "warns"), [(2, False), (3, True)])
def test_a_run_that_ends_before_its_first_refresh_warns_that_no_feedback_comes(reviews, every, warns):
    outcome = succeed("inspect", *table(reviews), *QUICK, "refresh=hard_examples", f"refresh.every_n_epochs={every}")
    assert ("it is drawn only before training" in outcome.err) == warns


def test_faults_of_a_users_function_are_explained_before_training(reviews, mix):
    settings = [*table(reviews), *QUICK, *each_epoch("own_feedback.forget_the_start")]
    with pytest.raises(TransformError, match="`loss` is None"), prepare(*settings):
        pass
    for values, message in ("source:c", "gave a weight to 'c'"), ("source:a,start:-1", "Give numbers of at least 0"):
        assert message in refuse("inspect", *mix, f"refresh.source_weights={{_target_:own_feedback.fade_out,{values}}}")


def test_a_stream_that_is_not_held_in_memory_refuses_row_losses(streamed, tmp_path):
    (path := tmp_path / "lines.txt").write_text("".join(f"line number {number}\n" for number in range(20_000)))
    text = ["data=text", f"data.path={path}", "tokenizer=char"]
    assert "its rows keep no `loss`" in refuse("inspect", *text, *QUICK, "refresh=hard_examples")
    assert inspect(*text, *QUICK, "refresh=hard_examples", "data.limit=20")["feedback"]


def test_a_mixture_of_conversations_in_memory_keeps_row_losses(tmp_path):
    paths = [write_chats(tmp_path / f"{seed}.jsonl", conversations(30, seed)) for seed in range(2)]
    data = ["data=chat", f"data.path={paths[0]}", f"+data.sources.other.path={paths[1]}", "tokenizer=char"]
    with prepare(*data, *QUICK, "refresh=hard_examples") as prepared:
        window = prepared.pipeline.window(0, 0, None)
    # All rows are fitted on here, source by source, which is how their losses are numbered too.
    assert sorted(window.table["_id"].to_pylist()) == sorted(
        prepared.corpus.train["_id"].take(window.row_numbers).to_pylist()
    )
    assert len(set(zip(window.table["_id"].to_pylist(), window.row_numbers, strict=True))) == len({*window.row_numbers})


def test_a_datamodule_gives_the_epoch_and_refuses_the_rest(reviews):
    with pytest.raises(runner.UsageError, match=r"asks for `loss`, but runner\.datamodule"):
        runner.datamodule([*table(reviews), "refresh=hard_examples"])
    own_feedback.HANDED.clear()
    data = runner.datamodule([*table(reviews), "refresh.batch_transforms=[own_feedback.note_epoch]"])
    assert list(data.train_dataloader(epoch=2)) and set(own_feedback.HANDED) == {2}


@pytest.mark.parametrize("kind", slow_but(["loss", "scores", "weights", "plateau"], "loss"))
def test_a_run_that_ends_anywhere_resumes_to_the_undisturbed_one(reviews, mix, tmp_path, monkeypatch, kind):
    windows = [*table(reviews), "data.window_rows=50"]
    settings = {
        "loss": [*windows, "refresh=hard_examples", "refresh.every_n_epochs=2", "trainer.check_val_every_n_epoch=2"],
        "scores": [*windows, *each_epoch("own_feedback.drop_by_score"), "refresh.splits=[train,val]"],
        "weights": [*mix, "refresh=hard_sources", "refresh.source_weights.power=10"],
        "plateau": [*windows, *NO_GAIN, f"refresh.stages=[{{plateau:1,transforms:[{HARD}]}}]"],
    }[kind]
    settings += [*QUICK[:-1], "trainer.max_epochs=4", "trainer.accumulate_grad_batches=2", "checkpoint.every_n_steps=1"]
    settings += ["refresh.batch_transforms=[own_feedback.fail_in_step]"]
    whole, folder = train(tmp_path / "whole", *settings), RunFolder(tmp_path / "stopped")
    assert logged(whole, "refresh/stage") == [0] * (kind == "plateau")
    validation_step = Module.validation_step

    def fail_in_validation(module, *arguments):
        if module.state.epoch == 1:
            raise ValueError("the run ends here")
        validation_step(module, *arguments)

    for place in ("1 3", "validation", "3 2"):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="the run ends here"):
            patch.setenv("FAIL_AT", place)
            if place == "validation":
                patch.setattr(Module, "validation_step", fail_in_validation)
            runner.train([*settings, f"hydra.run.dir={folder.path}"])
        assert torch.load(folder.last_checkpoint, weights_only=True)["feedback"]
    assert run("resume", folder.path).code == 0
    assert_same_run(folder, whole)


@pytest.mark.parametrize("ranks", slow_but([1, 2], 2))
def test_all_kinds_of_feedback_resume_exactly_after_a_kill(mix, tmp_path, ranks):
    settings = [*mix, *QUICK[:-1], *NO_GAIN, *each_epoch(HARD, "own_feedback.drop_by_score"), FOLLOW]
    settings += ["trainer.max_epochs=4", "refresh.stages=[{plateau:1,padding:{batch_size:9}}]"]
    settings += ["checkpoint.every_n_steps=1", "refresh.batch_transforms=[own_batch_code.disturb_ranks]"]
    whole, killed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "killed")
    succeed_as_ranks(ranks, *settings, f"hydra.run.dir={whole.path}")
    outcomes = as_ranks(ranks, *settings, f"hydra.run.dir={killed.path}", env={"DISTURB": f"0 {signal.SIGKILL} 2 3"})
    assert outcomes[0].code == -signal.SIGKILL, outcomes[0].err
    assert logged(killed, "refresh/stage") == [0]
    assert "Resuming at epoch 2." in succeed_as_ranks(ranks, "resume", killed.path)[0].err
    assert_same_run(killed, whole)
    if ranks == 2:  # each rank must have heard of the other's losses
        one = train(tmp_path / "one", *settings, "trainer.accumulate_grad_batches=2")
        first, second = (torch.load(each.last_checkpoint)["feedback"]["at_epoch"]["losses"] for each in (whole, one))
        torch.testing.assert_close(first, second, equal_nan=True, atol=1e-4, rtol=0)
