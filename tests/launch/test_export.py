"""Exports, loaded by `transformers` and `peft` in a process that never imports runner."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from speech_support import write_clips, write_table
from support import TINY, refuse, run, succeed, table, train
from tiny_checkpoints import fine_tuning, write_checkpoint
from wav2vec_support import write_wav2vec2

import runner
from runner.data.held_out import HeldOut

TEXTS = ["good w1 w2", "bad", " ".join(["bad", *["w3"] * 30, "good"])]
TITLES = [" ".join(["w5"] * 20), "w1", "good w2"]
WORDS = ["w1", "good", "w2", "bad"]

# Each export is loaded by the code on its own model card.
STRANGER = """
import json, re, sys, torch
from pathlib import Path

answers = {}
for folder, inputs in json.load(sys.stdin).items():
    scope = {"folder": folder}
    exec(re.search("```python\\n(.*?)```", Path(folder, "README.md").read_text(), re.S)[1], scope)
    model = scope["model"]
    if getattr(model, "task", None) == "text-classification":
        rows = model(inputs, top_k=None, batch_size=3)
        answers[folder] = [{each["label"]: each["score"] for each in row} for row in rows]
    else:
        network, tokenizer = (model, scope["tokenizer"]) if "tokenizer" in scope else (model.model, model.tokenizer)
        encoded = tokenizer(inputs, truncation=True, padding=len(inputs) > 1, return_tensors="pt")
        answers[folder] = network(**encoded).logits.softmax(-1).tolist()
