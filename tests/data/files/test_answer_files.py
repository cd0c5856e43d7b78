"""Answers and tables as they are published: lists of references, nested keys and rows, and parallel text."""

import gzip
import json
import shutil

import openpyxl
import pandas as pd
import pytest
import tokenizers
import transformers
from chat_support import write_lines
from source_support import run_context
from support import TINY, inspect, read_csv, refuse, succeed, train

from runner.data.parsers.table import Table
from runner.errors import UsageError
from runner.tasks.answers.metrics import group_references


def corpus(path, text, target, **keys):
    return Table(context=run_context(), task="seq2seq", path=str(path), text=text, target=target, **keys).open()


def references(path, text, target):
    found = corpus(path, text, target, val_size=0, test_size=0)
    assert len(set(found.train["_id"].to_pylist())) == len(found.train)
    return group_references(found.train, found.columns)[1]


def saved(rows, folder):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    (folder / "windows.jsonl").write_bytes(text.encode("utf-16"))
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "whole.json").write_text(json.dumps(rows, indent=1))
    pd.DataFrame(rows).to_csv(folder / "pandas.csv")
    pd.DataFrame(rows).to_parquet(folder / "typed.parquet")
    pd.DataFrame(rows).to_feather(folder / "typed.arrow")
    return sorted(folder.iterdir())


def test_a_list_is_several_references_and_a_string_stays_a_string(tmp_path):
    rows = [{"q": f"é {n}", "a": [str(n), f"{n}.0", str(n)]} for n in range(5)] + [{"q": "none", "a": []}]
    for path in saved(rows, tmp_path):
        assert references(path, "q", "a") == [[str(n), f"{n}.0"] for n in range(5)], path.name
    strings = write_lines(tmp_path / "strings.jsonl", [{"q": "a", "a": '["x"]'}, {"q": "b", "a": '{"x": 1}'}])
    assert references(strings, "q", "a") == [['["x"]'], ['{"x": 1}']]
    tags = write_lines(
        tmp_path / "tags.jsonl", [{"q": f"t {n}", "a": ["x", "yz"[n % 2]][n % 3 == 0 :]} for n in range(40)]
    )
    assert inspect("data=table", f"data.path={tags}", "data.text=q", "data.target=a")["task"] == "multilabel"


def test_a_dot_names_a_key_within_an_object_in_every_format(tmp_path):
    rows = [{"pair": {"de": f"größe {n}", "en": {"text": [f"size {n}"], "start": [0]}}, "a.b": "x"} for n in range(5)]
    for path in saved(rows, tmp_path):
        assert references(path, "pair.de", "pair.en.text") == [[f"size {n}"] for n in range(5)], path.name
        assert references(path, "pair.de", "a.b") == [["x"]] * 5
        with pytest.raises(UsageError, match=r"as in data.target=pair.en.text"):
            references(path, "pair.de", "pair.en")
        with pytest.raises(UsageError, match=r"nothing under 'pair.dee'. Did you mean 'pair.de'"):
            references(path, "pair.dee", "a.b")
    facts = inspect("data=text", f"data.path={tmp_path / 'typed.parquet'}", "data.text=pair.de")
    assert list(facts["rows"][0].values()) == ["größe 0"]


