import copy
import inspect
import math
from dataclasses import fields

import numpy as np
import pytest
import pytorch_lightning
import safetensors.torch
import torch
from sklearn import metrics
from support import TINY, prepare, read_csv, refuse, repeatable, succeed, table, train

from runner.data.epoch import Position, Slot, steps_from
from runner.training.settings import TrainerSettings


def predicted_and_true(folder, reviews):
    by_id = {row["id"]: row for row in read_csv(reviews)}
    predictions = read_csv(folder.predictions_file)
    assert [row["id"] for row in predictions] == [each for each in by_id if each in {row["id"] for row in predictions}]
    return predictions, [by_id[row["id"]] for row in predictions]


def numbers(rows, names):
    return np.array([[float(row[name]) for name in names] for row in rows])


def brief(reviews, target):
    return [*table(reviews, target), *TINY, "trainer.max_epochs=2", "data.test_size=0.4", "padding.batch_size=8"]


def test_binary_metrics_are_scikit_learns(reviews, tmp_path):
    results = (folder := train(tmp_path, *brief(reviews, "mood"))).results()
    predictions, rows = predicted_and_true(folder, reviews)
    sad, chance = [row["mood"] == "sad" for row in rows], numbers(predictions, ["sad"])[:, 0]
    assert results["task"] == "binary"
    assert results["test/auc"] == pytest.approx(metrics.roc_auc_score(sad, chance), abs=1e-6)
    assert results["test/f1"] == pytest.approx(metrics.f1_score(sad, chance > 0.5))
    assert results["test/accuracy"] == pytest.approx(metrics.accuracy_score(sad, chance > 0.5))
    assert results["test/loss"] == pytest.approx(metrics.log_loss(sad, chance), abs=1e-6)


def test_multiclass_metrics_are_scikit_learns_and_ignore_class_weights(reviews, tmp_path):
    results = (folder := train(tmp_path, *brief(reviews, "stars"), "data.class_weights={1:5}")).results()
    predictions, rows = predicted_and_true(folder, reviews)
    stars, chances = [row["stars"] for row in rows], numbers(predictions, "1245")
    chosen = ["1245"[each] for each in chances.argmax(1)]
    assert chosen.count("1") > len(chosen) / 2
    assert results["test/auc"] == pytest.approx(metrics.roc_auc_score(stars, chances, multi_class="ovr"), abs=1e-6)
    assert results["test/f1"] == pytest.approx(metrics.f1_score(stars, chosen, average="macro"))
    assert results["test/loss"] == pytest.approx(metrics.log_loss(stars, chances), abs=1e-6)


def test_a_label_of_one_class_is_undefined_and_left_out_of_the_mean(reviews, tmp_path):
    lines = reviews.read_text().splitlines()
    (tmp_path / "t.csv").write_text("\n".join([lines[0] + ",never", *(line + ",0" for line in lines[1:])]))
    results = (folder := train(tmp_path / "run", *brief(tmp_path / "t.csv", "[liked,long,never]"))).results()
    predictions, rows = predicted_and_true(folder, reviews)
    each = metrics.roc_auc_score(
        numbers(rows, ["liked", "long"]), numbers(predictions, ["liked", "long"]), average=None
    )
    assert [results["test/auc/liked"], results["test/auc/long"]] == pytest.approx(each, abs=1e-6)
    assert results["test/auc/never"] is None and results["test/auc"] == pytest.approx(each.mean(), abs=1e-6)


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_regression_metrics_are_in_the_files_units(reviews, tmp_path, scale):
    results = (folder := train(tmp_path, *brief(reviews, "price"), f"data.target_scale={scale}")).results()
    predictions, rows = predicted_and_true(folder, reviews)
    pair = numbers(rows, ["price"]), numbers(predictions, ["prediction"])
    assert 15 < pair[1].mean() < 35
    assert results["test/rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair))
    assert results["test/rmsle"] == pytest.approx(metrics.root_mean_squared_log_error(*pair))


def test_the_seed_decides_the_weights_and_never_the_split(reviews, tmp_path):
    first, again, other = (train(tmp_path / str(n), *brief(reviews, "mood"), f"seed={n // 2}") for n in range(3))
    assert repeatable(first.results()) == repeatable(again.results())
    assert first.results()["weights/digest"] != other.results()["weights/digest"]
    assert [row["id"] for row in read_csv(first.predictions_file)] == [
        row["id"] for row in read_csv(other.predictions_file)
    ]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_training_is_a_plain_torch_loop_over_the_same_batches(reviews, tmp_path, accumulate):
    settings = [
        *brief(reviews, "stars"), "model.dropout=0", "optim.lr=0.02", "optim.warmup=0.25", "optim.decay=cosine",
        "tokenizer=word",  # for a model with one head; test_ngram_heads.py has the plain version of several
        "trainer.gradient_clip_val=0.1", f"trainer.accumulate_grad_batches={accumulate}", "padding.batch_size=7",
    ]  # fmt: skip
    start = train(tmp_path / "start", *settings, "trainer.max_epochs=0")
    trained = torch.load(train(tmp_path / "run", *settings).last_checkpoint, weights_only=True)["state_dict"]
    with prepare(*settings) as prepared:
        model = prepared.experiment.make_model(prepared.sizes(prepared.experiment.make_task(prepared.encoding)))
        model.load_state_dict(safetensors.torch.load_file(start.model_dir / "model.safetensors"))
        before = copy.deepcopy(model.state_dict())
        optimizer, rows_done = torch.optim.AdamW(model.parameters(), weight_decay=0.01), 0
        for step in steps_from(Position(), prepared.pipeline.windows(Position())):
            batches = [
                prepared.pipeline.pad(Slot(step, n)).tensors() for n in range(accumulate) if step.batches[n].weight
            ]
            target = torch.cat([batch.target for batch in batches])
            done = (rows_done + len(target) / 2) / (2 * len(prepared.corpus.train))
            rows_done += len(target)
            factor = done / 0.25 if done < 0.25 else (1 + math.cos(math.pi * (done - 0.25) / 0.75)) / 2
            optimizer.param_groups[0]["lr"] = 0.02 * factor
            optimizer.zero_grad()
            logits = torch.cat([model(batch) for batch in batches])
            torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-4, rtol=0)
    assert max((trained[name] - before[name]).abs().max() for name in before) > 0.02


