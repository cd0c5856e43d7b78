"""runner.train, runner.datamodule and .predict, used as a notebook or a script would use them."""

import gc
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import datasets
import hydra
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import pytorch_lightning as lightning
import soundfile
import torch
import transformers
from forks import forked
from hydra.core.hydra_config import HydraConfig
from support import TINY, inspect, read_csv, refuse, table

import runner
from runner.training import process

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
COLUMNS = ["data=table", "data.text=review", "data.target=mood"]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


class Watcher(lightning.LightningModule):
    """Notes the rows that it is given, as tuples of their real tokens."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.lengths = torch.nn.Parameter(torch.ones(1)), {}, []

    def note(self, key, batch):
        self.seen.setdefault(key, []).append(rows_of([batch]))

    def training_step(self, batch):
        self.note(f"train {self.current_epoch}", batch)
        return self.weight.sum()

    def on_train_epoch_end(self):
        self.lengths.append(self.trainer.num_training_batches)

    def validation_step(self, batch):
        self.note(f"val {self.current_epoch}", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def predict_step(self, batch):
        return batch["labels"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def rows(self, key):
        return [row for batch in self.seen[key] for row in batch]


def rows_of(batches):
    pairs = (pair for batch in batches for pair in zip(batch["input_ids"], batch["attention_mask"], strict=True))
    return [ids[mask.bool()].tolist() for ids, mask in pairs]


@pytest.fixture
def texts(reviews, tmp_path):
    (tmp_path / "texts.txt").write_text("".join(f"{row['review']}\n" for row in read_csv(reviews)))
    return ["data=text", f"data.path={tmp_path / 'texts.txt'}", "tokenizer=word"]


@pytest.mark.parametrize(
    "extra",
    [
        ["refresh=augment", "refresh.every_n_epochs=2", "padding.batch_tokens=200"],
        ["refresh=augment", "data.window_rows=40", "padding=fixed", "padding.max_length=40"],
    ],
)
def test_a_stock_trainer_sees_the_items_that_inspect_shows(reviews, extra):
    overrides = [*table(reviews), "refresh.workers=0", *extra]
    data, module = runner.datamodule(overrides), Watcher()
    lightning.Trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, **QUIET).fit(module, data)
    tokenizer = data._batches.prepared.encoding.tokenizer
    for epoch in range(3):
        shown = inspect(*overrides, "--epoch", epoch, "--rows", 1000)
        encoded = [
            next(iter(tokenizer.encode(pa.chunked_array([[text]], pa.large_string()), tokenizer.frame())))[0].tolist()
            for text in shown["items"]
        ]
        assert module.rows(f"train {epoch}") == encoded == rows_of(data.train_dataloader(epoch=epoch))
        assert len(module.seen[f"train {epoch}"]) == shown["epoch/steps"]
        assert module.lengths[epoch] == (float("inf") if "data.window_rows=40" in extra else shown["epoch/steps"])
    assert sorted(module.rows("train 0")) != sorted(module.rows("train 2"))


def test_a_trainer_that_does_not_reload_keeps_the_refresh(reviews, capsys):
    refresh = ["refresh=augment", "refresh.splits=[train,val]", "refresh.workers=0"]
    data, module = runner.datamodule([*table(reviews), *refresh]), Watcher()
    lightning.Trainer(max_epochs=2, num_sanity_val_steps=0, **QUIET).fit(module, data)
    assert module.rows("train 1") == rows_of(data.train_dataloader(epoch=1)) != module.rows("train 0")
    assert module.rows("val 1") == rows_of(data.val_dataloader(epoch=1)) != module.rows("val 0")
    assert "reload_dataloaders_every_n_epochs=1" in capsys.readouterr().err
    with pytest.raises(runner.UsageError, match=r"refresh\.every_n_epochs=2"):
        lightning.Trainer(max_epochs=2, reload_dataloaders_every_n_epochs=2, **QUIET).fit(module, data)
    loader = data.train_dataloader()
    assert rows_of(loader) == rows_of(loader) and "repeats epoch 0" in capsys.readouterr().err


def test_predictions_line_up_with_the_test_rows(reviews):
    data, module = runner.datamodule([*table(reviews), "padding.batch_size=5"]), Watcher()
    trainer = lightning.Trainer(**QUIET)
    trainer.validate(module, data)
    trainer.test(module, data)
    assert sorted(module.rows("test")) == sorted(rows_of(data.predict_dataloader()))
    predicted = [data.labels[number] for number in torch.cat(trainer.predict(module, data))]
    assert predicted == data.test_rows["mood"].to_pylist()


def test_batch_transforms_reach_a_bare_loop(reviews):
    masking = "refresh.batch_transforms=[{_target_:runner.data.transforms.batches.mask_tokens,p:1.0}]"
    rows = rows_of(runner.datamodule([*table(reviews), masking]).train_dataloader(epoch=1))
    assert len({token for row in rows for token in row}) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stock_checkpoint_goes_on_with_the_next_batch(reviews, texts, tmp_path, streamed):
    stream = [*texts, "data.epoch_rows=40"]
    overrides = [*(stream if streamed else table(reviews)), "padding=longest", "padding.batch_size=8"]
    whole, resumed = Watcher(), Watcher()
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    settings = QUIET | {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": True}
    lightning.Trainer(callbacks=[saver], **settings).fit(whole, runner.datamodule(overrides))
    checkpoint = tmp_path / f"step={len(whole.seen['train 0']) + 2}.ckpt"
    trainer = lightning.Trainer(**settings | {"enable_checkpointing": False})
    trainer.fit(resumed, runner.datamodule(overrides), ckpt_path=checkpoint)
    assert resumed.seen["train 1"] == whole.seen["train 1"][2:]
    assert resumed.seen["train 2"] == whole.seen["train 2"] != whole.seen["train 1"]


TWO_RANKS = """
import json, sys, torch
import pytorch_lightning as lightning
import runner