def test_rows_that_are_nested_as_in_squad_are_read(tmp_path):
    def paragraph(n):
        answers = [{"text": str(n), "answer_start": 0}, {"text": "many", "answer_start": 2}]
        return {"context": f"c{n}", "qas": [{"id": f"{n}{q}", "question": q, "answers": answers} for q in "ab"]}

    data = [{"title": "t", "paragraphs": [paragraph(n), paragraph(n + 1)]} for n in (0, 2)]
    (tmp_path / "squad.json").write_text(json.dumps({"version": "1", "data": data}))
    for path in tmp_path / "squad.json", write_lines(tmp_path / "lines.jsonl", map(paragraph, range(4))):
        assert references(path, ["question", "context"], "answers.text") == [[str(n // 2), "many"] for n in range(8)]
        with pytest.raises(UsageError, match=r"as in data.target=answers.text"):
            references(path, ["question", "context"], "answers")


SPLITS = {"train": range(30), "valid": range(30, 35), "test": range(35, 39)}


def write_sides(folder, name="{split}.{side}", save=str.encode):
    folder.mkdir(exist_ok=True)
    for split, numbers in SPLITS.items():
        for side, word in ("de", '"größe",\t'), ("en", "size\u2028"):
            (folder / name.format(split=split, side=side)).write_bytes(save("".join(f"{word}{n}\n" for n in numbers)))
    return folder


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("{split}.{side}", str.encode),
        ("{split}.de-en.{side}.gz", lambda text: gzip.compress(text.rstrip().encode("utf-8-sig"))),
        ("{side}-{split}.txt", lambda text: (text + "\n").replace("\n", "\r\n").encode("utf-16")),
        ("{split}.{side}.txt", lambda text: text.replace("\n", "\r").encode()),
    ],
)
def test_parallel_text_is_read_from_two_files(name, save, tmp_path):
    folder = write_sides(tmp_path / "pairs", name, save)
    one = {split: folder / name.format(split=split, side="de") for split in SPLITS}
    for found in (
        corpus(folder, "de", "en"),
        corpus(shutil.make_archive(str(folder), "zip", folder), "de", "en"),
        corpus(one["train"], "de", "en", val_path=str(one["valid"]), test_path=str(one["test"])),
    ):
        for rows, numbers in zip((found.train, found.val, found.test), SPLITS.values(), strict=True):
            expected = [{"de": f'"größe",\t{n}', "en": f"size\u2028{n}"} for n in numbers]
            assert rows.select(["de", "en"]).to_pylist() == expected


def test_parallel_files_stay_in_step_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.rows.parsed.FEWEST_BYTES_CACHED", 0)
    (tmp_path / "a.de").write_bytes(b"ein\rs\n\ndrei\n")
    (tmp_path / "a.en").write_bytes(b"one\ntwo\nthree\n")
    assert references(tmp_path, "de", "en") == [["one"], ["two"], ["three"]]
    (tmp_path / "a.en").write_bytes(b"one\nthree\n")
    with pytest.raises(UsageError, match=r"a.de has 3 lines and .*a.en has 2 lines"):
        references(tmp_path, "de", "en")


def test_predict_and_evaluate_read_the_forms_that_training_does(tmp_path):
    settings = ["data=seq2seq", *TINY, "trainer.max_steps=1", "generate.max_length=2"]
    folder = write_sides(tmp_path / "pairs")
    rows = [{"pair": {"de": f"g {n}", "en": [str(n), f"{n}.0"]}} for n in range(20)]
    nested = write_lines(tmp_path / "nested.jsonl", rows)
    for number, (path, prefix, new, count) in enumerate(
        [(folder, "", folder / "test.de", 4), (nested, "pair.", nested, 20)]
    ):
        run = train(
            tmp_path / str(number), *settings, f"data.path={path}", f"data.text={prefix}de", f"data.target={prefix}en"
        )
        succeed("predict", run.path, new, "--out", out := tmp_path / f"{number}.csv")
        scores = json.loads(succeed("evaluate", run.path, new, "--json").out)
        assert len(read_csv(out)) == count == sum(value for key, value in scores.items() if key.endswith("/inputs"))
    outputs = [json.loads(line) for line in (run.path / "outputs.jsonl").read_text().splitlines()]
    assert outputs and all(line["references"] == [line["input"][2:], line["input"][2:] + ".0"] for line in outputs)


def test_an_answer_that_the_tokenizer_cannot_write_is_not_trained_on(tmp_path):
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((sign, -1.0) for sign in "▁size0123456789")]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    assert isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.Unigram)
    tokenizer.save_pretrained(tmp_path / "t5")
    transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0).save_pretrained(tmp_path / "t5")

    def settings(every):
        rows = [{"q": str(n), "a": f"size {n}" if n % every else "{size} < 2"} for n in range(200)]
        path = write_lines(tmp_path / "rows.jsonl", rows)
        data = [f"data.path={path}", "data.text=q", "data.target=a", "data.val_size=0", "data.test_size=0"]
        return ["data=seq2seq", *data, "model=pretrained", f"model.name={tmp_path / 't5'}"]

    assert "no token for < { }, so it cannot write 100 of the 200" in refuse("inspect", *settings(2))
    assert inspect(*settings(200))["data/dropped/answer_not_in_vocabulary"] == 1


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A"])
def test_a_workbooks_error_cell_is_read_as_in_a_csv_file(error, tmp_path):
    rows = [["text", "price"], *([f"item {n}", n + 0.5] for n in range(9)), [error, 1.5], ["last", error]]
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("prices")
    for row in rows:
        sheet.append(row)
    assert sheet["B12"].data_type == "e"
    book.save(tmp_path / "a.xlsx")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", header=False, index=False)

    def outcome(name):
        try:
            keys = {"text": "text", "target": "price", "val_size": 0, "test_size": 0}
            return (
                Table(context=run_context(), task="regression", path=str(tmp_path / name), **keys)
                .open()
                .train.to_pylist()
            )
        except UsageError as refusal:
            return str(refusal).partition("12")[2]

    assert outcome("a.xlsx") == outcome("a.csv") and error in str(outcome("a.csv"))


def test_a_kaldi_folder_is_named_with_a_way_out(tmp_path):
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    (tmp_path / "text").write_text("a hello\n")
    assert "Kaldi data folder, which is not read. Join" in refuse("inspect", "data=audio", f"data.path={tmp_path}")
