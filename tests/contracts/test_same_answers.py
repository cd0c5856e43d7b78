"""A model gives the same answers in its run, reloaded, resumed and exported."""

import json
import re
import shutil

import pyarrow as pa
import pytest
import soundfile
import torch
import transformers
from contract_cases import every_case
from support import read_csv, refuse, succeed

import runner
from runner.config.build import build_source
from runner.inference.load import SavedModel
from runner.runs.folder import RunFolder


@every_case
def test_a_model_gives_the_same_answers_in_its_run_reloaded_resumed_and_exported(case, trained, tmp_path):
    run, killed, _ = trained(case)
    scores = {key: value for key, value in run.results().items() if key.startswith("test/")}

    # Reloaded, from model/ alone.
    folder = shutil.copytree(run.model_dir, tmp_path / "model")
    model, rows = runner.load(folder), build_source(SavedModel.read(folder).config).open().test
    again = model.test(rows)
    assert scores["test/loss"] > 0 and {key: again[key] for key in scores} == pytest.approx(scores, abs=1e-5)

    # Resumed.
    assert "Resuming at epoch 1" in succeed("resume", killed).err
    resumed = RunFolder(killed)
    assert resumed.results()["weights/digest"] == run.results()["weights/digest"]
    assert resumed.predictions_file.read_bytes() == run.predictions_file.read_bytes()

    # Exported, and loaded by the code on its own card.
    if not (case.is_pretrained and case.exports):
        assert "cannot be exported" in refuse("export", folder, "--out", tmp_path / "export")
        return
    succeed("export", folder, "--out", tmp_path / "export")
    scope = {"folder": str(tmp_path / "export")}
    exec(re.search("```python\n(.*?)```", (tmp_path / "export" / "README.md").read_text(), re.S)[1], scope)
    columns, scope["ours"] = model.task.encoding.columns, model
    for row, in_run in zip(rows.to_pylist(), read_csv(run.predictions_file), strict=True):
        theirs = EXPORTED[run.results()["task"]](scope, [row[name] for name in columns.inputs])
        if run.results()["task"] == "embedding":
            in_run = dict(enumerate(json.loads(in_run["prediction"])))
        ours = {key: in_run[key] if isinstance(value, str) else float(in_run[key]) for key, value in theirs.items()}
        assert theirs and theirs == pytest.approx(ours, abs=1e-4)


# What a user of `transformers` gets for one row, under the columns of predictions.csv.


def classified(scope, cells):
    given = dict(zip(("text", "text_pair"), cells, strict=False))
    if cells[0].endswith(".wav"):
        given, _ = soundfile.read(*cells, dtype="float32")
    return {answer["label"]: answer["score"] for answer in scope["model"](given, top_k=None)}


@torch.no_grad()
def tagged(scope, cells):
    network, inputs = (
        scope["model"].model,
        scope["model"].tokenizer(*cells, is_split_into_words=True, return_tensors="pt"),
    )
    best = network(**inputs).logits[0].argmax(1).tolist()
    firsts = [inputs.word_ids().index(word) for word in range(len(cells[0]))]
    return {"prediction": " ".join(network.config.id2label[best[first]] for first in firsts)}


@torch.no_grad()
def scored(scope, cells):
    network, tokenizer = scope["model"].model, scope["model"].tokenizer
    ids = [tokenizer.bos_token_id, *tokenizer(*cells, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"loss": float(network(torch.tensor([ids]), labels=torch.tensor([ids])).loss)}


@torch.no_grad()
def filled(scope, cells):
    """The masks are ours, since `transformers` would draw others."""
    ((_, batch),) = scope["ours"].outputs(pa.table([cells], scope["ours"].task.encoding.columns.text))
    (field,), labels = batch.fields.values(), batch.target.values.masked_fill(~batch.target.mask, -100)
    assert batch.target.values[field.mask].tolist() == scope["model"].tokenizer(*cells).input_ids
    return {"loss": float(scope["model"].model(field.values, field.mask.long(), labels=labels).loss)}


def written(scope, cells):
    if cells[0].endswith(".wav"):
        return transcribed(scope, cells)
    ids = scope["model"].generate(**scope["tokenizer"](*cells, return_tensors="pt"))
    return {"prediction": scope["tokenizer"].decode(ids[0], skip_special_tokens=True)}


def answered(scope, cells):
    network, tokenizer = scope["model"].model, scope["model"].tokenizer
    inputs = tokenizer.apply_chat_template(json.loads(*cells), add_generation_prompt=True, return_tensors="pt")
    ids = network.generate(**inputs, generation_config=transformers.GenerationConfig.from_pretrained(scope["folder"]))
    stop_ids = network.generation_config.eos_token_id
    answer = [token for token in ids[0, inputs.input_ids.shape[1] :].tolist() if token not in stop_ids]
    return {"prediction": tokenizer.decode(answer).strip()}


def transcribed(scope, cells):
    sound, _ = soundfile.read(*cells, dtype="float32")
    return {"prediction": " ".join(scope["model"](sound)["text"].split())}


EXPORTED = {
    **dict.fromkeys(("binary", "multiclass", "multilabel", "regression"), classified),
    "tagging": tagged,
    "language_model": scored,
    "masked_lm": filled,
    "embedding": lambda scope, cells: dict(enumerate(scope["model"].encode(*cells).tolist())),
    "seq2seq": written,
    "chat": answered,
    "ctc": transcribed,
}
