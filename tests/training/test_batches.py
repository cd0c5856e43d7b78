import gc
import threading
import weakref

import pytorch_lightning as lightning
from support import TINY, prepare, table

import runner
from runner.data.epoch import Pipeline, Position
from runner.training import batches
from runner.training.batches import Batches
from runner.training.ranks.group import Ranks

SMALL_WINDOWS = ["data.window_rows=40", "padding.batch_size=16", "trainer.max_epochs=2"]


class Noting(lightning.Callback):
    def __init__(self):
        self.seen = {"train": [], "val": [], "test": []}

    def note(self, split, batch):
        self.seen[split].append(batch.fields["review"].values.tolist())

    def on_train_batch_start(self, trainer, module, batch, *more):
        self.note("train", batch)

    def on_validation_batch_start(self, trainer, module, batch, *more):
        self.note("val", batch)

    def on_test_batch_start(self, trainer, module, batch, *more):
        self.note("test", batch)


def test_a_run_and_the_datamodule_give_the_same_batches(reviews, tmp_path):
    settings, noting = [*table(reviews), *SMALL_WINDOWS, "refresh=augment", "refresh.workers=0"], Noting()
    runner.train([*settings, *TINY, f"hydra.run.dir={tmp_path}"], callbacks=[noting])
    data = runner.datamodule(settings)
    loaders = {
        "train": [data.train_dataloader(epoch=epoch) for epoch in range(2)],
        "val": [data.val_dataloader()] * 2,
        "test": [data.test_dataloader()],
    }
    for split, of_split in loaders.items():
        assert [batch["input_ids"].tolist() for loader in of_split for batch in loader] == noting.seen[split] != []


def test_each_window_is_built_once_and_ahead_and_two_are_held(reviews, monkeypatch):
    built, build = [], Pipeline.window

    def noted(pipeline, epoch, index, cursor):
        window = build(pipeline, epoch, index, cursor)
        built.append(((epoch, index), weakref.ref(window)))
        return window

    monkeypatch.setattr(Pipeline, "window", noted)
    with prepare(*table(reviews), *SMALL_WINDOWS) as prepared:
        source, held = Batches(prepared, Ranks()), []
        for epoch in range(2):
            for _ in source.windows(source.start_of(epoch), epoch + 1, begin_more=epoch == 0):
                source.wait()
                gc.collect(0)
                held.append(sum(window() is not None for _, window in built))
    assert [key for key, _ in built] == [(epoch, index) for epoch in range(2) for index in range(3)]
    assert held == [2, 2, 2, 2, 2, 1]


def test_a_window_that_is_stuck_holds_up_neither_the_end_nor_the_exit(reviews, monkeypatch):
    build, begun, release, threads = Pipeline.window, threading.Event(), threading.Event(), []

    def stuck(pipeline, epoch, index, cursor):
        if index:
            threads.append(threading.current_thread())
            begun.set()
            release.wait(30)
        return build(pipeline, epoch, index, cursor)

    monkeypatch.setattr(Pipeline, "window", stuck)
    monkeypatch.setattr(batches, "_CLOSING_S", 0.01)
    with prepare(*table(reviews), *SMALL_WINDOWS) as prepared:
        source = Batches(prepared, Ranks())
        next(source.windows(Position(), 1))
        begun.wait()
        source.abandon()
        (thread,) = threads
        assert thread.is_alive() and thread.daemon
        release.set()
        thread.join()
