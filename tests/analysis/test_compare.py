"""compare, on run folders that are written here."""

import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import uuid
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from scipy import stats

from runner.analysis.comparison import compare
from runner.analysis.figures import band, read_curves
from runner.commands.compare import main
from runner.errors import UsageError
from runner.runs.folder import RunFolder
from runner.runs.row_metrics import RowMetric, write_row_metrics

PADDING = {
    "fixed": {"_target_": "Fixed", "mask": True, "max_length": 200},
    "bucketed": {"_target_": "Bucketed", "mask": True, "max_length": 200, "buckets": None},
}
FIXED = [0.900, 0.930, 0.870, 0.950, 0.910]
BUCKETED = [0.911, 0.939, 0.882, 0.958, 0.920]  # Far inside the seeds' spread, and plain once paired.
AWKWARD = "=$a^$ </td><script>document.title='ran'</script><b>|[bold]*x* _y_ \\input{z} 5% &amp; \x1b[2J"


def write_run(folder, auc=0.9, *, seed=0, padding="fixed", given=None, implied=None, results=None, epochs=0):
    """`given` are the user's overrides; `implied` are set by a file or an option."""
    config = {
        "seed": seed,
        "name": folder.name,
        "data": {"path": "rows.csv", "split_seed": 0, "fold": None, "limit": None},
        "tokenizer": {"vocab_size": 100},
        "padding": dict(PADDING[padding]),
        "model": {"dropout": 0.1},
        "choice": {"data": "toxic", "padding": padding, "model": "gru"},
    }
    for key, value in ((given or {}) | (implied or {})).items():
        group, _, name = key.rpartition(".")
        (config.setdefault(group, {}) if group else config)[name] = value
    overrides = [f"{key.removeprefix('choice.')}={value}" for key, value in (given or {}).items()]
    stored = {
        "format": 1,
        "status": "finished",
        "seed": seed,
        "name": folder.name,
        "run_id": uuid.uuid4().hex,
        "overrides": overrides,
        "monitor": "val/auc",
        "monitor/mode": "max",
        "task": "multilabel",
        "val/auc": auc,
        "test/auc": auc - 0.01,
        "val/loss": 1 - auc,
        "test/loss": 1.01 - auc,
        "data/origin": "path",
        "data/digest": "abc",
        "padding/share": 0.5,
        "time/train_s": 10.0 + seed,
        "speed/real_tokens_per_s": 1000.0,
    }
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / "results.json").write_text(json.dumps(stored | (results or {})))
    points = [
        {"step": epoch, "progress/epoch": epoch, "val/auc": auc - 0.1 / epoch, "train/loss": 1 / epoch}
        for epoch in range(1, epochs + 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(point) + "\n" for point in points))


def write_seeds(root, scores, **settings):
    for seed, auc in enumerate(scores):
        write_run(root / str(len(list(root.glob("[0-9]*")))), auc, **({"seed": seed} | settings))


@pytest.fixture
def sweep(tmp_path):
    write_seeds(tmp_path / "sweep", FIXED)
    write_seeds(tmp_path / "sweep", BUCKETED, padding="bucketed")
    return tmp_path / "sweep"


def labels(comparison):
    return sorted(each.label for each in comparison.variants)


def meetings(comparison):
    return {(each.variant.label, each.baseline.label) for each in comparison.contrasts}


def says(comparison, phrase):
    return any(phrase in note for note in comparison.notes)


