"""Tagged sentences as they are published: columns in any order, other spellings of tags, and character spans."""

import gzip
import json
import re

import pandas as pd
import pytest
from chat_support import write_lines
from source_support import run_context
from support import TINY, refuse, succeed, train
from tagging_support import conll, sentences

import runner
from runner.data.parsers.tagged import TaggedSentences
from runner.errors import UsageError

ROWS = sentences(40)
SAVED = {
    "": str.encode,
    ".windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ".gz": lambda text: gzip.compress(text.replace("\n", "\r").encode("utf-8-sig")),
}


def corpus(path, text="tokens", target="tags", **keys):
    return TaggedSentences(
        context=run_context(), task="tagging", path=str(path), text=text, target=target, **keys
    ).open()


def read(path, *columns):
    return [list(row.values())[:2] for row in corpus(path, *columns, val_size=0, test_size=0).train.to_pylist()]


def numbered(line, comment="", rows=ROWS):
    blocks = (
        comment + "".join(line.format(n, *pair) for n, pair in enumerate(zip(*row, strict=True), 1)) for row in rows
    )
    return "\n".join(blocks)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (numbered("{}\t{}\t{}\t-\tmarker\n", "# sent_id = 1\n"), ()),
        (numbered("{}\t{}\t{}\tO\n", "#\tnote\t[day]\t\n"), (1, 2)),
        (numbered("{}\t{}\t{}\n", "#\tnote\t[day]\n"), ()),
        (numbered("doc {} {} NN {} *\n"), ()),
        (conll(ROWS, "{1}\t{0}\n"), ()),
        (conll(ROWS, "{1}\t{0}\n"), ("tokens", 0)),
        (conll(ROWS, "{} NN B-NP {}\n"), ()),
        (conll(ROWS, "{} {} B-NP lemma\n"), ()),
        (re.sub(r"\t([BI])-(\w+)", r"\t\2_\1", conll(ROWS)), ()),
    ],
    ids=range(9),
)
def test_the_columns_are_found_by_what_they_hold(text, columns, saved, tmp_path):
    (path := tmp_path / f"sentences.tsv{saved}").write_bytes(SAVED[saved](text))
    assert read(path, *columns) == ROWS


def test_word_classes_are_found_before_their_words_and_a_hash_stays_a_word(tmp_path):
    rows = [[["#", *words], ["X", *(("NOUN", "X")[word.islower()] for word in words)]] for words, _ in ROWS]
    for name, text in {"a.conll": conll(rows), "b.conll": conll(rows, "{1} {0}\n")}.items():
        (tmp_path / name).write_text(text)
        assert read(tmp_path / name) == rows


@pytest.mark.parametrize("line", ["{}\t{}\t{}\tB-X\n", "{1}\tNN\t{1}\n", "{1}\t{2}\tO\n"])
def test_unclear_columns_are_refused_or_the_one_with_entities_is_taken(line, tmp_path):
    (path := tmp_path / "a.conll").write_text(numbered(line))
    if line.endswith("O\n"):
        assert read(path) == ROWS
    else:
        with pytest.raises(UsageError, match=r"unclear which column .* data.text=\d data.target=\d"):
            read(path)


@pytest.mark.parametrize("name", ["{}.char.bmes", "{}.ner", "ner_{}.tagged.gz"])
def test_a_folder_is_read_whatever_its_extension(name, tmp_path):
    for split, rows in {"train": ROWS[:30], "dev": ROWS[30:36], "test": ROWS[36:]}.items():
        (tmp_path / name.format(split)).write_bytes(SAVED[".gz" if name.endswith(".gz") else ""](conll(rows)))
    (tmp_path / "labels.txt").write_text("O\nB-LOC\n")
    (tmp_path / "train.py").write_text("print(1)\n")
    found = corpus(tmp_path)
    assert (len(found.train), len(found.val), len(found.test)) == (30, 6, 4)


def with_spans(words, tags):
    text, spans = " ".join(words), []
    for place, tag in enumerate(tags):
        end = len(" ".join(words[: place + 1]))
        if tag[0] == "B":
            spans.append([end - len(words[place]), end, tag[2:]])
        elif tag[0] == "I":
            spans[-1][1] = end
    return text, spans


