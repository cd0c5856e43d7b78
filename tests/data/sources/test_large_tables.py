"""Tables that are worked on in slices and mapped from the cache. The limits are lowered so that a small one counts."""

import csv
import json
import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from source_support import run_context

from runner.data import cache as cache_module
from runner.data.cache import Cache
from runner.data.corpus import ID
from runner.data.parsers.table import Table
from runner.data.rows.cells import Cells, Part
from runner.data.rows.parsed import in_scratch
from runner.data.scratch import Scratch
from runner.data.split import TEST, TRAIN, choose_rows, lowest_rows
from runner.data.tokenizers.vocabulary import Words
from runner.errors import UsageError

HEADER = ["text", "label", "stars", "price", "a", "b", "shop", "colour"]


def write(path, rows=300, last=None):
    made = [
        [f"word{n % 250} and more", "xyz"[n % 3] * (n != 7), f"{n % 5}.0", n / 8, n % 2, n % 7 // 6, n % 40, n % 4]
        for n in range(rows)
    ]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([HEADER, *made, *([last] if last else [])])
    return path


def opened(path, **keys):
    keys = {"text": "text", "target": "label", **keys}
    return Table(context=run_context(Cache(path.parent / "cache")), path=str(path), **keys).open()


def make_everything_large(monkeypatch):
    for name, value in {
        "scratch.SLICE_ROWS": 37,
        "scratch.MOST_BYTES_IN_MEMORY": 100,
        "split.ROWS_SORTED_AT_ONCE": 50,
        "rows.cells._NUMBERS_AT_ONCE": 41,
        "rows.parsed.FEWEST_BYTES_CACHED": 0,
    }.items():
        monkeypatch.setattr(f"runner.data.{name}", value)


def assert_same(one, other):
    assert (one.facts(), one.labels, one.task, one.columns) == (other.facts(), other.labels, other.task, other.columns)
    for split in ("train", "val", "test", "head"):
        assert getattr(one, split).equals(getattr(other, split))


@pytest.mark.parametrize(
    "keys",
    [
        {"drop_labels": ["z"], "numeric": "price", "categorical": "colour"},
        {"target": "stars", "limit": 120},
        {"target": "price", "group": "shop", "folds": 4, "fold": 1},
        {"target": ["a", "b"]},
        {"text": None, "categorical": "colour"},
    ],
)
def test_slices_and_the_cache_change_neither_rows_nor_notices(tmp_path, monkeypatch, capsys, keys):
    path = write(tmp_path / "rows.csv")
    whole, notices = opened(path, **keys), capsys.readouterr().err
    make_everything_large(monkeypatch)
    assert_same(opened(path, **keys), whole)
    assert capsys.readouterr().err == notices
    monkeypatch.setattr("runner.data.source.read_files", None)
    assert_same(opened(path, **keys), whole)
    assert capsys.readouterr().err == notices
    assert "target" in keys or "rows.csv, line 9" in notices


@pytest.mark.parametrize(
    ("keys", "problem"), [({"numeric": "price"}, "not a number"), ({"target": ["a", "b"]}, "0 or 1")]
)
def test_a_fault_in_a_late_slice_names_its_line(tmp_path, monkeypatch, keys, problem):
    make_everything_large(monkeypatch)
    with pytest.raises(UsageError, match=f"rows.csv, line 302: .*{problem}"):
        opened(write(tmp_path / "rows.csv", last=["text", "x", 1, "cheap", 1, 2, 1, 1]), **keys)
    assert not list(tmp_path.glob("cache/tables/*/*"))


@pytest.mark.parametrize("most_hashed", [0, 1 << 20], ids=["by_status", "by_content"])
def test_an_edit_that_keeps_the_size_and_the_date_is_seen(tmp_path, monkeypatch, most_hashed):
    make_everything_large(monkeypatch)
    monkeypatch.setattr("runner.data.rows.parsed.MOST_BYTES_HASHED", most_hashed)
    path = write(tmp_path / "rows.csv")
    status = path.stat()
    assert opened(path).head["text"][0].as_py() == "word0 and more"
    path.write_bytes(path.read_bytes().replace(b"more", b"less"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert opened(path).head["text"][0].as_py() == "word0 and less"
    assert len(opened(path, test_size=0.5).test) > 100


def test_a_large_entry_is_read_only_after_it_was_touched(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache_module, "MOST_BYTES_ALWAYS_READ", 0)

    def entry():
        return Cache(tmp_path).entry("tables", "key", lambda folder: (folder / "rows").write_text("right"))

    folder = entry()
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "checksum", None)
        assert entry() == folder
    while (folder / "rows").stat().st_ctime_ns <= (folder / "checksums.json").stat().st_mtime_ns:
        (folder / "rows").write_text("wrong")  # until the file system's clock has ticked
    assert (entry() / "rows").read_text() == "right"
    assert "is damaged" in capsys.readouterr().err


def test_a_limit_keeps_the_rows_that_a_full_sort_would(tmp_path):
    rng = np.random.default_rng(0)
    hashes, offered = rng.choice(rng.integers(2**64, size=30, dtype=np.uint64), 200), rng.random(200) < 0.7
    places = np.flatnonzero(offered)
    for limit in (1, 17, 100, 500):
        expected = places[choose_rows(hashes[places], limit)]
        assert np.flatnonzero(lowest_rows(hashes, offered, limit, Scratch(tmp_path))).tolist() == expected.tolist()


class InMemory(Part):
    def __init__(self, split, count):
        self.split, numbers = split, range(count)
        tags = [[n, split] for n in numbers]
        self.rows = pa.table({"text": [f"{split} {n}" for n in numbers], "tags": tags, ID: list(numbers)})

    def chunks(self, typed=()):
        yield self.rows

    def locate(self, row):
        return f"row {row}"

    def numbers(self, cells, column, first_row):
        return cells.cast(pa.float64()).to_numpy()


def test_rows_without_files_are_split_and_keep_their_lists(tmp_path):
    cache = Cache(tmp_path)
    source = Table(context=run_context(cache), task="tagging")
    parts = [InMemory(TRAIN, 50), InMemory(TEST, 2)]
    cells = Cells(parts, {"data.text": ["text"], "data.target": ["tags"]}, None, cache.scratch)
    corpus = source.corpus(in_scratch(cache, source.parse(cells)), "path")
    assert (corpus.task, corpus.labels, len(corpus.train), len(corpus.val)) == ("tagging", (), 45, 5)
    assert corpus.test["tags"].to_pylist() == [[0, TEST], [1, TEST]]
    assert corpus.facts()["data/test_digest"] != corpus.facts()["data/val_digest"]
    assert cells.locate(51) == "row 1"


@pytest.mark.parametrize("vocab_size", [None, 24])
def test_tokens_counted_in_buckets_give_the_vocabulary_of_a_plain_count(monkeypatch, vocab_size):
    make_everything_large(monkeypatch)
    monkeypatch.setattr("runner.data.tokenizers.counting.COUNTS_SUMMED_AT_ONCE", 100)
    monkeypatch.setattr("runner.data.tokenizers.base._CHUNK_BYTES", 500)
    texts = [" ".join(f"w{n}" for n in row) for row in np.random.default_rng(0).zipf(1.3, (300, 8))]
    tokenizer = Words(vocab_size=vocab_size, min_count=2)
    tokenizer.fit(*(pa.chunked_array([rows], pa.large_string()) for rows in (texts, ["w1 w2 new new"])))
    counts = Counter(" ".join([*texts, "new new"]).split())
    expected = sorted((word for word in counts if counts[word] >= 2), key=lambda word: (-counts[word], word))
    assert tokenizer.words()[4:] == expected[: vocab_size and vocab_size - 4]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_a_list_stays_a_list_and_the_digest_is_of_its_text(tmp_path, monkeypatch, name):
    make_everything_large(monkeypatch)
    rows = [{"text": f"text {n}", "label": n % 2, "tags": ["a", "b"][: n % 3], "size": n} for n in range(40)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = opened(tmp_path / name, extra=["tags", "size"])
    assert corpus.head["tags"].to_pylist() == [row["tags"] for row in rows]
    assert corpus.head["size"][3].as_py() == "3"
    tagged = opened(tmp_path / name, target="tags", task="tagging")
    assert tagged.head["tags"].to_pylist() == [row["tags"] for row in rows]
