import gzip
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from support import TINY, prepare, read_csv, refuse, slow_but, table, train
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from runner.data.batch import Padded
from runner.data.held_out import HeldOut
from runner.data.padding import Bucketed, Fixed, Longest
from runner.models.recurrent import Recurrent
from runner.tasks.predictor import Predictor
from runner.tasks.running import run_model
from runner.training.settings import TrainerSettings

MODELS = [["model=gru"], ["model=lstm", "model.layers=2", "model.pooling=[last,mean,max]"], ["tokenizer=word"]]
MODELS += [["model=transformer", "tokenizer=word"]]  # with n-grams, the large weights of `built` saturate its outputs


def built(prepared):
    task = prepared.experiment.make_task(prepared.encoding)
    torch.manual_seed(0)
    model = prepared.experiment.make_model(prepared.sizes(task))
    for each in model.parameters():  # large, so that a leak is too
        torch.nn.init.normal_(each, std=0.4)
    return model, task


def outputs(prepared, model, task, strategy, **settings):
    padding = prepared.encoding.fit_padding(strategy(max_length=24, **settings))
    return Predictor(model, task, padding).score(prepared.corpus.train).predictions


@pytest.mark.parametrize("model", MODELS, ids=lambda each: each[0])
def test_a_masked_rows_output_ignores_padding_side_and_batch_mates(reviews, model):
    # Some titles are empty.
    with prepare(*table(reviews, "stars"), "data.text=[review,title]", *TINY, *model) as prepared:
        parts = (prepared, *built(prepared))
        alone = outputs(*parts, Longest, batch_size=1)
        assert alone.std(axis=0).min() > 1e-3
        for strategy in (Fixed, Longest, Bucketed):
            for side in ("left", "right"):
                padded = outputs(*parts, strategy, side=side, batch_size=13, multiple_of=5)
                np.testing.assert_allclose(padded, alone, atol=1e-5, rtol=0)
        unmasked = [outputs(*parts, Fixed, mask=False, side=side) for side in ("left", "right")]
        assert np.abs(unmasked[1] - alone).max() > 1e-2 and np.abs(unmasked[0] - unmasked[1]).max() > 1e-3


def test_a_bag_is_the_scaled_sum_of_its_real_tokens_embeddings(reviews):
    with prepare(*table(reviews), "tokenizer=word", "model=bag", "padding=fixed", "padding.side=left") as prepared:
        model, batch = built(prepared)[0].eval(), next(prepared.test.batches()).tensors()
    field = batch.fields["review"]
    texts = [model.front.table(ids[real]) for ids, real in zip(field.values, field.mask, strict=True)]
    expected = model.head(torch.stack([each.sum(0) / len(each) ** 0.5 for each in texts]))
    torch.testing.assert_close(model(batch), expected)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_two_one_way_passes_equal_torchs_packed_bidirectional_layer(cell):
    torch.manual_seed(0)
    ours = Recurrent(cell, 5, 4, layers=2, dropout=0, bidirectional=True)
    theirs = getattr(torch.nn, cell.upper())(5, 4, 2, batch_first=True, bidirectional=True)
    for layers, suffix in ((ours.forwards, ""), (ours.backwards, "_reverse")):
        for depth, layer in enumerate(layers):
            for name, weight in layer.named_parameters():
                getattr(theirs, name.replace("l0", f"l{depth}") + suffix).data.copy_(weight)
    values, lengths = torch.randn(4, 9, 5), torch.tensor([3, 9, 1, 6])
    mask = torch.arange(9) < lengths[:, None]
    packed = theirs(pack_padded_sequence(values, lengths, batch_first=True, enforce_sorted=False))[0]
    torch.testing.assert_close(ours(Padded(values, mask)).values[mask], pad_packed_sequence(packed, True)[0][mask])


@pytest.mark.parametrize("model", MODELS, ids=lambda each: each[0])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_dropout_0_turns_all_dropout_off(reviews, model, dropout):
    with prepare(*table(reviews), *TINY, *model, f"model.dropout={dropout}") as prepared:
        network, task = built(prepared)
        batch = next(HeldOut.of(prepared.corpus.train, prepared.encoding, prepared.eval_padding).batches()).tensors()
        first, second = (run_model(network.train(), task, batch).logits for _ in range(2))
        assert torch.equal(first, second) == (dropout == 0)


@pytest.mark.parametrize("model", ["gru", "lstm", "transformer"])
def test_each_model_learns(reviews, tmp_path, model):
    sizes = ["model.hidden=16", "model.dropout=0", "optim.lr=0.02", "padding.batch_size=8", "trainer.max_epochs=6"]
    folder = train(tmp_path, *table(reviews), f"model={model}", *TINY, *sizes)
    assert folder.results()["test/auc"] > 0.95
    assert len(read_csv(folder.predictions_file)) == folder.results()["data/test_rows"]


