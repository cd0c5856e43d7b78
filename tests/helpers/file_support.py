"""One small table, and the ways to save it."""

import csv
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

HEADER = ["review", "stars", "price"]
TYPED = [
    ["Très bon café, merci", 5, 1234.5],
    ['He said "no"; twice', 1, 0.75],
    ["two\nlines\tand a tab", 3, -12.25],
    ["NA", 2, 25000.0],
    ["007", 4, None],
    ["12e345", 5, 1.234],
]
ROWS = [[text, str(stars), "" if price is None else f"{price:g}"] for text, stars, price in TYPED]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in TYPED]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}


def delimited(rows=(HEADER, *ROWS), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def parquet(columns, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, **options)
    return out.getvalue()


def json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)
