"""A transform and a model through which a test makes things go wrong at a known moment."""

import os

from runner.models.options import bag


def chatter(batch, rng, signal_number: int = 0):
    """Print in every step, and signal the process group in the third."""
    print("x" * 10_000, flush=True)
    if signal_number and batch.position is not None and batch.position.step.epoch_step == 2:
        os.killpg(0, signal_number)
    return batch


def bag_once_there_is(sizes, file: str):
    os.stat(file)
    return bag(sizes)


def fail_on_a_row(row, rng, epoch):
    print("A transform sees:", row["text"])
    if epoch:
        raise ValueError(f"cannot read {row['text']}")
    return row
