import json

import pytest
from sklearn import metrics
from support import TINY, read_csv, refuse, succeed, table

from runner.analysis.comparison import compare
from runner.runs.folder import RunFolder


def sweep(reviews, folder):
    return ["-m", *table(reviews), *TINY, "trainer.max_epochs=1", f"hydra.sweep.dir={folder}"]


def test_folds_are_pooled_as_scikit_learn_scores_the_joined_rows(reviews, tmp_path):
    out = succeed(*sweep(reviews, tmp_path), "data.folds=2", "data.fold=0,1", "seed=0,1").out
    pooled = read_csv(tmp_path / "out_of_fold" / "scores.csv")
    assert [(line["seed"], line["file"]) for line in pooled] == [("0", "0.csv"), ("1", "1.csv")]
    for line in pooled:
        rows = read_csv(tmp_path / "out_of_fold" / line["file"])
        assert sorted(row["id"] for row in rows) == sorted(row["id"] for row in read_csv(reviews))
        truth, predicted = ([row[name] == "sad" for row in rows] for name in ("truth", "predicted"))
        probabilities = [float(row["model: sad"]) for row in rows]
        assert float(line["auc"]) == pytest.approx(metrics.roc_auc_score(truth, probabilities))
        assert float(line["loss"]) == pytest.approx(metrics.log_loss(truth, probabilities), abs=1e-5)
        assert float(line["f1"]) == pytest.approx(metrics.f1_score(truth, predicted))
        assert f"auc {float(line['auc']):.4f}" in out


def test_seeds_are_added_after_the_jobs_that_a_sweep_has(reviews, tmp_path):
    command = [*sweep(reviews, tmp_path), "optim.lr=0.01,0.02"]

    def jobs():
        return [RunFolder(path.parent) for path in sorted(tmp_path.glob("*/results.json"))]

    succeed(*command)
    first = [job.results_file.read_bytes() for job in jobs()]
    succeed(*command, "seed=0,1")
    succeed(*command, "seed=7")
    assert [(job.config()["optim"]["lr"], job.config()["seed"]) for job in jobs()] == [
        (lr, seed) for seed in (0, 1, 7) for lr in (0.01, 0.02)
    ]
    jobs()[3].results_file.unlink()
    succeed("resume", tmp_path)
    assert [job.results_file.read_bytes() for job in jobs()[:2]] == first
    assert len(compare([tmp_path]).runs) == 6
    assert "other settings" in refuse(*command, "seed=8", "model.dropout=0.45")
    assert len(json.loads((tmp_path / "sweep.json").read_text())["jobs"]) == 6
