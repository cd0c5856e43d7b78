"""Batch transforms that run in the training process, to watch it or to stop it at an exact step."""

import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path

import psutil

_CALLS = itertools.count()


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
            print(
                json.dumps(
                    {"epoch": step.window.epoch, "step": step.epoch_step, "ids": ids, "texts": texts, "width": width}
                ),
                file=file,
            )
    return batch


def note_resources(batch, rng, path: str):
    if batch.position is not None and batch.position.step.epoch_step == 1:
        process = psutil.Process()
        children = process.children(recursive=True)
        megabytes = sum(each.memory_info().rss for each in [process, *children]) / 2**20
        windows = (
            sum(type(each).__name__ == "Window" for each in gc.get_objects())
            if batch.position.step.window.epoch % 10 == 9
            else 0
        )
        with Path(path).open("a") as file:
            print(json.dumps([megabytes, process.num_fds(), len(children), windows]), file=file)
    return batch


def disturb_ranks(batch, rng):
    """DISTURB="WHOM SIGNAL EPOCH STEP". WHOM is a rank, `all`, or `parents`; a SIGNAL of 0 raises instead."""
    if batch.position is not None and "DISTURB" in os.environ:
        whom, number, epoch, place = os.environ["DISTURB"].split()
        step = batch.position.step
        if (step.window.epoch, step.epoch_step) == (int(epoch), int(place)):
            if whom == "parents":
                parents = psutil.Process().parents()  # a launcher's task, which SLURM signals, forks for each job
                os.kill([one for one in parents if one.cmdline() == parents[0].cmdline()][-1].pid, int(number))
                time.sleep(2)  # for the parent to pass it on before this tiny run is over
            elif whom in ("all", os.environ["RANK"]):
                if number == "0":
                    raise ValueError("a bug in the user's transform")
                os.kill(os.getpid(), int(number))
    return batch


def note_tokens(batch, rng):
    """A line a batch in $NOTES/RANK, with the token ids of each packed piece that counts."""
    if batch.position is not None and "NOTES" in os.environ:
        (field,), step = batch.fields.values(), batch.position.step
        pieces = [field.values[field.segments == n].tolist() for n, weight in enumerate(batch.weights) if weight]
        with (Path(os.environ["NOTES"]) / os.environ.get("RANK", "0")).open("a") as file:
            print(json.dumps({"epoch": step.window.epoch, "step": step.epoch_step, "pieces": pieces}), file=file)
    return batch


def depend_on_rank(row, rng, after_calls: int = 0):
    return row["review"] + " more" * int(os.environ["RANK"]) * (next(_CALLS) >= after_calls)


def misbehave(batch, rng, how: str = "no"):
    """For one job of a sweep. `crash` and `exit` always do; `kill` and `wait` only if MISBEHAVE is set."""
    if batch.position is not None and batch.position.step.window.epoch == 1 and batch.position.step.epoch_step == 3:
        if how == "crash":
            raise ValueError(f"a bug in the user's transform {os.environ.get('HF_TOKEN', '')}")
        if how == "exit":
            sys.exit(0)
        if how == "kill" and "MISBEHAVE" in os.environ:
            os.kill(os.getpid(), 9)
        if how == "wait" and "MISBEHAVE" in os.environ:
            folder = Path(os.environ["MISBEHAVE"])
            (folder / str(os.getpid())).touch()
            while not (folder / "go").exists():
                time.sleep(0.05)
    return batch


def forbid_waiting(batch, rng):
    """From the third step of an epoch to the sixth, whatever makes the host wait for the GPU raises."""
    import torch

    if batch.position is not None:
        torch.cuda.set_sync_debug_mode("error" if 3 <= batch.position.step.epoch_step <= 6 else "default")
    return batch
