"""The product's `predict` command, from a CSV file to a CSV file."""

from pathlib import Path

import runner
from benchmarks.clock import now
from runner.__main__ import main


def command(*arguments: object) -> None:
    if code := main(list(map(str, arguments))):
        raise RuntimeError(f"The command ended with code {code}.")


def write_model(repeat: int, overrides: list[str], run: Path, export: Path) -> dict[str, float]:
    command(*overrides, f"hydra.run.dir={run}")
    command("export", run, "--out", export)
    return {}


def predict(repeat: int, run: Path, file: Path, out: Path, device: str) -> dict[str, float]:
    runner.load(run).predict(["A first call imports the model's code."])
    out.unlink(missing_ok=True)
    started = now()
    command("predict", run, file, "--out", out, "--device", device)
    return {"seconds": now() - started}
