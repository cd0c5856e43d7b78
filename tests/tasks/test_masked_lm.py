"""Masked language models: the masks, the loss against that of `transformers`, and what a run can start."""

import numpy as np
import pytest
import torch
import transformers
from contract_cases import Case
from support import TINY, prepare, refuse, slow_but, table, train
from tiny_checkpoints import FAMILIES, ROBERTA, SIZES, write_checkpoint

import runner
from runner.data.held_out import HeldOut
from runner.tasks.running import run_model

LETTERS = np.array(list("abcdefghijklmnop"))
ENCODERS = {
    **{family: {} for family in ("bert", "roberta", "deberta", "deberta-v2", "electra")},
    "distilbert": {},
    "modernbert": {"num_hidden_layers": 2, "local_attention": 4},
}


def masked(reviews, *more):
    return [*table(reviews, "null"), "data.task=masked_lm", "logger=none", "trainer.accelerator=cpu", *more]


def masks(items):
    """For each text, by its tokens: the tokens that the model is shown, and which of them count."""
    (tokens,), by_row = items.sequences.values(), {}
    for row, start, length in zip(items.rows, tokens.starts, tokens.lengths, strict=True):
        arrays = items.target.values, tokens.values, items.target.mask
        by_row.setdefault(row, []).extend(zip(*(array[start : start + length] for array in arrays), strict=True))
    return {own[0]: own[1:] for own in (tuple(zip(*steps, strict=True)) for steps in by_row.values())}


def test_training_masks_follow_the_refresh_and_held_out_masks_never_change(reviews):
    def drawn(*more):
        with prepare(*masked(reviews, *TINY, "tokenizer=word", "tokenizer.min_count=1", *more)) as prepared:
            epochs = [masks(prepared.pipeline.window(epoch, 0, None).items) for epoch in range(3)]
            return epochs, [masks(prepared.val(epoch).items) for epoch in range(2)]

    fixed, val = drawn()
    fresh, same_val = drawn("refresh.every_n_epochs=2", "padding=packed", "padding.max_length=7")
    seeded, also_same = drawn("refresh.every_n_epochs=1", "seed=1")
    assert fixed[0] == fixed[1] == fixed[2] == fresh[0] == fresh[1] != fresh[2] and fixed[0] != seeded[0] != seeded[1]
    assert [val[0]] * 5 == [val[1], *same_val, *also_same]

    texts = [(text, *mask) for epoch in (*seeded, fresh[2], fixed[0]) for text, mask in epoch.items()]
    assert all(any(counted) for _, _, counted in texts)
    truth, shown, counted = map(np.concatenate, zip(*texts, strict=True))
    assert (shown == truth)[~counted].all() and counted.mean() == pytest.approx(0.155, abs=0.015)
    hidden, kept = (shown[counted] == 2).mean(), (shown == truth)[counted].mean()
    assert (hidden, kept) == pytest.approx((0.8, 0.1), abs=0.035)


