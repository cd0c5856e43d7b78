"""calibrate.precision: a classifier answers only where the validation rows show that it is right often enough."""

import csv
import io
import json
import random

import numpy as np
import pytest
from scipy.stats import binomtest
from support import TINY, read_csv, refuse, succeed, train

import runner
from runner.tasks.classification.calibration import fit_least_confidence


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Two rows in three say what they are, and the labels of the others are coin flips."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("abstaining") / "rows.csv"
    lines = ["id,text,kind,flag,other"]
    for number in range(600):
        kind = rng.choice(["red", "green", "blue"])
        text = f"{kind if number % 3 else 'vague'} thing {number}"
        lines.append(f"{number},{text},{kind},{int(kind == 'red')},{int(kind != 'blue')}")
    path.write_text("\n".join(lines))
    return ["data=table", f"data.path={path}", "data.text=text", "data.val_size=0.25", "data.test_size=0.25", *TINY]


@pytest.mark.parametrize("target", ["kind", "flag", "[flag,other]"])
def test_the_run_predict_and_python_answer_the_same_rows(settings, target, tmp_path):
    more = ["calibrate.precision=0.9", "calibrate.temperature=true", "trainer.max_epochs=4", "baseline.linear=false"]
    run = train(tmp_path / "run", *settings, f"data.target={target}", *more)
    results, path = run.results(), settings[1].partition("=")[2]
    answers = list(csv.DictReader(io.StringIO(succeed("predict", run.path, path, "--labels").out)))
    key = "labels" if "[" in target else "label"
    assert list(answers[0]) == ["id", key, "confidence"]
    assert all(bool(one[key]) == (float(one["confidence"]) >= results["calibration/confidence"]) for one in answers)

    def cell(text):
        return "|".join(json.loads(text)) if key == "labels" else text

    tested = read_csv(run.rows_dir / "test.csv")
    right = [cell(answer) == row["truth"] for row in tested if (answer := answers[int(row["id"])][key])]
    assert results["test/coverage"] == len(right) / len(tested) and 0.3 < results["test/coverage"] < 0.95
    assert results["test/answered_precision"] == np.mean(right) > results["test/accuracy"]
    interval = [results[f"interval/test/answered_precision/{end}"] for end in ("low", "high")]
    assert interval == pytest.approx(list(binomtest(sum(right), len(right)).proportion_ci(method="wilson")))
    assert results["interval/test/coverage/low"] < results["test/coverage"]
    from_python = runner.load(run.path).predict([row["text"] for row in read_csv(path)], labels=True)
    assert sum((label is None) != (one[key] == "") for label, one in zip(from_python, answers, strict=True)) <= 1


@pytest.mark.parametrize("rows", [150, 1000])
def test_the_threshold_allows_for_the_number_of_rows(rows):
    """Confidences are uniform and true, so the answers above a threshold t have a precision of (1 + t) / 2."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(400):
        confidence = rng.uniform(0.5, 1, rows)
        thresholds.append(fit_least_confidence(confidence, rng.random(rows) < confidence, 0.9))
    assert np.mean((1 + np.array(thresholds)) / 2 < 0.9) < 0.08
    assert rows < 1000 or np.median(thresholds) < 0.87


def test_too_few_validation_rows_are_refused_before_training(settings, tmp_path):
    error = refuse(*settings, "data.target=kind", "calibrate.precision=0.99", f"hydra.run.dir={tmp_path / 'run'}")
    assert "takes 299 validation rows" in error
