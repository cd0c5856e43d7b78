"""The heads that read n-grams directly, against scikit-learn and against plain versions of their losses."""

import random
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from support import TINY, prepare, refuse, train
from torch.nn import functional

from runner.data.held_out import HeldOut
from runner.data.tokenizers.backoff import Backoff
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


def ngrams_by_token(spellings, lengths, of_tokens):
    """List the n-grams that start in each token, the slow way."""
    text, start, found = "".join(spellings) + " ", 0, []
    for spelling, following in zip(spellings, [*spellings[1:], " "], strict=False):
        cuts = {(first, text[first : first + n]) for first in range(start, start + len(spelling)) for n in lengths}
        found.append([ngram for _, ngram in cuts if re.fullmatch(r" ?[^ ]+ ?", ngram)])
        if of_tokens and spelling != " ":
            found[-1] += [(spelling,)] + [(spelling, following)] * (following != " ")
        start += len(spelling)
    return found


def spelled(prepared, field):
    spellings = prepared.encoding.tokenizer.spellings()
    return [[spellings[token] for token in ids[mask]] for ids, mask in zip(field.values, field.mask, strict=True)]


def test_the_texts_vectors_are_scikit_learns_tf_idf(tmp_path):
    texts = ["the cat sat on the mat", "cats, the cat!", "日本語の本", "語の日", "mat", "ไปรอบนี้ไป", ""]
    tokenizer = Backoff(ngrams=1000, min_count=2)
    tokenizer.fit(pa.chunked_array([texts[:-2]], pa.large_string()), pa.chunked_array([], pa.large_string()))
    tokenizer.save(tmp_path)
    tokenizer.load(tmp_path)
    ids, lengths = tokenizer.encode_chunk(pa.array(texts, pa.large_string()))
    rows = np.split(ids, lengths.cumsum()[:-1])
    padded = np.array([np.pad(row, (lengths.max() - len(row), 0)) for row in rows])
    ours = tokenizer.ngram_finder().matrices(padded, 10, 1000)["texts"].toarray()

    def analyzer(row):
        by_token = ngrams_by_token([tokenizer.spellings()[token] for token in row], range(1, 5), of_tokens=True)
        return [str(ngram) for ngrams in by_token for ngram in ngrams]

    theirs = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True).fit(rows[:-2]).transform(rows).toarray()
    assert ours.any(0).sum() == theirs.shape[1]
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-5)  # the columns are in another order


def test_without_a_vocabulary_a_step_is_the_sum_of_the_hashed_ngrams_that_start_in_its_token(reviews):
    with prepare(*settings(reviews), "tokenizer.ngrams=null", "tokenizer.vocab_size=40") as prepared:
        model, _, batch = built(prepared)
        field, layer = batch.fields["review"], model.front.ngrams
        rows = spelled(prepared, field)

    def vector(ngram):
        number = 0
        for character in ngram:
            number = (number * 1_000_003 + ord(character)) % (2**31 - 1)
        return layer.weight[number % len(layer.weight)]

    for row, sums in zip(rows, layer(field), strict=True):
        for ngrams, found in zip(ngrams_by_token(row, range(2, 6), of_tokens=False), sums, strict=False):
            torch.testing.assert_close(found, sum(map(vector, ngrams), torch.zeros(8)) / max(len(ngrams), 1) ** 0.5)


def test_the_quick_gradient_of_the_tables_is_that_of_torch(reviews):
    with prepare(*settings(reviews, text="[title,review]"), "model.dropout=0") as prepared:
        model, _, batch = built(prepared)

    def gradients(training):
        with torch.set_grad_enabled(training):  # without it, no transposed matrix is made
            fields = {name: model.prepare(field) for name, field in batch.fields.items()}
        assert ("steps_transposed_rows" in fields["title"].derived) == training
        members = model(replace(batch, fields=fields)).members
        tables = [model.front.ngrams.weight, model.on_counts["head"].weight]
        return torch.autograd.grad(torch.stack(members).square().sum(), tables)

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-4, rtol=1e-4)


def test_changed_tokens_are_not_read_with_their_earlier_ngrams(reviews):
    with prepare(*settings(reviews)) as prepared:
        model, _, batch = built(prepared)
    plain = batch.fields["review"]
    ready, hidden = model.eval().prepare(plain), plain.values.clamp(max=1)

    def logits(field):
        return model(replace(batch, fields={"review": field}).map(torch.clone))

    assert torch.equal(logits(ready), logits(plain))
    expected = logits(replace(plain, values=hidden))
    assert torch.equal(logits(replace(ready, values=hidden)), expected)
    ready.values = hidden
    assert torch.equal(logits(ready), expected) and not torch.equal(logits(plain), expected)


def test_the_heads_learn_under_sgd(reviews, tmp_path):
    folder = train(tmp_path, *settings(reviews, "mood"), "optim=sgd", "baseline.linear=false")
    weights = safetensors.torch.load_file(folder.model_dir / "model.safetensors")
    assert folder.results()["test/accuracy"] == 1 and weights["on_counts.head.weight"].abs().max() > 0.05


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
