"""What every field and every task has to keep to, and what a task from outside the package can do."""

import json
import pkgutil
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from speech_support import audio, write_clips, write_table
from support import TESTS, TINY, inspect, prepare, read_csv, refuse, table, train
from tagging_support import write_conll

import runner
from runner.analysis.metric import choose_metric
from runner.analysis.records import read_runs
from runner.config.build import build_tokenizer
from runner.data import fields, scratch
from runner.data.encoding import Encoding, store_field
from runner.data.held_out import HeldOut
from runner.data.items import Items, Tokens
from runner.data.padding import BatchPlan, Longest
from runner.data.padding.collate import collate
from runner.data.targets import RowTarget, SequenceTarget
from runner.runs.folder import read_yaml
from runner.tasks.base import mean_over_cells
from runner.tasks.kinds import KINDS
from runner.tasks.predictor import Predictor
from runner.training.loop.module import Module

COLUMNS = ["data.text=[review,title]", "data.categorical=[shop]", "data.numeric=[weight]"]


def tags_of(words):
    return " ".join("high" if int(word[1:]) >= 4 else "low" for word in words.split())


@pytest.fixture(scope="module")
def examples(reviews, tmp_path_factory):
    """The overrides of a small run for each kind of task. A new kind adds its line here."""
    folder, rng = tmp_path_factory.mktemp("fields"), random.Random(0)
    write_table(folder / "clips.tsv", write_clips(folder, 20))
    lines = ["words,tags"]
    for number in range(100):
        words = " ".join(f"w{rng.randrange(8)}" for _ in range(rng.randint(5, 14)))
        tags = ["?" if place == 1 or number % 10 == 0 else tag for place, tag in enumerate(tags_of(words).split())]
        lines.append(f"{words},{' '.join(tags)}")
    (folder / "tags.csv").write_text("\n".join(lines))
    turns = [{"prompt": row["review"][:20], "completion": row["mood"]} for row in read_csv(reviews)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, turns)))
    pairs = [f"data.path={reviews}", "data.text=[title,id]", "data.target=mood", "generate.max_length=4"]
    own = ["data.text=words", "data.task=own_fields.Tagging", "tokenizer=word", "padding.max_length=4"]
    return {
        "binary": [*table(reviews), *COLUMNS, "data.class_weights=balanced"],
        "multiclass": [*table(reviews, "shop"), "data.text=null", "data.pair=[review,title]"],
        "multilabel": [*table(reviews, "[liked,long]")],
        "regression": [*table(reviews, "price"), *COLUMNS, "data.target_scale=log"],
        "language_model": [*table(reviews, "null"), "data.task=language_model", "padding.max_length=8"],
        "masked_lm": [*table(reviews, "null"), "data.task=masked_lm", "padding.max_length=8"],
        "embedding": [*table(reviews, "title"), "data.task=embedding"],
        "ctc": audio(folder / "clips.tsv"),
        "tagging": ["data=tagging", f"data.path={write_conll(folder / 'trips.conll')}", "padding.max_length=5"],
        "seq2seq": ["data=seq2seq", *pairs],
        "chat": ["data=chat", f"data.path={folder / 'chats.jsonl'}", "generate.max_length=4"],
        "word_tags": [*table(folder / "tags.csv", "tags"), *own],
    }


@pytest.fixture(scope="module", params=[*KINDS, "word_tags"])
def prepared(request, examples):
    with prepare(*examples[request.param], *TINY) as prepared:
        assert prepared.corpus.task == request.param
        yield prepared


def arrays(items, padding):
    """Every array of one batch that holds all the items."""
    plan = BatchPlan(np.arange(len(items)), padding.widths(padding.kept(items.lengths)).max(axis=0))
    found = []
    collate(items, plan, padding).map(found.append)
    return found


def assert_same_batch(one, other, padding):
    for first, second in zip(arrays(one, padding), arrays(other, padding), strict=True):
        np.testing.assert_array_equal(first, second, strict=True)


def test_the_examples_cover_every_field(examples):
    seen = set()
    for overrides in examples.values():
        with prepare(*overrides, *TINY) as prepared:
            seen |= {type(field).__module__.rpartition(".")[2] for field in prepared.encoding.fields}
    modules = {module.name for module in pkgutil.iter_modules(fields.__path__)}
    assert modules - seen <= {"base", "needs", "target"}  # these have no field that reads an input