SPANS = [with_spans(*row) for row in ROWS]
FORMS = {
    "doccano": lambda spans: spans,
    "spacy": lambda spans: {"entities": spans},
    "prodigy": lambda spans: [dict(zip(("start", "end", "label"), span, strict=True)) for span in spans] or None,
    "relations": lambda spans: [{"id": 1, "label": kind, "start_offset": a, "end_offset": b} for a, b, kind in spans],
    "label studio": lambda spans: [{"start": a, "end": b, "labels": [kind]} for a, b, kind in spans],
}


@pytest.mark.parametrize("form", FORMS)
def test_character_spans_are_read_as_tags(form, tmp_path):
    rows = [{"text": text, "spans": FORMS[form](spans)} for text, spans in SPANS]
    text = write_lines(tmp_path / "spans.jsonl", rows).read_text()
    (tmp_path / "windows.jsonl").write_bytes(SAVED[".windows"](text))
    (tmp_path / "packed.jsonl.gz").write_bytes(SAVED[".gz"](text))
    pd.DataFrame(rows).to_csv(tmp_path / "pandas.csv")
    if form not in ("doccano", "spacy"):  # Parquet has no lists of mixed types
        pd.DataFrame(rows).to_parquet(tmp_path / "typed.parquet")
    for path in tmp_path.iterdir():
        assert read(path, "text", "spans") == ROWS, path.name


def test_a_span_splits_a_word_and_overlaps_and_rejected_rows_are_counted(tmp_path, capsys):
    spans = [[2, 6, "LOC"], [11, 20, "LOC"], [15, 19, "PER"], [2, 6, "LOC"]]
    rows = [{"text": "😀 Oslo-born New York ", "spans": spans, "answer": verdict} for verdict in ("accept", "reject")]
    words, tags = ["😀", "Oslo", "-born", "New", "York"], ["O", "B-LOC", "O", "B-LOC", "I-LOC"]
    assert read(write_lines(tmp_path / "a.jsonl", rows), "text", "spans") == [[words, tags]]
    told = " ".join(capsys.readouterr().err.split())
    assert "2 spans that overlap" in told and "PER 'Yor' in" in told and "1 of 2 rows (not accepted)" in told


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([3, 9, "X"], "outside the words of a text of 7"),
        ([3, "X"], "needs a start, an end and one label"),
        ({"start": 3, "end": 6, "label": "X", "text": "Oslo"}, "'Oslo' covers 'Osl'"),
    ],
)
def test_a_span_that_does_not_fit_its_text_is_refused(span, message, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "to Oslo", "spans": own} for own in ([], [span])])
    refusal = refuse("inspect", "data=tagging", f"data.path={path}", "data.text=text", "data.target=spans")
    assert "line 2" in refusal and message in refusal


QUICK = ["data=tagging", *TINY, "optim.lr=0.05", "model.dropout=0", "padding.batch_size=8", "trainer.max_epochs=4"]


def test_a_model_of_spans_gives_them_back_by_their_characters(tmp_path):
    rows = [{"text": text, "label": spans} for text, spans in (with_spans(*row) for row in sentences())]
    path = write_lines(tmp_path / "spans.jsonl", rows)
    run = train(tmp_path / "run", *QUICK, f"data.path={path}", "data.text=text", "data.target=label")
    answers = runner.load(run.path).predict([row["text"] for row in rows[:20]])
    found = [[[one["start"], one["end"], one["type"]] for one in answer["entities"]] for answer in answers]
    assert found == [row["label"] for row in rows[:20]]
    new = [{"text": "we go to New York City", "label": [[9, end, "LOC"]]} for end in (22, 17)]
    assert json.loads(succeed("evaluate", run.path, write_lines(path, new), "--json").out)["test/recall"] == 0.5


def test_tags_with_underscores_mark_entities_and_inspect_gives_their_shares(tmp_path):
    (path := tmp_path / "a.conll").write_text(conll(sentences()).replace("\tB-", "\tB_").replace("\tI-", "\tI_"))
    results = train(tmp_path / "run", *QUICK, f"data.path={path}").results()
    assert results["test/f1"] == results["test/f1/LOC"] == 1
    shown = succeed("inspect", "data=tagging", f"data.path={path}", "data.val_size=0", "data.test_size=0").out
    tags = [tag for _, own in sentences() for tag in own]
    assert re.search(rf"\n  O +{tags.count('O'):,} +{tags.count('O') / len(tags):.1%}", shown)
