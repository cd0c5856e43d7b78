"""What a run keeps of each held-out row, against scikit-learn and scipy."""

import json

import numpy as np
import pytest
import sacrebleu
from scipy import stats
from sklearn import metrics
from support import TINY, read_csv, succeed, table, train, write_reviews

from runner.runs.folder import RunFolder
from runner.runs.row_metrics import RowMetric, read_row_metric
from runner.tasks.answers.metrics import chrf_by_row


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    home = tmp_path_factory.mktemp("shops")
    settings = [
        *table(write_reviews(home / "reviews.csv", 400), "stars"),
        *TINY,
        "trainer.max_epochs=2",
        "optim.lr=0.05",
        "model.dropout=0",
        "padding.batch_size=8",
    ]
    outcome = succeed(*settings, f"hydra.run.dir={home}/gru")
    train(home / "untrained", *settings, "optim.lr=0")
    return home, RunFolder(home / "gru"), outcome.out


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_saved_rows_give_the_reported_scores(shops, split):
    home, folder, _ = shops
    rows, results = read_csv(folder.rows_dir / f"{split}.csv"), folder.results()
    stars = {row["id"]: row["stars"] for row in read_csv(home / "reviews.csv")}
    splits = {row["id"]: row["split"] for row in read_csv(folder.rows_dir / "split.csv")}
    assert splits.keys() == stars.keys() and {row["id"] for row in rows} == {
        key for key in splits if splits[key] == split
    }
    truth, predicted = [stars[row["id"]] for row in rows], [row["predicted"] for row in rows]
    assert truth == [row["truth"] for row in rows]
    assert metrics.accuracy_score(truth, predicted) == pytest.approx(results[f"{split}/accuracy"])
    assert np.mean([float(row["loss"]) for row in rows]) == pytest.approx(results[f"{split}/loss"])


def test_classes_confusions_and_the_interval_are_the_libraries_and_are_shown(shops):
    home, folder, summary = shops
    rows, results = read_csv(folder.rows_dir / "test.csv"), folder.results()
    truth, predicted = [row["truth"] for row in rows], [row["predicted"] for row in rows]
    expected = metrics.classification_report(truth, predicted, output_dict=True, zero_division=0)
    for row in read_csv(folder.classes_file):
        found = [float(row[name] or 0) for name in ("precision", "recall", "f1", "support")]
        assert found == pytest.approx(list(expected[row["label"]].values()), abs=1e-6)
    mistakes = metrics.confusion_matrix(truth, predicted) * (1 - np.eye(4))
    commonest = read_csv(folder.confusions_file)[0]
    assert int(commonest["count"]) == mistakes.max()
    low, high = stats.binomtest(sum(np.equal(truth, predicted)), len(rows)).proportion_ci(method="wilson")
    assert [results[f"interval/test/accuracy/{end}"] for end in ("low", "high")] == pytest.approx([low, high])
    assert f"accuracy {low:.4f} to {high:.4f}" in summary and f"{commonest['true']} taken for" in summary
    succeed("compare", folder.path, "--out", home / "report.html")
    assert all(text in (home / "report.html").read_text() for text in (f"{low:.4f} to {high:.4f}", "confusions"))


def test_two_single_runs_get_a_verdict_on_their_test_rows(shops):
    home = shops[0]
    found = json.loads(
        succeed("compare", home / "untrained", home / "gru", "--rows", "--metric", "test/loss", "--json").out
    )
    assert [(each["pairs"], each["verdict"]) for each in found["differences"]] == [(1, "better")]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        (["data.target=mood"], "auc f1 f1_macro accuracy"),
        (["data.target=[liked,long]"], "auc f1 accuracy"),
        (["data.target=price"], "rmse mae rmsle pearson spearman"),
        (["data.target=null", "data.task=language_model", "samples.count=0"], "perplexity"),
        (["data=seq2seq", "data.target=mood", "generate.max_length=3"], "exact bleu bleu_lowercase chrf perplexity"),
        (["data.target=price", "data.task=own_models.MeanError"], ""),
    ],
)
def test_each_tasks_metrics_can_be_resampled(reviews, tmp_path, settings, names):
    folder = train(tmp_path, *table(reviews), *TINY, *settings, "trainer.max_epochs=1")
    results, file = folder.results(), folder.row_metrics_file("test")
    kept = [key[5:] for key in results if key.startswith("test/") and read_row_metric(file, key[5:])]
    assert set(kept) == {"loss", *names.split()}
    assert results["interval/test/loss/low"] < results["test/loss"] < results["interval/test/loss/high"]


@pytest.mark.parametrize("outputs", [["the cat sat", "", "ab", "Dogs bark  loudly"], ["a", "b", "xy", "q"], [""] * 4])
def test_chrf_of_drawn_rows_is_sacrebleus(outputs):
    references = [["a cat", "the cat sits"], ["rain", "r"], ["abc", "b"], ["dogs", "Dogs bark"]]
    drawn = [0, 0, 2, 3, 1, 3]
    expected = sacrebleu.corpus_chrf([outputs[n] for n in drawn], [[references[n][k] for n in drawn] for k in (0, 1)])
    metric = chrf_by_row(outputs, references)
    assert RowMetric.of("chrf", *(counts[drawn] for counts in metric.arrays)).value() == pytest.approx(expected.score)