class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), {"train": [], "val": []}
    def training_step(self, batch):
        return self.note(batch, "train")
    def note(self, batch, key):
        pairs = zip(batch["input_ids"], batch["attention_mask"])
        self.seen[key].append([ids[mask.bool()].tolist() for ids, mask in pairs])
        return self.layer(batch["labels"][:, None].float()).sum()
    def validation_step(self, batch):
        self.note(batch, "val")
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def on_train_end(self):
        json.dump(self.seen, open(f"{self.global_rank}.json", "w"))

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, num_sanity_val_steps=0)
trainer.fit(Noting(), runner.datamodule(sys.argv[1:]))
"""


def test_two_ranks_get_equally_many_batches_and_every_row_once(reviews, tmp_path, monkeypatch):
    overrides = [*table(reviews), "padding=longest", "padding.batch_size=35"]
    (tmp_path / "script.py").write_text(TWO_RANKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    outcome = forked(*overrides, module="script")
    assert outcome.code == 0, outcome.err
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    data = runner.datamodule(overrides)
    for key, alone in (("train", data.train_dataloader()), ("val", data.val_dataloader())):
        assert len(alone) % 2 and len(first[key]) == len(second[key])
        assert sorted(row for batch in first[key] + second[key] for row in batch) == sorted(rows_of(alone))


def test_a_datamodule_can_be_pickled_for_spawned_ranks(reviews):
    data = runner.datamodule([*COLUMNS, "refresh=augment"], data=pd.read_csv(reviews))
    copy = pickle.loads(pickle.dumps(data))
    assert rows_of(copy.train_dataloader(epoch=1)) == rows_of(data.train_dataloader(epoch=1))


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        ("mood", torch.nn.functional.cross_entropy),
        ("[liked,long]", torch.nn.functional.binary_cross_entropy_with_logits),
        ("price", torch.nn.functional.mse_loss),
    ],
)
def test_batches_go_into_a_transformers_classifier(reviews, target, loss):
    data = runner.datamodule(table(reviews, target))
    config = transformers.BertConfig(vocab_size=data.vocab_size, num_labels=data.num_outputs, **SMALL)
    batch = next(iter(data.train_dataloader()))
    output = transformers.BertForSequenceClassification(config)(**batch)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert output.loss.item() == pytest.approx(loss(output.logits, batch["labels"]).item())


def test_several_fields_and_dense_columns_have_their_own_keys(reviews):
    data = runner.datamodule(
        [*table(reviews), "data.text=[review,title]", "data.categorical=shop", "data.numeric=weight"]
    )
    batch = next(iter(data.train_dataloader()))
    sequences = {f"{column}_{key}" for column in ("review", "title") for key in ("input_ids", "attention_mask")}
    assert set(batch) == {*sequences, "categorical", "numeric", "labels"}
    assert batch["numeric"].shape[1] == data.num_numeric and batch["categorical"].max() < data.categorical_sizes[0]


def test_a_causal_model_learns_every_token_once_however_it_is_padded(texts):
    totals = []
    for padding in (["padding=longest"], ["padding=longest", "padding.side=left"], ["padding=packed"]):
        overrides = [*texts, *padding, "padding.max_length=24"]
        data = runner.datamodule(overrides)
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=data.vocab_size, n_positions=24, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5
        )
        model, batches = transformers.GPT2LMHeadModel(config).eval(), list(data.train_dataloader())
        counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        assert sum(counts) == inspect(*overrides)["epoch/tokens"]
        totals.append(sum(model(**batch).loss.item() * count for batch, count in zip(batches, counts, strict=True)))
    assert totals == pytest.approx([totals[0]] * 3, rel=1e-5)


def test_batches_go_into_a_transformers_ctc_model(tmp_path):
    for number in range(12):
        soundfile.write(
            tmp_path / f"{number}.wav", 0.1 * np.sin(np.arange(8000 + 200 * number) * (number + 1) / 9), 16000
        )
    (tmp_path / "clips.tsv").write_text(
        "path\tsentence\n" + "".join(f"{n}.wav\t{'abc'[: 1 + n % 3]}\n" for n in range(12))
    )
    data = runner.datamodule(["data=audio", f"data.path={tmp_path / 'clips.tsv'}"])
    batch = next(iter(data.train_dataloader()))
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=data.vocab_size,
        pad_token_id=data.pad_id,
        feature_projection_input_dim=batch["input_features"].shape[2],
        **SMALL,
    )
    assert transformers.Wav2Vec2BertForCTC(config).eval()(**batch).loss.isfinite()
    assert (batch["labels"] == -100).any() and not (batch["labels"] == data.pad_id).any()


@pytest.mark.parametrize(
    "override", ["optim.lr=0.1", "trainer.devices=2", "model=lstm", "hydra.run.dir=x", "data.class_weights=balanced"]
)
def test_a_datamodule_refuses_what_it_would_ignore(reviews, override):
    with pytest.raises(runner.UsageError, match=f"{override.partition('=')[0]} cannot apply"):
        runner.datamodule([*table(reviews), override])


def test_a_datamodule_refuses_the_settings_of_a_tasks_loss(reviews):
    with pytest.raises(runner.UsageError, match="data.task.huber cannot apply"):
        runner.datamodule(
            [*table(reviews, "price"), "data.task={_target_: runner.tasks.regression.task.Regression, huber: 1}"]
        )


def test_a_datamodule_tells_once_of_what_the_users_loss_has_to_apply(capsys):
    frame = pd.DataFrame({"text": [f"row {n}" for n in range(60)], "a": [0, 1, None] * 20, "b": [0, 1] * 30, "w": 2})
    data = runner.datamodule(["data=table", "data.text=text", "data.target=[a,b]", "data.row_weight=w"], data=frame)
    batches = list(data.train_dataloader())
    assert len(batches) > 1 and not batches[0]["label_mask"].all() and set(batches[0]["row_weights"].tolist()) == {2}
    printed = capsys.readouterr().err
    assert printed.count("the key label_mask") == printed.count("the key row_weights") == 1


def test_a_datamodule_and_its_trainer_agree_on_the_epochs(reviews):
    with pytest.raises(runner.UsageError, match="laid out for 3 epochs"):
        lightning.Trainer(max_epochs=2, **QUIET).fit(
            Watcher(), runner.datamodule([*table(reviews), "trainer.max_epochs=3"])
        )


def snapshot():
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":  # loky tells it to end, and does not wait for it
            thread.join(5)
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "warnings": list(warnings.filters),
        "levels": [logging.getLogger(name).level for name in ("", "pytorch_lightning", "transformers")],
        "gc": (gc.isenabled(), gc.get_threshold()),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "threads": {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__},
        "hydra": (repr(HydraConfig.instance().cfg), hydra.version.getbase(), hydra.compose(overrides=["+a=1"])),
    }


class Stopping(lightning.Callback):
    def __init__(self, stop=None):
        self.stop = stop

    def on_train_batch_end(self, trainer, *arguments):
        if self.stop and trainer.global_step == 2:
            self.stop()


def test_calls_leave_the_process_as_it_was(reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "ctypes", None)  # tuning the allocator would fail the run
    frame, overrides = pd.read_csv(reviews), [*COLUMNS, *TINY, "trainer.max_epochs=2", "trainer.deterministic=true"]

    def train(name, stop=None):
        return runner.train([*overrides, f"hydra.run.dir={tmp_path / name}"], data=frame, callbacks=[Stopping(stop)])

    with hydra.initialize(version_base="1.2"):
        before, frozen = snapshot(), gc.get_freeze_count()
        whole = train("whole")
        assert snapshot() == before and gc.get_freeze_count() <= frozen
        with pytest.raises(ZeroDivisionError):
            train("failed", lambda: 1 / 0)
        with pytest.raises(KeyboardInterrupt):
            train("stopped", lambda: signal.raise_signal(signal.SIGINT))
        assert snapshot() == before
        assert "runner.train" in refuse("resume", tmp_path / "stopped")
        before = snapshot()
        with ThreadPoolExecutor(1) as thread:
            resumed = thread.submit(train, "stopped").result()
        list(runner.datamodule([*COLUMNS, "refresh=augment"], data=frame).train_dataloader(epoch=1))
        assert snapshot() == before
    assert resumed.results["weights/digest"] == whole.results["weights/digest"]
    assert whole.folder == tmp_path / "whole" and "test/accuracy" in whole.results


def test_predict_takes_any_kind_of_table(reviews, tmp_path):
    overrides = [*table(reviews), "data.categorical=shop", *TINY, "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}"]
    model, frame = runner.load(runner.train(overrides).folder), pd.read_csv(reviews)[3:9]
    expected = model.predict(frame.to_dict("records"))
    dataset = datasets.Dataset.from_pandas(frame)
    coded = dataset.class_encode_column("shop").with_format("numpy")
    for inputs in (
        frame,
        pa.Table.from_pandas(frame),
        frame.to_dict("list"),
        dataset,
        coded,
        dataset.to_iterable_dataset(),
    ):
        assert model.predict(inputs) == expected
    for inputs in ("good", {"review": "good", "shop": "a"}):
        with pytest.raises(runner.UsageError, match="takes a list"):
            model.predict(inputs)
    with pytest.raises(runner.UsageError, match="has no 'review'"):
        model.predict(datasets.DatasetDict(test=dataset))


def test_predict_takes_a_column(reviews, tmp_path):
    run = runner.train([*table(reviews), *TINY, "trainer.max_epochs=0", f"hydra.run.dir={tmp_path}"])
    model, column = runner.load(run.folder), pd.read_csv(reviews)["review"][3:9]
    for inputs in (column, column.to_numpy(), pa.array(column), datasets.Dataset.from_dict({"a": list(column)})["a"]):
        assert model.predict(inputs) == model.predict(column.tolist())
