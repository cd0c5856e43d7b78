"""`export --format onnx`. Each folder is compared with runner.load on rows that the export's own check never saw."""

import json
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
from support import TESTS, TINY, refuse, run, slow_but, succeed, table, train
from tagging_support import write_conll
from tiny_checkpoints import fine_tuning, write_checkpoint

import runner
from runner.data.tokenizers.backoff import Backoff
from runner.data.tokenizers.vocabulary import Words
from runner.inference.export import onnx, standalone

TEXTS = ["good w1 w2", "", "BAD goodness w3\nw4", "ξένο 字", "w5 good " * 150 + "bad", "Ann and Bob Lee go to New York"]
SHORT = [*TINY, "trainer.max_epochs=1", "baseline.linear=false"]
WITHOUT_US = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'runner'])); "
    "sys.path.insert(0, '.'); runpy.run_path('predict.py', run_name='__main__')"
)


def script(folder, lines, *flags):
    command = [sys.executable, "-c", WITHOUT_US, *flags]
    return subprocess.run(command, input=lines, cwd=folder, capture_output=True, text=True)


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [close_to(inner) for inner in value]
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


def check(model, out, inputs=TEXTS):
    succeed("export", model, "--format", "onnx", "--out", out)
    assert standalone.Model(out).predict(inputs) == close_to(runner.load(model).predict(inputs))


@pytest.fixture(scope="module")
def classifier(reviews, tmp_path_factory):
    calibrated = ["calibrate.temperature=true", "calibrate.thresholds=true", "calibrate.precision=0.7"]
    overrides = [*table(reviews), *SHORT, *calibrated, "data.val_size=0.3", "padding.batch_size=8"]
    return train(tmp_path_factory.mktemp("onnx") / "run", *overrides).path


def test_the_default_classifier_answers_without_torch_or_runner(classifier, tmp_path):
    check(classifier, tmp_path)
    loaded, lines = runner.load(classifier), "".join(json.dumps(text) + "\n" for text in TEXTS)
    done = script(tmp_path, lines + "no quotes\n", "--labels")
    assert list(map(json.loads, done.stdout.splitlines())) == loaded.predict(TEXTS, labels=True)
    assert done.returncode == 2 and "Line 7 is not JSON" in done.stderr
    exported = standalone.Model(tmp_path)
    assert exported.decisions.least_confidence == loaded.task.calibration["confidence"]
    assert exported.predict(TEXTS, top_k=1) == close_to(loaded.predict(TEXTS, top_k=1))
    required = [line.partition("==")[0] for line in (tmp_path / "requirements.txt").read_text().split()]
    assert required == ["numpy", "onnxruntime", "pyarrow", "scipy"]
    said = succeed("export", classifier, "--format", "onnx", "--int8", "--out", tmp_path).err  # replaces a used one
    assert "--int8 changes val/auc from" in said


def test_a_folder_that_answers_otherwise_is_not_written(classifier, tmp_path, monkeypatch):
    settings = onnx._settings
    monkeypatch.setattr(onnx, "_settings", lambda *given: settings(*given) | {"truncate": "tail"})
    outcome = run("export", classifier, "--format", "onnx", "--out", tmp_path / "out")
    assert outcome.code == 1 and "differ from the trained model's" in outcome.err
    assert not list(tmp_path.iterdir())


def test_int8_is_refused_if_it_loses_too_much(classifier, tmp_path, monkeypatch):
    forward = onnx.GraphModel.forward
    monkeypatch.setattr(onnx.GraphModel, "forward", lambda self, batch: -forward(self, batch))
    assert "may lose 0.01 at most" in refuse(
        "export", classifier, "--format", "onnx", "--int8", "--out", tmp_path / "o"
    )
    assert not list(tmp_path.iterdir())


def test_what_cannot_apply_is_refused(classifier, tmp_path):
    as_onnx = ["--format", "onnx", "--out", tmp_path / "out"]
    assert "--int8 cannot apply" in refuse("export", classifier, "--int8", "--out", tmp_path / "out")
    assert "--adapter cannot apply" in refuse("export", classifier, "--adapter", *as_onnx)
    assert "validation rows" in refuse("export", classifier, f"data.path={tmp_path}/gone.csv", "--int8", *as_onnx)
    assert "cannot be exported as ONNX" in refuse("export", TESTS / "format_1" / "language_model", *as_onnx)


