"""The heads that read n-grams directly, against scikit-learn and against plain versions of their losses."""

import random
import re
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.feature_extraction.text import TfidfTransformer
from support import TINY, prepare, refuse, train
from torch.nn import functional

from runner.data.held_out import HeldOut
from runner.training.loop.module import Module


def settings(path, target="stars", text="review"):
    return ["data=table", f"data.path={path}", f"data.text={text}", f"data.target={target}", *TINY]


def built(prepared):
    task = prepared.experiment.make_task(prepared.encoding)
    torch.manual_seed(0)
    model = prepared.experiment.make_model(prepared.sizes(task))
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.4)
    batch = next(HeldOut.of(prepared.corpus.train, prepared.encoding, prepared.eval_padding).batches()).tensors()
    return model, task, batch


def hashed_counts(text, rows):
    counts = Counter()
    for word in re.findall(r"\S+", text):
        for length in range(2, 6):
            for start in range(len(word) + 3 - length):
                number = 0
                for character in f" {word} "[start : start + length]:
                    number = (number * 1_000_003 + ord(character)) % (2**31 - 1)
                counts[number % rows] += 1
    return [counts[row] for row in range(rows)]


def test_the_counts_head_is_linear_in_scikit_learns_sublinear_term_frequencies(reviews):
    with prepare(*settings(reviews, text="[title,review]"), "tokenizer.min_count=1") as prepared:
        model, _, batch = built(prepared)
        rows = prepared.corpus.train.take(batch.rows.numpy())
    head = model.on_counts["head"]
    assert "" in rows["title"].to_pylist()
    features = [
        TfidfTransformer(use_idf=False, sublinear_tf=True)
        .fit_transform([hashed_counts(text, head.rows) for text in rows[name].to_pylist()])
        .toarray()
        for name in ("title", "review")
    ]
    expected = 10 * np.hstack(features) @ head.weight.detach().numpy() + head.bias.detach().numpy()
    np.testing.assert_allclose(model(batch).members[-1].detach(), expected, atol=1e-4)


def test_each_head_learns_from_its_own_loss_and_the_logged_loss_is_the_predictions(reviews):
    with prepare(*settings(reviews), "model.dropout=0", "loss.label_smoothing=0") as prepared:
        model, task, batch = built(prepared)
        total = Module(model, task, prepared, None, None).summed_losses(batch)[0]["loss"]

    def loss(logits):
        return functional.cross_entropy(logits, batch.target, reduction="sum")

    parts = model(batch).members
    mixed = sum(share * part for share, part in zip(model.shares(), parts, strict=True))
    torch.testing.assert_close(model.eval()(batch), mixed)
    torch.testing.assert_close(total, loss(mixed))
    others = [weight for weight in model.parameters() if weight is not model.balance]
    found = torch.autograd.grad(total, [model.balance, *others])
    torch.testing.assert_close(found[0], torch.autograd.grad(loss(mixed), model.balance, retain_graph=True)[0])
    torch.testing.assert_close(found[1:], torch.autograd.grad(sum(map(loss, parts)) / 3, others))


def test_the_heads_that_ignore_order_fade_where_only_order_tells(tmp_path):
    rng, lines = random.Random(0), ["text,label"]
    for number in range(600):
        words = ["cat", "dog"][:: 1 if number % 2 else -1] + [f"w{rng.randrange(30)}" for _ in range(3)]
        lines.append(f"{' '.join(words)},{number % 2}")
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    quick = ["optim.lr=0.03", "model.dropout=0", "trainer.max_epochs=8", "monitor.metric=val/loss"]
    folder = train(tmp_path / "run", *settings(tmp_path / "rows.csv", "label", "text"), *quick)
    balance = safetensors.torch.load_file(folder.model_dir / "model.safetensors")["balance"]
    assert balance > 0.7 and folder.results()["test/accuracy"] == 1 and folder.results()["test/loss"] < 0.05


@pytest.mark.parametrize("other", ["tokenizer=word", "data.target=price"])
def test_only_classifiers_of_spelled_tokens_get_the_heads(reviews, tmp_path, other):
    with prepare(*settings(reviews), other) as prepared:
        assert "balance" not in built(prepared)[0].state_dict()
    asked = ["model.ngram_heads=true", f"hydra.run.dir={tmp_path}"]
    assert "model.ngram_heads is for classifying texts" in refuse(*settings(reviews), other, *asked)


def test_the_heads_train_in_bf16_as_in_float32(reviews, tmp_path):
    def loss(precision):
        quick = ["model.dropout=0", "padding.batch_size=8", "trainer.max_epochs=2", "baseline.linear=false"]
        folder = train(tmp_path / precision, *settings(reviews), *quick, f"trainer.precision={precision}")
        return folder.results()["val/loss"]

    assert loss("bf16-mixed") == pytest.approx(loss("32"), abs=0.02)
