"""Whole processes, imports included."""

import compileall
import itertools
import shutil
import statistics
from pathlib import Path

import runner
from benchmarks import inputs
from benchmarks.launches import launch
from benchmarks.report import Line, Result, Sample, median, number, speedup
from benchmarks.rows.settings import SAME, toxic
from benchmarks.sitting import Sitting
from runner.runs.folder import RunFolder


def sweep(sitting: Sitting) -> Result:
    folder, rows = inputs.comments(sitting, sitting.size(1280, 128))
    seeds, rates = sitting.size((["0", "1", "2", "3"], ["4e-3", "8e-3"]), (["0"], ["4e-3", "8e-3"]))
    runs, timed = len(seeds) * len(rates), sitting.size(3, 2)
    output = sitting.scratch / "sweep"

    def ours(repeat: int) -> Sample:
        shutil.rmtree(output, ignore_errors=True)
        swept = [f"seed={','.join(seeds)}", f"optim.lr={','.join(rates)}", "padding.batch_size=64", "logger=none"]
        places = [f"hydra.sweep.dir={output}", f"cache_dir={sitting.scratch / f'sweep-cache-{repeat}'}"]
        return launch(["-m", "runner", "-m", *toxic(folder, sitting.device), *swept, *places], sitting.log)

    def theirs(repeat: int) -> Sample:
        """Only the first launch differs from the others: under a new path, it has to fill the cache."""
        fresh = shutil.copytree(folder, sitting.scratch / f"sweep-data-{repeat}")
        script = ["-m", "benchmarks.peers.trainer_script", fresh, output, sitting.device]
        settings = list(itertools.product(seeds, rates))[:timed]
        first, *later = (launch([*script, *each], sitting.log)["seconds"] for each in settings)
        return {"seconds": first + (runs - 1) * statistics.mean(later), "first": first}

    samples = sitting.in_turn({"ours": ours, "trainer": theirs})
    work, against = f"a sweep of {runs} short runs, launch to end", f"{runs} launches of the Trainer script"
    note = (
        f"each run trains an epoch of {rows:,} comments, validates, tests and saves its model, without W&B. Of the "
        f"script's launches {timed} are timed: the total is the first plus {runs - 1} times the mean of the others."
    )
    return Result([speedup(work, against, samples["ours"], samples["trainer"], 1.6, 3)], note, samples)


def first_step(sitting: Sitting) -> Result:
    path = inputs.comments(sitting, 320)[0] if sitting.quick else sitting.data / "toxic"
    overrides = ["data=toxic", f"data.path={path}", *SAME, f"trainer.accelerator={sitting.device}"]

    def ours(repeat: int) -> Sample:
        folder = RunFolder(sitting.scratch / f"launch-{repeat}")
        arguments = ["-m", "runner", *overrides, "trainer.log_every_n_steps=1", f"hydra.run.dir={folder.path}"]
        return launch(arguments, sitting.log, until=lambda: _has_content(folder.metrics_file))

    def imports(repeat: int) -> Sample:
        mark = sitting.scratch / f"imported-{repeat}"
        code = f"import torch, pytorch_lightning; open({str(mark)!r}, 'w')"
        return launch(["-c", code], sitting.log, until=mark.exists)

    # pip has compiled the libraries, but not an editable install, and PYTHONDONTWRITEBYTECODE may keep it so.
    compileall.compile_dir(Path(runner.__file__).parent, quiet=1)
    ours(-1)  # fills the cache
    samples = sitting.in_turn({"ours": ours, "imports": imports})
    seconds = [f"{number(median(samples[name], 'seconds'))} s" for name in ("ours", "imports")]
    more = [a["seconds"] - b["seconds"] for a, b in zip(samples["ours"], samples["imports"], strict=True)]
    work, against = "launch to first step, cache warm: seconds more", "importing torch and Lightning"
    line = Line(work, against, seconds[0], seconds[1], more, "s", 2, 0.5)
    return Result([line], "all the comments, with W&B offline, until the first step has been logged.", samples)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
