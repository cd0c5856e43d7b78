"""Batch transforms that run in the training process, to watch it or to stop it at an exact step."""

import gc
import json
import os
from pathlib import Path

import psutil


def send_signal(batch, rng):
    """STOP_AT="SIGNAL EPOCH STEP" in the environment, so that the config is that of an undisturbed run."""
    if batch.position is not None and "STOP_AT" in os.environ:
        number, epoch, place = os.environ["STOP_AT"].split()
        step = batch.position.step
        here = step.ends_epoch if place == "last" else step.epoch_step == int(place)
        if here and step.window.epoch == int(epoch) and batch.position.index == len(step.batches) - 1:
            os.killpg(0, int(number)) if os.environ.get("STOP_GROUP") else os.kill(os.getpid(), int(number))
    return batch


def note_rows(batch, rng, path: str):
    if batch.position is not None and batch.weights.any():
        step = batch.position.step
        ids = step.window.table["_id"].take(batch.rows.numpy()).to_pylist()
        texts = step.window.table["review"].take(batch.rows.numpy()).to_pylist()
        width = batch.fields["review"].values.shape[1]
        with Path(path).open("a") as file:
            print(json.dumps({"epoch": step.window.epoch, "step": step.epoch_step, "ids": ids, "texts": texts, "width": width}), file=file)
    return batch


def note_resources(batch, rng, path: str):
    if batch.position is not None and batch.position.step.epoch_step == 1:
        process = psutil.Process()
        children = process.children(recursive=True)
        megabytes = sum(each.memory_info().rss for each in [process, *children]) / 2**20
        windows = sum(type(each).__name__ == "Window" for each in gc.get_objects()) if batch.position.step.window.epoch % 10 == 9 else 0
        with Path(path).open("a") as file:
            print(json.dumps([megabytes, process.num_fds(), len(children), windows]), file=file)
    return batch
