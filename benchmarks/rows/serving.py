"""An ONNX export beside `runner.load`, on one thread: the time of one row, and from a new process to its answer."""

import dataclasses
import json
import os
import subprocess
import sys

from pyarrow import csv

from benchmarks.clock import now
from benchmarks.report import Line, Result, median, number
from benchmarks.rows.settings import MINILM
from benchmarks.sitting import Call, Sitting

_LOAD = "import runner, sys; runner.load(sys.argv[1]).predict([input()])"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_SHARED = "data=table data.text=text data.target=category baseline.linear=false logger=none trainer=cpu"
_MODELS = {
    "default": "data.val_size=0.02 data.test_size=0.01",
    "MiniLM": f"model=pretrained model.name={MINILM} data.limit=1000 data.val_size=0.15 data.test_size=0.02",
}
# By export: its model, its flags, and how many times as fast it has to be.
_EXPORTS = {
    "default-onnx": ("default", [], 2),
    "MiniLM-onnx": ("MiniLM", [], 2),
    "MiniLM-int8": ("MiniLM", ["--int8"], 4),
}


def _cold_start(text: str, *arguments: object) -> float:
    command, environment = [sys.executable, *map(str, arguments)], os.environ | _ONE_THREAD
    started = now()
    subprocess.run(command, input=json.dumps(text).encode(), env=environment, capture_output=True, check=True)
    return now() - started


def onnx(sitting: Sitting) -> Result:
    data, scratch = sitting.data / "banking77", sitting.scratch
    texts = csv.read_csv(data / "test.csv", parse_options=csv.ParseOptions(newlines_in_values=True))["text"].to_pylist()
    texts = texts[:: len(texts) // sitting.size(100, 8)]
    shared = [*_SHARED.split(), f"data.path={data / 'train.csv'}", "trainer.max_steps=2"]
    making = {
        "runs": {scratch / name: [*shared, *own.split()] for name, own in _MODELS.items()},
        "exports": {scratch / name: [scratch / model, *flags] for name, (model, flags, _) in _EXPORTS.items()},
    }
    dataclasses.replace(sitting, repeats=1).in_turn({"models": Call("ours.serving:write_exports", making)})
    timing = {"folders": [scratch / name for name in (*_MODELS, *_EXPORTS)], "texts": texts}
    samples = sitting.in_turn({"rows": Call("ours.serving:single_rows", timing, threads=1)})
    starts = {name: _cold_start(texts[0], "-c", _LOAD, scratch / name) for name in _MODELS}
    lines, rows = [], samples["rows"]
    for name, (model, _, must) in _EXPORTS.items():
        ours, theirs = (f"{number(median(rows, key))} ms" for key in (name, model))
        ratios = [each[model] / each[name] for each in rows]
        lines.append(Line(f"one row, {name}", "`runner.load`", ours, theirs, ratios, "x", must))
        start = _cold_start(texts[0], scratch / name / "predict.py")
        ours, theirs = f"{number(start)} s", f"{number(starts[model])} s"
        lines.append(
            Line(f"cold start, {name}", "`runner.load`", ours, theirs, [start / starts[model]], "of theirs", 0.2)
        )
    note = f"{len(texts)} Banking77 queries, one at a time on one thread. Each cold start is measured once."
    return Result(lines, note, samples)
