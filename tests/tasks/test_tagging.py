"""Tagging: its files, one tag for each word whatever the tokenizer and the limit, the scorer, and predicting."""

import csv
import io
import itertools
import json
import random
import re

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support import TINY, inspect, prepare, read_csv, refuse, succeed, train
from tagging_support import FILLER, conll, sentences, write_conll

import runner
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.held_out import HeldOut
from runner.runs.row_metrics import scores_of
from runner.tasks.predictor import Predictor
from runner.tasks.tagging.spans import RULES, Decoder
from runner.tasks.tagging.task import count_entities, entity_metrics

TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def conllu(rows):
    blocks = []
    for words, tags in rows:
        lines = [
            f"{n}\t{word}\t_\t{tag}\tx\t_\t0\t_\t_\t_" for n, (word, tag) in enumerate(zip(words, tags, strict=True), 1)
        ]
        blocks.append("\n".join(["#text = x", "1-2\tboth" + "\t_" * 8, *lines, "2.1\tnode" + "\t_" * 8, "", ""]))
    return "".join(blocks)


def tagging(path, *more):
    return ["data=tagging", f"data.path={path}", *more]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_conll(tmp_path_factory.mktemp("tagging") / "trips.conll")


def read_tags(path):
    reader = TableReader(DataFile(path), [Wanted("data.target", "tags", per_word=True)])
    return [json.loads(cell) for chunk in reader.chunks() for cell in chunk["tags"].to_pylist()]


def conlleval(truth, predicted):
    """Precision and recall in the manner of the CoNLL script, which walks both sequences and builds no spans."""

    def ends(before, tag):
        return before != "O" and (before[0] in "ES" or tag[0] in "BSO" or before[2:] != tag[2:])

    def starts(before, tag):
        return tag != "O" and (tag[0] in "BS" or before[0] in "ESO" or before[2:] != tag[2:])

    right = gold = found = 0
    last_true, last_guess, agreeing = "O", "O", False
    flat = ([tag for tags in each for tag in [*tags, "O"]] for each in (truth, predicted))
    for true, guess in zip(*flat, strict=True):
        if agreeing and (ends(last_true, true) or ends(last_guess, guess)):
            right, agreeing = right + (ends(last_true, true) and ends(last_guess, guess)), False
        agreeing |= starts(last_true, true) and starts(last_guess, guess) and true[2:] == guess[2:]
        gold, found = gold + starts(last_true, true), found + starts(last_guess, guess)
        last_true, last_guess = true, guess
    return right / found, right / gold


@pytest.mark.parametrize("letters", ["I", "BI", "BIES"])
def test_the_scorer_agrees_with_a_plain_conlleval(letters):
    rng = random.Random(1)
    tags = ["O", *(f"{letter}-{kind}" for letter in letters for kind in ("a", "b-c"))]
    truth = [rng.choices(tags, k=rng.randint(0, 9)) for _ in range(300)]
    predicted = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in own] for own in truth]
    scores, (precision, recall) = scores_of(entity_metrics(truth, predicted)), conlleval(truth, predicted)
    assert (scores["precision"], scores["recall"]) == (precision, recall)
    assert scores["f1"] == pytest.approx(2 / (1 / precision + 1 / recall))
    only_a = ([[tag if tag.endswith("-a") else "O" for tag in own] for own in each] for each in (truth, predicted))
    assert count_entities(truth, predicted).f1("a") == pytest.approx(2 / sum(1 / share for share in conlleval(*only_a)))


def test_a_published_entry_gets_its_published_score(real_data):
    truth, entry = (read_tags(real_data / "wnut17" / name) for name in ("emerging.test.annotated", "spinningbytes.txt"))
    assert round(100 * entity_metrics(truth, entry)["f1"].value(), 2) == 40.78
    assert len(read_tags(real_data / "wnut17" / "wnut17train.conll")) == 3379
    assert sum(map(len, read_tags(real_data / "ud_wolof" / "wo_wtb-ud-test.conllu"))) == 10_403