COLUMNS = "data.text=[review,title] data.categorical=shop data.numeric=weight data.target=price data.target_scale=log"
BUILT_IN = [
    COLUMNS,
    "data.text=null data.pair=[review,title] data.target=stars data.task=multiclass padding.truncate=both",
    "data.target=[liked,long] model=transformer tokenizer=bpe padding.truncate=tail",
    "model=lstm model.layers=2 model.pooling=[last,max] tokenizer=word padding.side=left",
    "tokenizer.ngrams=null model.ngram_heads=false",
    "tokenizer=char",
]


@pytest.mark.parametrize("overrides", slow_but(BUILT_IN, COLUMNS))
def test_built_in_models(overrides, reviews, tmp_path):
    model = train(tmp_path / "run", *table(reviews), *SHORT, "padding.max_length=21", *overrides.split()).path
    others = zip(TEXTS[::-1], ["a", " b ", None, "new", 1.0, "c"], [0.5, None, 3, -1, 0.25, 0], strict=True)
    names = ["review", "title", "shop", "weight"]
    rows = [dict(zip(names, [text, *cells], strict=True)) for text, cells in zip(TEXTS, others, strict=True)]
    for row in rows:
        row["shop"] = row["shop"] and str(row["shop"])
    check(model, tmp_path / "out", rows)


@pytest.mark.parametrize("pretrained", slow_but([False, True], False))
def test_a_tagger_splits_long_sentences_and_scores_entities(pretrained, tmp_path):
    data = ["data=tagging", f"data.path={write_conll(tmp_path / 'trips.conll')}", "padding.max_length=16"]
    if pretrained:
        model = ["model=pretrained", f"model.name={write_checkpoint(tmp_path / 'base')}", "logger=none"]
    else:
        model = [*TINY, "optim.lr=0.05", "padding.batch_size=8"]
    trained = train(tmp_path / "run", *data, *model, "trainer.max_epochs=2").path
    check(trained, tmp_path / "out", [*TEXTS, ["New", "York", "City", ""]])
    assert pretrained or standalone.Model(tmp_path / "out").predict(TEXTS[-1:])[0]["entities"][0]["score"] > 0
    assert "--int8 changes val/f1" in run("export", trained, "--format", "onnx", "--int8", "--out", tmp_path / "8").err


PAIR = ("bert", "data.text=null data.pair=[review,title]")
PRETRAINED = [
    PAIR,
    ("bert", "data.text=[review,title] model.lora.rank=2"),
    *((family, "") for family in ("roberta", "deberta-v2", "modernbert", "llama")),
]


@pytest.mark.parametrize(("family", "overrides"), slow_but(PRETRAINED, PAIR))
def test_pretrained_models(family, overrides, reviews, tmp_path):
    base = write_checkpoint(tmp_path / "base", family)
    model = train(tmp_path / "run", *fine_tuning(reviews, base), "baseline.linear=false", *overrides.split()).path
    check(
        model,
        tmp_path / "out",
        [{"review": one, "title": other} for one, other in zip(TEXTS, TEXTS[::-1], strict=True)],
    )


@pytest.mark.parametrize(
    "stored", slow_but(["format_1/finished", "format_2/three_heads/finished", "format_2/tagger_model"])
)
def test_stored_models(stored, tmp_path):
    model = shutil.copytree(TESTS / stored, tmp_path / "stored")
    columns = runner.load(model).task.encoding.columns
    check(
        model, tmp_path / "out", [dict.fromkeys(columns.inputs) | dict.fromkeys(columns.text, text) for text in TEXTS]
    )


@pytest.mark.parametrize("tokenizer", [Backoff, Words])
def test_an_ascii_text_is_cut_alike_alone_and_beside_another_script(tokenizer):
    text = "".join(f"a{chr(code)}b " for code in range(128))
    alone, beside = (tokenizer().cut(pa.array(texts, pa.large_string()))[0] for texts in ([text], [text, "字"]))
    assert alone.to_pylist() == beside.to_pylist()[:-1]
