"""A search, and then the same trials in full."""

import tempfile
from pathlib import Path

from benchmarks.report import Sample
from runner.__main__ import main
from runner.runs.folder import SEARCH_FILE, RunFolder, read_versioned


def search(repeat: int, overrides: list[str]) -> Sample:
    """Resuming a pruned trial gives the very run that it would have been, so no step has to be trained twice."""
    with tempfile.TemporaryDirectory() as name:
        settings = ["search=halving", "search.confirm_seeds=0", f"seed={repeat}", f"hydra.sweep.dir={name}"]
        codes = [main(["-m", *overrides, *settings])]
        found = read_versioned(Path(name) / SEARCH_FILE)
        folders = {trial["folder"]: RunFolder(Path(name) / trial["folder"]) for trial in found["trials"]}
        steps = sum(folder.results()["progress/steps"] for folder in folders.values())
        codes += [main(["resume", str(folder.path)]) for folder in folders.values()]
        if any(codes):
            raise RuntimeError(f"The search and its trials ended with the codes {codes}.")
        in_full = {number: folder.results() for number, folder in folders.items()}
    scores = {number: results[found["metric"]] for number, results in in_full.items()}
    best = (max if found["mode"] == "max" else min)(scores.values())
    return {
        "metric": found["metric"],
        "steps": float(steps),
        "steps_in_full": float(sum(results["progress/steps"] for results in in_full.values())),
        "found": scores[found["best_trial"]],
        "best": best,
        "trials": [trial | {"in_full": scores[trial["folder"]]} for trial in found["trials"]],
    }
