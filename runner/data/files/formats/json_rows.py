"""JSON Lines, streamed; and JSON in the shapes that pandas and web APIs write, loaded whole."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from runner.console import excerpt
from runner.data.files import limits
from runner.data.files.columns import count_found, fold
from runner.data.files.decoding import text_start, utf8_blocks
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.blocks import line_blocks, line_too_long
from runner.data.files.formats.layout import HEAD_ROWS, Row, find_layout, is_blank
from runner.data.files.nested import rows_within, way_to_rows
from runner.data.files.request import Request
from runner.data.files.strings import as_text
from runner.errors import UsageError

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r'\s*"(?:[^"\\]|\\.)*+"\s*')
_TWO_OBJECTS = re.compile(r"\}\s*\{")
_KEY_SEARCH_BYTES = 64 * limits.MB  # under a second, so that a mistyped column is still refused quickly


class Json(RowFormat):
    has_types = True

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        start = text_start(request).lstrip()
        named = request.file.base_name.lower().endswith((".json", ".jsonl", ".ndjson"))
        if start.startswith('"'):
            # One column of quoted CSV looks the same, but has no escapes.
            lines = start.split("\n")
            strings = all(_STRING.fullmatch(line) for line in lines[:-1] or lines if line.strip())
            return strings and (named or bool(re.search(r'\\(u[0-9a-fA-F]{4}|"[^"\r\n])', start)))
        if named:
            return start.startswith(("{", "[", "//", "/*", "#")) or (request.documents and bool(start))
        return bool(re.match(r'\{\s*("[^\n]*?"\s*:|\}\s*\n)|\[\s*(\{\s*["}]|\[\s*["\d]|"|\]\s*$)', start))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._loaded: list[Any] | None = None
        self._keys: list[str] | None = None  # of rows that are arrays
        self._first = 0
        self._way: list[str] = []  # the keys of the lists in which the rows are nested
        if not self._is_json_lines():
            self.unit, self._loaded = "record", self._load()
        values = self._values(_KEY_SEARCH_BYTES)
        head = list(islice(values, 1))
        if not head and not self._keys:
            raise self.empty()
        if way := head and way_to_rows(head[0][1], request.names(required=True)):
            request.note(f"reading a row for each entry under '{'.'.join(way)}'.")
            self._way = way
            head = list(islice(values := self._values(_KEY_SEARCH_BYTES), 1))
        arrays = self._keys is None and isinstance(head[0][1], list)
        request.allow("JSON", *(("encoding", "header") if arrays else ("encoding",)))
        self._strings = self._keys is None and isinstance(head[0][1], str)
        self.raw_records = self._loaded is None and not (arrays or self._strings or self._way)
        if arrays:
            head += islice(values, HEAD_ROWS - 1)
            rows = [(number, [as_text(cell) for cell in row]) for number, row in head if isinstance(row, list)]
            layout = find_layout(request, [row for row in rows if not is_blank(row[1])] or rows)
            layout.report(request, self.unit)
            self._first = layout.first[0] + (layout.header is not None)
            self._keys = layout.header[1] if layout.header else [str(n) for n in range(len(layout.first[1]))]
        self.header = self._keys or self._find_keys(chain(head, values))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        for first, block in line_blocks(self.request):
            for number, line in enumerate(block.splitlines(), first):
                if line := line.strip().removeprefix(b"\xef\xbb\xbf"):
                    yield number, line

    def _is_json_lines(self) -> bool:
        """Say whether the first line is a whole value, and more follows."""
        text = text_start(self.request)
        if found := re.match(r"\s*+([^\r\n]++)[\r\n]\s*+\S", text):
            return _is_one_value(found[1])
        start = bytearray()
        for block in utf8_blocks(self.request):
            start += block if start else block.lstrip()
            if len(start) > limits.ROW_BYTES or re.search(rb"[\r\n]\s*+\S", start[-len(block) - 2 :]):
                break
        first, *rest = re.split(rb"[\r\n]", start, maxsplit=1)
        return bool(rest and rest[0].strip()) and _is_one_value(first.decode())

    def _load(self) -> list[Any]:
        data = bytearray()
        for block in utf8_blocks(self.request):
            data += block
            if len(data) > limits.WHOLE_BYTES:
                size = limits.WHOLE_BYTES // limits.MB
                raise UsageError(f"{self.request.file} is one JSON value of over {size} MB. Save it as JSON Lines.")
        values = self._decode(data.decode(), 1)
        if not values:
            raise self.empty()
        if len(values) > 1 or isinstance(values[0], str):
            return values
        return self._unwrap(values[0]) if isinstance(values[0], dict) else values[0]

    def _decode(self, text: str, line: int) -> list[Any]:
        """Parse every value in the text, since pretty-printed objects can follow one another too."""
        values, end = [], 0
        try:
            while (gap := _SPACE.match(text, end)) and gap.end() < len(text):
                value, end = _DECODER.raw_decode(text, gap.end())
                values.append(value)
        except json.JSONDecodeError as error:
            near = excerpt(text[max(0, error.pos - 20) : error.pos + 20])
            problem = f"not valid JSON near '{near}': {error.msg.removesuffix(' at')}. Correct or remove it."
            raise self.request.refuse(line + error.lineno - 1, problem) from None
        except RecursionError:
            raise self._too_deep(line) from None
        except ValueError:
            raise self.request.refuse(line, "a number has thousands of digits. Put it in quotes.") from None
        return values

    def _too_deep(self, number: int) -> UsageError:
        place = f"{self.request.file}, {self.unit} {number}"
        return UsageError(f"{place}: JSON is nested over {limits.JSON_DEPTH} levels deep, which is the limit.")

    def _unwrap(self, top: dict[str, Any]) -> list[Any]:
        """Return the rows of a file that is one object."""
        names, values = self.request.names(required=not self.request.documents), list(top.values())
        if isinstance(top.get("columns"), list) and isinstance(top.get("data"), list):  # orient="split"
            self._keys = [as_text(name) for name in top["columns"]]
            return top["data"]
        if values and all(isinstance(value, dict) for value in values):
            inner = list(dict.fromkeys(chain.from_iterable(values)))
            by_column, by_row = count_found(names, list(top)), count_found(names, inner) if names else 0
            if by_row > by_column or (by_row == by_column and not all(key.isdigit() for key in inner)):
                return values  # orient="index"
            return [{name: cells.get(key) for name, cells in top.items()} for key in inner]  # orient="columns"
        lists = {key: value for key, value in top.items() if isinstance(value, list)}
        tables = [key for key, value in lists.items() if value and isinstance(value[0], dict)]
        asked = [key for key in tables if count_found(self.request.names(), [key])]
        if any("role" in lists[key][0] or {"from", "value"} <= lists[key][0].keys() for key in asked):
            return [top]  # one conversation, whose messages are no rows
        if tables and not (names and count_found(names, list(top)) == len(names)):
            if len(tables) > 1:
                tables = [key for key in tables if count_found(names, list(lists[key][0])) == len(names)] or tables
            if len(tables) > 1:
                raise UsageError(f"{self.request.file} holds several tables: {', '.join(tables)}. Save one to a file.")
            self.request.note(f"reading the rows under '{tables[0]}'.")
            return lists[tables[0]]
        if lists and len(lists) == len(top):
            if len({len(value) for value in values}) > 1:
                lengths = ", ".join(f"{key} has {len(value)}" for key, value in lists.items())
                raise UsageError(f"{self.request.file}: its columns differ in length: {excerpt(lengths, 200)}.")
            self._keys = list(top)
            return [list(row) for row in zip(*values, strict=True)]
        return [top]

    def _values(self, max_bytes: float = float("inf")) -> Iterator[tuple[int, Any]]:
        values = self._outer_values(max_bytes)
        return (
            ((number, row) for number, value in values for row in rows_within(value, self._way))
            if self._way
            else values
        )

    def _outer_values(self, max_bytes: float) -> Iterator[tuple[int, Any]]:
        if self._loaded is not None:
            yield from enumerate(self._loaded, 1)
            return
        for number, line in self._lines():
            for value in self._decode(line.decode(), number):
                yield number, value
            if (max_bytes := max_bytes - len(line)) < 0:
                return

    def _record(self, number: int, value: Any) -> dict[Any, Any]:
        if isinstance(value, dict) and self._keys is None or value is None:
            return value or {}
        if self._keys is not None and isinstance(value, list) and len(value) in (0, len(self._keys)):
            return dict(enumerate(value))
        if self._strings and isinstance(value, str):
            return {"0": value}
        expected = "an object" if self._keys is None else f"an array of {len(self._keys)} values"
        raise UsageError(f"{self.request.file}, {self.unit} {number}: expected {expected}, found '{excerpt(value)}'.")

    def _find_keys(self, values: Iterator[tuple[int, Any]]) -> list[str]:
        """List the keys of the rows. One can first appear late, so the search goes on while a wanted one is missing."""
        keys: dict[str, None] = {}
        wanted, names, positions = self.request.wanted, self.request.names(), self.request.positions()
        complete = False
        for count, (number, value) in enumerate(values):
            record = self._record(number, value)
            if not record.keys() <= keys.keys():
                keys.update(dict.fromkeys(record))
                self.check_width(len(keys))
                complete = count_found(names, list(keys)) == len(names) and len(keys) > max(positions, default=0)
            if complete and wanted is not None and count >= HEAD_ROWS:
                break
            # A stream opens many files, and needs no key but those that it names.
            if self.request.documents and wanted and keys:
                spelled_alike = complete and bool(names) and keys.keys() >= set(names)
                if spelled_alike or (count >= HEAD_ROWS and not self.request.names(required=True)):
                    break
        if not keys:
            raise self.empty()
        return list(keys)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        keys: list[Any] = list(columns) if self._keys else [self.header[column] for column in columns]
        spellings: dict[str, str] = {}
        absent = self._absent_keys()
        for number, value in self._values():
            record = self._record(number, value)
            if not absent.isdisjoint(record):
                self._refuse_late_key(absent, record, number)
            if number < self._first or all(_is_empty(cell) for cell in record.values()):
                continue
            cells = []
            for column, key in zip(columns, keys, strict=True):
                cell = record[key] if key in record else _respelled(record, key, spellings)
                if type(cell) is not str:
                    if isinstance(cell, float) and cell == cell:
                        self.typed.add(column)
                    elif isinstance(cell, list | dict):
                        self.nested.add(column)
                        if _depth(cell) > limits.JSON_DEPTH:
                            raise self._too_deep(number)
                    cell = cell if column in self.keep_types else as_text(cell)
                cells.append(cell)
            yield number, cells

    def records(self, columns: Sequence[int], skip: int) -> Iterator[Any]:
        if not self.raw_records:
            yield from super().records(columns, skip)
            return
        keys, longest = [self.header[column] for column in columns], limits.ROW_BYTES
        spellings: dict[str, str] = {}
        absent = self._absent_keys()
        for number, line in enumerate(self.lines(longest + 1), 1):
            if len(line) > longest:
                raise line_too_long(self.request, number)
            if skip and not _TWO_OBJECTS.search(line):
                skip -= 1
                continue
            try:
                values = [_DECODER.decode(line)]
            except (ValueError, RecursionError):
                values = self._decode(line.lstrip("\ufeff").rstrip("\n"), number) or [None]
            for value in values:
                if skip:
                    skip -= 1
                    continue
                row = value if type(value) is dict else self._record(number, value)
                if absent and not absent.isdisjoint(row):
                    self._refuse_late_key(absent, row, number)
                yield [row[key] if key in row else _respelled(row, key, spellings) for key in keys]

    def _absent_keys(self) -> set[str]:
        """Return the keys that would be read if the search had found them, such as a conversation's `tools`."""
        return {name for name in self.request.names() if not count_found([name], self.header)}

    def _refuse_late_key(self, absent: set[str], record: dict[str, Any], number: int) -> None:
        if late := sorted(key for key in absent if not _is_empty(record.get(key))):
            raise UsageError(
                f"{self.request.file}, {self.unit} {number} has the key '{late[0]}', which the rows at the start of "
                f'the file lack, so it would not be read. Add "{late[0]}": null to the first row.'
            )


def _is_one_value(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell != cell  # only NaN differs from itself


def _respelled(record: dict[str, Any], key: str, folded: dict[str, str]) -> Any:
    """Return the value under the same key in another case, if this row has one. `folded` saves folding a key twice."""
    if len(folded) > limits.COLUMNS:
        folded.clear()
    for name in (key, *record):
        if name not in folded:
            folded[name] = fold(name)
    return next((value for name, value in record.items() if folded[name] == folded[key]), None)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, list | dict)]:
        depth += 1
        level = [inner for node in level for inner in (node.values() if isinstance(node, dict) else node)]
    return depth
