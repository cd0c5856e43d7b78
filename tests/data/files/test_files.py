"""One table, saved in many ways, is read right or refused with its cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import random
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from file_support import COLUMNS, HEADER, RECORDS, ROWS, TYPED, delimited, json_lines, parquet, workbook, zipped
from support import TESTS

from runner.data.files import DataFile, ReadOptions, TableReader, Wanted, as_strings, decoding, find_files, limits
from runner.errors import UsageError


@pytest.fixture
def open_table(tmp_path):
    def open_table(content, columns=HEADER, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (file,) = find_files(str(path))
        wanted = columns and [each if isinstance(each, Wanted) else Wanted("data.text", each) for each in columns]
        return TableReader(file, wanted, ReadOptions(**options))

    return open_table


def read(reader):
    return [list(row.values()) for chunk in reader.chunks() for row in chunk.to_pylist()]


def numbers(reader, column):
    return reader.numbers(pa.concat_tables(reader.chunks())[column], column)


CLEAN = delimited()
BY_INDEX = {name: {str(row): cell for row, cell in enumerate(cells)} for name, cells in COLUMNS.items()}
WAYS = {
    "clean": CLEAN,
    "semicolons": delimited(delimiter=";"),
    "tabs": delimited(delimiter="\t"),
    "pipes": delimited(delimiter="|"),
    "sep line": "sep=:\n" + delimited(delimiter=":"),
    "all quoted": delimited(quoting=csv.QUOTE_ALL),
    "old mac": CLEAN.replace("\r\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "title": '"Our" reviews, 2024\n\n' + CLEAN,
    "padded title": "Report,,\nExported:,today,\n,,\n" + CLEAN,
    "title that is a name": "Review\n" + CLEAN,
    "comments": "# a, b, c, d\n# e\n" + CLEAN,
    "group names": delimited([["Text", "Values", ""], HEADER, *ROWS]),
    "empty rows": delimited([[], HEADER, *ROWS[:2], [], ["", " ", ""], [" "], *ROWS[2:], ["", "", ""]]),
    "empty columns": delimited([["", row[0], "", *row[1:], ""] for row in (HEADER, *ROWS)]),
    "rows end in a separator": delimited([HEADER, *([*row, ""] for row in ROWS)]),
    "header ends in a separator": delimited([[*HEADER, ""], *ROWS]),
    "spaces after separators": "".join(
        ", ".join('"' + cell.replace('"', '""') + '"' for cell in row) + "\n" for row in (HEADER, *ROWS)
    ),
    "case and spaces": delimited([[" Review", "STARS ", "Price"], *ROWS]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped({"a/t.csv": CLEAN, "__MACOSX/a/._t.csv": "x", "README.txt": "x"}),
    "excel": workbook(notes=[["About"], ["this"]], data=[["Title"], [], *([None, *row] for row in (HEADER, *TYPED))]),
    "zipped excel": zipped({"t.xlsx": workbook(data=[HEADER, *TYPED])}),
    "json arrays": json.dumps([HEADER, *TYPED]),
    "json lines of arrays": json_lines([HEADER, *TYPED]),
    "json lines": json_lines([*RECORDS[:2], {}, *RECORDS[2:]]),
    "json records": json.dumps(RECORDS, indent=1).encode("utf-16"),
    "json objects in a row": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "json wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "json split": json.dumps({"columns": HEADER, "index": list(range(6)), "data": TYPED}),
    "json columns": json.dumps(BY_INDEX),
    "json index": json.dumps(dict(enumerate(RECORDS))),
    "json lists": json.dumps(COLUMNS),
    "parquet": parquet({name: [None, *cells] for name, cells in COLUMNS.items()}, row_group_size=4),
    "gzipped parquet": gzip.compress(parquet(COLUMNS)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_cells_by_name_and_by_position(open_table, way):
    for columns in (HEADER, [0, 1, 2]):
        reader = open_table(WAYS[way], columns)
        assert read(reader) == ROWS
        assert not reader.dropped
        prices = numbers(reader, reader.names[2])
        np.testing.assert_array_equal(prices, np.array(COLUMNS["price"], float))


def test_any_dialect_reads_back_the_same(open_table, monkeypatch):
    rng = random.Random(0)
    pieces = [
        "a",
        "bc",
        " ",
        ",",
        ";",
        "\t",
        "|",
        '"',
        '""',
        "\n",
        "\r\n",
        "\r",
        "é",
        "日本",
        "😀",
        "NA",
        "1,5",
        "\\",
        "#",
    ]
    for _ in range(300):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", rng.choice([7, 64, 1 << 20]))
        header = [f"c{column}" for column in range(rng.randint(1, 4))]
        rows = [["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in header] for _ in range(rng.randint(1, 12))]
        dialect = {"delimiter": rng.choice(",;\t|"), "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        ending = rng.choice(["\n", "\r\n", "\r"])
        lines = [delimited([row], **dialect).removesuffix("\r\n") + ending for row in (header, *rows)]
        content = "".join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        reader = open_table(rng.choice([bytes, gzip.compress])(content), header)
        kept = [index for index, row in enumerate(rows) if "".join(row).strip()]
        assert read(reader) == [rows[index] for index in kept], lines
        if kept:
            line = 1 + len("".join(lines[: kept[-1] + 1]).encode().splitlines())
            assert reader.locate(len(kept) - 1).endswith(f"table.csv, line {line}"), lines


def filled(layout, count=30):
    return [layout.format(n=n, text=f"plain text {n}", label=["pos", "neg"][n % 2]) for n in range(count)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("layout", "lines"),
    [("{text},{label}", 2), ("{label};{text}", 9), ("{n},{text}", 3), ("{n}, {text}, {label}", 2), ("{text}|q{n}", 4)],
)
def test_rows_that_two_stray_quotes_merge_are_refused(open_table, layout, lines, ending):
    rows, last = filled(layout), 9 + lines
    rows[10], rows[last] = rows[10].replace("plain", '"plain'), rows[last].replace(f"text {last}", 'text 5"')
    content = ending.join([layout.format(n="id", text="text", label="label"), *rows, ""])
    for reading in (read, lambda reader: reader.locate(20)):
        with pytest.raises(UsageError, match=f"line 12: a quoted cell runs over {lines} lines.*data.quoting=false"):
            reading(open_table(content, ["text"]))
    assert len(read(open_table(content, ["text"], quoting=False))) == 30
    assert len(read(open_table(content, ["text"], quoting=True))) == 31 - lines


@pytest.mark.parametrize("layout", ["{text},{label}", "{n},{text}", "{text},{n}", "{text},q{n}"])
@pytest.mark.parametrize(
    "text",
    ["Well, pos\nand, neg\nso, pos\nno", "Dear,\nroses,\nviolets,\nbye", "It cost 1,20\nin all", "Price:\n1,20"],
)
def test_text_with_a_separator_in_each_line_is_one_cell(open_table, layout, text):
    rows = [layout.format(n="id", text="text", label="label"), *filled(layout)]
    rows[5] = rows[5].replace("plain text 4", f'"{text}"')
    assert read(open_table("\n".join(rows), ["text"]))[4] == [text]


@pytest.mark.parametrize("name", sorted(path.name for path in (TESTS / "data/files/workbooks").glob("errors*")))
def test_a_cell_that_shows_an_error_is_that_text_in_every_kind_of_workbook(open_table, name):
    content = (TESTS / "data/files/workbooks" / name).read_bytes()
    rows = [["one", "", "1.5"], ["two", "#N/A", "#N/A"], ["two", "#N/A", "#N/A"], ["#NAME?", "", "#DIV/0!"]]
    assert read(open_table(content, ["text", "note", "price"], name)) == [*rows, ["", "", "#REF!"]]
    assert read(open_table(content, ["price"], name, lenient=True)) == [["1.5"], [""], [""]]


def test_stray_quotes_in_a_tsv_never_merge_rows(open_table, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 32)
    rng = random.Random(0)
    for _ in range(40):
        texts = ["plain"] * 8 + ['"opens'] + rng.choices(["plain", '"opens', 'closes"', '5" disk', '"a" b'], k=3)
        rows = [[str(index), text, "1"] for index, text in enumerate(texts)]
        reader = open_table("".join("\t".join(row) + "\n" for row in (HEADER, *rows)))
        assert read(reader) == rows
        assert "data.quoting" in reader.notices[0]


@pytest.mark.parametrize(
    ("content", "columns", "options", "rows"),
    [
        ("text\nOne, two\nThree, four\n", ["text"], {}, [["One, two"], ["Three, four"]]),
        ("One, two\nThree, four\n", [0], {}, [["One, two"], ["Three, four"]]),
        ("Report\n\ntext\na\nb\n", [0], {}, [["a"], ["b"]]),
        ('text\n"a" b\nc\n', ["text"], {}, [['"a" b'], ["c"]]),
        ("good,1\nbad,0\n", [0, 1], {}, [["good", "1"], ["bad", "0"]]),
        ("good,1\nbad,0\n", ["1"], {}, [["1"], ["0"]]),
        ("good,\nbad,0\nfine,1\n", [0, 1], {}, [["good", ""], ["bad", "0"], ["fine", "1"]]),
        ("good,NA\nbad,0\n", [1], {}, [["NA"], ["0"]]),
        ("good;4,5\nbad;1,5\n", [0, 1], {}, [["good", "4,5"], ["bad", "1,5"]]),
        ("a; b,1\nc; d,0\n", [0, 1], {}, [["a; b", "1"], ["c; d", "0"]]),
        ("text,label\na,0\ntotal,1\n", ["text"], {}, [["a"], ["total"]]),
        ("smiles\tname\nCCO\tan alcohol\nCC\n", ["name"], {"name": "m.smi"}, [["an alcohol"], [""]]),
        ("hi,ham\nbuy,spam\n", [0, 1], {}, [["hi", "ham"], ["buy", "spam"]]),
        ("hi,ham\nbuy,spam\n", [0, 1], {"header": True}, [["buy", "spam"]]),
        ("sms,kind\n" + "hi,ham\nbuy,spam\n" * 4, [1], {}, [["ham"], ["spam"]] * 4),
        ("text,label\na,1\n", [0], {"header": False}, [["text"], ["a"]]),
        ("0,1\na,1\nb,0\n", [0], {}, [["a"], ["b"]]),
        (",text\n0,a\n1,b\n", [1], {}, [["a"], ["b"]]),
        ("a,b\nc,d\ne,f\n", [0], {"skip_lines": 2}, [["e"]]),
        ('a,b\n5" disk,1\n', ["a"], {}, [['5" disk']]),
        ('a,b\n"x" y,1\n', ["a"], {"quoting": False}, [['"x" y']]),
        ('a\tb\n"x ""y"""\t1\n', ["a"], {}, [['x "y"']]),
        ("a b\n1 2\n", ["b"], {"separator": "space"}, [["2"]]),
        ("text,label\nx,1\ny,0\nTotal,1\n", ["text"], {}, [["x"], ["y"], ["Total"]]),
        ("text,Text\na,b\n", ["Text"], {}, [["b"]]),
        ("text\nПривет\n".encode("cp1251"), ["text"], {"encoding": "cp1251"}, [["Привет"]]),
        ('{"a": "x"}\n' * 1500 + '{"b": [1, true]}\n', ["b"], {}, [[""]] * 1500 + [["[1, true]"]]),
        ('{"a": "x"}\n{"A": "\\ud83d"}\n', ["a"], {}, [["x"], ["\ufffd"]]),
        ('{"a": "x", "b": true}', ["a", "b"], {}, [["x", "true"]]),
        ("CCO ethyl alcohol\n[Na+]\n", ["smiles", 1], {"name": "m.smi"}, [["CCO", "ethyl alcohol"], ["[Na+]", ""]]),
        ("SMILES ID\nCCO\t7\n", ["smiles", "id"], {"name": "m.smi"}, [["CCO", "7"]]),
        ("[Na+].[Cl-]\nCCO\n", ["smiles"], {"name": "m.txt"}, [["[Na+].[Cl-]"], ["CCO"]]),
        ("id,smiles\n7,CCO\n", ["smiles"], {"name": "m.smi"}, [["CCO"]]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_reads(open_table, content, columns, options, rows):
    assert read(open_table(content, columns, **options)) == rows


@pytest.mark.parametrize(
    ("content", "columns", "options", "message"),
    [
        (CLEAN, ["reveiw"], {}, "data.text: .* no column 'reveiw'. Did you mean 'review'"),
        (CLEAN, [3], {}, "the last is 2"),
        ("text,label\nhi,spam\n", [0, "spam"], {}, "no column 'spam'"),
        ("a,a\n1,2\n", ["a"], {}, "2 columns named 'a', at positions 0, 1"),
        ('a,b\n"1\n2",3\nx, y,1\n', ["a"], {}, "line 4: the row has 3 cells, but line 1 has 2"),
        ("a,b\n1,2\nx, y,\n", ["a"], {}, "line 3: the row has 3 cells"),
        ("a,b\n1,2\n3\n", ["a"], {}, "line 3: the row has 1 cell"),
        ("x,1\ny,0\nz\n", [0, 1], {}, "line 3: the row has 1 cell"),
        ('a,b\n1,2\n3,"cut', ["a"], {}, "line 3: a cell opens with a quote.*data.quoting"),
        ('a,b\n"open,1\n"next",2\n', ["a"], {}, "line 2: a cell opens with a quote"),
        pytest.param(("a\n" + "é\n" * 30_000).encode() + b"\xe9\n", ["a"], {}, "line 30002: .*mixes enc", id="mixed"),
        ("a\ntrès bon café\n".encode("mac_roman"), ["a"], {}, "is not text in UTF-8.*data.encoding"),
        ('{"a": 1}\n{"a": \n', ["a"], {}, "line 2: not valid JSON"),
        ('{"a": 1}\n[1]\n', ["a"], {}, "line 2: expected an object"),
        ('{"a": [1], "b": [1, 2]}', ["a"], {}, "differ in length"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', ["a"], {}, "several tables: train, test"),
        ('{"a": ' + "[" * 200 + "]" * 200 + ', "b": 1}', ["a"], {}, "nested over 100"),
        ('{"a": ' + "[" * 100_000, ["a"], {}, "nested over 100"),
        ("a," * 20_000 + "b\n", ["b"], {}, "20,001 columns"),
        ("\n \n", ["a"], {}, "is empty"),
        (random.Random(0).randbytes(999), ["a"], {}, "is not text"),
        ("<!DOCTYPE html><html>", ["a"], {}, "web page"),
        (WAYS["gzip"][:-20], HEADER, {}, "damaged or cut short"),
        (WAYS["zip"][:-20], HEADER, {}, "damaged or cut short"),
        (WAYS["parquet"][:-20], HEADER, {}, "damaged or cut short"),
        (parquet({"a": [b"\xff"]}), ["a"], {}, "column 'a' holds binary"),
        (WAYS["excel"], HEADER, {"sheet": "date"}, "Did you mean 'data'"),
        (WAYS["excel"], HEADER, {"sheet": 0}, "no column 'review'"),
        (workbook(s=[["a"], *[[]] * 9999, {"XFD": 1}]), ["a"], {}, "10,001 rows by 16,384 columns"),
        (CLEAN, HEADER, {"sheet": 0}, "data.sheet does not apply"),
        (WAYS["parquet"], HEADER, {"header": False}, "data.header does not apply"),
        (WAYS["json lines"], HEADER, {"separator": ","}, "data.separator does not apply"),
        (CLEAN, HEADER, {"encoding": "base64"}, "data.encoding must be"),
        (CLEAN, HEADER, {"separator": "::"}, "data.separator must be"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refuses(open_table, content, columns, options, message):
    with pytest.raises(UsageError, match=message):
        read(open_table(content, columns, **options))


def test_choices_are_noticed_and_a_clean_file_has_none(open_table):
    assert open_table(CLEAN).notices == []
    for way, key in {"cp1252": "data.encoding", "title": "data.skip_lines", "excel": "data.sheet"}.items():
        assert key in open_table(WAYS[way]).notices[0]
    assert "data.header=true" in open_table("good,1\nbad,0\n", [0, 1]).notices[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš dobrý", "cp1250"), ("çok kötü değil", "cp1254"), ("日本語です", "shift_jis"), ("Привет мир", "cp1251")],
)
def test_a_code_page_that_passes_for_windows_1252_is_noticed_and_can_be_named(open_table, text, encoding):
    content = f"a\n{text}\n".encode(encoding)
    assert "Windows-1252. If letters look wrong, set data.encoding" in open_table(content, ["a"]).notices[0]
    assert read(open_table(content, ["a"], encoding=encoding)) == [[text]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["£5", "5 €", "é", "l’été à 5 €", "ÿÿÿ§§§¤¤"])
def test_a_single_short_cell_is_decoded_rightly(open_table, text, encoding):
    assert read(open_table(f"a\n{text}\n".encode(encoding), ["a"])) == [[text]]


def test_windows_1252_is_read_also_where_some_of_its_bytes_would_be_valid_utf_8(open_table):
    texts = ["win å£100 now", "that‰Ûªs it", "Ì_ wait"]
    reader = open_table("\n".join(["a", *texts]).encode("cp1252"), ["a"])
    assert read(reader) == [[text] for text in texts] and "Windows-1252" in reader.notices[0]


def test_a_late_accent_decides_the_encoding(open_table):
    reader = open_table(("a,b\n" + f"{'x' * 1000},1\n" * 3000 + "l’été à 5 €,0\n").encode("cp1252"), ["a"])
    assert reader.notices == []
    assert read(reader)[-1] == ["l’été à 5 €"]
    assert "Windows-1252" in reader.notices[0]


@pytest.mark.parametrize("save", [delimited, lambda rows: workbook(sheet=rows)], ids=["csv", "excel"])
def test_rows_left_out_are_counted_once(open_table, save):
    reader = open_table(save([HEADER, *ROWS[:2], HEADER, *ROWS[2:], ["Total", "20", ""]]))
    assert read(reader) == ROWS
    assert reader.locate(2).endswith(" 5")
    assert reader.dropped == {"repeated_header": 1, "totals_row": 1}


def test_names_follow_the_wanted_columns(open_table):
    reader = open_table(CLEAN, ["Stars", Wanted("data.id", "id", optional=True), 1, 0])
    assert reader.names == ["stars", None, "stars", "review"]
    assert next(reader.chunks()).schema == pa.schema({"stars": pa.large_string(), "review": pa.large_string()})


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "", "NA", "#N/A", " 2.5 ", "1e3", "+.5"], {}, [1, None, None, None, 2.5, 1000, 0.5]),
        (["1,5", "1.234", "1.234,5", "1\u202f234,5", "1,234"], {}, [1.5, 1234, 1234.5, 1234.5, 1.234]),
        (["1,234", "1,234,567", "12,34,567", "1’234.5", "1.234"], {}, [1234, 1234567, 1234567, 1234.5, 1.234]),
        (["−3", "(3)", "3-", "３", "٣", "-$1,200.00"], {}, [-3, -3, -3, 3, 3, -1200]),
        (["12,5 %"], {}, [0.125]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["1.234"], {"decimal": "comma"}, [1234]),
        (["7", "1,234"], {}, "line 3: '1,234' in column 'x' .*data.decimal=comma for 1.234 or data.decimal=point for"),
        (["1.234"], {}, "data.decimal=point for 1.234"),
        (["1.5", "2,5"], {}, "line 3: '2,5' .* decimal point"),
        (["1.5"], {"decimal": ","}, "line 2: '1.5' .* data.decimal says"),
        (["$1", "€1"], {}, "another unit"),
        *(([cell], {}, "is not a number") for cell in ("12e345", "inf", "1,2,3", "10²", "1 2", "--1", "5 kg")),
    ],
)
def test_numbers(open_table, cells, options, expected):
    reader = open_table("id;x\n" + "".join(f"a;{cell}\n" for cell in cells), ["x"], **options)
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            numbers(reader, "x")
    else:
        np.testing.assert_array_equal(numbers(reader, "x"), np.array(expected, float))


def test_the_decimal_mark_carries_over_to_later_chunks(open_table):
    reader = open_table("id;x\na;7\nb;1,5\nc;1.234\nd;2.5\n", ["x"])
    assert (reader.numbers(pa.array(["7"]), "x")[0], reader.decimal) == (7, None)
    assert (reader.numbers(pa.array(["1,5"]), "x", 1)[0], reader.decimal) == (1.5, ",")
    assert reader.numbers(pa.array(["1.234"]), "x", 2)[0] == 1234
    with pytest.raises(UsageError, match="line 5"):
        reader.numbers(pa.array(["2.5"]), "x", 3)


def test_typed_numbers_are_never_ambiguous(open_table):
    values = [1.234, 850]
    for content in (parquet({"x": values}), json.dumps({"x": values}), workbook(s=[["x"], *zip(values)])):
        assert numbers(open_table(content, ["x"], decimal=","), "x").tolist() == values
    with pytest.raises(UsageError, match="two ways"):
        numbers(open_table("id,x\na,1.234\nb,850\n", ["x"]), "x")


def test_codes_do_not_look_numeric(open_table):
    reader = open_table(CLEAN)
    assert reader.looks_numeric(pa.array(["0", "0.5", "1,5", "NA", "", "−2", "1e5"]))
    assert not any(reader.looks_numeric(pa.array(["1", cell])) for cell in ("007", "12e345", "good", "1.2.3"))


@pytest.mark.parametrize(
    ("column", "strings"),
    [
        (pa.array([3.0, 0.1, 123456789012.0, float("nan"), None]), ["3", "0.1", "123456789012", "", ""]),
        (pa.array([0.1], pa.float32()), ["0.1"]),
        (pa.chunked_array([[True], [None]]), ["true", ""]),
        (pa.array(["a", None]).dictionary_encode(), ["a", ""]),
        (pa.array([None]), [""]),
        (pa.array([Decimal("1.50")]), ["1.50"]),
        (pa.array([datetime.datetime(2024, 1, 2)]), ["2024-01-02"]),
        (pa.array([["é"]]), ['["é"]']),
    ],
)
def test_as_strings(column, strings):
    assert as_strings(column).to_pylist() == strings
    assert as_strings(column).type == pa.large_string()


@pytest.mark.slow
def test_a_50_mb_cell_is_read(open_table):
    cell = ("word " * 200 + '"\n') * 50_000
    reader = open_table('a,b\nx,0\n"' + cell.replace('"', '""') + '",1\n', ["a", "b"])
    assert read(reader) == [["x", "0"], [cell, "1"]]


def test_limits_on_size(open_table, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", limits.MB)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", limits.MB)
    lines = ("x" * 999 + "\n") * 4000
    for content, message in (
        ("a,b\n" + "x" * len(lines), "line 2: the line is over 1 MB"),
        ('a,b\n"' + lines, "line 2: a quoted cell is over 1 MB"),
        (gzip.compress(f"a\n{lines}".encode()), "unpacks to more than 200 times"),
        (zipped({"t.csv": f"a\n{lines}"}), "unpacks to more than 200 times"),
    ):
        with pytest.raises(UsageError, match=message):
            read(open_table(content, ["a"]))


def test_find_files(tmp_path, monkeypatch):
    folder = tmp_path / "data [1]"
    folder.mkdir()
    for name in ("b.CSV", "a.tsv.gz", "b.CSV.gz", ".c.csv", "~$d.xlsx", "README.csv", "notes.txt", "e.png"):
        (folder / name).write_text(CLEAN)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [file.base_name for file in find_files("~/data [1]")] == ["a.tsv", "b.CSV"]
    assert [file.path for file in find_files("~/*/*.txt")] == [folder / "notes.txt"]
    with pytest.raises(UsageError, match="Did you mean 'notes.txt'"):
        find_files(str(folder / "ntoes.txt"))
    with pytest.raises(UsageError, match="holds no table file"):
        find_files("~")


def test_zips_in_a_zip_are_read_without_unpacking(tmp_path):
    inner = {f"{name}.zip": zipped({name: CLEAN}) for name in ("train.csv", "test.csv")}
    path = tmp_path / "in" / "download.zip"
    path.parent.mkdir()
    path.write_bytes(zipped({**inner, "../outside.csv": CLEAN}))
    files = find_files(str(path))
    assert [file.base_name for file in files] == ["outside.csv", "test.csv", "train.csv"]
    assert all(read(TableReader(file, None)) == ROWS for file in files)
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_a_column_typo_imports_nothing_heavy(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    script = f"""
import sys
from runner.data.files import *
try:
    TableReader(find_files({str(tmp_path)!r})[0], [Wanted("data.text", "typo")])
except Exception as error:
    print(type(error).__name__, *{{"pandas", "datasets", "torch"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["UsageError"]


def test_csv_spectrum(real_data):
    files = find_files(str(real_data / "csv_spectrum/csvs"))
    assert len(files) == 11
    for file in files:
        expected = json.loads((real_data / "csv_spectrum/json" / f"{file.path.stem}.json").read_bytes())
        assert pa.concat_tables(TableReader(file, None).chunks()).to_pylist() == expected


@pytest.mark.parametrize(
    "path", ["toxic/train.csv", "listings/listings.csv", "smiles/chembl.csv", "common_voice/en/validated.tsv"]
)
def test_real_tables_match_the_csv_module(real_data, path):
    with (real_data / path).open(newline="", encoding="utf-8") as stream:
        header, *rows = csv.reader(stream, delimiter="\t" if path.endswith("tsv") else ",")
    reader = TableReader(find_files(str(real_data / path))[0], None)
    assert (reader.header, read(reader), reader.notices) == (header, rows, [])


@pytest.mark.parametrize("streamed", [False, True])
def test_an_optional_key_that_first_appears_late_is_refused_and_the_advice_works(streamed, tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.files.formats.json_rows._KEY_SEARCH_BYTES", 1000)
    rows = [{"prompt": f"question {number}"} for number in range(200_000)] + [{"prompt": "last", "system": "be brief"}]

    def read():
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        wanted = [Wanted("data.text", "prompt"), Wanted("data.text", "system", optional=True)]
        reader = TableReader(DataFile(str(tmp_path / "rows.jsonl")), wanted, ReadOptions(), documents=streamed)
        return list(reader.records(0))[-1] if streamed else list(list(reader.chunks())[-1].to_pylist()[-1].values())

    with pytest.raises(UsageError, match='line 200001 has the key .system.*"system": null'):
        read()
    rows[0]["system"] = None
    assert read() == ["last", "be brief"]