assert "runner" not in sys.modules
json.dump(answers, sys.stdout)
"""


@torch.no_grad()
def probabilities_of_steps(predictor, rows):
    batch = next(HeldOut.of(rows, predictor.task.encoding, predictor.padding).batches()).tensors()
    return predictor.model(replace(batch, target=None)).softmax(-1).numpy()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def classifier(reviews, bert, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *fine_tuning(reviews, bert), "padding.truncate=tail")


def test_exports_give_our_outputs_without_our_code(reviews, bert, classifier, tmp_path):
    llama = write_checkpoint(tmp_path / "llama", "llama", "AutoModelForCausalLM")
    (tmp_path / "words.conll").write_text("".join(f"w{n} O\ngood B-X\nbad I-X\n\n" for n in range(30)))
    pair, lora = ["data.text=null", "data.pair=[review,title]"], "model.lora.rank=2"
    settings = {
        "pair": [*fine_tuning(reviews, bert, "price"), *pair],
        "multilabel": fine_tuning(reviews, llama, "[liked,long]"),
        "tagger": ["data=tagging", f"data.path={tmp_path / 'words.conll'}", *fine_tuning(reviews, bert)[5:]],
        "language": [*fine_tuning(reviews, llama, "null"), "data.task=language_model"],
        "lora": [*fine_tuning(reviews, bert, "shop"), lora],
        "lora_price": [*fine_tuning(reviews, bert, "price"), lora],
    }
    runs = {name: train(tmp_path / "runs" / name, *overrides).path for name, overrides in settings.items()}
    runs["classifier"] = classifier.model_dir
    for name, folder in runs.items():
        succeed("export", folder, "--out", tmp_path / name)
    succeed("export", runs["lora"], "--out", tmp_path / "adapter", "--adapter")
    succeed("export", runs["lora_price"], "--out", tmp_path / "adapter_price", "--adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()

    inputs = dict.fromkeys(["classifier", "multilabel", "lora", "lora_price", "adapter"], TEXTS)
    inputs["pair"] = [{"text": text, "text_pair": title} for text, title in zip(TEXTS, TITLES, strict=True)]
    inputs["tagger"] = inputs["language"] = [" ".join(WORDS)]
    done = subprocess.run(
        [sys.executable, "-I", "-c", STRANGER], input=json.dumps(inputs), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads(done.stdout), {name: runner.load(folder) for name, folder in runs.items()}

    for name in ("classifier", "multilabel", "lora"):
        assert theirs[name] == [pytest.approx(row, abs=1e-4) for row in ours[name].predict(TEXTS)]
    for name in ("pair", "lora_price"):
        prices = ours[name].predict({"review": TEXTS, "title": TITLES})
        np.testing.assert_allclose([row["price"] for row in theirs[name]], prices, atol=1e-4, rtol=0)
    expected = [list(row.values()) for row in ours["lora"].predict(TEXTS)]
    np.testing.assert_allclose(theirs["adapter"], expected, atol=1e-4)
    tags = probabilities_of_steps(ours["tagger"], ours["tagger"]._table([WORDS]))
    np.testing.assert_allclose(theirs["tagger"], tags, atol=1e-4)
    assert list(transformers.AutoConfig.from_pretrained(tmp_path / "tagger").id2label.values()) == ours["tagger"].labels
    tokens = probabilities_of_steps(
        ours["language"], pa.table({"review": pa.array(inputs["language"], pa.large_string())})
    )
    np.testing.assert_allclose(theirs["language"], tokens, atol=1e-4)


def test_a_speech_model_transcribes_in_a_pipeline_as_it_does_here(tmp_path):
    import soundfile

    write_table(tmp_path / "clips.tsv", write_clips(tmp_path, 20))
    model = ["model=pretrained", f"model.name={write_wav2vec2(tmp_path / 'base', 'layer')}"]
    folder = train(
        tmp_path / "run", "data=audio", f"data.path={tmp_path / 'clips.tsv'}", *model, "trainer.max_epochs=0", *TINY[2:]
    )
    succeed("export", folder.path, "--out", tmp_path / "out")
    sound = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    soundfile.write(tmp_path / "noise.wav", sound, 16000, "FLOAT")
    theirs = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "out"), device="cpu")(sound)["text"]
    (ours,) = runner.load(folder.path).predict([str(tmp_path / "noise.wav")])
    assert ours and theirs.split() == ours.split()


def test_the_card_has_the_data_the_settings_and_the_scores_and_no_local_path(classifier, tmp_path):
    succeed("export", classifier.path, "--out", tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "`file`: `reviews.csv`" in card and "`optim.lr`: `0.01`" in card and str(tmp_path.parent) not in card
    assert f"`run_id`: `{classifier.results()['run_id']}`" in card and " data.path=reviews.csv " in card
    assert float(re.search(r"`test/loss`: `(.*)`", card)[1]) == pytest.approx(
        classifier.results()["test/loss"], abs=1e-6
    )


def test_only_an_unchanged_export_is_replaced(classifier, tmp_path):
    out = tmp_path / "out"
    for _ in range(2):
        succeed("export", classifier.path, "--out", out)
    (out / "README.md").write_text("My own words.")
    assert "README.md" in refuse("export", classifier.path, "--out", out)
    assert "is a file" in refuse("export", classifier.path, "--out", out / "README.md")
    assert (out / "README.md").read_text() == "My own words."
    for taken in (classifier.path, classifier.model_dir, tmp_path):
        assert "export did not write" in refuse("export", classifier.path, "--out", taken)


def test_an_export_that_answers_otherwise_is_not_kept(classifier, tmp_path, monkeypatch):
    def spoil(model, sizes):
        model.output_layer.bias.data[0] += 0.1

    monkeypatch.setattr("runner.models.pretrained.classifier.Classifier.prepare_export", spoil)
    outcome = run("export", classifier.path, "--out", tmp_path / "out")
    assert outcome.code == 1 and "outputs differ" in outcome.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model.pooling=mean"], "own pooling and head"),
        (["data.categorical=shop"], "reads the columns review, shop apart"),
        (["data.target=price", "data.target_scale=log"], "log(1 + y)"),
        (["padding.mask=false"], "padding.mask=false"),
    ],
)
def test_what_transformers_could_not_repeat_is_refused(reviews, bert, tmp_path, overrides, reason):
    folder = train(tmp_path / "run", *fine_tuning(reviews, bert), *overrides, "trainer.max_epochs=0")
    assert reason in refuse("export", folder.path, "--out", tmp_path / "out") and not (tmp_path / "out").exists()


def test_a_built_in_model_and_a_missing_adapter_are_refused(reviews, classifier, tmp_path):
    folder = train(tmp_path / "run", *table(reviews), *TINY, "trainer.max_epochs=0")
    assert "built-in model" in refuse("export", folder.path, "--out", tmp_path / "out")
    assert "has no adapter" in refuse("export", classifier.path, "--out", tmp_path / "out", "--adapter")


def test_an_adapter_fits_its_base_in_bf16_but_not_after_init_from(reviews, tmp_path):
    t5 = write_checkpoint(tmp_path / "t5", "t5", "AutoModelForSeq2SeqLM")
    (rows := tmp_path / "rows.csv").write_text(reviews.read_text().replace("happy", "good").replace("sad", "bad"))
    settings = [*fine_tuning(rows, t5), "data=seq2seq", "data.text=[review,title]", "generate.rows=0"]
    settings += ["model.lora.rank=2", "model.dtype=bfloat16"]
    first = train(tmp_path / "first", *settings)
    succeed("export", first.path, "--out", tmp_path / "adapter", "--adapter")
    card = (tmp_path / "adapter" / "README.md").read_text()
    assert 'dtype="bfloat16"' in card and "`review: ...`, `title: ...`" in card
    second = train(tmp_path / "second", *settings, f"init_from={first.path}", "trainer.max_epochs=0")
    assert "earlier run's weights" in refuse("export", second.path, "--out", tmp_path / "other", "--adapter")


def test_a_tagger_that_was_given_our_head_is_refused(reviews, bert, tmp_path):
    (tmp_path / "words.conll").write_text("".join(f"w{n} O\ngood B-X\n\n" for n in range(30)))
    data = ["data=tagging", f"data.path={tmp_path / 'words.conll'}"]
    folder = train(tmp_path / "run", *data, *fine_tuning(reviews, bert)[5:], "model.head=null")
    assert "runner's own pooling and head" in refuse("export", folder.path, "--out", tmp_path / "out")