def test_the_best_checkpoint_is_tested_and_not_the_last(reviews, tmp_path):
    settings = [*brief(reviews, "mood"), "optim.decay=none", "optim.warmup=0", "monitor={metric:val/loss,mode:max}"]
    longer, first = (train(tmp_path / str(n), *settings, f"trainer.max_epochs={n}") for n in (3, 1))
    assert longer.results()["best/epoch"] == 1
    assert "the worst val/loss" in succeed(*settings, "trainer.max_epochs=0", f"hydra.run.dir={tmp_path / '0'}").err
    assert longer.predictions_file.read_bytes() == first.predictions_file.read_bytes()
    assert longer.results()["val/loss"] == max(point["val/loss"] for point in longer.metrics() if "val/loss" in point)
    assert longer.results()["weights/digest"] != first.results()["weights/digest"]


def test_the_run_folder_has_what_the_manual_lists_and_the_terminal_no_noise(reviews, tmp_path):
    outcome = succeed(*brief(reviews, "mood"), f"hydra.run.dir={tmp_path}")
    assert outcome.out.splitlines()[-1].strip() == str(tmp_path) and len(outcome.out.splitlines()) < 15
    assert [line.split()[0] for line in outcome.err.splitlines() if not line.startswith("Training")] == [
        "Files",
        "Rows:",
        "The",  # positive class
        "Epoch",
        "Epoch",
    ]
    folder = train(tmp_path, *brief(reviews, "mood"))
    assert folder.config()["choice"]["padding"] == "bucketed"
    for checkpoint in (folder.last_checkpoint, folder.best_checkpoint):
        assert torch.load(checkpoint, weights_only=True)["state_dict"]
    wanted = """format status seed val/loss val/auc test/loss test/auc progress/epoch data/origin data/digest
        data/train_rows data/val_rows data/test_rows data/dropped_rows padding/share padding/truncated_share
        speed/real_tokens_per_s time/prepare_s time/train_s memory/peak_mb weights/digest version/torch command"""
    assert all(folder.results()[key] is not None for key in wanted.split())
    assert all({"step", "progress/epoch"} <= point.keys() for point in folder.metrics())


def test_limits_on_steps_and_validation_within_an_epoch(reviews, tmp_path):
    folder = train(tmp_path, *brief(reviews, "mood"), "trainer.max_steps=7", "trainer.val_check_interval=3")
    assert [point["step"] for point in folder.metrics() if "val/loss" in point] == [3, 6, 7]


def test_data_without_held_out_rows_still_trains(reviews, tmp_path):
    results = train(tmp_path, *brief(reviews, "mood"), "data.test_size=0", "data.val_size=0").results()
    assert (results["data/train_rows"], results["progress/epoch"]) == (120, 2) and "test/loss" not in results


def test_trainer_keys_are_lightnings_own():
    known = inspect.signature(pytorch_lightning.Trainer.__init__).parameters
    ours = {"compile", "max_tokens", "auto_steps", "shortcuts"}
    assert {each.name for each in fields(TrainerSettings) if each.init} - set(known) <= ours


def test_an_unknown_monitor_is_refused_before_training(reviews, tmp_path):
    assert "val/auc" in refuse(*brief(reviews, "mood"), "monitor.metric=val/acu", f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()