def test_every_format_gives_the_same_rows(corpus, tmp_path):
    rows = sentences()
    words, tags = map(list, zip(*rows, strict=True))
    numbers = [[TAGS.index(tag) for tag in own] for own in tags]
    texts = {
        "spaces.txt": "-DOCSTART- -X- O\n\n" + conll(rows, "{} NN  {}\n"),
        "windows.annotated": "\ufeff" + conll(rows, "{}\t{}\r\n", "\t\r\n").rstrip(),
        "headed.tsv": "tokens\ttags\n" + conll(rows),
        "commented.iob": "# sent_id = 1\n" + conll(rows, end="\n\n# a remark\n"),
        "tree.conllu": conllu(rows),
        "tree.txt": conllu(rows),
        "turned.bio": conll(rows, "{1}\t{0}\n"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    frame = pd.DataFrame({"tokens": words, "tags": tags})
    frame.to_csv(tmp_path / "pandas.csv", index=False)
    frame.to_json(tmp_path / "lists.jsonl", orient="records", lines=True)
    frame.map(" ".join).to_csv(tmp_path / "joined.tsv", sep="\t", index=False)
    frame.assign(tags=numbers).to_json(tmp_path / "numbers.json", orient="records")
    named = datasets.List(datasets.ClassLabel(names=TAGS))
    dataset = datasets.Dataset.from_dict({"tokens": words, "tags": numbers}).cast_column("tags", named)
    dataset.to_parquet(tmp_path / "classes.parquet")
    keys = {"turned.bio": ["data.text=1", "data.target=0"], "numbers.json": [f"data.labels=[{','.join(TAGS)}]"]}
    expected = inspect(*tagging(corpus))
    assert expected["labels"] == TAGS and expected["rows"][0] == {"tokens": words[0], "tags": tags[0]}
    for file in tmp_path.iterdir():
        facts = inspect(*tagging(file, *keys.get(file.name, [])))
        assert (facts["data/digest"], facts["label_counts"]) == (expected["data/digest"], expected["label_counts"]), (
            file
        )
    data = runner.datamodule(["data=tagging"], data=dataset)
    batch = next(iter(data.train_dataloader(epoch=0)))
    assert list(data.labels) == TAGS and torch.equal(batch["labels"] != -100, batch["word_starts"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "a\tO\nb\tO\n\nc\nd\tB-X\n", "line 4: 'c' has 1 columns"),
        ("a.conll", "a O\nb O\n\nNew York B-X\n", "line 4: 'New York B-X' has 3 columns"),
        (
            "a.conll",
            "a O\nb B-X\nc I-X\n\nd O\ne B_X\n",
            "line 5: in the sentence that starts here, the tag 'B_X' of word 2",
        ),
        ("a.conllu", conllu([(["a", "b"], "XY")]).replace("2\tb\t", "1\tb\t"), "line 4: this should be word 2"),
        ("a.jsonl", '{"tokens":["a"],"tags":["O"]}\n{"tokens":["a","b"],"tags":["O"]}', "line 2: 'tokens' has 2 words"),
        ("a.csv", "tokens,tags\nOslo,B-X\nis,O\n", "no row of 'tokens' has more than one word"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    assert message in " ".join(refuse("inspect", *tagging(tmp_path / name)).split())


def transformed(name):
    return ["refresh=augment", f"refresh.transforms=[{{_target_:{name}}}]"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["padding=packed"], "Packing is for language models"),
        (["padding.truncate=tail"], "padding.truncate cannot apply"),
        (["data.class_weights=balanced"], "data.class_weights cannot apply"),
        (["data.target=pos"], "Name any other by its position"),
        (["data.labels=[O,B-LOC]"], "is not among data.labels"),
        (transformed("runner.data.transforms.text.token_swap"), "would break up the tags"),
        (transformed("own_tag_transforms.drop_a_word"), "change 'tokens' and 'tags' together"),
    ],
)
def test_what_cannot_apply_is_refused(corpus, overrides, message):
    assert message in " ".join(refuse("inspect", *tagging(corpus, *overrides)).split())


@pytest.mark.parametrize(
    "name", ["own_tag_transforms.drop_a_word_and_its_tag", "runner.data.transforms.text.keep_shortest"]
)
def test_a_transform_may_change_words_and_tags_together(corpus, name):
    plain, changed = (inspect(*tagging(corpus, *more))["label_counts"] for more in ([], transformed(name)))
    assert 0 < changed["O"] < plain["O"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Tiny taggers whose heads have our tags in another order, with BERT's and RoBERTa's kinds of tokenizer."""
    texts, folders = [" ".join(words) for words, _ in sentences()], {}
    for family, tokenizer, size in (
        ("bert", transformers.BertTokenizer(), 60),
        ("roberta", transformers.RobertaTokenizer(), 275),
    ):
        folders[family] = folder = tmp_path_factory.mktemp(family)
        tokenizer = tokenizer.train_new_from_iterator(texts, size, show_progress=False)
        tokenizer.save_pretrained(folder)
        config = transformers.AutoConfig.for_model(
            family,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            intermediate_size=8,
            vocab_size=len(tokenizer),
            pad_token_id=tokenizer.pad_token_id,
            initializer_range=0.5,
            id2label=dict(enumerate(reversed(TAGS))),
        )
        torch.manual_seed(0)
        transformers.AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    return folders


def pretrained(folder):
    return ["model=pretrained", f"model.name={folder}", "logger=none", "trainer.accelerator=cpu"]


def tags_from_transformers(folder, words, **options):
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder, **options)(
        words, is_split_into_words=True, return_tensors="pt"
    )
    best = model(**inputs).logits[0].argmax(-1).tolist()
    return [model.config.id2label[best[inputs.word_ids().index(word)]] for word in range(len(words))]


def untrained(prepared):
    task = prepared.experiment.make_task(prepared.encoding)
    return Predictor(prepared.experiment.make_model(prepared.sizes(task)), task, prepared.eval_padding)


@pytest.mark.parametrize(("family", "side"), [("bert", "left"), ("roberta", "right")])
def test_a_checkpoint_tags_as_it_does_in_transformers(corpus, checkpoints, family, side):
    with prepare(*tagging(corpus), *pretrained(checkpoints[family]), f"padding.side={side}") as prepared:
        predictor, rows = untrained(prepared), prepared.corpus.val
        options = {"add_prefix_space": True} if family == "roberta" else {}
        expected = [
            tags_from_transformers(checkpoints[family], words, **options) for words in rows["tokens"].to_pylist()
        ]
        assert predictor.task.tags(predictor.score(rows)) == expected
        assert len({tag for tags in expected for tag in tags}) > 1


@pytest.mark.parametrize("model", ["gru", "transformer", "bert"])
def test_the_side_of_the_padding_changes_no_loss(corpus, checkpoints, model):
    chosen = [*pretrained(checkpoints[model]), "model.head_hidden=4"] if model == "bert" else [f"model={model}", *TINY]
    losses = []
    for padding in (["padding=longest"], ["padding=fixed", "padding.side=left"]):
        with prepare(*tagging(corpus), *chosen, *padding, "padding.max_length=64") as prepared:
            torch.manual_seed(0)
            losses.append(untrained(prepared).score(prepared.corpus.val).losses)
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize("tokenizer", ["word", "char", "bpe", "bert", "roberta"])
def test_every_word_is_scored_once_and_no_entity_is_lost(corpus, checkpoints, tokenizer, tmp_path):
    words = ["\u200b", "Oslo", "", "x-" * 40, "\ufe0f", "New", "York", "City", "10\u00a0000", "Mars", *FILLER * 3]
    tags = ["B-PER", "B-LOC", "O", "O", "O", "B-LOC", "I-LOC", "I-LOC", "O", "B-PLANET", *["O"] * 24]
    test = write_conll(tmp_path / "test.conll", [(words, tags), (["go"], ["O"])])
    model = pretrained(checkpoints[tokenizer]) if tokenizer in checkpoints else [f"tokenizer={tokenizer}", *TINY]
    with prepare(*tagging(corpus, f"data.test_path={test}", "padding.max_length=7"), *model) as prepared:
        rows, predictor = prepared.corpus.test, untrained(prepared)
        assert rows["tokens"][0].as_py() == words
        items = HeldOut.of(rows, prepared.encoding, prepared.eval_padding).items
        tokens, (before, after) = items.sequences["tokens"], prepared.encoding.tokenizer.frame()
        assert items.lengths.max() <= 7 and tokens.extras["word_starts"][tokens.starts + len(before)].all()
        assert not after or (tokens.values[tokens.starts + tokens.lengths - 1] == after[-1]).all()
        assert [TAGS[number] for number in items.target.values[items.target.mask]] == [*tags[:9], *["O"] * 25]

        scored = predictor.score(rows)
        assert list(map(len, scored.predictions)) == [34, 1]
        scored.predictions[:] = [
            np.rec.fromarrays([[TAGS.index(tag) if tag in TAGS else 0 for tag in own]], names="tag")
            for own in (tags, "O")
        ]
        scores = predictor.task.report(scored, rows)
        assert (scores["words"], scores["accuracy"], scores["recall"], scores["f1/PLANET"]) == (35, 34 / 35, 3 / 4, 0)


QUICK = [*TINY, "optim.lr=0.05", "model.dropout=0", "padding.batch_size=8", "trainer.max_epochs=4"]


@pytest.fixture(scope="module")
def tagger(corpus, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run") / "run", *tagging(corpus), *QUICK, "refresh=augment")


def test_a_run_learns_entities_and_reports_them(tagger):
    results, truth = tagger.results(), sentences()
    assert (results["task"], results["monitor"]) == ("tagging", "val/f1")
    assert results["test/f1"] == results["test/f1/LOC"] == results["test/accuracy"] == 1
    predicted = read_csv(tagger.predictions_file)
    assert all(row["prediction"].split() == truth[int(row["id"])][1] for row in predicted)
    assert results["test/words"] == sum(len(row["prediction"].split()) for row in predicted)


def test_word_classes_are_judged_by_accuracy(tmp_path):
    rows = [(words, ["PROPN" if word.istitle() else "X" for word in words]) for words, _ in sentences()]
    (tmp_path / "tree.conllu").write_text(conllu(rows))
    results = train(tmp_path / "run", *tagging(tmp_path / "tree.conllu"), *QUICK, "padding.max_length=2").results()
    assert results["monitor"] == "val/accuracy" and results["test/accuracy"] == 1 and "test/f1" not in results


def predict(folder, *arguments):
    rows = csv.DictReader(io.StringIO(succeed("predict", folder.path, *arguments).out))
    return [{name: json.loads(cell) for name, cell in row.items()} for row in rows]


def test_raw_text_is_tagged_with_character_offsets(tagger, tmp_path):
    text = "  we go  to New York\u00a0City! Bob Lee and"
    entities = [
        {"type": "LOC", "text": "New York\u00a0City", "start": 12, "end": 25},
        {"type": "PER", "text": "Bob Lee", "start": 27, "end": 34},
    ]
    (tmp_path / "raw.txt").write_text(f"{text}\n\ngo to Oslo!\n", encoding="utf-8")
    (tmp_path / "raw.csv").write_text(f"post,n\n{text},1\nOslo,2\n", encoding="utf-8")
    model = runner.load(tagger.path)
    odd = "\U0001f600 don't हिन्दी 3.5 中文"
    from_python, given, empty, unusual = model.predict([text, ["to", "Oslo", "!"], "", odd])
    from_files = predict(tagger, tmp_path / "raw.txt")[0], predict(tagger, tmp_path / "raw.csv", "data.text=post")[0]
    for answer in (from_python, *from_files):
        assert all(0.5 < entity.pop("score") <= 1 for entity in answer["entities"])
        assert answer["entities"] == entities
        assert [text[start:end] for start, end in answer["offsets"]] == answer["words"]
    assert given["tags"] == ["O", "B-LOC", "O"] and empty["tags"] == []
    assert [odd[start:end] for start, end in unusual["offsets"]] == ["\U0001f600", "don't", "हिन्दी", "3.5", "中", "文"]


def test_conll_files_are_tagged_with_or_without_their_tags(tagger, tmp_path):
    rows = sentences(5)
    for name, text in {"a.txt": conll(rows), "b.txt": conll(rows, "{}\n"), "c.conllu": conllu(rows)}.items():
        (tmp_path / name).write_text(text)
        assert [[answer["words"], answer["tags"]] for answer in predict(tagger, tmp_path / name)] == rows
    assert len(predict(tagger)) == tagger.results()["data/test_rows"]
    (folder := tmp_path / "splits").mkdir()
    write_conll(folder / "train.conll")
    write_conll(folder / "test.conll", rows)
    assert [[answer["words"], answer["tags"]] for answer in predict(tagger, f"data.path={folder}")] == rows


@pytest.mark.parametrize(
    ("letters", "rules", "valid"), [("OBI", ["entities_open"], "(O|BI*)*"), ("OBIES", list(RULES), "(O|S|BI*E)*")]
)
def test_decoding_finds_the_best_valid_tags(letters, rules, valid):
    decode = Decoder([letter if letter == "O" else f"{letter}-X" for letter in letters], rules)
    paths = itertools.product(range(len(letters)), repeat=4)
    paths = [path for path in paths if re.fullmatch(valid, "".join(letters[tag] for tag in path))]
    for logits in np.random.default_rng(0).normal(size=(30, 4, len(letters))):
        assert tuple(decode(logits)) == paths[np.argmax([logits[range(4), path].sum() for path in paths])]


def test_only_the_rules_that_the_training_tags_keep_are_enforced(corpus, tmp_path):
    iob1 = [(words, [tag.replace("B-", "I-") for tag in tags]) for words, tags in sentences()]
    for path, rules in ((corpus, ["entities_open"]), (write_conll(tmp_path / "iob1.conll", iob1), [])):
        with prepare(*tagging(path)) as prepared:
            assert prepared.encoding.target.rules == rules


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_export_gives_our_tags(corpus, checkpoints, family, tmp_path):
    run = train(tmp_path / "run", *tagging(corpus), *pretrained(checkpoints[family]), "trainer.max_steps=2")
    succeed("export", run.path, "--out", tmp_path / "out")
    inputs = [words for words, _ in sentences(5)]
    ours = [answer["tags"] for answer in runner.load(run.path).predict(inputs)]
    assert ours == [tags_from_transformers(tmp_path / "out", words) for words in inputs]
    assert list(transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label.values()) == TAGS


def test_label_smoothing_is_that_of_torch(corpus):
    with prepare(*tagging(corpus), "loss.label_smoothing=0.2") as prepared:
        task = prepared.experiment.make_task(prepared.encoding)
        batch = next(prepared.plain_val.batches()).tensors()
    logits, counted = torch.randn(*batch.target_mask.shape, len(TAGS)), batch.target_mask
    losses, counts = task.training_losses(logits, batch)
    expected = torch.nn.functional.cross_entropy(logits[counted], batch.target.values[counted], label_smoothing=0.2)
    torch.testing.assert_close(losses.sum() / counts.sum(), expected)
