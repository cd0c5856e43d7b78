"""A transform that asks for `model` gets the weights of its refresh, and a kill changes nothing."""

import pandas as pd
import pytest
from contract_cases import Case
from pytorch_lightning import Callback
from rank_support import succeed_as_ranks
from support import inspect, refuse, repeatable, slow_but, succeed

import runner
from runner.runs.folder import RunFolder
from runner.tasks.predictor import Predictor

TABLE, MIX = Case("classes", "lstm"), Case("mix", "lstm")
RELABEL = ["refresh.transforms=[own_model_refresh.relabel]", "refresh.every_n_epochs=1"]


class Watch(Callback):
    """Keeps each window's items, and what the model answers for their first text as each epoch starts."""

    def __init__(self):
        self.tables, self.answers = {}, []

    def on_train_batch_start(self, trainer, module, batch, index):
        window = batch.position.step.window
        assert all(layer.training for layer in module.model.modules())
        self.tables.setdefault(window.epoch, {})[window.index] = window.table.to_pandas()
        if window.epoch == len(self.answers):
            rows = module.prepared.corpus.train
            answers = Predictor(module.model, module.task, module.prepared.eval_padding).predict(rows)
            self.answers.append(pd.DataFrame(answers, rows["text"].to_pylist()))
            module.model.train()


def test_every_window_is_made_with_the_weights_of_its_refresh(tmp_path):
    settings = [
        "refresh.every_n_epochs=2",
        "trainer.max_epochs=3",
        "data.window_rows=16",
        f"hydra.run.dir={tmp_path}/a",
    ]
    runner.train([*TABLE.overrides(tmp_path), *RELABEL, *settings], callbacks=[watch := Watch()])
    assert not watch.answers[0].equals(watch.answers[2])
    for epoch, refreshed in enumerate([0, 0, 2]):
        assert len(watch.tables[epoch]) == 2
        for table in watch.tables[epoch].values():
            seen = float(table["text"].iloc[-1].split()[1])
            assert seen == pytest.approx(watch.answers[refreshed].loc[table["text"][0]].iloc[0], abs=1e-6)
            assert table["_id"].iloc[-1] == "added"


WAYS = {
    "windows": (TABLE, 1, "data.window_rows=16 callbacks=ema refresh.every_n_epochs=2 trainer.max_epochs=3"),
    "losses": (TABLE, 1, "refresh.transforms=[own_model_refresh.relabel,runner.data.transforms.losses.hard_examples]"),
    "ranks": (TABLE, 2, "data.window_rows=16"),
    "stream on ranks": (MIX, 2, "padding.batch_size=5"),
    "shards": (TABLE, 2, "trainer.strategy=fsdp"),
}


@pytest.mark.parametrize("way", slow_but(list(WAYS), "windows", "losses"))
def test_a_kill_changes_nothing(tmp_path, way):
    case, ranks, more = WAYS[way]
    copy = f"callbacks.copy={{_target_: own_copies.CopyOnce, source: '{tmp_path}/run', copy: '{tmp_path}/killed'}}"
    command = [*case.overrides(tmp_path), *RELABEL, *more.split(), copy, "checkpoint.every_n_steps=1"]
    for name in ("run", "killed"):
        arguments = [*command, f"trainer.devices={ranks}", f"hydra.run.dir={tmp_path / name}"]
        outcome = succeed(*arguments) if ranks == 1 else succeed_as_ranks(ranks, *arguments)[0]
    run, resumed = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "killed")
    assert "Resuming at epoch 1" in outcome.err and repeatable(resumed.metrics()) == repeatable(run.metrics())
    assert resumed.results()["weights/digest"] == run.results()["weights/digest"]
    digests = [point["refresh/digest"] for point in run.metrics() if "refresh/digest" in point]
    assert len(set(digests)) == 2


def test_a_task_that_gives_vectors_can_embed(tmp_path):
    own = ["data.target=null", "data.task=own_model_refresh.Vectors", "refresh.transforms=[own_model_refresh.embedded]"]
    succeed(*TABLE.overrides(tmp_path), *own, f"hydra.run.dir={tmp_path}/run")
    run = RunFolder(tmp_path / "run")
    (items,) = [point["refresh/items"] for point in run.metrics() if "refresh/items" in point]
    assert 0 < items < run.results()["data/train_rows"]


def test_inspect_goes_without_the_model_and_a_default_makes_it_a_setting(tmp_path):
    assert inspect(*TABLE.overrides(tmp_path), *RELABEL)["epoch/depends_on_training"]
    own = "refresh.transforms=[own_model_refresh.with_a_setting]"
    assert "keeps its default model=None" in succeed("inspect", *TABLE.overrides(tmp_path), own).err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("refresh.transforms=[own_model_refresh.by_row]", "only a transform of a whole window"),
        ("refresh.batch_transforms=[own_model_refresh.relabel]", "only a transform of a whole window"),
        ("refresh.splits=[train,val]", "the rows that it is scored on"),
        ("trainer.overfit_batches=1", "overfit_batches cannot apply"),
        ("refresh.stages=[{epoch:1,transforms:[own_model_refresh.embedded]}]", "gives no vectors"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, overrides, message):
    said = refuse(*TABLE.overrides(tmp_path), *RELABEL, overrides, f"hydra.run.dir={tmp_path}/run")
    assert message in said and "Epoch 1" not in said
