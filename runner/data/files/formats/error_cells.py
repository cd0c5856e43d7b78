"""Finds the cells of a workbook that show an error, such as #DIV/0!. Calamine does not tell them from empty ones."""

import itertools
import posixpath
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

Cell = tuple[int, int, str]  # the row and the column from 0, and what the cell shows

_TEXTS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!", 42: "#N/A"}  # by code
_XLSX_CELL = re.compile(rb'<(?:\w+:)?c(?=[^>]* t="e")[^>]* r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>.*?v>(#[^<]*)<', re.S)
_ODS_TEXT = r"#[A-Z/0]+[!?]|#N/A|Err:\d+"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
# The numbers of records, from Microsoft's [MS-XLSB] and [MS-XLS].
_XLSB_ROW, _XLSB_ERRORS, _XLSB_SHEET = 0, (3, 11, 14), 156
_XLSB_CELLS, _XLSB_SHORT_CELLS = range(1, 12), range(12, 19)  # a short one lacks its column, which is the next
_XLS_FORMULA, _XLS_END, _XLS_SHEET, _XLS_BOOL_OR_ERROR, _XLS_START = 0x6, 0xA, 0x85, 0x205, 0x809


def error_cells(stream: IO[bytes], sheet: int) -> Iterator[Cell]:
    """Yield those of the sheet at this position, in a workbook that calamine has read."""
    stream.seek(0)
    if stream.read(2) != b"PK":
        stream.seek(0)
        yield from _in_xls(_workbook_stream(stream.read()), sheet)
        return
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if "xl/workbook.xml" in names:
            yield from _in_xlsx(archive, sheet)
        elif "xl/workbook.bin" in names:
            yield from _in_xlsb(archive, sheet)
        elif "content.xml" in names:
            yield from _in_ods(archive, sheet)


def column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def _linked(archive: zipfile.ZipFile, book: str, link: str) -> bytes:
    part = next(own for own in ElementTree.fromstring(archive.read(f"xl/_rels/{book}.rels")) if own.get("Id") == link)
    return archive.read(posixpath.join("/xl", part.attrib["Target"]).lstrip("/"))


def _in_xlsx(archive: zipfile.ZipFile, sheet: int) -> Iterator[Cell]:
    entry = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall("{*}sheets/{*}sheet")[sheet]
    cells = _linked(archive, "workbook.xml", next(value for key, value in entry.items() if key.endswith("}id")))
    for letters, number, text in _XLSX_CELL.findall(cells) if b' t="e"' in cells else ():
        yield int(number) - 1, column_number(letters) - 1, text.decode()


def _in_xlsb(archive: zipfile.ZipFile, sheet: int) -> Iterator[Cell]:
    entry = [body for kind, body in _xlsb_records(archive.read("xl/workbook.bin")) if kind == _XLSB_SHEET][sheet]
    link, row, column = entry[12 : 12 + 2 * struct.unpack_from("<I", entry, 8)[0]].decode("utf-16-le"), 0, -1
    for kind, body in _xlsb_records(_linked(archive, "workbook.bin", link)):
        if kind == _XLSB_ROW:
            row, column = struct.unpack_from("<I", body)[0], -1
        elif kind in _XLSB_CELLS:
            column, body = struct.unpack_from("<I", body)[0], body[4:]
        elif kind in _XLSB_SHORT_CELLS:
            column += 1
        if kind in _XLSB_ERRORS:
            yield row, column, _TEXTS.get(body[4], "#VALUE!")


def _xlsb_records(part: bytes) -> Iterator[tuple[int, bytes]]:
    """A record starts with its kind and its size, each in bytes of seven bits, whose eighth says that more follow."""
    at = 0

    def number() -> int:
        nonlocal at
        at += 1
        return part[at - 1] if part[at - 1] < 128 else part[at - 1] - 128 + (number() << 7)

    while at < len(part):
        kind, size = number(), number()
        at += size
        yield kind, part[at - size : at]


