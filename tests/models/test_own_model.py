import own_models
import pytest
from support import prepare, read_csv, refuse, run, succeed, table, train

from runner.data.epoch import Position, Slot, steps_from


def own(reviews, name, *more):
    return [*table(reviews), "logger=none", "trainer=cpu", f"model._target_=own_models.{name}", *more]


def test_a_module_gets_its_sizes_learns_and_predicts_only_when_trusted(reviews, tmp_path):
    # A mean of embeddings learns these few rows by heart, unless the word tokenizer hides each row's own mark.
    settings = ["tokenizer=word", "model.width=16", "optim.lr=0.1", "trainer.max_epochs=40"]
    folder = train(tmp_path / "run", *own(reviews, "Bag", *settings))
    assert folder.results()["val/auc"] > 0.9
    assert "--trust-code" in refuse("predict", folder.path, reviews)
    succeed("predict", folder.path, reviews, "--trust-code", "--out", tmp_path / "out.csv")
    predicted = {row["id"]: float(row["sad"]) for row in read_csv(tmp_path / "out.csv")}
    for row in read_csv(folder.predictions_file):
        assert predicted[row["id"]] == pytest.approx(float(row["sad"]), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "more", "parts"),
    [
        ("Terse", [], ["Terse.forward(t) wants t", "input_ids [3,", "attention_mask", "model.inputs.t=input_ids"]),
        ("Misspelt", [], ["wants attention_msk", "Did you mean 'attention_mask'"]),
        ("Terse", ["model.inputs.t=input_id"], ["Did you mean 'input_ids'"]),
        ("Terse", ["model.inputs.x=input_ids"], ["no parameter 'x'"]),
        ("Unpooled", [], ["shape [3, ", "needs logits of shape [3, 1]"]),
        ("Bag", ["model.widht=3"], ["model.width"]),
        ("Bagg", [], ["Did you mean 'Bag'"]),
        ("Peeking", ["data.task=language_model", "data.target=null"], ["would see its targets"]),
    ],
)
def test_a_model_that_does_not_fit_the_batch_is_refused_before_training(reviews, tmp_path, name, more, parts):
    message = refuse(*own(reviews, name, *more), f"hydra.run.dir={tmp_path / 'run'}")
    assert [part for part in parts if part not in message] == [], message
    assert not (tmp_path / "run").exists()


def test_what_the_model_does_not_take_gets_one_warning(reviews, tmp_path):
    settings = own(reviews, "Terse", "model.inputs.t=input_ids", "data.numeric=weight", "trainer.max_epochs=2")
    (warning,) = [
        line for line in succeed(*settings, f"hydra.run.dir={tmp_path}").err.splitlines() if "Warning" in line
    ]
    assert "numeric" in warning and "sees the padding" in warning


def test_an_error_in_the_users_code_keeps_its_traceback(reviews, tmp_path):
    with pytest.raises(KeyError, match="a slip of the user's"):
        run(*own(reviews, "Broken"), f"hydra.run.dir={tmp_path}")


def test_the_batches_are_the_same_whatever_the_model(reviews, tmp_path):
    own_models.Recording.seen.clear()
    train(tmp_path, *own(reviews, "Recording", "trainer.max_epochs=1"))
    with prepare(*table(reviews), "model=transformer", "trainer.max_epochs=1") as prepared:
        steps = steps_from(Position(), prepared.pipeline.windows(Position()))
        batches = [prepared.pipeline.pad(Slot(step, 0)).fields["review"].values.tolist() for step in steps]
    assert own_models.Recording.seen[-len(batches) :] == batches != []  # after the trial of the largest


def test_batch_normalisation_trains_under_accumulation(reviews, tmp_path):
    settings = own(reviews, "Normed", "padding.batch_size=32", "trainer.accumulate_grad_batches=2")
    assert train(tmp_path, *settings, "trainer.max_epochs=1").results()["progress/steps"] == 2


def test_a_tasks_metric_may_be_a_numpy_number(reviews, tmp_path):
    settings = own(reviews, "Bag", "data.target=price", "data.task=own_models.MeanError", "trainer.max_epochs=1")
    assert train(tmp_path, *settings).results()["test/rmse"] > 0


def test_an_edit_to_the_model_is_noticed(reviews, tmp_path, monkeypatch):
    (module := tmp_path / "edited_model.py").write_text("from own_models import Bag\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = [*own(reviews, "Bag", "trainer.max_epochs=1"), "model._target_=edited_model.Bag"]
    first = train(tmp_path / "first", *settings).path
    assert "edited" not in succeed("predict", first, reviews, "--trust-code").err
    module.write_text("from own_models import Bag  # and more\n")
    second = train(tmp_path / "second", *settings, "seed=1").path
    assert "edited_model has been edited" in succeed("predict", first, reviews, "--trust-code").err
    assert "edited_model has been edited" in succeed(*settings, f"hydra.run.dir={first}").err
    assert "edited_model was edited" in " ".join(succeed("compare", first, second).out.split())
