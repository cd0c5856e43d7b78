"""Properties of the file layer on generated files, its typed columns, its limits, and word vectors."""

import csv
import gzip
import io
import json
import lzma

import fsspec
import pyarrow as pa
import pytest
from file_support import delimited, json_lines, parquet, workbook, zipped
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data.files import DataFile, TableReader, Wanted, limits
from runner.data.files.formats.word_vectors import read_word_vectors
from runner.data.files.transport import RetryPolicy
from runner.errors import UsageError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
HEADER = ["left", "right"]
cells = st.text(st.sampled_from(list('ab ,;\t|"\n\r\\#{[é€日😀')), max_size=8)
tables = st.lists(st.tuples(cells.map("x{}".format), cells).map(list), min_size=1, max_size=8)
SAVERS = {
    "csv": lambda rows: delimited([HEADER, *rows]),
    "semicolons": lambda rows: delimited([HEADER, *rows], delimiter=";", quoting=csv.QUOTE_ALL),
    "json lines": lambda rows: json_lines(dict(zip(HEADER, row, strict=True)) for row in rows),
    "json": lambda rows: json.dumps([dict(zip(HEADER, row, strict=True)) for row in rows], ensure_ascii=False),
    "parquet": lambda rows: parquet(dict(zip(HEADER, zip(*rows, strict=True), strict=True)), row_group_size=3),
}
PACKERS = [bytes, gzip.compress, lambda data: lzma.compress(data, preset=0), lambda data: pa.compress(data, "zstd")]


def stored(content, name="file"):
    fsspec.filesystem("memory").pipe(f"/layer/{name}", content.encode() if isinstance(content, str) else bytes(content))
    return DataFile(f"memory://layer/{name}")


def reader(file, columns=HEADER, **how):
    return TableReader(file, [Wanted("data.text", column) for column in columns], **how)


def rows_of(table):
    return [list(row.values()) for chunk in table.chunks() for row in chunk.to_pylist()]


@st.composite
def saved_tables(draw):
    rows = draw(tables)
    content = SAVERS[draw(st.sampled_from(sorted(SAVERS)))](rows)
    if isinstance(content, str):
        content = content.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
    return rows, bytes(draw(st.sampled_from(PACKERS))(content))


@seeded
@given(saved_tables(), st.integers(0, 9))
def test_a_table_reads_back_whole_and_from_any_row(saved, skip):
    rows, content = saved
    assert rows_of(reader(stored(content))) == rows
    assert [list(row) for row in reader(stored(content), documents=True).records(skip)] == rows[skip:]


@seeded
@given(saved_tables(), st.integers(0), st.binary(max_size=3), st.booleans())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(saved, place, noise, cut):
    content = saved[1]
    place %= len(content)
    file = stored(content[:place] + noise + (b"" if cut else content[place + len(noise) :]))
    for read in (lambda: rows_of(reader(file)), lambda: list(reader(file, documents=True).records())):
        try:
            assert all(len(row) == 2 for row in read())
        except UsageError as error:
            assert str(file) in str(error)


@seeded
@given(st.binary(min_size=1, max_size=300), st.lists(st.integers(0, 40), max_size=7))
def test_reading_goes_on_from_the_same_byte_after_each_dropped_connection(content, drops):
    class Dropping(io.BytesIO):
        left = None

        def read(self, count):
            if self.left == 0:
                raise ConnectionResetError
            data = super().read(min(count, self.left or count))
            self.left = self.left and self.left - len(data)
            return data

    def connect(self, path, *arguments, **options):
        connection = Dropping(content)
        connection.left = drops.pop() if drops else None
        return connection

    file = DataFile(stored(content).location, retry=RetryPolicy(8, 0))
    with pytest.MonkeyPatch.context() as patch, file.stored() as raw:
        patch.setattr(MemoryFileSystem, "_open", connect)
        assert raw.read() == content


def test_parquet_rows_read_alike_from_row_groups_with_and_without_a_dictionary():
    texts = ["same"] * 300 + [None] + [f"{row} {row**9}" for row in range(299)] + ["last"]
    file = stored(parquet({"a": texts, "n": [None] * 601}, row_group_size=300, dictionary_pagesize_limit=100))
    assert pa.concat_tables(reader(file, ["a"]).chunks(typed=["a"]))["a"].to_pylist() == list(filter(None, texts))
    assert [text for (text,) in reader(file, ["a"]).records(299)] == texts[299:]


