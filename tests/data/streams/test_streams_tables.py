"""Labelled tables in a mixture."""

from collections import Counter

import pytest
from source_support import run_context
from stream_support import run, write

from runner.data.corpus import ID, SOURCE
from runner.data.parsers.table import TableMix
from runner.data.source import Member
from runner.errors import UsageError


@pytest.fixture
def mix(tmp_path):
    write(tmp_path / "a.csv", ["text,label", *(f"{('bad', 'good')[n % 2]} a{n},{n % 2}" for n in range(200))])
    rows = (f"{('neg', 'pos')[n % 2]};{('bad', 'good')[n % 2]} {'ab'[n >= 50]}{n};{n}.5" for n in range(100))
    write(tmp_path / "b.csv", ["mood;review;price", *rows])

    def mix(b, **settings):
        sources = {
            "a": Member(path=str(tmp_path / "a.csv"), weight=3),
            "b": Member(path=str(tmp_path / "b.csv"), **{"text": "review", "target": "mood", **b}),
        }
        return TableMix(
            context=run_context(), name="mix", sources=sources, text="text", target="label", **settings
        ).open()

    return mix


def test_unlike_tables_are_mixed_under_one_set_of_names(mix):
    corpus = mix({"rename_labels": {"neg": 0, "pos": 1}}, epoch_rows=400)
    (window,) = run(corpus)
    assert (corpus.task, corpus.labels) == ("binary", ("0", "1"))
    assert Counter(window.rows[SOURCE].to_pylist()) == {"a": 300, "b": 100}
    assert {(row["text"].split()[0], row["label"]) for row in window.rows.to_pylist()} == {("bad", "0"), ("good", "1")}
    assert len(set(corpus.test[ID].to_pylist())) == 30
    assert corpus.dropped["copy_of_held_out"] > 0  # the tables share 50 texts
    assert not {*window.rows["text"].to_pylist()} & {*corpus.val["text"].to_pylist(), *corpus.test["text"].to_pylist()}


def test_listed_classes_may_differ_between_tables(mix):
    corpus = mix({}, labels=["pos", "neg", 0, 1])
    assert (corpus.task, corpus.labels) == ("multiclass", ("pos", "neg", "0", "1"))


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ({}, "classes 0, 1 and the others neg, pos.*rename_labels"),
        ({"rename_labels": {"negative": 0}}, "no class 'negative'"),
        ({"text": "reveiw"}, "Source b .*under data.sources.b.*data.text.*Did you mean 'review'"),
        ({"target": "price"}, "a is binary and source b regression"),
        ({"numeric": "price"}, "data.sources.b.numeric"),
    ],
)
def test_tables_that_do_not_match_are_refused(mix, b, message):
    with pytest.raises(UsageError, match=message):
        mix(b)
