"""Answering one row at a time, by `runner.load` and by an ONNX export."""

import runpy
import sys
from pathlib import Path

from benchmarks.clock import own_time
from benchmarks.ours.predicting import command
from runner.inference.load import SavedModel, load_predictor

_WARM_UP = 5  # rows


def write_exports(repeat: int, runs: dict[Path, list[str]], exports: dict[Path, list[object]]) -> dict[str, float]:
    for run, overrides in runs.items():
        command(*overrides, f"hydra.run.dir={run}")
    for out, arguments in exports.items():
        command("export", *arguments, "--format", "onnx", "--out", out)
    return {}


def single_rows(repeat: int, folders: list[Path], texts: list[str]) -> dict[str, float]:
    """Return the milliseconds of a row by each folder's name. A folder is an export if it has a predict.py."""
    sample = {}
    for folder in folders[:: -1 if repeat % 2 else 1]:
        if (folder / "predict.py").exists():
            sys.path.insert(0, str(folder))
            model = runpy.run_path(str(folder / "predict.py"))["Model"]()
        else:
            model = load_predictor(SavedModel.read(folder), False, "cpu")  # runner.load would take a GPU
        for text in texts[:_WARM_UP]:
            model.predict([text])
        started = own_time()
        for text in texts[_WARM_UP:]:
            model.predict([text])
        sample[folder.name] = 1000 * (own_time() - started) / (len(texts) - _WARM_UP)
    return sample
