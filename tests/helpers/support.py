"""What tests share: small tables, and the command line run in this process or in a new one."""

import csv
import io
import json
import os
import random
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.config.compose import compose
from runner.config.experiment import build_experiment
from runner.config.overrides import quote_overrides
from runner.runs.folder import RunFolder
from runner.training.experiment import Prepared

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
PATHS = os.pathsep.join([str(TESTS.parent), str(HELPERS)])
TINY = ["model.embedding=8", "model.hidden=8", "logger=none", "trainer.accelerator=cpu"]
_FILLER = [f"w{number}" for number in range(40)]


def write_reviews(path, rows=120, seed=0):
    """Each target can be learned: `good` and `bad` tell the mood, and the stars and the price follow it."""
    rng = random.Random(seed)
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["id", "review", "title", "mood", "stars", "price", "liked", "long", "shop", "weight"])
        for number in range(rows):
            liked, shop = rng.random() < 0.5, rng.choice("abc")
            words = [*rng.choices(_FILLER, k=rng.randint(1, 30)), "good" if liked else "bad", f"r{number}"]
            rng.shuffle(words)
            stars, price = rng.choice([4, 5] if liked else [1, 2]), round(10 + 30 * liked + rng.random(), 2)
            mood, weight = "happy" if liked else "sad", "" if number % 9 == 0 else round(rng.random(), 3)
            title = " ".join(rng.choices(_FILLER, k=rng.randint(0, 4)))
            table.writerow(
                [
                    f"n{number}",
                    " ".join(words),
                    title,
                    mood,
                    stars,
                    price,
                    int(liked),
                    int(len(words) > 15),
                    shop,
                    weight,
                ]
            )
    return path


def table(path, target="mood"):
    return ["data=table", f"data.path={path}", "data.text=review", f"data.target={target}"]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(each) for each in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = run(*arguments)
    assert outcome.code == 0, outcome.err
    return outcome


def refuse(*arguments):
    """The message of a command that must exit 2."""
    outcome = run(*arguments)
    assert outcome.code == 2, outcome.err
    return outcome.err


def train(folder, *overrides):
    succeed(*overrides, f"hydra.run.dir={folder}")
    return RunFolder(folder)


def inspect(*arguments):
    return json.loads(succeed("inspect", "--json", *arguments).out)


@contextmanager
def prepare(*overrides):
    experiment = build_experiment(compose(quote_overrides([str(each) for each in overrides], sweep=False)).config)
    with Prepared(experiment, experiment.source.open()) as prepared:
        yield prepared


def start(*arguments, env=None, **options):
    """`python -m runner` in a new interpreter, as a session of its own. `forks` is much quicker, where it will do."""
    return subprocess.Popen(
        [sys.executable, "-m", "runner", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": PATHS, **(env or {})},
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True, **options,
    )  # fmt: skip


def launch(*arguments, timeout=240, **options):
    process = start(*arguments, **options)
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)


def repeatable(points):
    """Results or logged points without what depends on the clock or the launch."""
    if isinstance(points, list):
        return [repeatable(each) for each in points]
    varying = (
        "time/",
        "speed/",
        "memory/",
        "run_id",
        "command",
        "overrides",
        "name",
        "variant",
        "group",
        "cwd",
        "commit",
    )
    return {key: value for key, value in points.items() if not key.startswith(varying)}


def slow_but(cases, *quick):
    """Parametrize with all of `cases`, and leave those that are not among `quick` to the slow tier."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]


def hub_model(name):
    """The local folder of a hub model. Skips the test when it cannot be had."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], etag_timeout=10)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
