"""Conversations that are read as training goes, from one source or several.

They travel through the machinery of `data=text` as one JSON text each, and become a prompt and an answer at its end.
"""

import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.corpus import ID, SOURCE, Corpus
from runner.data.files import DataFile, TableReader
from runner.data.sources.conversations import (
    ANSWER,
    COLUMNS,
    PROMPT,
    Form,
    Role,
    Unusable,
    as_cell,
    opening,
    up_to_last_answer,
)
from runner.data.sources.table import ColumnNames, listed
from runner.data.streams.formats import Reader, Texts
from runner.data.streams.mixture import Mixture
from runner.data.streams.passes import Passes, Row
from runner.data.streams.text import Text, TextSource
from runner.errors import require


@dataclass(kw_only=True)
class ChatSource(TextSource):
    target: str | int | None = None


@dataclass(kw_only=True)
class ChatStream(Text):
    task: Literal["chat"] = "chat"  # type: ignore[assignment]
    target: ColumnNames = None
    roles: dict[str, Role] = field(default_factory=dict)

    def open(self) -> Corpus:
        self._left_out: dict[tuple[str, int], str] = {}
        texts = super().open()
        assert isinstance(texts, Mixture)
        dropped = {reason: count for reason, count in texts.dropped.items() if reason != "blank"}
        return replace(
            texts,
            task="chat",
            columns=COLUMNS,
            parts=[replace(part, passes=_InTwoColumns(part.passes)) for part in texts.parts],
            dropped=dropped | Counter(self._left_out.values()),
            **{split: _in_two_columns(getattr(texts, split)) for split in ("train", "val", "test", "head")},
        )

    def _reader(self, name: str) -> Reader:
        plain, source = super()._reader(name), self._sources()[name]
        target = listed(source.target if isinstance(source, ChatSource) else self.target)
        require(plain.columns or not target, f"{plain.key}.target needs {plain.key}.text, the column of the prompts.")
        require(plain.unit is None, f"{plain.key}.unit cannot apply to conversations. Remove it.")
        settings = {key.name: getattr(plain, key.name) for key in fields(plain)}
        return _ChatReader(**settings, target=target, roles=self.roles, left_out=self._left_out)


@dataclass(frozen=True, kw_only=True)
class _ChatReader(Reader):
    target: Sequence[str | int]
    roles: Mapping[str, str]
    left_out: dict[tuple[str, int], str]  # the reason for each unusable row, by its file and number

    def texts(self, file: DataFile, skip: int = 0) -> Texts:
        return _Conversations(self, file, skip)

    def split_by(self, text: bytes) -> bytes:
        return opening(json.loads(text)[:-1]).encode()


class _Conversations(Texts):
    _reader: _ChatReader

    def _open_table(self) -> TableReader:
        reader = self._reader
        wanted = Form.wanted(reader.columns, reader.target, reader.key)
        table = TableReader(self._file, wanted, reader.options, reader.format, documents=True)
        self._form = Form.of(table, wanted)
        return table

    def _texts_of(self, table: TableReader) -> Iterator[str]:
        names, blank = [name for name in table.names if name is not None], 0
        for number, cells in enumerate(table.records(self._skip), self._skip):
            text = ""
            if table.raw_records and all(cell is None for cell in cells):
                blank += 1  # `locate` does not count blank lines
            else:
                try:
                    messages = self._form.messages(dict(zip(names, cells, strict=True)), self._reader.roles)
                    text = as_cell(up_to_last_answer(messages))
                except Unusable as problem:
                    self._reader.left_out[str(self._file), number] = problem.reason
                    self._tell_of(problem, table, number - blank)
            yield text

    def _tell_of(self, problem: Unusable, table: TableReader, row: int) -> None:
        """Name the first row of each kind, since finding its line reads the file again."""
        if problem.reason not in self._reader.said:
            self._reader.said.add(problem.reason)
            notice(f"{table.locate(row)}: {problem}. Such rows of source {self._reader.source} are left out.")


@dataclass(frozen=True)
class _InTwoColumns:
    texts: Passes

    @property
    def in_memory(self) -> bool:
        return self.texts.in_memory

    def rows(self, order: np.random.Generator, shard: int, row: int) -> Generator[Row, None, None]:
        return self.texts.rows(order, shard, row)

    def table(self, items: Sequence[Any]) -> pa.Table:
        return _in_two_columns(self.texts.table(items))


def _in_two_columns(rows: pa.Table) -> pa.Table:
    conversations = [json.loads(text) for text in rows[0].to_pylist()]
    prompts = pa.array([as_cell(messages[:-1]) for messages in conversations], pa.large_string())
    answers = pa.array([messages[-1]["content"] for messages in conversations], pa.large_string())
    return pa.table({PROMPT: prompts, ANSWER: answers, ID: rows[ID], SOURCE: rows[SOURCE]})
