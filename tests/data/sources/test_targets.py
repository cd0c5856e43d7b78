"""A target is taken for what it is, every setting about it has its effect, and the user is told what was chosen."""

import csv
import json
import random
import re
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from support import TINY, inspect, prepare, read_csv, refuse, succeed, table, train

from runner.data.corpus import ID
from runner.data.rows.cells import Cells, Part
from runner.data.rows.target_reader import TargetKeys
from runner.data.scratch import Scratch
from runner.data.split import TRAIN
from runner.errors import UsageError
from runner.tasks.infer import InferredTarget

BRIEF = [*TINY, "trainer.max_epochs=1"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def written(path, **columns):
    """Write the columns beside a text for each row, and return the settings that read the first as the target."""
    count = len(next(iter(columns.values())))
    frame = pd.DataFrame({"review": [f"w{n % 7} w{n % 5} r{n}" for n in range(count)]} | columns)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)
    return table(path, next(iter(columns)))


class Rows(Part):
    split = TRAIN

    def __init__(self, cells):
        self.table = pa.table({"text": [f"row {n}" for n in range(len(cells))], "y": cells, ID: range(len(cells))})

    def chunks(self, typed=()):
        yield self.table

    def locate(self, row):
        return f"row {row}"

    def numbers(self, cells, column, first_row):
        return np.array([float(cell.replace(",", ".") or "nan") for cell in cells.to_pylist()])


def inferred(cells, separator=None):
    names = {"data.text": ["text"], "data.target": ["y"]}
    return InferredTarget.read(Cells([Rows(cells)], names, None, Scratch(None)), TargetKeys(label_separator=separator))


label_sets = st.lists(st.sets(st.sampled_from(["a", "b c", "é", "it's", "text"])).map(sorted), min_size=2).filter(any)


@seeded
@given(label_sets, st.sampled_from([json.dumps, repr, lambda own: str(np.array(own)), list, "|".join]))
def test_lists_give_the_same_flags_however_they_are_written(rows, spell):
    cells = [spell(own) for own in rows]
    targets = inferred(cells, separator="|" if spell(["a"]) == "a" else None)
    assert (targets.task, list(targets.labels)) == ("multilabel", sorted({label for own in rows for label in own}))
    flags = zip(*(column.to_pylist() for column in targets.values.values()), strict=True)
    assert [[label for label, flag in zip(targets.labels, own, strict=True) if flag] for own in flags] == rows
    assert not any(marked.any() for marked in targets.left_out.values())


@seeded
@given(st.integers(3, 300), st.integers(0, 1), st.integers(2, 5), st.randoms(use_true_random=True))
def test_common_whole_numbers_without_gaps_are_classes(count, first, times, rng):
    ids = [str(first + n) for n in range(count)]
    cells = rng.sample(ids * times, count * times)
    assert (inferred(cells).task, inferred(cells).labels) == ("multiclass", tuple(ids))
    assert inferred([str(3 * int(cell)) for cell in cells]).task == ("regression" if count > 20 else "multiclass")


@seeded
@given(st.integers(0, 2**32), st.sampled_from([1, 2]), st.sampled_from([5, 100, 5000]), st.sampled_from(".,"))
def test_measurements_are_a_regression_with_either_decimal_mark(seed, digits, most, mark):
    values = np.random.default_rng(seed).uniform(0, most, 200).round(digits)
    targets = inferred([f"{value:g}".replace(".", mark) for value in values])
    assert targets.task == "regression" and targets.values["y"].to_pylist() == values.tolist()


@seeded
@given(st.integers(0, 2**32), st.sampled_from(["|", ",", ", ", ";", " "]), st.sampled_from(["abcdef", "012345"]))
def test_joined_labels_are_never_taken_for_classes_or_numbers(seed, separator, names):
    rng = random.Random(seed)
    cells = [separator.join(sorted(rng.sample(names, rng.randint(0, 3)))) for _ in range(60)]
    with pytest.raises(UsageError, match="data.label_separator"):
        inferred(cells)
    assert inferred(cells, separator=separator).labels == tuple(names)


@pytest.mark.parametrize(
    "names",
    [["Yes, often", "Yes, once", "No"], ["good", "very good", "bad", "very bad"], ["[deleted]", "[removed]", "(none)"]],
)
def test_a_class_may_have_a_comma_a_space_or_brackets(names):
    assert inferred(names * 5).labels == tuple(sorted(names))


@pytest.mark.parametrize(
    "cells",
    [["0,5", "1", "2", "4,6", "0", "3,7"], ["0", "1", "2", "4", "1,2,4", ""], ["a|b", "", "b"], ["a b", "a", "b"]],
)
def test_the_advice_on_joined_labels_works_when_pasted(tmp_path, cells):
    given = written(tmp_path / "a.csv", tags=cells * 8)
    advice = shlex.split(re.search(r"set (\S+) for a multilabel", refuse("inspect", *given))[1])
    facts, labels = inspect(*given, *advice), sorted(set(re.findall(r"\w", str(cells))))
    assert (facts["task"], facts["labels"], facts["data/dropped_rows"]) == ("multilabel", labels, 0)


