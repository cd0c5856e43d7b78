"""A user's functions that ask for feedback, and ones that only happen to use its names."""

import os

import numpy as np
import pyarrow as pa

HANDED = []  # what the functions below were given, for runs with no workers


def note_feedback(row, rng, epoch, scores, loss):
    """Leave out some rows in each epoch, and give the others one or two items."""
    HANDED.append((epoch, row["_id"], scores, loss))
    (column,) = row.keys() & {"review", "text"}
    return [row[column], row[column][:9]][: rng.integers(3)]


def note_losses(table: pa.Table, rng, epoch, loss):
    for name, own in zip(table["_id"].to_pylist(), loss, strict=True):
        HANDED.append((epoch, name, None, None if np.isnan(own) else own))
    return table


def drop_by_score(row, rng, scores):
    """The last digits of the score decide, so any error in it changes the items."""
    return None if scores and (rng.random() + 1e6 * scores["val/loss"]) % 1 < 0.2 else row


def add_epoch(row, rng, epoch=0):
    return f"{row['review']} e{epoch}"


def add_settings(row, rng, epoch, loss="mse"):
    return f"{row['review']} {epoch} {loss}"


def forget_the_start(row, rng, loss):
    return row if loss > 0.1 else None


def note_batch(batch, rng, epoch, scores):
    HANDED.append((epoch, None, scores, None))
    return batch


def batch_by_loss(batch, rng, loss):
    return batch


def fail_in_step(batch, rng):
    """FAIL_AT="EPOCH STEP" in the environment ends the run as a kill would, with nothing saved."""
    step = batch.position and batch.position.step
    if step and os.environ.get("FAIL_AT") == f"{step.window.epoch} {step.epoch_step}":
        raise ValueError("the run ends here")
    return batch


def by_row_losses(weights, loss):
    HANDED.append(loss)
    return {source: np.nanmean(own) for source, own in loss.items() if not np.isnan(own).all()}


def fade_out(weights, epoch, source: str, start: float = 1.0):
    return {source: start / (1 + epoch)}


def note_epoch(batch, rng, epoch):
    HANDED.append(epoch)
    return batch
