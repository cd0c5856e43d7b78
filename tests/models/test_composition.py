"""Any input goes with any target, and a model knows which of its weights belong to which label."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from speech_support import audio, first_batch, write_clips, write_table
from support import TINY, prepare, table
from tiny_checkpoints import fine_tuning, write_checkpoint

from runner.data.batch import Padded
from runner.data.fields.text import TextField
from runner.data.held_out import HeldOut
from runner.data.padding import Longest
from runner.errors import UsageError
from runner.models import options
from runner.models.sizes import Sizes
from runner.models.transfer import copy_weights
from runner.tasks.classification.target import ClassField
from runner.tasks.classification.task import Multiclass
from runner.tasks.running import run_model


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Clips of tones, and the sizes of a task that asks which of three letters each starts with."""
    folder = tmp_path_factory.mktemp("clips")
    path = write_table(folder / "clips.tsv", write_clips(folder, 40))
    with prepare(*audio(path), "data.mel_bins=16", "data.sample_rate=8000") as prepared:
        encoding = replace(prepared.encoding, target=ClassField(["sentence"], list("abc"), rates=[1 / 3] * 3))
        yield prepared, Sizes(encoding, 3, per_step=False, causal=False, max_length=None, packed=False)


@pytest.mark.parametrize("option", [options.recurrent, options.transformer, options.bag])
def test_a_clips_class_does_not_depend_on_its_padding(clips, option):
    prepared, sizes = clips
    model, task = option(sizes, embedding=8).eval(), Multiclass(sizes.encoding)

    def logits(**settings):
        padding = prepared.encoding.fit_padding(Longest(**settings))
        batches = HeldOut.of(prepared.corpus.train.slice(0, 6), prepared.encoding, padding).batches()
        passes = [run_model(model, task, batch) for batch in batches]
        order = torch.cat([each.batch.rows for each in passes]).argsort()
        return torch.cat([each.logits for each in passes])[order]

    alone = logits(batch_size=1)
    assert alone.shape == (6, 3) and alone.std(0).min() > 1e-3
    for side in ("left", "right"):
        torch.testing.assert_close(logits(batch_size=6, side=side), alone, atol=1e-4, rtol=0)


def test_a_backbone_learns_the_class_of_a_clip(clips):
    prepared, sizes = clips
    torch.manual_seed(0)
    model, task = options.recurrent(sizes, embedding=16, hidden=16, dropout=0), Multiclass(sizes.encoding)
    batch = first_batch(prepared)
    sentences = prepared.corpus.train["sentence"].take(batch.rows.numpy()).to_pylist()
    batch.target = torch.tensor(["abc".index(sentence[0]) for sentence in sentences])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        run_model(model, task, batch).training_losses()[0].mean().backward()
        optimizer.step()
    assert len(batch.target.unique()) == 3 and torch.equal(model.eval()(batch).argmax(1), batch.target)


def test_a_text_is_read_beside_a_clip(clips):
    prepared, sizes = clips
    encoding = replace(sizes.encoding, inputs=[*sizes.encoding.inputs, TextField(["note"])])
    model, batch = options.recurrent(replace(sizes, encoding=encoding), embedding=8), first_batch(prepared)
    ids = torch.ones(len(batch.rows), 2, dtype=torch.long)
    batch.fields["note"] = Padded(ids, ids.bool())
    model(batch).square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_pretrained_model_says_that_it_cannot_classify_clips(clips):
    with pytest.raises(UsageError, match="use model=gru"):
        options.pretrained(clips[1], "any")


@pytest.mark.parametrize("per_step", [False, True])
def test_a_pretrained_encoder_gives_outputs_of_the_width_that_a_task_asks_for(reviews, tmp_path, per_step):
    with prepare(*fine_tuning(reviews, write_checkpoint(tmp_path))) as prepared:
        sizes = prepared.sizes(prepared.experiment.make_task(prepared.encoding))
        model = prepared.experiment.make_model(replace(sizes, num_outputs=7, per_step=per_step))
        batch = first_batch(prepared)
    rows, steps = batch.fields["review"].mask.shape
    assert model(batch).shape == ((rows, steps, 7) if per_step else (rows, 7))


@pytest.mark.parametrize(("target", "labels"), [("shop", "[c,a,b]"), ("mood", "[sad,happy]")])
def test_every_member_keeps_its_answers_when_the_labels_change_their_order(reviews, target, labels):
    def built(order):
        with prepare(*table(reviews, target), *TINY, "tokenizer=backoff", f"data.labels={order}") as prepared:
            task = prepared.experiment.make_task(prepared.encoding)
            return prepared.experiment.make_model(prepared.sizes(task)).eval(), task, first_batch(prepared)

    before, old_task, batch = built("[a,b,c]" if target == "shop" else "[happy,sad]")
    after, new_task, _ = built(labels)
    for weight in before.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    copy_weights(after, before.state_dict(), old_task.encoding, new_task.encoding)
    with torch.no_grad():
        old = run_model(before, old_task, batch).score().predictions
        new = run_model(after, new_task, batch).score().predictions
    order = [old_task.target.labels.index(label) for label in new_task.target.labels]
    assert order != sorted(order)
    np.testing.assert_allclose(new, old[:, order], atol=1e-5)
