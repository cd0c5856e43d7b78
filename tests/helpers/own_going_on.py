"""A batch transform that notes what each step trains on, and stops the run where it is told to."""

import json
import os
import signal
from collections import defaultdict
from pathlib import Path

from runner.data.corpus import ID

WATCHED = "refresh.batch_transforms=[own_going_on.watch]"


def watch(batch, rng):
    """Writes a line a batch into the folder $NOTES. STOP_AFTER="EPOCH STEP" interrupts the run."""
    if batch.position is None:
        return batch
    step = batch.position.step
    place = step.window.epoch, step.epoch_step
    if "NOTES" in os.environ:
        ids = step.window.table[ID].take(batch.rows[batch.weights > 0].numpy()).to_pylist()
        with Path(os.environ["NOTES"], str(os.getpid())).open("a") as file:
            print(json.dumps([place, ids]), file=file)
    if os.environ.get("STOP_AFTER") == "{} {}".format(*place) and batch.position.index == 0:
        os.kill(os.getpid(), signal.SIGTERM)
    return batch


def noted_steps(folder):
    """The sorted ids of the rows of each (epoch, step), over all ranks and launches."""
    steps = defaultdict(list)
    for file in folder.iterdir():
        for place, ids in map(json.loads, file.read_text().splitlines()):
            steps[tuple(place)] += ids
    return {place: sorted(ids) for place, ids in steps.items()}
