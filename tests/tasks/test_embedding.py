"""Embeddings: the loss against a plain one, and the vectors and scores against `sentence-transformers`."""

import json
import random

import numpy as np
import pytest
import torch
from rank_support import succeed_as_ranks
from support import prepare, read_csv, refuse, succeed, train
from tiny_checkpoints import write_checkpoint

import runner
from runner.data.corpus import NEGATIVES
from runner.data.held_out import HeldOut
from runner.runs.folder import RunFolder
from runner.tasks.embedding import mining
from runner.tasks.embedding import task as embedding
from runner.tasks.predictor import Predictor
from runner.tasks.running import run_model

library = pytest.importorskip("sentence_transformers")
TEXTS = ["w1 w2 w3", "w7", "w4 w4 w9 w30 w2 w11 w12 w13 w14 w15 w16 w17 w18 w19"]


def write_pairs(path, count=60, seed=0):
    """Queries share matches, every third has several, and a row has up to two negatives."""
    rng = random.Random(seed)
    matches = [" ".join(f"w{n}" for n in rng.sample(range(40), rng.randint(1, 12))) for _ in range(25)]
    queries = [" ".join(f"w{n}" for n in rng.sample(range(40), rng.randint(3, 9))) for _ in range(count)]
    rows = [
        {"q": query, "m": rng.sample(matches, 1 if number % 3 else 3), "n": rng.sample([*matches, "a b"], number % 3)}
        for number, query in enumerate(queries)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def pairs(tmp_path):
    data = ["data=pairs", f"data.path={write_pairs(tmp_path / 'pairs.jsonl')}", "data.text=q", "data.target=m"]
    return [*data, "data.test_size=0.3", "logger=none", "trainer.accelerator=cpu", "trainer.max_epochs=1"]


def published(folder, pooling, include_prompt=True, family="bert"):
    """A checkpoint as the library saves it."""
    from sentence_transformers.sentence_transformer import modules

    network = modules.Transformer(str(write_checkpoint(folder / "network", family)))
    layers = [network, modules.Pooling(16, pooling, include_prompt=include_prompt)]
    prompts = {"query": "good a ", "document": "bad "}
    library.SentenceTransformer(modules=layers, prompts=prompts, device="cpu").save(
        str(folder / "base"), create_model_card=False
    )
    return ["model=pretrained", f"model.name={folder / 'base'}"]


def assert_same_vectors(ours, theirs):
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode_query(TEXTS, normalize_embeddings=True), atol=1e-5)
    of_matches = theirs.encode_document(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(ours.embed(TEXTS, matches=True), of_matches, atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "include_prompt"),
    [("cls", True), (("lasttoken", "max", "cls", "mean", "weightedmean", "mean_sqrt_len_tokens"), False)],
)
def test_a_checkpoint_keeps_its_pooling_and_prompts(pairs, pooling, include_prompt, tmp_path):
    model = published(tmp_path, pooling, include_prompt)
    run = train(tmp_path / "run", *pairs, *model, "trainer.max_epochs=0", "padding.side=left")
    succeed("export", run.path, "--out", tmp_path / "out")
    for folder in ("base", "out"):
        assert_same_vectors(runner.load(run.path), library.SentenceTransformer(str(tmp_path / folder), device="cpu"))


