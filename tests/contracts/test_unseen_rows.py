"""A score is of rows that the model has not learned, whatever the task, the source and the route."""

import json

import pytest
from contract_cases import CASES, Row, make_rows
from support import succeed, train

from runner.config.compose import compose
from runner.config.overrides import quote_overrides
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec

# Which rows a run has seen does not depend on its model, so each way to read data takes its first case.
BY_DATA = {(case.data, *(line for line in case.more.split() if line.startswith("data."))): case for case in CASES[::-1]}


def opened(*overrides):
    return OpenData().open(RunSpec.build(compose(quote_overrides(list(overrides), sweep=False))))[1]


def inputs(corpus, *splits):
    tables = (getattr(corpus, split).select(corpus.columns.inputs) for split in splits)
    return ["".join(str(row).lower().split()) for table in tables for row in table.to_pylist()]


@pytest.mark.parametrize("case", list(BY_DATA.values())[::-1], ids=str)
def test_no_route_scores_a_row_that_was_trained_on(case, tmp_path):
    rows = make_rows(30, case.labels, coin_flips=True)
    rows += [Row(row.text.upper().replace(" ", "  "), row.label) for row in rows[:15]]
    data = [*case.data_overrides(tmp_path / "data", rows), "data.val_size=0.2", "data.test_size=0.2"]
    corpus = opened(*data)
    trained_on = set(inputs(corpus, "train"))
    if not corpus.columns.audio:  # those clips differ in their sound
        assert trained_on.isdisjoint(inputs(corpus, "val", "test"))

    steps = [*case.training_overrides(), "trainer.max_epochs=1", "baseline.linear=false"]
    first = train(tmp_path / "first", *data, *case.model_overrides(tmp_path / "base"), *steps)
    file = data[0].partition("=")[2]
    scores = json.loads(succeed("evaluate", first.path, file, "--json").out)
    sources = corpus.train["_source"].to_pylist() if "_source" in corpus.train.column_names else []
    if len(set(sources)) < 2:
        assert scores["data/seen_rows"] == len(corpus.train)
        assert scores["data/test_rows"] == len(corpus.val) + len(corpus.test)
    else:  # the file is the first source's, of which the mixture has left out some copies
        assert scores["data/seen_rows"] >= sources.count(sources[0])
        assert scores["data/test_rows"] >= corpus.test["_source"].to_pylist().count(sources[0])
    assert scores["seen/loss"] > 0 and scores["test/loss"] > 0

    def held_out_ids(corpus):
        return {*corpus.val["_id"].to_pylist(), *corpus.test["_id"].to_pylist()}

    learned = set(corpus.train["_id"].to_pylist())
    assert learned & held_out_ids(opened(*data, "data.split_seed=1"))
    later = opened(*data, "data.split_seed=1", f"init_from={first.path}")
    assert len(later.test) and learned.isdisjoint(held_out_ids(later))


@pytest.mark.parametrize(
    "case", [case for case in BY_DATA.values() if case.data == "text" or "stream" in case.more], ids=str
)
def test_a_streamed_row_is_known_in_a_file_of_its_own(case, streamed, tmp_path):
    rows = make_rows(220, case.labels, coin_flips=True)
    data = [*case.data_overrides(tmp_path / "data", rows[:200]), "data.shuffle_gb=0", "data.epoch_rows=200"]
    steps = [*case.training_overrides(), "trainer.max_epochs=1", "padding.batch_size=100"]
    first = train(tmp_path / "first", *data, *case.model_overrides(tmp_path / "base"), *steps)
    copied = case.data_overrides(tmp_path / "copied", rows[180:])  # 20 rows past the survey, and 20 new ones
    scores = json.loads(succeed("evaluate", first.path, copied[0].partition("=")[2], "--json").out)
    assert (scores.get("data/seen_rows"), scores["data/test_rows"]) == (20, 20)

    def held_out_numbers(*more):
        corpus = opened(*copied, "data.val_size=0.3", "data.test_size=0.3", *more)
        return [int(name.rpartition(":")[2]) for rows in (corpus.val, corpus.test) for name in rows["_id"].to_pylist()]

    assert min(held_out_numbers()) <= 20 < min(held_out_numbers(f"init_from={first.path}"))