def test_vectors_of_flags_are_read_by_position():
    targets = inferred([[0, 1, 1], [1, 0, 0], [0, 0, 0]])
    assert {name: own.to_pylist() for name, own in targets.values.items()} == {
        "0": [0, 1, 0], "1": [1, 0, 0], "2": [1, 0, 0],
    }  # fmt: skip


@pytest.mark.parametrize(
    ("cell", "task"),
    [
        (lambda n: ["O", "O", "B-PER"], "data=tagging"),
        (lambda n: "O O B-PER" if n % 2 else "O B-LOC O", "data=tagging"),
        (lambda n: [{"role": "user", "content": f"hi {n}"}], "data=chat"),
        (lambda n: f"Well, the answer is a{n} today", "data=seq2seq"),
    ],
)
def test_a_target_of_another_kind_points_to_its_task(tmp_path, cell, task):
    assert task in refuse("inspect", *written(tmp_path / "a.jsonl", y=[cell(n) for n in range(30)]))


def test_whole_numbers_that_could_be_either_are_announced(capsys):
    inferred([str(n) for n in range(77)] * 3)
    assert "77 whole numbers from 0 to 76, which are taken as classes" in capsys.readouterr().err
    assert inferred([str(n) for n in range(40)] + ["0", "1"] * 200).task == "regression"
    assert "data.task=multiclass" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [20_000, 36_000])