def test_a_protocol_that_nothing_serves_is_named():
    with pytest.raises(UsageError, match="nowhere://a.csv cannot be read: Protocol not known"):
        reader(DataFile("nowhere://a.csv"))


def test_two_objects_on_a_line_are_two_rows_also_when_skipped():
    file = stored('{"a": "1"}\n{"a": "2"} {"a": "3"}\n\n{"a": "} {"}\n{"a": "5"}\n')
    rows = [["1"], ["2"], ["3"], [None], ["} {"], ["5"]]
    assert all(list(reader(file, ["a"]).records(skip)) == rows[skip:] for skip in range(7))


@pytest.mark.parametrize("save", [json_lines, json.dumps, lambda rows: parquet(pa.Table.from_pylist(rows))])
def test_columns_keep_their_types_when_asked(save):
    rows = [
        {"tags": ["é", "b"], "answer": {"starts": [1, 2]}, "n": 3, "ok": True, "text": "a"},
        {"tags": [], "answer": {"starts": []}, "n": None, "ok": False, "text": "b"},
    ]
    table = TableReader(stored(save(rows)), None)
    assert pa.concat_tables(table.chunks(typed=table.header)).to_pylist() == rows
    assert rows_of(table)[0] == ['["é", "b"]', '{"starts": [1, 2]}', "3", "true", "a"]


def test_a_workbook_keeps_its_types_and_mixed_values_become_text():
    table = TableReader(stored(workbook(s=[["n", "mixed"], [1.5, 1], [None, "b"]])), None)
    assert next(table.chunks(typed=["n", "mixed"])).to_pydict() == {"n": [1.5, None], "mixed": ["1", "b"]}


def test_fasttext_lines():
    table = reader(stored("__label__a One, two\n\n__label__a __label__b\tThree\n__label__b\n"), ["label", "text"])
    assert rows_of(table) == [["a", "One, two"], ["a b", "Three"], ["b", ""]]
    assert "several labels" in table.notices[-1]
    with pytest.raises(UsageError, match="line 3: 'z' does not start with a label"):
        rows_of(reader(stored("__label__a x\n__label__b y\nz\n"), ["text"]))


def test_a_json_line_over_the_limit_is_called_too_long(monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", limits.MB)
    file = stored(json_lines([{"a": "x"}, {"a": "x" * 3 * limits.MB}]))
    with pytest.raises(UsageError, match="line 2: the line is over 1 MB, which is the limit"):
        list(reader(file, ["a"], documents=True).records())


def test_text_that_parquet_stores_once_is_measured_before_it_is_repeated():
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 20_000), ["x" * 30_000])
    file = stored(parquet({"a": repeated}, compression="zstd", store_schema=False))
    before = pa.default_memory_pool().total_bytes_allocated()
    with pytest.raises(UsageError, match="unpacks to more than 200 times"):
        rows_of(reader(file, ["a"]))
    assert pa.default_memory_pool().total_bytes_allocated() - before < 50 * limits.MB


VECTORS = "3 2\ncafé 1 2\nat name@host 5 6\nthe 3 4\nthe 0 0\n"


@pytest.mark.parametrize(
    "content",
    [
        VECTORS.encode() + b"cut\xc3 7 8\n",
        VECTORS.encode("utf-16"),
        pa.compress(VECTORS.encode("utf-8-sig"), "zstd"),
        zipped({"3d.txt": "the 1 2 3\n", "2d.txt": VECTORS, "README": "Vectors of words"}),
    ],
    ids=["damaged word", "utf-16", "zstd", "zip"],
)
def test_word_vectors_however_they_were_saved(content):
    assert read_word_vectors(stored(content), {"café", "the", "at", "other"}, 2) == {"café": [1, 2], "the": [3, 4]}


@pytest.mark.parametrize(
    ("content", "message"),
    [("the 1 2 3\n", "model.embedding=3"), ("a 1 2\nthe 1\n", "line 2"), (b"1 2\nthe \x81\x00\x8d\x3f", "text format")],
)
def test_word_vectors_that_do_not_fit_are_refused(content, message):
    with pytest.raises(UsageError, match=message):
        read_word_vectors(stored(content), {"the"}, 2)