@pytest.mark.parametrize("kind", ["glove", "fasttext", "gzip-crlf"])
def test_word_vectors_are_copied_and_their_coverage_reported(reviews, tmp_path, kind):
    lines = ["good " + " ".join(["0.5"] * 8), "absent " + " ".join(["1"] * 8), "bad " + " ".join(["-0.25"] * 8)]
    text = "\n".join(["3 8"] * (kind == "fasttext") + lines).encode()
    (tmp_path / "vectors").write_bytes(gzip.compress(text.replace(b"\n", b"\r\n")) if kind == "gzip-crlf" else text)
    settings = [
        *table(reviews),
        "tokenizer=word",
        *TINY,
        f"model.vectors={tmp_path / 'vectors'}",
        "trainer.max_epochs=1",
    ]
    folder = train(tmp_path / "run", *settings, "model.freeze_vectors=true")
    weights = safetensors.torch.load_file(folder.model_dir / "model.safetensors")["front.table.weight"]
    assert [(weights == value).all(1).sum() for value in (0.5, -0.25, 1)] == [1, 1, 0]
    assert folder.results()["vectors/coverage"] == 2 / (len(weights) - 4)
    assert "Set model.embedding=8" in refuse(*settings, "model.embedding=6", f"hydra.run.dir={tmp_path / 'other'}")


def test_ngrams_are_left_out_for_plain_words_word_vectors_and_language_models(reviews, tmp_path):
    def has_ngrams(*overrides):
        with prepare("data=table", f"data.path={reviews}", "data.text=review", *TINY, *overrides) as prepared:
            return "front.ngrams.weight" in built(prepared)[0].state_dict()

    (tmp_path / "vectors").write_text("good" + " 0.5" * 8)
    assert has_ngrams("data.target=mood")
    assert not has_ngrams("data.target=mood", "tokenizer=word")
    assert not has_ngrams("data.target=mood", f"model.vectors={tmp_path / 'vectors'}")
    assert not has_ngrams("data.task=language_model")


ALPHABETS = {"dna": "ACGT", "smiles": "cCnN1(=)", "thai": range(0xE21, 0xE39), "han": range(0x4E00, 0x4F00)}


@pytest.mark.parametrize("script", slow_but(ALPHABETS, "dna", "han"))
def test_the_defaults_find_a_motif_in_text_without_spaces(script, tmp_path):
    alphabet = [chr(each) if isinstance(each, int) else each for each in ALPHABETS[script]]
    rng, size = random.Random(0), 6 if len(alphabet) < 10 else 3
    motif = "".join(rng.choices(alphabet, k=size))
    motifs = [motif, motif.swapcase() if "c" in alphabet else "".join(rng.choices(alphabet, k=size))]
    lines = ["text,label"]
    for number in range(300):
        before, after = ("".join(rng.choices(alphabet, k=rng.randint(0, 10))) for _ in range(2))
        lines.append(f"{before}{motifs[number % 2]}{after},{number % 2}")
    (tmp_path / "rows.csv").write_text("\n".join(lines), encoding="utf-8")
    data = ["data=table", f"data.path={tmp_path / 'rows.csv'}", "data.text=text", "data.target=label"]
    folder = train(tmp_path / "run", *data, "logger=none", "trainer=cpu", "trainer.max_epochs=3")
    assert folder.results()["test/auc"] > 0.95


@pytest.mark.parametrize(
    ("rows", "classes", "batch_size", "epochs", "without_steps"),
    [(9000, 2, 32, 2, 2), (9000, 77, 32, 9, 2), (9000, 77, 64, 18, 2), (700, 77, 32, 20, 8), (50, 77, 32, 32, 32)],
)
def test_automatic_length_follows_steps_and_classes(rows, classes, batch_size, epochs, without_steps):
    assert TrainerSettings(auto_steps=400).epochs(rows, classes, batch_size) == epochs
    assert TrainerSettings().epochs(rows, classes, batch_size) == without_steps  # as in format 1, which lacks the key


def test_a_table_trains_longer_on_more_classes_and_smooths_only_those(reviews):
    def chosen(target):
        with prepare(*table(reviews, target), *TINY, "data.epoch_rows=1600") as prepared:
            return prepared.epochs, prepared.experiment.make_task(prepared.encoding).class_loss.smoothing

    assert chosen("mood") == chosen("[liked,long]") == (6, 0)
    assert chosen("stars") == (8, 0.1)
    assert "max_epochs=auto" in refuse(*table(reviews), "trainer.auto_steps=5", "trainer.max_epochs=1")
