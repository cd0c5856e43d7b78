"""What the speech tests share: clips of tones that spell their transcripts, and models as a user would write them."""

import csv

import numpy as np
import soundfile
from torch import nn

from runner.data.held_out import HeldOut

PITCHES = {"a": 300, "b": 700, "c": 1500, " ": 3000}
SMALL = ["model.embedding=16", "model.hidden=16", "model.layers=1", "data.mel_bins=16", "data.sample_rate=8000"]
QUIET = ["logger=none", "trainer.accelerator=cpu", "refresh.workers=0"]


def tones(text, rate=8000):
    """60 ms of a pitch for each character, with 30 ms of silence around it."""
    time, gap = np.arange(round(0.06 * rate)) / rate, np.zeros(round(0.03 * rate))
    notes = [np.sin(2 * np.pi * PITCHES[each] * time) * np.hanning(len(time)) / 2 for each in text]
    return np.concatenate([gap, *(part for note in notes for part in (note, gap))]).astype(np.float32)


def write_table(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]), delimiter="\t")
        table.writeheader()
        table.writerows(rows)
    return path


def write_clips(folder, count, prefix="clip", seed=0):
    rng, rows = np.random.default_rng(seed), []
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        text = " ".join("".join(rng.choice(list("abc"), rng.integers(1, 4))) for _ in range(rng.integers(1, 3)))
        rows.append({"path": f"{prefix}{number}.wav", "sentence": text})
        soundfile.write(folder / "clips" / rows[-1]["path"], tones(text), 8000)
    return rows


def audio(path):
    return ["data=audio", f"data.path={path}", "data.id=path", *QUIET]


def built(prepared):
    task = prepared.experiment.make_task(prepared.encoding)
    return prepared.experiment.make_model(prepared.sizes(task)), task


def first_batch(prepared, rows=None):
    rows = prepared.corpus.train if rows is None else rows
    return next(HeldOut.of(rows, prepared.encoding, prepared.eval_padding).batches()).tensors()


class Misnamed(nn.Module):
    def __init__(self, num_features, num_outputs):
        super().__init__()
        self.head = nn.Linear(num_features, num_outputs)

    def forward(self, t):
        return self.head(t)


class Strided(nn.Module):
    """It takes no mask, and its output at each step depends on all the others."""

    def __init__(self, num_features, num_outputs, stride=2):
        super().__init__()
        self.head = nn.Conv1d(num_features, num_outputs, 1, stride)

    def forward(self, input_features):
        return self.head((input_features - input_features.amax(1, keepdim=True)).mT * input_features.shape[1] / 50).mT
