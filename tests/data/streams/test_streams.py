"""Text sources at the level of Corpus: mixing, epochs, cursors, held-out rows and formats."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from source_support import run_context
from stream_support import lines, request, run, texts, walk, write
from support import HELPERS

from runner.data.corpus import ID, SOURCE
from runner.data.parsers.text import Text, TextMix
from runner.data.source import Member
from runner.data.streams import mixture, passes, stream
from runner.errors import RunError, UsageError


@pytest.fixture(params=["in memory", "streamed"])
def either_way(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")


def one(path, **settings):
    return Text(context=run_context(), name="text", path=str(path), **settings).open()


def two(folder, a=None, b=None, sizes=(600, 200), **settings):
    sources = {
        name: Member(path=str(write(folder / f"{name}.txt", lines(name, size))), **keys or {})
        for name, size, keys in zip("ab", sizes, (a, b), strict=True)
    }
    return TextMix(context=run_context(), name="mix", sources=sources, **settings).open()


def shares(windows):
    return Counter(source for window in windows for source in window.rows[SOURCE].to_pylist())


@pytest.mark.parametrize("mix_by", ["rows", "tokens"])
def test_real_shares_follow_the_weights(real_data, mix_by):
    sources = {
        "c4": Member(path=str(real_data / "c4"), weight=0.7),
        "wikitext": Member(path=str(real_data / "wikitext2"), weight=0.3),
    }
    corpus = TextMix(context=run_context(), name="web_mix", sources=sources, mix_by=mix_by).open()
    windows = run(corpus)
    amounts = Counter()
    for window in windows:
        for row in window.rows.to_pylist():
            amounts[row[SOURCE]] += len(row["text"].split()) if mix_by == "tokens" else 1
    assert amounts["c4"] / amounts.total() == pytest.approx(0.7, abs=0.01)
    assert windows[-1].report["source/c4/share"] == pytest.approx(amounts["c4"] / amounts.total())
    assert [part.size for part in corpus.parts][0] == 800  # the folder's second copy is left out
    assert Counter(corpus.test[SOURCE].to_pylist()) == {"c4": 100, "wikitext": 2891}


def test_a_small_corpus_gets_one_pass_an_epoch(tmp_path):
    corpus = one(write(tmp_path / "wiki.test.txt", [*lines("a", 500), "", " "]))
    first, second = (texts([window]) for window in run(corpus, epochs=2))
    held = corpus.val["text"].to_pylist() + corpus.test["text"].to_pylist()
    assert (len(corpus.val), len(corpus.test), corpus.dropped) == (50, 50, {"blank": 2})
    assert sorted(first + held) == sorted(second + held) == sorted(lines("a", 500))
    assert first != second


def test_a_large_corpus_is_sized_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "SURVEY_BYTES", 4 << 20)
    corpus = one(write(tmp_path / "a.txt", (f"{row:06} " + "x" * 993 for row in range(12_000))), eval_rows=100)
    assert corpus.epoch_rows == pytest.approx(11_800, rel=0.07)
    assert (len(corpus.val), len(corpus.test)) == (100, 100)
    assert corpus.window(request()).rows.nbytes < 1.1 * mixture.WINDOW_BYTES


def test_the_next_epoch_goes_on_and_nothing_held_out_is_trained_on(tmp_path, either_way):
    write(tmp_path / "1.txt", lines("a", 500))
    write(tmp_path / "2.txt", [f" {line}" for line in lines("a", 500)])
    corpus = one(tmp_path, epoch_rows=130, on_end="stop")
    windows = run(corpus, epochs=12)
    held = {text.strip() for text in corpus.val["text"].to_pylist() + corpus.test["text"].to_pylist()}
    assert held
    assert Counter(text.strip() for text in texts(windows)) == {line: 2 for line in lines("a", 500) if line not in held}
    assert (len(windows[-1].rows), windows[-1].end) == (0, 1.0)


def test_a_row_held_out_by_one_source_is_not_trained_on_by_another(tmp_path, either_way):
    write(tmp_path / "a/train.txt", lines("a", 300))
    write(tmp_path / "a/test.txt", lines("b", 40))
    write(tmp_path / "b.txt", lines("b", 300))
    sources = {"a": Member(), "b": Member()}
    corpus = TextMix(
        context=run_context(), name="mix", path=str(tmp_path), sources=sources, on_end="drop", epoch_rows=1000
    ).open()
    trained = set(texts(run(corpus)) + corpus.train["text"].to_pylist())
    assert trained & set(lines("b", 300))
    assert not trained & set(lines("b", 40))


@pytest.mark.parametrize("mix_by", ["rows", "tokens"])
def test_any_window_can_be_built_again_from_its_cursor(tmp_path, either_way, mix_by):
    for shard in range(3):
        write(tmp_path / f"a/{shard}.jsonl", [json.dumps({"text": line}) for line in lines(f"a{shard}", 90)] + [""])
    write(tmp_path / "b.txt", [row for line in lines("b", 120) for row in (line, "")])
    pq.write_table(pa.table({"text": lines("c", 700)}), tmp_path / "c.parquet", row_group_size=300)
    sources = {"a": Member(), "b": Member(weight=2), "c": Member(weight=3)}
    settings = TextMix(
        context=run_context(), name="mix", path=str(tmp_path), sources=sources, epoch_rows=450, mix_by=mix_by
    )
    steps = list(walk(settings.open(), epochs=4, seed=3))
    assert steps[-1][1].report["source/b/passes"] > 2
    fresh = settings.open()
    for asked, window in reversed(steps):
        assert fresh.window(asked) == window


@pytest.mark.usefixtures("streamed")
def test_a_resume_reads_again_only_the_current_shard(tmp_path, monkeypatch):
    for shard in range(6):
        write(tmp_path / f"{shard}.txt", lines(f"s{shard}", 1000))
    corpus, opened = one(tmp_path, epoch_rows=3500, shuffle_gb=0), []
    monkeypatch.setattr(
        passes, "Texts", lambda r, f, skip, make=passes.Texts: opened.append(f.name) or make(r, f, skip)
    )
    asked, window = list(walk(corpus))[-1]
    assert len(opened) == len(set(opened)) == 4  # windows in order keep the file open
    current = opened[-1]
    opened.clear()
    assert corpus.window(asked) == window
    assert opened == [current]


def test_seed_moves_the_order_and_split_seed_the_split(tmp_path):
    path = write(tmp_path / "a.txt", lines("a", 200))
    corpus = one(path)
    first, second = texts(run(corpus, seed=0)), texts(run(corpus, seed=1))
    assert first != second and sorted(first) == sorted(second)
    assert one(path, split_seed=1).val != corpus.val


@pytest.mark.parametrize(
    ("on_end", "expected"),
    [("restart", {"a": 250, "b": 250}), ("drop", {"a": 400, "b": 100}), ("stop", {"a": 100, "b": 100})],
)
def test_a_source_that_runs_out(tmp_path, either_way, on_end, expected):
    windows = run(two(tmp_path, b={"on_end": on_end}, sizes=(600, 100), epoch_rows=500, val_size=0, test_size=0))
    assert shares(windows) == expected
    assert [window.end == 1.0 for window in windows] == [False] * (len(windows) - 1) + [True]
    assert int(windows[-1].report["source/b/passes"]) == expected["b"] // 100


def test_a_stage_changes_weights_and_length_without_making_up_for_the_past(tmp_path):
    corpus = two(tmp_path, b={"weight": 0}, epoch_rows=300)
    change = {"sources": {"b": {"weight": 3}}, "epoch_rows": 100}
    corpus.check_changes(change)
    first, second = run(corpus, epochs=2, changes={1: change})
    assert (shares([first]), shares([second])) == ({"a": 300}, {"a": 25, "b": 75})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"limit": 5}, "data.limit"),
        ({"sources": {"a": {"path": "x"}}}, "data.sources.a.path"),
        ({"sources": {"c": {"weight": 1}}}, "no source 'c'"),
        ({"sources": {"a": 0.5}}, "weight: 0.2"),
        ({"sources": {"a": {"weight": 0}, "b": {"weight": 0}}}, "weight 0"),
        ({"epoch_rows": 0}, "epoch_rows"),
    ],
)
def test_other_changes_are_refused(tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        two(tmp_path).check_changes(change)


def test_limit_keeps_that_many_rows_before_the_split(tmp_path, either_way):
    corpus = two(tmp_path, limit=300)
    assert (corpus.epoch_rows, len(corpus.val), len(corpus.test)) == (240, 30, 30)


PROSE = [f"Café número {row}: “déjà vu” costs 5 €, señor Müller said." for row in range(60)]
PLAIN = "\n".join(PROSE) + "\n"
RECORDS = "".join(
    json.dumps({"n": row or "first", "text": text}, ensure_ascii=False) + "\n" for row, text in enumerate(PROSE)
)


def parquet_bytes():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": range(60), "text": PROSE}), sink, row_group_size=25)
    return sink.getvalue().to_pybytes()


FORMS = {
    "bom.txt": PLAIN.encode("utf-8-sig"),
    "utf16.txt": PLAIN.encode("utf-16"),
    "cp1252.txt": PLAIN.encode("cp1252"),
    "crlf.txt": PLAIN.replace("\n", "\r\n").encode(),
    "cr.txt": PLAIN.replace("\n", "\r").rstrip().encode(),
    "gzip.txt": gzip.compress(PLAIN.encode("utf-16")),
    "a.bz2": bz2.compress(PLAIN.encode()),
    "a.xz": lzma.compress(PLAIN.encode()),
    "a.jsonl.zst": pa.compress(RECORDS.encode(), "zstd", asbytes=True),
    "records.txt": RECORDS.encode("utf-8-sig"),
    "utf16.jsonl": RECORDS.encode("utf-16"),
    "array.json": json.dumps([{"text": text, "n": 1} for text in PROSE], indent=1).encode(),
    "a.csv": ("n;text\n" + "".join(f"1;{text}\n" for text in PROSE)).encode(),
    "parquet.bin": parquet_bytes(),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_text_saved_another_way_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    corpus, clean = one(tmp_path / name), one(write(tmp_path / "clean.txt", PROSE))
    assert corpus.head["text"].to_pylist() == PROSE
    assert (corpus.digest, corpus.val["text"]) == (clean.digest, clean.val["text"])


def test_only_mapped_columns_matter(tmp_path):
    rows = [{"x": 1}, {"x": [1], "title": "T", "body": "a\r\nb"}, {"body": None, "late": {}}, {"body": "c \ud83d"}]
    corpus = one(write(tmp_path / "a.jsonl", map(json.dumps, rows)), text=["title", "body"], val_size=0, test_size=0)
    assert corpus.head.select(["text", ID]).to_pydict() == {
        "text": ["T\na\nb", "c ?"],
        ID: ["text/a.jsonl:2", "text/a.jsonl:4"],
    }
    assert run(corpus)[-1].report["source/text/skipped_blank"] == 2


@pytest.mark.parametrize(("unit", "expected"), [("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n \n\nc"])])
def test_units_of_plain_text(tmp_path, unit, expected):
    assert one(write(tmp_path / "a.txt", ["a", "b", " ", "", "c"]), unit=unit).head["text"].to_pylist() == expected


def test_a_file_without_line_ends_is_cut(tmp_path):
    corpus = one(write(tmp_path / "a.txt", [" ".join(map(str, range(60_000)))]))
    assert pc.max(pc.binary_length(corpus.head["text"])).as_py() == 100_000
    assert "".join(corpus.head["text"].to_pylist()).split() == list(map(str, range(60_000)))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b'{"body": "a", "url": "b"}\n', {}, "Source text: data.text.*no column 'text'.*body, url"),
        (parquet_bytes(), {"text": "txet"}, "Did you mean 'text'"),
        (b'{"text": "a"}\n{"text": "b\n', {}, "line 2: not valid JSON"),
        (b'{"text": ["a"]}\n' * 2, {}, "not text"),
        (b'{"text": "a"}\n', {"unit": "file"}, "data.unit is for plain text"),
        (gzip.compress(PLAIN.encode())[:-30], {}, "cut short"),
        (FORMS["a.jsonl.zst"][:-30], {}, "cut short"),
        (parquet_bytes()[:-30], {}, "cut short"),
        ("é\n".encode() * 500 + b"caf\xe9\n", {}, "line 501.*not valid utf-8.*data.encoding"),
        (b"PK\x03\x04abc", {}, "damaged or cut short"),
        (b"\n \n", {}, "no rows to train on"),
        (b"", {}, "no rows to train on"),
        (b"a\n", {"revision": "main"}, "data.revision is for the hub"),
        (b"a\n", {"split": "test"}, "no split 'test'"),
        (b"a\n", {"val_size": 0.95}, "data.val_size"),
        (b"a\n", {"encoding": "klingon"}, "data.encoding"),
        (b"a\n", {"weight": -1}, "at least 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(tmp_path, content, settings, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        one(tmp_path / "file", **settings)


def test_json_lines_with_a_stray_first_line_are_not_read_as_plain_text(tmp_path):
    with pytest.raises(UsageError, match="line 1: not valid JSON"):
        one(write(tmp_path / "a.jsonl", ["# exported", '{"text": "a"}']))


def test_an_empty_shard_is_passed_over(tmp_path):
    write(tmp_path / "0.jsonl", [])
    write(tmp_path / "1.jsonl", ['{"body": "a"}'])
    assert one(tmp_path, text="body").train["body"].to_pylist() == ["a"]


def test_official_splits_win(tmp_path, capsys):
    for name in "wiki.valid.txt", "wiki.test.txt", "README.md":
        write(tmp_path / name, lines(name, 50))
    corpus = one(tmp_path)
    assert "no train split, so its validation split is trained on: wiki.valid.txt" in capsys.readouterr().err
    assert (corpus.epoch_rows, corpus.test["text"].to_pylist()) == (45, lines("wiki.test.txt", 50))
    write(tmp_path / "wiki.train.txt", lines("train", 70))
    corpus = one(tmp_path / "wiki.*", eval_rows=20)
    assert (corpus.epoch_rows, len(corpus.val), len(corpus.test)) == (70, 20, 20)
    with pytest.raises(UsageError, match="data.val_size cannot apply"):
        one(tmp_path, val_size=0.2)


@pytest.mark.usefixtures("streamed")
def test_a_file_that_shrinks_is_not_taken_to_have_ended(tmp_path):
    corpus = one(write(tmp_path / "a.txt", lines("a", 900)), shuffle_gb=0)
    write(tmp_path / "a.txt", lines("a", 500))
    with pytest.raises(RunError, match="Source text.*changed"):
        run(corpus)


def test_the_sample_stands_in_for_every_source_or_none(tmp_path, monkeypatch):
    def mix(a=None, **settings):
        return TextMix(
            context=run_context(), name="mix", sources={"a": Member(path=a), "b": Member()}, **settings
        ).open()

    sample = mix()
    assert (sample.origin, set(shares(run(sample)))) == ("sample", {"a", "b"})
    with pytest.raises(UsageError, match="data.sources.b.path"):
        mix(a=str(write(tmp_path / "mix/a.txt", lines("a", 20))))
    with pytest.raises(UsageError, match="data.sources.a.path"):
        mix(fallback="error")
    with pytest.raises(UsageError):
        mix(origin="path")
    write(tmp_path / "mix/b/rows.txt", lines("b", 20))
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path))
    assert (mix().origin, mix().epoch_rows) == ("path", 32)
    assert mix(origin="sample").digest == sample.digest


def test_a_wrong_path_fails_before_slow_imports(tmp_path):
    code = f"""if True:
        import sys
        from runner.data.parsers.table import TableMix
        import sys; sys.path.append({str(HELPERS)!r})
        from source_support import run_context
        from runner.data.parsers.text import Text, UsageError
        try:
            Text(context=run_context(), name="text", path={str(tmp_path / "nowhere.txt")!r}).open()
        except UsageError as error:
            print(error, {{"datasets", "torch", "pandas"}} & set(sys.modules))"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "nowhere.txt" in printed and printed.endswith("set()\n")