def test_twelve_thousand_named_classes_are_accepted(rows):
    assert len(inferred([f"c{n % 12_000}" for n in range(rows)]).labels) == 12_000


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_an_empty_cell_is_left_out_of_the_loss_and_the_metrics(tmp_path, task):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(np.where(rng.random((120, 3)) < 0.3, np.nan, rng.integers(0, 2, (120, 3))), columns=[*"abc"])
    given = [*written(tmp_path / "a.csv", **truth), "data.target=[a,b,c]", f"data.task={task}", "data.test_size=0.4"]
    folder = train(tmp_path / "run", *given, *BRIEF, "refresh=augment", "refresh.workers=0")
    results, predicted = folder.results(), pd.read_csv(folder.path / "predictions.csv", index_col=0)
    assert results["data/dropped_rows"] == truth.isna().all(axis=1).sum()
    truth = truth.loc[predicted.index]
    pairs = [(truth[name].dropna(), predicted[name][truth[name].notna()]) for name in "abc"]
    if task == "regression":
        pooled = [np.concatenate(side) for side in zip(*pairs, strict=True)]
        expected = {"rmse": metrics.root_mean_squared_error(*pooled), "mae": metrics.mean_absolute_error(*pooled)}
    else:
        by_row = [(row.dropna(), predicted.loc[name][row.notna()]) for name, row in truth.iterrows()]
        expected = {
            "auc": np.mean([metrics.roc_auc_score(*pair) for pair in pairs]),
            "f1": np.mean([metrics.f1_score(known, scores > 0.5) for known, scores in pairs]),
            "loss": np.mean([metrics.log_loss(*pair, labels=[0, 1]) for pair in by_row]),
            "accuracy": np.mean([(known == (scores > 0.5)).all() for known, scores in by_row]),
        }
    assert {name: results[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("more", [["data.task=binary", "data.class_weights=balanced"], ["data.target=[a,b]"]])
def test_soft_labels_are_learned_as_they_are(tmp_path, more):
    soft = pd.DataFrame(np.random.default_rng(0).random((60, 2)).round(2), columns=["a", "b"])
    folder = train(tmp_path / "run", *written(tmp_path / "a.csv", **soft), *more, *BRIEF, "data.test_size=0.3")
    predicted = pd.read_csv(folder.path / "predictions.csv", index_col=0).rename(columns={"1": "a"})
    names = [name for name in "ab" if name in predicted]
    scores, truth = predicted[names].to_numpy(), soft.loc[predicted.index, names].to_numpy()
    loss = -(truth * np.log(scores) + (1 - truth) * np.log(1 - scores)).mean()
    assert folder.results()["test/loss"] == pytest.approx(loss, abs=1e-4)
    assert folder.results()["test/auc"] == pytest.approx(metrics.roc_auc_score(truth >= 0.5, scores), abs=1e-4)


def test_row_weights_follow_their_rows_and_a_held_out_file_may_lack_them(tmp_path):
    given = written(tmp_path / "a.csv", y=["a", "b"] * 20, w=[n / 4 for n in range(40)])
    written(tmp_path / "b.csv", y=["a", "b"] * 3)
    with prepare(
        *given, "data.row_weight=w", f"data.test_path={tmp_path / 'b.csv'}", "refresh=resample", "refresh.workers=0"
    ) as prepared:
        window = prepared.pipeline.window(0, 0, None)
        ids = np.array(window.table[ID].to_pylist(), dtype=int)[window.items.rows]
        assert window.items.row_weights.tolist() == (ids / 4).tolist()
    given = written(tmp_path / "c.csv", y=["a", "b"] * 20, w=[1] * 39 + [-1])
    assert "line 41" in refuse("inspect", *given, "data.row_weight=w")


def test_the_positive_class_is_printed_and_can_be_chosen(tmp_path):
    labels = ["abusive" if n % 5 == 0 else "normal" for n in range(100)]
    given = [*written(tmp_path / "a.csv", y=labels), "data.test_size=0.3"]
    outcome = succeed(*given, *BRIEF, "data.positive=abusive", f"hydra.run.dir={tmp_path / 'run'}")
    assert "The positive class is 'abusive'" in outcome.err
    rows, results = read_csv(tmp_path / "run/predictions.csv"), json.loads((tmp_path / "run/results.json").read_text())
    truth, predicted = (
        [labels[int(row["id"])] == "abusive" for row in rows],
        [float(row["abusive"]) > 0.5 for row in rows],
    )
    assert results["test/f1"] == pytest.approx(metrics.f1_score(truth, predicted))
    assert results["test/f1_macro"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    default = inspect(*given)
    assert (default["data/positive"], default["data/test_digest"]) == ("normal", results["data/test_digest"])
    assert "Name 'abusive' or 'normal'" in refuse("inspect", *given, "data.positive=rude")


def test_a_mixture_has_the_labels_of_all_its_lists(tmp_path):
    written(tmp_path / "a.csv", y=["a|b", "a"] * 10, w=[2] * 20)
    written(tmp_path / "b.csv", review=[f"other {n}" for n in range(20)], y=["b|c", "c"] * 10)
    sources = [f"+data.sources.{name}.path={tmp_path / name}.csv" for name in "ab"]
    given = ["data=mix", "data.text=review", "data.target=y", "data.label_separator=|", "+data.sources.a.row_weight=w"]
    with prepare(*given, *sources) as prepared:
        rows, corpus = prepared.corpus.train.to_pylist(), prepared.corpus
    assert corpus.labels == ("a", "b", "c")
    found = {(row["_source"], row["a"], row["b"], row["c"], row["_weight"]) for row in rows}
    assert found == {("a", 1, 1, 0, 2), ("a", 1, 0, 0, 2), ("b", 0, 1, 1, 1), ("b", 0, 0, 1, 1)}


def test_class_weights_reach_an_own_task_or_are_refused(reviews, tmp_path):
    given = [*table(reviews, "stars"), *BRIEF, "data.class_weights={1:5}"]
    assert "data.class_weights" in refuse(
        *given, "data.task=own_target_code.Unweighted", f"hydra.run.dir={tmp_path / 'a'}"
    )
    train(tmp_path / "b", *given, "data.task=own_target_code.Focal", "trainer.max_epochs=0")


def test_a_transform_gets_text_or_the_columns_own_types(tmp_path):
    given = written(tmp_path / "a.jsonl", toxic=[0, 1] * 20, tags=[["x", "y"]] * 40)
    given += ["data.extra=tags", "refresh.workers=0", "data.val_size=0", "data.test_size=0", "--json"]

    def outcome(*transforms):
        result = succeed("inspect", *given, f"refresh.transforms=[{','.join(transforms)}]")
        return json.loads(result.out), result.err

    facts, told = outcome("own_target_code.twice_if_one")
    assert facts["epoch/items"] == 40 and "twice_if_one changed nothing" in told and "typed: true" in told
    for transform in ("{_target_:own_target_code.twice_if_one,typed:true}", "own_target_code.twice_if_text"):
        facts, told = outcome(transform)
        assert facts["label_counts"] == {"0": 20, "1": 40} and "changed nothing" not in told
    facts, _ = outcome("own_target_code.tag_from_json", "{_target_:own_target_code.tag_from_list,typed:true}")
    assert set(facts["items"]) == {"xseen"} and facts["label_counts"] == {"0": 0, "1": 40}


@pytest.mark.parametrize(
    "arguments",
    [
        "workspace --dry-run --project a --project b",
        "predict . --out a --out b",
        "inspect --epoch 0 --epoch 1",
    ],
)
def test_a_repeated_flag_is_refused(arguments):
    assert "is given twice" in refuse(*arguments.split())


def test_cut_off_tokens_and_untrained_weights_are_announced(tmp_path):
    given = [*written(tmp_path / "a.csv", y=["a", "b"] * 20, review=[f"{n}" + " w" * 23 for n in range(40)]), *BRIEF]
    given.append("tokenizer=word")  # so that a text has a token for each of its 24 words
    told = succeed(*given, "padding.max_length=12", f"hydra.run.dir={tmp_path / 'a'}").err
    assert "padding.max_length cuts off 50% of the tokens" in told and "untrained" not in told
    advice = re.search(r"set (padding.max_length=\d+)", told)[1]
    told = succeed(*given, advice, "trainer.max_epochs=0", f"hydra.run.dir={tmp_path / 'b'}").err
    assert "untrained" in told and "cuts off" not in told
