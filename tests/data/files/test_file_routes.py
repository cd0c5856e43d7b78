"""The contract of the file layer: however a table was saved, every route reads the same rows from it."""

import bz2
import csv
import gzip
import json
import lzma

import fsspec
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from file_support import delimited, json_lines, parquet, workbook, zipped
from source_support import run_context

from runner.data.cache import Cache
from runner.data.corpus import Columns
from runner.data.new_rows import NewRows
from runner.data.parsers.clips import Audio
from runner.data.parsers.table import Table, TableMix
from runner.data.parsers.text import Text
from runner.data.source import Member
from runner.errors import UsageError

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
HEADER = ["text", "label", "clip"]
ROWS = [[f'café {word}, she said "très bon"', "ab"[row % 2], "clip.wav"] for row, word in enumerate(WORDS)]
TEXTS = [row[0] for row in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}
CSV = delimited([HEADER, *ROWS])

WAYS = {
    "clean.csv": CSV,
    "csv_named.txt": CSV,
    "no_extension": CSV,
    "semicolons.csv": delimited([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "all_quoted.dat": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "capitals.csv": delimited([["Text", "LABEL", " Clip"], *ROWS]),
    "titled.txt": "Exported on Monday\n\n" + CSV,
    "old_mac.txt": CSV.replace("\r\n", "\r"),
    **{f"{name}.csv": CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32-le", "cp1252")},
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "gzip_named.csv": gzip.compress(CSV.encode("utf-16")),
    "packed.bz2": bz2.compress(CSV.encode()),
    "packed.xz": lzma.compress(CSV.encode()),
    "packed.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "packed.zip": zipped({"table.csv": CSV, "README.md": "About"}),
    "zip_in_zip.zip": zipped({"table.jsonl.zip": zipped({"table.jsonl": json_lines(RECORDS)})}),
    "book.xlsx": workbook(data=[HEADER, *ROWS]),
    "book.bin": workbook(data=[HEADER, *ROWS]),
    "lines.jsonl": json_lines(RECORDS),
    "json_named.csv": json_lines(RECORDS),
    "capitals.jsonl": json_lines({key.title(): value for key, value in record.items()} for record in RECORDS),
    "mixed_case.jsonl": json_lines(RECORDS[:5] + [{k.upper(): v for k, v in row.items()} for row in RECORDS[5:]]),
    "arrays.jsonl": json_lines([HEADER, *ROWS]),
    "records.json": json.dumps(RECORDS),
    "records.txt": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "split.json": json.dumps({"columns": HEADER, "data": ROWS}),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "lists.json": json.dumps(COLUMNS),
    "table.parquet": parquet(COLUMNS, row_group_size=5),
    "parquet.gz": gzip.compress(parquet(COLUMNS)),
    "capitals.parquet": parquet({name.upper(): cells for name, cells in COLUMNS.items()}),
}
# These have no column of clips, so they go through every route but speech. Each comes with its column of texts.
WAYS_OF_TEXT = {
    "fasttext.txt": ("".join(f"__label__{label} {text}\n" for text, label, _ in ROWS), "text"),
    "old_mac_fasttext.txt": ("".join(f"__label__{label} {text}\r" for text, label, _ in ROWS), "text"),
    "questions.label": ("".join(f"KIND:{label} {text}\n" for text, label, _ in ROWS), "text"),
    "headerless.csv": (delimited([[text] for text in TEXTS]), 0),
    "headerless_pairs.txt": (delimited([row[:2] for row in ROWS]), 0),
    "strings.jsonl": (json_lines(TEXTS), 0),
    "strings.txt": (json_lines(TEXTS), 0),
    "plain.txt": ("\n".join(TEXTS), 0),
}
ALL_ROWS = {"name": "data", "val_size": 0, "test_size": 0}


def table(path, text, context):
    corpus = Table(path=path, text=text, task="language_model", context=context, **ALL_ROWS).open()
    return corpus.head[corpus.columns.text[0]].to_pylist()


def stream(path, text, context):
    return Text(path=path, text=text, context=context, **ALL_ROWS).open().head[0].to_pylist()


def mixture(path, text, context):
    sources = {"only": Member(path=path)}
    corpus = TableMix(sources=sources, text=text, task="language_model", context=context, **ALL_ROWS).open()
    return corpus.head[corpus.columns.text[0]].to_pylist()


def predict(path, text, context):
    return pa.concat_tables(NewRows(text=text).read([path], Columns(text=("x",)), {}))["x"].to_pylist()


def save(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


@pytest.fixture
def context(tmp_path):
    return run_context(Cache(str(tmp_path / "cache")))


@pytest.mark.parametrize("name", [*WAYS, *WAYS_OF_TEXT])
def test_every_way_of_saving_gives_the_same_rows_by_every_route(tmp_path, context, name):
    content, text = WAYS_OF_TEXT.get(name) or (WAYS[name], "text")
    path = save(tmp_path, name, content)
    for route in table, stream, mixture, predict:
        assert route(path, text, context) == TEXTS, route.__name__
    if name != "headerless_pairs.txt":
        assert stream(path, None, context) == TEXTS
    if name in WAYS:
        soundfile.write(tmp_path / "clip.wav", np.zeros(16_000), 8000)
        speech = Audio(task="ctc", path=path, context=context, **ALL_ROWS).open()
        heard = speech.head[speech.columns.target[0]].to_pylist()
        assert [words.split()[:2] for words in (text.replace(",", "") for text in heard)] == [
            ["café", w] for w in WORDS
        ]


@pytest.mark.parametrize("name", ["clean.csv", "packed.csv.zst", "packed.zip", "table.parquet", "book.xlsx"])
def test_every_route_reads_a_url_that_fsspec_knows(tmp_path, context, name):
    url, content = f"memory://{tmp_path.name}/{name}", WAYS[name]
    with fsspec.open(url, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    for route in table, stream, mixture, predict:
        assert route(url, "text", context) == TEXTS, route.__name__


def test_a_stream_takes_the_reading_keys_of_a_table(tmp_path):
    path = save(tmp_path, "a.txt", "a title\n" + "".join(f"1:{text}\n" for text in TEXTS))
    keys = {"skip_lines": 1, "separator": ":", "header": False, "quoting": False}
    assert Text(context=run_context(), path=path, text=1, **keys, **ALL_ROWS).open().head[0].to_pylist() == TEXTS
    with pytest.raises(UsageError, match="data.sheet does not apply"):
        Text(context=run_context(), path=path, sheet=1, **ALL_ROWS).open()


@pytest.mark.parametrize(
    "prose",
    [
        "Text\nOne line.\nAnother line.",
        "Pictures, text, and sound were all poor.",
        "Text, as they say, is everywhere.\nIt is.\nYes, it is.",
        "<!DOCTYPE html>\n<p>Hello</p>",
        '"Quoted," he said.\n"Again."',
    ],
)
def test_prose_that_resembles_a_table_stays_lines(tmp_path, context, prose):
    assert stream(save(tmp_path, "a.txt", prose), None, context) == prose.splitlines()


def test_a_header_without_rows_is_not_trained_on(tmp_path, context):
    with pytest.raises(UsageError, match="no rows to train on"):
        stream(save(tmp_path, "a.txt", "id,text\n"), "text", context)


def test_a_stream_of_an_unnamed_table_asks_for_its_column(tmp_path, context):
    with pytest.raises(UsageError, match="data.text.*no column 'text'.*id, body"):
        stream(save(tmp_path, "a.txt", "id,body\n1,a\n2,b\n"), None, context)