def test_a_saved_encoding_gives_the_same_batches(prepared, tmp_path):
    encoding, rows = prepared.encoding, prepared.corpus.val
    encoding.save(tmp_path)
    loaded = Encoding.load(tmp_path, replace(encoding.tokenizer))
    assert loaded.fields == encoding.fields and loaded.tokenizer_files == encoding.tokenizer_files
    assert_same_batch(loaded.encode(rows), encoding.encode(rows), prepared.eval_padding)
    assert loaded.describe(rows) == encoding.describe(rows) and len(loaded.describe(rows)) == len(rows)


def test_rows_from_the_cache_equal_rows_encoded_alone(prepared):
    encoding, places = prepared.encoding, np.array([1, 4, 4, 9])
    rows = prepared.corpus.train.take(places)
    cached = encoding.encode_part(rows, prepared.pipeline.precomputed, places)
    assert_same_batch(cached, encoding.encode(rows), prepared.eval_padding)


def test_fitting_in_chunks_changes_nothing(prepared, examples, monkeypatch):
    monkeypatch.setattr(scratch, "SLICE_ROWS", 7)
    monkeypatch.setattr(scratch, "MOST_BYTES_IN_MEMORY", 100)
    with prepare(*examples[prepared.corpus.task], *TINY) as chunked:
        assert chunked.encoding.fields == prepared.encoding.fields


def test_a_task_scores_each_row_once_whatever_its_batch(prepared):
    task, rows = prepared.experiment.make_task(prepared.encoding), prepared.corpus.train.slice(0, 9)
    model = prepared.experiment.make_model(prepared.sizes(task))
    alone = prepared.encoding.fit_padding(Longest(batch_size=1, max_length=prepared.eval_padding.max_length))
    together, apart = (Predictor(model, task, padding).score(rows) for padding in (prepared.eval_padding, alone))
    assert together.rows.tolist() == list(range(9)) and together.counts.tolist() == apart.counts.tolist()
    np.testing.assert_allclose(together.losses, apart.losses, rtol=1e-4)

    unlabelled = Predictor(model, task, prepared.eval_padding).score(rows.drop_columns(task.target.columns))
    assert task.table(unlabelled) == task.table(together)
    metrics = {name.partition("/")[0] for name in task.report(together, rows)}
    assert task.monitor in task.all_directions and set(task.all_directions) <= metrics
    counts = {"tokens", "words", "not_in_loss", "inputs", "decoded"}
    assert metrics - set(task.all_directions) <= counts


def test_a_loss_prints_nothing_keeps_nothing_and_follows_row_weights(prepared, capsys):
    task = prepared.experiment.make_task(prepared.encoding)
    model = prepared.experiment.make_model(prepared.sizes(task)).eval()
    batch = next(HeldOut.of(prepared.corpus.train, prepared.encoding, prepared.eval_padding).batches()).tensors()
    module, before = Module(model, task, prepared, None, None), repr(vars(task))
    capsys.readouterr()
    terms, count = module.summed_losses(batch)
    doubled, same_count = module.summed_losses(replace(batch, row_weights=torch.full((len(batch.rows),), 2.0)))
    assert terms["loss"] > 0 and doubled["loss"] == 2 * terms["loss"] and same_count == count
    assert count in (batch.target_mask.sum(), len(batch.rows))
    assert capsys.readouterr() == ("", "") and repr(vars(task)) == before