@pytest.mark.parametrize("family", slow_but(list(ENCODERS), "roberta", "deberta-v2", "modernbert"))
def test_the_loss_is_that_of_transformers_however_the_rows_are_padded(reviews, tmp_path, family, monkeypatch):
    monkeypatch.setitem(FAMILIES, "electra", FAMILIES["bert"])
    monkeypatch.setitem(FAMILIES, "distilbert", (SIZES | {"hidden_dim": 16}, ROBERTA))
    checkpoint = write_checkpoint(tmp_path, family, "AutoModelForMaskedLM", **ENCODERS[family])
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint)
    settings = masked(reviews, "model=pretrained", f"model.name={checkpoint}", "padding.max_length=16")
    for padding in ("padding=bucketed", "padding.side=left", "padding=packed"):
        with prepare(*settings, padding) as prepared:
            task = prepared.experiment.make_task(prepared.encoding)
            model = prepared.experiment.make_model(prepared.sizes(task)).eval()
            held_out = HeldOut.of(prepared.corpus.train.slice(0, 8), prepared.encoding, prepared.eval_padding)
        items, (tokens,), expected = held_out.items, held_out.items.sequences.values(), 0
        for start, length in zip(tokens.starts, tokens.lengths, strict=True):
            ids, truth, counted = (
                torch.tensor(array[None, start : start + length]).long()
                for array in (tokens.values, items.target.values, items.target.mask)
            )
            assert (ids[0, 0], ids[0, -1], counted[0, 0], counted[0, -1]) == (2, 3, 0, 0) and length <= 16
            if counted.any():
                expected += theirs(ids, labels=truth.masked_fill(counted == 0, -100)).loss * counted.sum()
        for needs_logits in (True, False):
            model.zero_grad()
            passes = [run_model(model, task, batch, needs_logits=needs_logits) for batch in held_out.batches()]
            (loss := sum(done.training_losses()[0].sum() for done in passes)).backward()
            torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
        tables = [network.get_input_embeddings().weight for network in (model.network, theirs)]
        torch.testing.assert_close(tables[0].grad, *torch.autograd.grad(expected, tables[1]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", ["lstm", "bert"])
def test_the_output_layer_runs_at_the_masked_places_only(tmp_path, model, monkeypatch):
    with prepare(*Case("text", model, "data.task=masked_lm").overrides(tmp_path)) as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
        network, batch = prepared.experiment.make_model(prepared.sizes(task)), next(prepared.test.batches())
    linear, shapes = torch.nn.functional.linear, []
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: shapes.append(out := linear(*given)) or out)
    run_model(network, task, batch).training_losses()
    places = sum(output[..., 0].numel() for output in shapes if output.shape[-1] == task.num_outputs)
    assert 0 <= places - batch.target.mask.sum() <= 1 < batch.target.mask.sum() < batch.fields["text"].mask.sum() / 2


@pytest.mark.parametrize("model", ["transformer", "bert"])
def test_a_run_starts_a_classifier_and_a_tagger(tmp_path, model):
    first = train(tmp_path / "first", *Case("text", model, "data.task=masked_lm").overrides(tmp_path))
    trained = runner.load(first.path)
    assert trained.predict(["", "w11 w12"])[0] == {"loss": None, "tokens": 0}
    encoder = {
        name: weight for name, weight in trained.model.state_dict().items() if "backbones" in name or "bert" in name
    }
    for case in (Case("classes", model), Case("tagged", model)):
        data = case.data_overrides(tmp_path / "rows")
        run = train(tmp_path / case.data, *data, f"init_from={first.path}", "trainer.max_epochs=0", "logger=none")
        weights = runner.load(run.path).model.state_dict()
        assert len(encoder) > 10 and all(torch.equal(weights[name], weight) for name, weight in encoder.items())


def test_a_model_that_cannot_fill_masks_is_refused(reviews, tmp_path):
    llama = ["model=pretrained", f"model.name={write_checkpoint(tmp_path, 'llama')}"]
    assert "no masked language model" in refuse(*masked(reviews, *llama), f"hydra.run.dir={tmp_path}/run")
    assert "samples.count cannot apply" in refuse(*masked(reviews, "samples.count=2"), f"hydra.run.dir={tmp_path}/run")


def test_a_built_in_model_learns_what_the_context_tells_and_no_more(tmp_path):
    """A text is 8 words drawn from 2 of 16, or from all 16. The default tokenizer of a table brings n-grams too."""
    rng, gains = np.random.default_rng(0), []
    for choices in (2, 16):
        words = rng.integers(choices, size=(600, 8)) + choices * rng.integers(16 // choices, size=(600, 1))
        (path := tmp_path / f"{choices}.csv").write_text(
            "review\n" + "\n".join(" ".join(own) for own in LETTERS[words])
        )
        more = ["model=transformer", "model.hidden=16", "optim.lr=0.01", "trainer.max_epochs=6", "data.test_size=0.3"]
        results = train(tmp_path / str(choices), *masked(path, *more, "refresh.every_n_epochs=1")).results()
        gains.append(results["baseline/constant/test/loss"] - results["test/loss"])
    assert gains[0] > 1 and gains[1] < 0.4