def _in_xls(book: bytes, sheet: int) -> Iterator[Cell]:
    entry = [body for kind, body in _xls_records(book, 0) if kind == _XLS_SHEET][sheet]
    for kind, body in _xls_records(book, struct.unpack_from("<I", entry)[0]):
        if kind == _XLS_BOOL_OR_ERROR and body[7]:
            code = body[6]
        elif kind == _XLS_FORMULA and body[6] == 2 and body[12:14] == b"\xff\xff":
            code = body[8]
        else:
            continue
        row, column = struct.unpack_from("<HH", body)
        yield row, column, _TEXTS.get(code, "#VALUE!")


def _xls_records(book: bytes, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield the records of the part at `start`, up to its end or its first chart, which has cells of its own."""
    at = start
    while at + 4 <= len(book):
        kind, size = struct.unpack_from("<HH", book, at)
        if kind == _XLS_END or (kind == _XLS_START and at > start):
            return
        at += 4 + size
        yield kind, book[at - size : at]


def _workbook_stream(file: bytes) -> bytes:
    """Take the workbook out of an .xls file, which holds it in a chain of sectors as a FAT disk would ([MS-CFB])."""
    size = 1 << file[30]
    sectors = file[size:]
    directory, _, least_size, small_table, _, more = struct.unpack_from("<6I", file, 48)

    def numbers(raw: bytes) -> tuple[int, ...]:
        return struct.unpack_from(f"<{len(raw) // 4}I", raw)

    def chain(space: bytes, size: int, following: tuple[int, ...], sector: int) -> bytes:
        parts: list[bytes] = []
        while sector < len(following) > len(parts):  # a number beyond the table ends a chain
            parts.append(space[sector * size : (sector + 1) * size])
            sector = following[sector]
        return b"".join(parts)

    listed = list(numbers(file[76:512]))  # the sectors that hold the table of chains
    while more * size < len(sectors) > 4 * len(listed):
        *further, more = numbers(sectors[more * size : (more + 1) * size])
        listed += further
    table = numbers(b"".join(sectors[sector * size : (sector + 1) * size] for sector in listed))
    entries = list(struct.iter_unpack("<64s52xII4x", chain(sectors, size, table, directory)))
    names = [name.decode("utf-16-le", "replace").partition("\0")[0] for name, _, _ in entries]
    _, start, length = entries[names.index("Workbook" if "Workbook" in names else "Book")]
    if length >= least_size:
        return chain(sectors, size, table, start)
    small_sectors = chain(sectors, size, table, entries[0][1])
    return chain(small_sectors, 64, numbers(chain(sectors, size, table, small_table)), start)


def _in_ods(archive: zipfile.ZipFile, sheet: int) -> Iterator[Cell]:
    if not re.search(f'>(?:{_ODS_TEXT})<|value-type="error"'.encode(), archive.read("content.xml")):
        return
    row = tables = 0
    with archive.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            if element.tag == f"{_TABLE}table":
                tables += 1
            elif element.tag == f"{_TABLE}table-row":
                if tables == sheet:
                    rows = range(row, row := row + int(element.get(f"{_TABLE}number-rows-repeated", 1)))
                    for columns, text in _in_ods_row(element):
                        yield from ((*place, text) for place in itertools.product(rows, columns))
                element.clear()


def _in_ods_row(row: ElementTree.Element) -> Iterator[tuple[range, str]]:
    """The format has no type for errors. Some programs add one, and the others store the formula's result as 0."""
    column = 0
    for cell in row:
        columns = range(column, column := column + int(cell.get(f"{_TABLE}number-columns-repeated", 1)))
        text = cell.findtext("{*}p") or ""
        is_marked = any(key.endswith("}value-type") and value == "error" for key, value in cell.items())
        if is_marked or (cell.get(f"{_TABLE}formula") and re.fullmatch(_ODS_TEXT, text)):
            yield columns, text or "#VALUE!"