def test_a_task_from_outside_brings_its_kind_its_field_and_its_directions(examples, tmp_path):
    overrides = [*examples["word_tags"], *TINY, "optim.lr=0.05", "padding.batch_size=16", "trainer.max_epochs=3"]
    folder = train(tmp_path / "run", *overrides)
    results = folder.results()
    assert (results["task"], results["monitor"], results["monitor/mode"]) == ("word_tags", "val/mistakes", "min")
    assert results["data/dropped/untagged"] > 0 and results["padding/lost_token_share"] == 0
    assert results["test/mistakes"] == 0 < results["test/right"]
    assert len(read_csv(folder.predictions_file)) == results["data/test_rows"]
    assert choose_metric(read_runs([folder.path])[0], "test/right").mode == "max"

    long = "w0 w7 w7 w1 w5 w2 w2 w2 w6 w3 w4"
    assert runner.load(folder.path, trust_code=True).predict([long]) == [tags_of(long)]
    assert inspect(*overrides)["labels"] == ["high", "low"]
    with prepare(*overrides) as prepared:
        held_out = HeldOut.of(prepared.corpus.val.slice(0, 1), prepared.encoding, prepared.eval_padding)
        (batch,) = held_out.batches()
        words = batch.fields["words"]
        assert sorted(words.extras["word_numbers"][words.mask]) == list(range(words.mask.sum()))
        assert not batch.target_mask[words.extras["word_numbers"] == 1].any()


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_clips_go_with_a_target_of_a_table(task, tmp_path):
    rows = [row | {"words": len(row["sentence"].split())} for row in write_clips(tmp_path, 30)]
    overrides = [*audio(write_table(tmp_path / "clips.tsv", rows)), "data.target=words", f"data.task={task}"]
    folder = train(tmp_path / "run", *overrides, "model.hidden=8", "trainer.max_steps=2")
    tested = read_csv(folder.predictions_file)
    loaded = runner.load(folder.path).predict([tmp_path / "clips" / row.pop("id") for row in tested])
    predicted = [list(answer.values()) if task == "multiclass" else [answer] for answer in loaded]
    np.testing.assert_allclose(predicted, [list(map(float, row.values())) for row in tested], atol=1e-4)
    assert folder.results()["task"] == task and "baseline/constant/test/loss" in folder.results()


def test_an_own_kind_without_a_field_is_refused(examples, monkeypatch):
    monkeypatch.setattr("own_fields.Tagging.target_field", None)
    assert "needs a `target_field`" in refuse("inspect", *examples["word_tags"])


@pytest.mark.parametrize("name", ["finished/model", "language_model", "speech_model"])
def test_a_format_1_encoding_keeps_every_stored_value(name, tmp_path):
    folder = TESTS / "format_1" / name
    old, tokenizer = json.loads((folder / "encoding.json").read_text()), read_yaml(folder / "config.yaml")
    migrated = Encoding.load(folder, build_tokenizer(tokenizer))
    state = {key: value for field in migrated.fields for key, value in store_field(field)["state"].items()}
    stored = {**old["target"], **old["categories"], **old["quantiles"], **old.get("speech", {})}
    stored.pop("named_classes")
    assert all(state[key] == value for key, value in stored.items() if value)
    migrated.save(tmp_path)
    assert Encoding.load(tmp_path, build_tokenizer(tokenizer)).fields == migrated.fields


def test_a_stored_encoding_cannot_import_a_module(prepared, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    prepared.encoding.save(tmp_path)
    saved = json.loads((tmp_path / "encoding.json").read_text())
    saved["fields"][0]["class"] = "planted.Field"
    (tmp_path / "encoding.json").write_text(json.dumps(saved))
    with pytest.raises(runner.UsageError, match=r"planted\.Field"):
        Encoding.load(tmp_path, prepared.encoding.tokenizer)


def test_the_budget_counts_a_planned_target():
    rng = np.random.default_rng(0)
    prompts, answers = (Tokens.end_to_end(np.ones(900), rng.integers(1, 30, 30), 0, (0, 0)) for _ in range(2))
    items = Items({"prompt": prompts}, {}, SequenceTarget(answers, planned=True), np.arange(30))
    padding = Longest(batch_tokens=120).for_fields({"prompt": None, "answer": None})
    for plan in padding.plan(items.lengths, rng):
        batch = collate(items, plan, padding)
        assert batch.fields["prompt"].values.size + batch.target.values.size == plan.positions <= 120
        assert batch.target_mask.sum(1).tolist() == answers.lengths[plan.items].tolist()


def test_empty_cells_stay_out_of_the_loss():
    known = np.array([[True, True], [False, True], [False, False]])
    items = Items({}, {}, RowTarget(np.zeros((3, 2), np.float32), known), np.arange(3))
    padding = Longest().for_fields({})
    batch = collate(items, padding.cut(np.arange(3), items.lengths)[0], padding).tensors()
    losses, counts = mean_over_cells(torch.tensor([[1.0, 3.0], [100.0, 5.0], [100.0, 100.0]]), batch)
    assert losses.tolist() == [2, 5, 0] and counts.tolist() == [1, 1, 0] and (batch.target_mask.numpy() == known).all()