def test_the_export_gives_our_vectors_and_the_librarys_evaluator_our_scores(pairs, tmp_path, monkeypatch):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    monkeypatch.setattr(embedding, "_CELLS_AT_ONCE", 100)
    settings = ["data.negative=n", "padding.max_length=12", "padding.batch_size=20", "optim.lr=0.01"]
    run = train(tmp_path / "run", *pairs, *published(tmp_path, "mean"), *settings)
    succeed("export", run.path, "--out", tmp_path / "out")
    ours, theirs = runner.load(run.path), library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert_same_vectors(ours, theirs)
    np.testing.assert_allclose(ours.predict(TEXTS), theirs.encode(TEXTS), atol=1e-5)

    with prepare(*pairs) as prepared:
        rows, right = prepared.corpus.test.to_pylist(), {}
    for row in rows:
        right.setdefault(row["q"], set()).add(row["m"])
    matches = {row["m"]: row["m"] for row in rows}
    assert len(matches) > 10 and max(map(len, right.values())) == 3
    found = InformationRetrievalEvaluator({query: query for query in right}, matches, right, write_csv=False)(theirs)
    for name, its_name in {
        "recall_at_1": "recall@1",
        "recall_at_10": "recall@10",
        "mrr": "mrr@10",
        "ndcg": "ndcg@10",
    }.items():
        assert run.results()[f"test/{name}"] == pytest.approx(found[f"cosine_{its_name}"], abs=1e-6)
    assert len(read_csv(run.path / "scored.csv")) == len(rows) and run.results()["padding/lost_token_share"] > 0


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_loss_is_against_the_distinct_texts_that_are_wrong_for_the_query(pairs, pretrained, tmp_path):
    model = published(tmp_path, "mean") if pretrained else []
    with prepare(*pairs, *model, "data.negative=n", "model.dropout=0", "padding.batch_size=24") as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
        network, rows = prepared.experiment.make_model(prepared.sizes(task)), prepared.corpus.train.to_pylist()
        items = prepared.encoding.encode(prepared.corpus.train)
        planned = HeldOut.of(prepared.corpus.train, prepared.encoding, prepared.eval_padding)
        batch = next(HeldOut(planned.table, items, planned.padding, planned.plans).batches())
        losses = run_model(network.train(), task, batch).training_losses()[0].tolist()
        predictor, in_batch = Predictor(network, task, prepared.eval_padding), [rows[place] for place in batch.rows]
        texts = sorted({text for row in in_batch for text in (row["m"], *row[NEGATIVES])})
        cosines = predictor.embed([row["q"] for row in in_batch]) @ predictor.embed(texts, matches=True).T
    assert any(row[NEGATIVES] for row in in_batch) and len({row["m"] for row in in_batch}) < len(in_batch)
    for row, loss, scores in zip(in_batch, losses, cosines, strict=True):
        right, by_text = {other["m"] for other in rows if other["q"] == row["q"]}, dict(zip(texts, scores, strict=True))
        logits = 20 * torch.tensor([by_text[row["m"]], *(by_text[text] for text in texts if text not in right)])
        assert loss == pytest.approx(-logits.log_softmax(0)[0].item(), abs=1e-4)


def test_two_ranks_learn_what_one_batch_of_both_does(pairs, tmp_path):
    settings = [*pairs, "data.negative=n", "model.dropout=0", "optim=sgd", "trainer.max_epochs=2"]
    whole = train(tmp_path / "one", *settings, "padding.batch_size=80")
    succeed_as_ranks(2, *settings, "padding.batch_size=40", "trainer.devices=2", f"hydra.run.dir={tmp_path / 'two'}")
    one, two = (
        [point[key] for point in run.metrics() if "train/loss" in point for key in ("train/loss", "train/grad_norm")]
        for run in (whole, RunFolder(tmp_path / "two"))
    )
    assert 40 < whole.results()["data/train_rows"] < 80 and len(one) == 4 and two == pytest.approx(one, rel=1e-4)


def test_hard_negatives_are_the_nearest_wrong_matches(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(mining, "_CELLS_AT_ONCE", 100)
    plain, mined = (train(tmp_path / name, *pairs, f"refresh={name}") for name in ("never", "hard_negatives"))
    assert plain.results()["weights/digest"] != mined.results()["weights/digest"]
    model = runner.load(mined.path)
    with prepare(*pairs, "data.negative=n") as prepared:
        table, columns = prepared.corpus.train, prepared.corpus.columns
        rows, after = table.to_pylist(), mining.hard_negatives(table, np.random.default_rng(0), model, columns, 2, 2)
    matches = sorted({row["m"] for row in rows})
    cosines = model.embed(table["q"]) @ model.embed(matches, matches=True).T
    for row, negatives, scores in zip(rows, after[NEGATIVES].to_pylist(), cosines, strict=True):
        right = {other["m"] for other in rows if other["q"] == row["q"]}
        nearest = [matches[place] for place in np.argsort(-scores) if matches[place] not in right]
        assert negatives[:-2] == row[NEGATIVES] and set(negatives[-2:]) == set(nearest[:2])


def test_a_model_that_gives_one_vector_for_all_texts_gains_nothing_by_the_ties(pairs):
    with prepare(*pairs) as prepared:
        task, rows = prepared.experiment.make_task(prepared.encoding), prepared.corpus.test
        model = prepared.experiment.make_model(prepared.sizes(task))
        model.head[-1].weight.data.zero_()
        assert Predictor(model, task, prepared.eval_padding).test(rows)["test/recall_at_1"] < 0.3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.negative=m", "has another role"),
        ("data.negative=none_such", "data.negative"),
        ("data.text=[q,n]", "one column under data.text"),
        ("padding.batch_tokens=500", "each other's negatives"),
    ],
)
def test_what_cannot_apply_is_refused(pairs, override, message, tmp_path):
    assert message in refuse(*pairs, override, f"hydra.run.dir={tmp_path / 'run'}")