def test_json_is_unrounded_and_equals_scipy(sweep, capsys):
    assert main(["--baseline", "padding=fixed", str(sweep), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    best, (difference,) = printed["variants"][0], printed["differences"]
    assert (best["variant"], best["n"], best["time/train_s"]) == ("padding=bucketed", 5, 12)
    assert best["test/auc"] == pytest.approx(np.mean(BUCKETED) - 0.01)
    assert (best["low"], best["high"]) == pytest.approx(stats.ttest_1samp(BUCKETED, 0).confidence_interval(), rel=1e-12)
    expected = stats.ttest_rel(BUCKETED, FIXED)
    assert difference["p_holm"] == pytest.approx(expected.pvalue, rel=1e-9)
    assert (difference["difference_low"], difference["difference_high"]) == pytest.approx(
        expected.confidence_interval()
    )
    assert (difference["difference"], difference["verdict"]) == (pytest.approx(0.01), "better")
    assert any("not the luck of the split" in note for note in printed["notes"])


@pytest.mark.parametrize(
    ("metric", "verdict", "first", "beside"),
    [
        ("val/loss", "worse", "fixed", "test/loss"),
        ("val/wer", "worse", "fixed", None),
        ("memory/peak_mb", "worse", "fixed", "test/auc"),
        ("padding/truncated_share", "worse", "fixed", "test/auc"),
        ("speed/real_tokens_per_s", "better", "bucketed", "test/auc"),
        ("test/auc/loss", "better", "bucketed", None),
        ("val/mine", "higher", "bucketed", None),
    ],
)
def test_a_higher_value_is_judged_by_the_metrics_direction(tmp_path, metric, verdict, first, beside):
    for padding, values in ("fixed", FIXED), ("bucketed", BUCKETED):
        for seed, value in enumerate(values):
            write_run(tmp_path / f"{padding}{seed}", seed=seed, padding=padding, results={metric: value})
    found = compare([tmp_path], ["padding=fixed"], metric)
    assert found.contrasts[0].verdict == verdict
    assert (found.variants[0].label, found.metric.test_key) == (f"padding={first}", beside)


def test_the_monitors_own_mode_decides(tmp_path):
    for padding, value in ("fixed", 1), ("bucketed", 2):
        mine = {"monitor": "val/mine", "monitor/mode": "min", "val/mine": value}
        write_run(tmp_path / padding, padding=padding, results=mine)
    assert compare([tmp_path]).variants[0].label == "padding=fixed"


@pytest.mark.parametrize(
    ("scores", "p", "words"),
    [
        (FIXED, 1.0, "cannot tell: identical scores"),
        ([0.99], None, "no verdict: only one seed"),
        ([0.91, 0.925, 0.88], pytest.approx(stats.ttest_rel([0.91, 0.925, 0.88], FIXED[:3]).pvalue), "rules out a"),
    ],
)
def test_weak_evidence_is_called_weak(tmp_path, capsys, scores, p, words):
    write_seeds(tmp_path, FIXED)
    write_seeds(tmp_path, scores, padding="bucketed")
    found = compare([tmp_path], ["padding=fixed"])
    assert found.contrasts[0].p_holm == p
    assert says(found, "that both sides have") == (len(scores) < 5)
    assert found.ranks() == ([1, 1] if scores == FIXED else [1, 2])
    main([str(tmp_path), "--baseline", "padding=fixed"])
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(("key", "words"), [("data.fold", "Folds share"), ("data.split_seed", "Splits share")])
def test_pairs_by_split_whatever_the_folders_order(tmp_path, key, words):
    sizes = {"data/train_rows": 8000, "data/val_rows": 2000}
    for index in range(5):
        write_run(tmp_path / f"a{index}", FIXED[index], given={key: index}, results=sizes)
        write_run(tmp_path / f"b{4 - index}", BUCKETED[index], padding="bucketed", given={key: index}, results=sizes)
    found = compare([tmp_path], ["padding=fixed"])
    corrected = stats.ttest_rel(BUCKETED, FIXED).statistic * np.sqrt((1 / 5) / (1 / 5 + 2000 / 8000))
    assert found.contrasts[0].p == pytest.approx(2 * stats.t.sf(corrected, 4))
    assert says(found, words) and not says(found, "held-out")


def test_compares_within_each_setting_of_the_other_keys(tmp_path):
    for padding, dropout in ("fixed", 0), ("bucketed", 0.0), ("fixed", 1e-3), ("bucketed", 1e-3), ("bucketed", 0.5):
        write_seeds(tmp_path, FIXED[:2], padding=padding, given={"model.dropout": dropout})
    found = compare([tmp_path], ["padding=fixed"])
    assert meetings(found) == {
        (f"padding=bucketed model.dropout={each}", f"padding=fixed model.dropout={each}") for each in (0, 0.001)
    }
    assert says(found, "No finished baseline has the other settings of: padding=bucketed model.dropout=0.5.")
    against_one = compare([tmp_path], ["padding=fixed", "model.dropout=1e-3"])
    assert [each.baseline.label for each in against_one.contrasts] == ["padding=fixed model.dropout=0.001"] * 4


def test_a_key_of_one_option_does_not_keep_it_from_the_baseline(tmp_path):
    write_seeds(tmp_path, FIXED[:2])
    for buckets in None, 4, [8, 16]:
        write_seeds(tmp_path, FIXED[:2], padding="bucketed", given={"padding.buckets": buckets})
    assert meetings(compare([tmp_path], ["padding=fixed"])) == {
        (f"padding=bucketed padding.buckets={each}", "padding=fixed") for each in ("null", "4", "[8,16]")
    }
    for typed, spelled in ("null", "null"), ("[8, 16]", "[8,16]"):
        found = compare([tmp_path], [f"padding.buckets={typed}"])
        assert {baseline for _, baseline in meetings(found)} == {f"padding=bucketed padding.buckets={spelled}"}


def test_an_arm_names_its_variant_and_its_keys_still_work_as_baselines(tmp_path):
    for padding in PADDING:
        for mask in True, False:
            arm = {"choice.arm": f"{padding}_{'masked' if mask else 'bare'}"}
            write_seeds(tmp_path, FIXED[:2], padding=padding, given=arm, implied={"padding.mask": mask})
    assert len(compare([tmp_path], ["arm=fixed_bare"]).contrasts) == 3
    assert meetings(compare([tmp_path], ["padding.mask=false"])) == {
        (f"arm={each}_masked", f"arm={each}_bare") for each in PADDING
    }


def test_a_setting_that_changed_along_with_an_option_is_never_hidden(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", padding="bucketed", implied={"model.dropout": 0.3})
    write_run(tmp_path / "c", padding="bucketed", given={"model.dropout": 0.3})
    assert says(compare([tmp_path / "a", tmp_path / "b"]), "these differ too: model.dropout.")
    found = compare([tmp_path / "a", tmp_path / "c"], ["padding=fixed"])
    assert labels(found) == ["padding=bucketed model.dropout=0.3", "padding=fixed model.dropout=0.1"]
    assert says(found, "differ from their baseline in model.dropout too")


def test_only_keys_that_can_change_a_result_make_variants(tmp_path):
    inert = {"cache_dir": "x", "checkpoint.every_n_steps": 3, "logger.project": "p", "choice.logger": "none"}
    inert |= {"refresh.workers": 2, "trainer.enable_progress_bar": False, "trainer.log_every_n_steps": 1}
    inert |= {"trainer.profiler": "simple", "data.path": "moved.csv", "data.origin": "hub"}
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", seed=1, given=inert)
    assert labels(compare([tmp_path])) == ["all runs"]
    write_run(tmp_path / "c", seed=2, implied={"padding.max_length": "200"})
    assert labels(compare([tmp_path])) == ['padding.max_length="200"', "padding.max_length=200"]


@pytest.mark.parametrize("other", [{"data/digest": "def"}, {"data/origin": "sample"}])
@pytest.mark.parametrize("padding", PADDING)
def test_refuses_other_data_under_the_same_data_settings(sweep, other, padding):
    write_run(sweep / "other", seed=9, padding=padding, given={"model.dropout": 0.2}, results=other)
    with pytest.raises(UsageError, match="other .* ran on different data"):
        compare([sweep])


@pytest.mark.parametrize(
    ("given", "results", "words"),
    [
        ({"choice.data": "smiles"}, {"data/digest": "def"}, "read different data"),
        ({"data.limit": 100}, {}, "different held-out rows (data.limit)"),
        ({"data.mine": 100}, {"data/val_rows": 7}, "different held-out rows"),
        ({"tokenizer.vocab_size": 50}, {"val/perplexity": 9.0}, "across tokenizers"),
        ({"tokenizer.vocab_size": 50}, {"val/wer": 0.5}, "across tokenizers"),
        ({"model.dropout": 0}, {"monitor": "val/f1"}, "by different scores"),
    ],
)
def test_cautions_against_unlike_scores(tmp_path, given, results, words):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", padding="bucketed")
    assert not says(compare([tmp_path], metric="val/loss"), words)
    write_run(tmp_path / "c", given=given, results=results)
    assert says(compare([tmp_path], metric="val/loss"), words)


def test_never_counts_a_run_twice(sweep):
    shutil.copytree(sweep / "0", sweep.parent / "z_copy")
    write_run(sweep.parent / "z_rerun", FIXED[0])
    found = compare([sweep, sweep / "0", sweep.parent])
    assert [len(each.runs) for each in found.variants] == [5, 5]
    assert [each.detail for each in found.left_out] == [f"a {kind} of {sweep / '0'}" for kind in ("copy", "rerun")]
    write_run(sweep.parent / "z_other_score", 0.5)
    with pytest.raises(UsageError, match="the same run twice"):
        compare([sweep.parent])


def test_lists_every_job_that_gave_no_score(sweep):
    write_run(sweep / "10", seed=10, results={"status": "failed", "error": "out of memory"})
    write_run(sweep / "11", seed=11, results={"status": "interrupted"})
    write_run(sweep / "12", seed=12, results={"val/auc": None})
    write_run(sweep / "13", seed=13)
    (sweep / "13" / "results.json").unlink()
    (sweep / "sweep.json").write_text(json.dumps({"format": 1, "jobs": [[f"seed={each}"] for each in range(15)]}))
    write_run(sweep / "wandb" / "files", seed=20)
    found = compare([sweep.parent])
    assert len(found.runs) == 10
    assert {Path(each.path).name: (each.status, each.detail) for each in found.left_out} == {
        "10": ("failed", "out of memory"),
        "11": ("interrupted", ""),
        "12": ("no score", "has no val/auc"),
        "13": ("unfinished", "still running, or killed"),
        "14": ("not started", ""),
    }
    with pytest.raises(UsageError, match="No run has finished(.|\n)*out of memory"):
        compare([sweep / "10"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--baseline padding", "KEY=VALUE"),
        ("--baseline pading=fixed", "Did you mean 'padding'"),
        ("--baseline padding=fixd", "Did you mean 'fixed'"),
        ("--baseline padding=[", "no finished run has that value"),
        ("--baseline seed=0", "never makes a variant"),
        ("--baseline model=gru", "holds for every"),
        ("--baseline padding=fixed --baseline padding=bucketed", "meets all"),
        ("--metric val/acu", "Did you mean 'val/auc'"),
        ("--metric status", "has a number for"),
        ("--out {sweep}/report.pdf", "ends in one of"),
        ("--out {sweep}/0/results.json/report.md", "Cannot write"),
        ("{sweep}/nowhere", "not a folder"),
        ("{sweep}/empty", "holds no run"),
        ("padding=fixed", "--baseline padding=fixed"),
    ],
)
def test_mistakes_name_their_fix(sweep, arguments, words):
    (sweep / "empty").mkdir()
    with pytest.raises(UsageError, match=words):
        main([str(sweep), *(each.format(sweep=sweep) for each in arguments.split())])


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("results.json", '{"format": 1000}', "Upgrade runner"),
        ("results.json", '{"format', "damaged"),
        ("config.yaml", "seed: !!python/object/apply:os.getpid []", "damaged"),
    ],
)
def test_refuses_files_that_it_cannot_trust(sweep, file, text, words):
    (sweep / "0" / file).write_text(text)
    with pytest.raises(UsageError, match=words):
        compare([sweep])


def test_a_narrow_terminal_loses_no_number(sweep, capsys, monkeypatch):
    main([str(sweep), "--baseline", "padding=fixed"])
    wide = capsys.readouterr().out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    main([str(sweep), "--baseline", "padding=fixed"])
    narrow = capsys.readouterr().out
    assert narrow.count("padding=bucketed") > wide.count("padding=bucketed") == 2
    assert all(word in narrow for word in wide.split() if word[-1].isdigit())


def test_curves_are_averaged_only_where_every_run_has_points(tmp_path):
    write_run(tmp_path / "a", 0.9, epochs=2)
    write_run(tmp_path / "b", 0.7, seed=1, epochs=4)
    epochs, mean, sd = band([read_curves(run, ["val/auc"])["val/auc"] for run in compare([tmp_path]).runs])
    assert (list(epochs), list(mean)) == ([1, 2], pytest.approx([0.7, 0.75]))
    assert list(sd) == pytest.approx([stats.tstd([0.9, 0.7])] * 2)


def test_a_margin_adds_the_verdict_the_same(sweep):
    def verdict(margin):
        return compare([sweep], margin=margin).contrasts[0].verdict  # with no baseline, the first variant is one

    assert (verdict(0.02), verdict(0.011)) == ("the same within 0.02", "better")


@pytest.mark.parametrize(("split", "verdict"), [("val", "no verdict"), ("test", "better")])
def test_redrawn_validation_texts_get_no_verdict(tmp_path, split, verdict):
    digests = {"data/val_digest": "a", "data/test_digest": "b"}
    write_seeds(tmp_path, FIXED, implied={"refresh.splits": ["train"], "refresh.transforms": []}, results=digests)
    redrawn = {"refresh.splits": ["train", "val"], "refresh.transforms": ["mine.respell"]}
    write_seeds(tmp_path, BUCKETED, padding="bucketed", implied=redrawn, results=digests)
    found = compare([tmp_path], ["padding=fixed"], f"{split}/auc")
    assert found.contrasts[0].verdict == verdict
    assert says(found, "picked each run's checkpoint") == (split == "val")


def test_several_metrics_share_one_table_and_one_correction(sweep, capsys, tmp_path):
    flags = ["--metric", "val/auc", "--metric", "test/loss", "--baseline", "padding=fixed"]
    main([str(sweep), *flags, "--out", str(tmp_path / "all.json"), "--out", str(tmp_path / "paper.tex")])
    assert "padding=bucketed 5 0.9220 ± 0.0288 0.0880 ± 0.0288" in " ".join(capsys.readouterr().out.split())
    (loss,) = json.loads((tmp_path / "all.json").read_text())["further_metrics"]
    assert loss["differences"][0]["p_holm"] == pytest.approx(2 * stats.ttest_rel(BUCKETED, FIXED).pvalue)
    paper = (tmp_path / "paper.tex").read_text()
    assert paper.count(r"\textbf") == 2 and r"\textbf{\boldmath 0.0880 $\pm$ 0.0288}" in paper
    assert r"\caption{" in paper and r"\label{tab:results}" in paper


def test_rows_judge_two_single_runs(tmp_path):
    generator = np.random.default_rng(0)
    losses = generator.exponential(size=400) + np.array([[0.1], [0.0]]) + 0.3 * generator.normal(size=(2, 400))
    for padding, seed, own in zip(PADDING, (0, 1), losses, strict=True):
        results = {"monitor": "val/loss", "monitor/mode": "min", "test/loss": float(own.mean())}
        write_run(tmp_path / padding, seed=seed, padding=padding, results=results)
    folders = [tmp_path / padding for padding in PADDING]
    with pytest.raises(UsageError, match="holds no rows for test/loss"):
        compare(folders, rows=True)
    for folder, own in zip(folders, losses, strict=True):
        write_row_metrics(RunFolder(folder).row_metrics_file("test"), {"loss": RowMetric.mean(own)})
    (contrast,) = compare(folders, rows=True).contrasts
    expected = stats.bootstrap([losses[1] - losses[0]], np.mean, rng=0).confidence_interval
    assert (contrast.difference.low, contrast.difference.high) == pytest.approx(expected, abs=0.003)
    assert contrast.verdict == "better"


@pytest.mark.parametrize(("rows", "verdict"), [(20, "cannot tell"), (1000, "the same within 0.01")])
def test_agreeing_on_a_few_rows_does_not_make_two_models_the_same(tmp_path, rows, verdict):
    for padding in PADDING:
        write_run(tmp_path / padding, padding=padding, results={"test/accuracy": 1.0})
        hits = RowMetric.mean(np.ones(rows, dtype=bool))
        write_row_metrics(RunFolder(tmp_path / padding).row_metrics_file("test"), {"accuracy": hits})
    (contrast,) = compare([tmp_path], metric="test/accuracy", rows=True, margin=0.01).contrasts
    assert contrast.verdict == verdict
    exact = stats.binomtest(0, rows).proportion_ci(0.9).high  # the most rows that may differ, at 95% on one side
    assert contrast.difference.high == pytest.approx(exact, rel=0.1)


def test_rows_are_drawn_in_their_groups_and_get_no_verdict_where_those_were_not_stored(tmp_path, capsys):
    groups = np.repeat(np.arange(10), 40)
    for padding, losses in zip(PADDING, (np.zeros(400), (groups < 2) * 1.0), strict=True):
        results = {"test/loss": float(losses.mean())}
        write_run(tmp_path / padding, padding=padding, implied={"data.group": "author"}, results=results)
        write_row_metrics(RunFolder(tmp_path / padding).row_metrics_file("test"), {"loss": RowMetric.mean(losses)})
    main([str(tmp_path), "--rows", "--metric", "test/loss"])
    assert "no verdict: the runs did not store their rows' groups" in capsys.readouterr().out
    grouped = {"loss": RowMetric.mean(losses).in_groups(groups * 7)}
    write_row_metrics(RunFolder(tmp_path / padding).row_metrics_file("test"), grouped)
    (contrast,) = compare([tmp_path], metric="test/loss", rows=True).contrasts
    expected = stats.ttest_1samp([1, 1] + [0] * 8, 0).confidence_interval()
    assert (contrast.difference.low, contrast.difference.high) == pytest.approx(expected, abs=0.02)
    assert contrast.verdict == "cannot tell"


def test_equal_differences_of_a_score_that_moves_in_steps_prove_nothing(tmp_path):
    """An F1 takes large steps on many rows if a class is rare."""
    for seed, (padding, f1) in itertools.product((0, 1), zip(PADDING, (0.8, 0.9), strict=True)):
        results = {"val/f1": f1, "data/val_rows": 5000}
        write_run(tmp_path / f"{padding}{seed}", seed=seed, padding=padding, results=results)
    assert compare([tmp_path], ["padding=fixed"], "val/f1").contrasts[0].verdict == "cannot tell"


@pytest.mark.parametrize(
    ("key", "words"), [("version/runner", "version of runner is 2 in 1, 3 in 1"), ("commit", "commit is 2 in 1, 3")]
)
def test_runs_of_different_code_are_not_pooled_unsaid(tmp_path, key, words):
    write_run(tmp_path / "a", results={key: "2"})
    assert not says(compare([tmp_path]), "different code")
    write_run(tmp_path / "b", seed=1, results={key: "3"})
    assert says(compare([tmp_path]), words)


@pytest.mark.parametrize(("linear", "green"), [(0.99, False), (0.5, True)])
def test_better_is_not_green_while_a_simple_baseline_wins(tmp_path, linear, green):
    write_seeds(tmp_path, FIXED, results={"baseline/linear/val/auc": linear})
    write_seeds(tmp_path, BUCKETED, padding="bucketed", results={"baseline/linear/val/auc": linear})
    main([str(tmp_path), "--baseline", "padding=fixed", "--out", str(tmp_path / "report.html")])
    page = (tmp_path / "report.html").read_text().partition("</style>")[2]
    assert ('class="better"' in page) == ("#1a7f37" in page) == green
    assert ("No variant beats the TF-IDF linear model" in page) == ("but does not beat" in page) == (not green)


def test_a_label_is_short_and_a_baseline_is_taken_as_it_was_swept(tmp_path):
    for number, (typed, lr) in enumerate([("runs/a/lm", 0.00812345678912), ("runs/b/lm", 0.00812445678912)]):
        implied = {"init_from": f"/elsewhere/{typed}", "optim.lr": lr, "data.class_weights": {"a": number}}
        results = {"overrides": [f"init_from={typed}", f"optim.lr={lr}", f"data.class_weights={{a:{number}}}"]}
        write_seeds(tmp_path, FIXED[:2], implied=implied, results=results)
    first, second = "init_from=a/lm optim.lr=0.008123", "init_from=b/lm optim.lr=0.008124"
    for baseline in (
        *("init_from=runs/a/lm", "init_from=a/lm", "init_from=/elsewhere/runs/a/lm"),
        *("optim.lr=0.00812345678912", "optim.lr=0.008123", "data.class_weights={a:0}"),
    ):
        (pair,) = meetings(compare([tmp_path], [baseline]))
        assert [set(label.split()) for label in pair] == [set(second.split()), set(first.split())]


def test_the_report_opens_with_the_answer_folds_long_tables_and_plots_a_search(tmp_path):
    facts = {"data/train_rows": 8000, "data/val_rows": 1000, "data/test_rows": 900, "baseline/linear/val/auc": 0.95}
    write_seeds(tmp_path, FIXED, results=facts)
    write_seeds(tmp_path, BUCKETED, padding="bucketed", results=facts)
    (tmp_path / "5/classes.csv").write_text("label,f1\n" + "".join(f"class{n},0.5\n" for n in range(75)))
    trials = [
        {"folder": str(n), "values": {"optim.lr": 10.0**-n, "padding": name}, "status": status, "scores": scores}
        for n, (name, status, scores) in enumerate([("fixed", "pruned", [0.6]), ("bucketed", "finished", [0.7, 0.9])])
    ]
    space = {"optim.lr": {"low": 1e-3, "high": 1, "log": True}, "padding": {"choices": list(PADDING)}}
    search = {"format": 3, "metric": "val/auc", "rungs": [0.5, 1], "space": space, "trials": trials}
    search |= {"best": trials[1]["values"], "best_trial": "1", "importance": {"optim.lr": 0.25, "padding": 0.75}}
    search["confirmed"] = {"runs": [str(number) for number in range(10)], "baseline": ["padding=fixed"]}
    (tmp_path / "search.json").write_text(json.dumps(search))
    main([str(tmp_path), "--out", str(tmp_path / "report.html")])
    text = (tmp_path / "report.html").read_text()
    for words in (
        "The data is rows.csv, with 8,000 training, 1,000 validation and 900 test rows.",
        "tried 2 settings, stopped 1 of them early, and chose optim.lr=0.1 padding=bucketed.",
        "padding=bucketed has the best val/auc: 0.9220",
        "is better than padding=fixed, beyond noise: the difference is +0.0100",
        "The winner does not beat the TF-IDF linear model, whose val/auc is 0.9500.",
    ):
        assert words in text.partition("<table>")[0]
    shown, _, folded = text.partition("<details>")
    assert (shown.count(">class"), folded.partition("</details>")[0].count(">class")) == (6, 69)
    assert {"padding (importance 75%)", "optim.lr (importance 25%)", "stopped at 50%"} <= set(Page(text).texts["text"])


def test_imports_nothing_slow(sweep):
    slow = "{'torch', 'matplotlib', 'scipy.stats', 'wandb', 'pandas'}"
    code = f"import sys, runner.commands.compare as c; c.main(sys.argv[1:]); sys.exit({slow} & set(sys.modules) or 0)"
    done = subprocess.run([sys.executable, "-c", code, sweep], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Every format, for runs whose keys, values and errors look like markup."""
    root = tmp_path_factory.mktemp("awkward")
    write_seeds(root, FIXED[:3], given={"-k": "$a^$<b>"}, epochs=2)
    write_seeds(root, BUCKETED[:2], given={"-k": "_plain"}, epochs=3)
    write_seeds(root, [0.5], seed=7, results={"status": "failed", "error": AWKWARD})
    (root / "0" / "metrics.jsonl").write_text("damaged\n")
    files = [f"--out={root}/report.{suffix}" for suffix in ("html", "md", "tex", "csv")]
    assert main([str(root), "--baseline=-k=_plain", *files]) == 0
    return root


LABEL, SPELLED = "-k=$a^$<b>", AWKWARD.replace("\x1b", "\\x1b")


def test_text_stays_text_in_the_terminal(awkward, capsys):
    main([str(awkward)])
    assert SPELLED in capsys.readouterr().out


def test_text_stays_text_in_markdown(awkward):
    page = Page(MarkdownIt().enable("table").render((awkward / "report.md").read_text()))
    assert {LABEL, SPELLED} <= set(page.texts["td"])


def test_text_stays_text_in_latex(awkward):
    text = (awkward / "report.tex").read_text()
    assert r"k=\$a\textasciicircum{}\$\textless{}b\textgreater{} & 3 & 0.9000 $\pm$ 0.0300" in text
    assert r"\_y\_ \textbackslash{}input\{z\} 5\% \&amp;" in text


def test_csv_holds_the_table_and_no_formula(awkward):
    best, other = csv.DictReader((awkward / "report.csv").read_text().splitlines())
    assert (other["variant"], other["baseline"], best["verdict"]) == (f"'{LABEL}", f"'{LABEL[:3]}_plain", "")
    assert float(other["difference"]) == pytest.approx(-0.01)


def check_report(page):
    assert {LABEL, SPELLED} <= set(page.texts["td"])
    assert page.tags.count("svg") == page.texts["text"].count(LABEL) == 3
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert page.texts["h2"][2:] == ["Learning curves", "Quality against time", "Config differences", "Left out"]


def test_text_stays_text_in_the_report(awkward):
    check_report(Page((awkward / "report.html").read_text()))


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_a_browser_shows_the_report(awkward, tmp_path):
    # The report holds no script and allows none, so the measuring is done by a page around it.
    frame = tmp_path / "frame.html"
    frame.write_text(
        f"""<iframe src="{(awkward / "report.html").as_uri()}" width="800" onload="
        const page = this.contentDocument.documentElement;
        const drawn = [...page.querySelectorAll('svg')].every(each => each.getBoundingClientRect().height > 50);
        document.title = `drawn ${{drawn}}, fits ${{page.scrollWidth <= page.clientWidth}}`;
        document.body.replaceWith(page.querySelector('body'))"></iframe>"""
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *(f"--{each}" for each in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = Page(subprocess.run([*command, frame.as_uri()], capture_output=True, text=True, timeout=120).stdout)
    assert page.texts["title"] == ["drawn true, fits true"]
    check_report(page)
