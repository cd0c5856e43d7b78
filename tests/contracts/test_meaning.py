"""Single cases of the two promises that a model keeps its answers, and an output its label."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from contract_cases import CASES, Case, make_rows
from support import hub_model, read_csv, refuse, run, succeed, train
from tagging_support import conll, sentences
from tiny_checkpoints import write_checkpoint

import runner
from runner.runs import atomic
from runner.runs.folder import RunFolder

UNTRAINED = ["trainer.max_epochs=0", "logger=none", "trainer.accelerator=cpu"]


def case_of(data, model):
    return next(case for case in CASES if (case.data, case.model) == (data, model))


def weights_of(folder):
    return safetensors.torch.load_file(folder / "model" / "model.safetensors")


@pytest.mark.parametrize("family", ["flan-t5", "t5gemma"])
def test_a_reloaded_writer_has_the_loss_of_transformers(family, tmp_path):
    case = case_of("answers", f"{family} writer")
    folder = train(tmp_path / "run", *case.overrides(tmp_path), "trainer.max_epochs=0", "generate.max_length=1")
    facts = folder.model_dir / "model.json"  # release 2 stored the same weights, and no outputs
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"format": 2, "example_outputs": None}))
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    (tmp_path / "one.csv").write_text("text,label\nw1 w2 w3,good a\n")
    expected = network(**tokenizer("w1 w2 w3", text_target="good a", return_tensors="pt")).loss.item()
    scores = json.loads(succeed("evaluate", folder.path, tmp_path / "one.csv", "--json").out)
    assert scores["test/loss"] == pytest.approx(expected, abs=1e-5)


def test_dropout_leaves_layerdrop_alone_unless_it_is_asked_for(trained, tmp_path):
    case = case_of("answers", "bart writer")
    config = runner.load(trained(case).run.path).model.network.config
    assert (config.attention_dropout, config.encoder_layerdrop, config.decoder_layerdrop) == (0.1, 0, 0)
    asked = train(tmp_path / "run", *case.overrides(tmp_path), "model.layerdrop=true", "trainer.max_epochs=0")
    assert runner.load(asked.path).model.network.config.encoder_layerdrop == 0.1


def test_an_export_is_checked_against_the_run_and_not_against_the_loaded_model(trained, tmp_path):
    folder = shutil.copytree(trained(case_of("answers", "flan-t5 writer")).run.model_dir, tmp_path / "model")
    weights = weights_of(tmp_path)
    weights["network.lm_head.weight"] = weights["network.decoder.embed_tokens.weight"].clone()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    outcome = run("export", folder, "--out", tmp_path / "out")
    assert outcome.code == 1 and "gave in its run" in outcome.err and not (tmp_path / "out").exists()


def test_what_an_export_cannot_repeat_is_refused_unless_that_is_accepted(tmp_path):
    case = Case("classes", "bert", "calibrate.thresholds=true padding.max_length=5 padding.truncate=both", ("a", "b"))
    folder, out = train(tmp_path / "run", *case.overrides(tmp_path)), tmp_path / "out"
    message = refuse("export", folder.path, "--out", out)
    assert "calibrate.thresholds" in message and "padding.truncate=both" in message and not out.exists()
    assert "padding.truncate=both" in succeed("export", folder.path, "--out", out, "--inexact").err
    threshold = folder.results()["calibration/threshold/b"]
    assert transformers.AutoConfig.from_pretrained(out).thresholds == {"b": threshold}


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_folder_is_whole_while_the_one_that_it_replaces_is_removed(tmp_path, monkeypatch, in_one_step):
    def write(text):
        with atomic.replacing(tmp_path / "out") as draft:
            draft.mkdir()
            (draft / "file").write_text(text)

    def killed(folder, **options):
        (folder / "file").unlink()
        raise KeyboardInterrupt

    write("old")
    monkeypatch.setattr(shutil, "rmtree", killed)
    if not in_one_step:
        monkeypatch.setattr(atomic.ctypes, "CDLL", lambda name: None)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert (tmp_path / "out" / "file").read_text() == "new"


def test_a_moved_base_can_be_named_again_but_no_other_model(tmp_path):
    copy = f"callbacks.copy={{_target_: own_copies.CopyOnce, source: '{tmp_path}/run', copy: '{tmp_path}/killed'}}"
    whole = train(tmp_path / "run", *Case("classes", "bert", "model.lora.rank=2").overrides(tmp_path), copy)
    other = write_checkpoint(tmp_path / "other", initializer_range=0.2)
    assert "other settings" in refuse("resume", tmp_path / "killed", f"model.name={other}")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert "no longer what the run began with" in refuse("resume", tmp_path / "killed", f"model.name={other}")
    succeed("resume", tmp_path / "killed", f"model.name={moved}")
    assert RunFolder(tmp_path / "killed").results()["weights/digest"] == whole.results()["weights/digest"]
    succeed("export", whole.path, f"model.name={moved}", "--adapter", "--out", tmp_path / "adapter")


def test_predict_and_evaluate_tell_of_cuts_and_take_padding_keys(trained, tmp_path):
    folder = trained(case_of("classes", "bert")).run.path  # it keeps the last four words
    (file := tmp_path / "new.csv").write_text("text,label\nw1 w2 w3 w4 w5 w6,a\nw1 w2 w3 w4,a\nw3 w4 w5 w6,b\n")

    def predicted(*keys):
        told = succeed("predict", folder, file, *keys, "--out", tmp_path / "out.csv").err
        return [pytest.approx(float(row["a"]), abs=1e-6) for row in read_csv(tmp_path / "out.csv")], told

    (long, start, end), told = predicted()
    assert long.expected == end and long.expected != start and "shortens 1 of 3 rows" in told
    assert predicted("padding.truncate=head")[0][0].expected == start
    assert "shortens" not in predicted("padding.max_length=8")[1]
    told = succeed("evaluate", folder, file, "padding.max_length=5").err
    assert "shortens 3 of 3 rows" in told and "train:" not in told
    assert "at most 512 tokens" in refuse("predict", folder, file, "padding.max_length=600")
    assert "fixed by the run" in refuse("evaluate", folder, file, "padding.mask=false")
    assert "Remove model.dropout=0" in refuse("predict", folder, file, "model.dropout=0")


# init_from


def started_from(first, case, folder, labels, *more):
    data = case.data_overrides(folder / "data", make_rows(60, labels), labels)
    told = succeed(*data, *UNTRAINED, f"init_from={first.path}", *more, f"hydra.run.dir={folder / 'run'}").err
    return runner.load(folder / "run"), told


@pytest.mark.parametrize("model", ["lstm", "gemma3_text"])
def test_the_other_positive_class_keeps_its_probability(trained, tmp_path, model):
    case = case_of("classes", model)
    first, rows = trained(case).run, read_csv(trained(case).file)[:5]
    second, told = started_from(first, case, tmp_path, case.labels, "data.positive=a")
    rows = [row | {"size": int(row["size"])} for row in rows]
    assert second.labels == ["b", "a"] and "None are new" in told
    assert second.predict(rows) == [pytest.approx(row, abs=1e-5) for row in runner.load(first.path).predict(rows)]


@pytest.mark.parametrize("model", ["gru", "bert"])
def test_classes_that_are_numbers_go_by_name_and_a_renamed_one_is_said_to_be_new(tmp_path, model):
    first = train(tmp_path / "first", *(case := Case("classes", model, labels=("1", "2", "3"))).overrides(tmp_path))
    second, told = started_from(first, case, tmp_path, ("0", "1", "2"))
    (before,), (after,) = (each.predict(["w1 w12"]) for each in (runner.load(first.path), second))
    assert after["1"] / after["2"] == pytest.approx(before["1"] / before["2"], rel=1e-4)
    assert "the output for '0'" in told or "labels are new: 0" in told


def test_the_linear_head_is_kept_where_more_classes_would_shrink_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.models.ngrams._MOST_WEIGHTS", 120)
    first = train(tmp_path / "first", *(case := Case("classes", "lstm")).overrides(tmp_path))
    second, _ = started_from(first, case, tmp_path, (*case.labels, "y", "z"))
    table = weights_of(first.path)["on_counts.head.weight"]
    assert table.abs().max() > 0 and torch.equal(second.model.on_counts["head"].weight[:, :3], table)


def test_a_language_model_keeps_its_architecture_under_another_task(trained, tmp_path):
    first = trained(case_of("molecules", "lstm"))
    lines = (f"{row['smiles']},{number / 7}\n" for number, row in enumerate(read_csv(first.file)))
    (tmp_path / "esol.csv").write_text("smiles,amount\n" + "".join(lines))
    settings = ["experiment=esol", f"data.path={tmp_path / 'esol.csv'}", "data.target=amount", *UNTRAINED]
    settings += [f"init_from={first.run.path}", "refresh.workers=0"]
    earlier = {name: weight for name, weight in weights_of(first.run.path).items() if not name.startswith("head.")}
    kept = weights_of(train(tmp_path / "kept", *settings).path)
    assert all(torch.equal(kept[name], weight) for name, weight in earlier.items()) and len(kept) == len(earlier) + 2

    control = train(tmp_path / "control", *settings, "init_weights=random").path
    assert {name: weight.shape for name, weight in weights_of(control).items()} == {n: w.shape for n, w in kept.items()}
    assert not any(torch.equal(weights_of(control)[name], weight) for name, weight in earlier.items())

    message = refuse(*settings, "model.hidden=12", f"hydra.run.dir={tmp_path / 'refused'}")
    assert "model.hidden=12" in message and "init_weights=fitting" in message
    # Both directions make the second layer's input wider, so none of that layer is taken.
    partly = weights_of(train(tmp_path / "partly", *settings, "model.bidirectional=true", "init_weights=fitting").path)
    copied = {name for name, weight in earlier.items() if torch.equal(partly[name], weight)}
    assert copied == {name for name in earlier if ".forwards.1." not in name} != earlier.keys()


def test_the_control_of_a_pretrained_model_has_none_of_its_weights(trained, tmp_path):
    first = trained(case := case_of("classes", "bert")).run
    _, told = started_from(first, case, tmp_path, case.labels, "init_weights=random")
    before, after = weights_of(first.path), weights_of(tmp_path / "run")
    assert before.keys() == after.keys() and not any(torch.equal(before[name], after[name]) for name in before)
    assert "Loaded" not in told


def test_input_columns_in_another_order_are_refused(tmp_path):
    case = Case("classes", "bag", "data.text=[text,title]")
    first = train(tmp_path / "first", *case.overrides(tmp_path), "trainer.max_epochs=0")
    again = [*case.data_overrides(tmp_path), "data.text=[title,text]", *UNTRAINED, f"init_from={first.path}"]
    assert "reads text, title in that order" in refuse(*again, f"hydra.run.dir={tmp_path / 'run'}")


# A published tagger


def as_iob1(tags):
    return [tag.replace("B-", "I-") for tag in tags]  # no two entities of these sentences touch


def as_bioes(tags):
    ends = [not following.startswith("I-") for following in [*tags[1:], "O"]]
    return [
        {"B": "S", "I": "E", "O": "O"}[tag[0]] + tag[1:] if end else tag for tag, end in zip(tags, ends, strict=True)
    ]


def scores_in_each_scheme(checkpoint, rows, folder):
    for scheme in (list, as_iob1, as_bioes):
        (file := folder / f"{scheme.__name__}.conll").write_text(conll([(words, scheme(tags)) for words, tags in rows]))
        data = ["data=tagging", f"data.path={file}", f"data.test_path={shutil.copy(file, folder / 'test.conll')}"]
        model = ["model=pretrained", f"model.name={checkpoint}", "data.val_size=0"]
        yield train(folder / scheme.__name__, *data, *model, *UNTRAINED)


def test_a_trained_head_stays_whole_and_scores_alike_in_any_scheme(tmp_path):
    tags = ["O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    checkpoint = write_checkpoint(tmp_path / "base", "bert", "AutoModelForTokenClassification", tags)
    rows = [([f"w{len(word) + place}" for place, word in enumerate(words)], own) for words, own in sentences(20)]
    network = transformers.AutoModelForTokenClassification.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    logits = (network(**tokenizer(" ".join(words), return_tensors="pt")).logits[0, 1:-1] for words, _ in rows)
    expected = [" ".join(tags[best] for best in own.argmax(1)) for own in logits]
    runs = list(scores_in_each_scheme(checkpoint, rows, tmp_path))
    for folder in runs:
        assert [row["prediction"] for row in read_csv(folder.predictions_file)] == expected
    assert "MISC" in "".join(expected)
    assert len({(run.results()["test/f1"], round(run.results()["test/loss"], 5)) for run in runs}) == 1


@pytest.mark.slow
def test_a_published_tagger_finds_every_name_in_any_scheme(tmp_path):
    cities = ["Paris", "Berlin", "New York", "Oslo"]
    rows = [
        (f"Maria Lopez left {city} .".split(), ["B-PER", "I-PER", "O", "B-LOC", *["I-LOC"] * city.count(" "), "O"])
        for city in cities
    ]
    runs = scores_in_each_scheme(hub_model("dslim/bert-base-NER"), rows, tmp_path)
    assert [folder.results()["test/f1"] for folder in runs] == [1, 1, 1]
