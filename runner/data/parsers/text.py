"""Running text, or a column of any table, as the documents of a stream. See docs/streams.md."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt
from runner.data.corpus import ID, SOURCE, Columns
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.request import Unit
from runner.data.files.strings import as_text
from runner.data.rows.splitting import GROUP
from runner.data.source import listed
from runner.data.streams.stream import Streamable
from runner.errors import UsageError, require


@dataclass(kw_only=True)
class Text(Streamable):
    """The columns under `text` are joined by line ends. With none named, it is `text`, or the file's only one."""

    task: str | None = "language_model"
    fallback: Literal["sample", "error"] = "sample"
    stream: Literal[True] = True
    unit: Unit | None = None  # what a row of plain text is; a line if unset

    def __post_init__(self) -> None:
        self.column = "text"  # of the rows that are made
        require(self.text != [], f"{self.context.key}.text is empty. Give it a value.")
        require(not self.target_reader.has_column, f"data.task={self.task} needs a target column. Use data=table.")
        super().__post_init__()

    def named_columns(self) -> dict[str, list[str | int]]:
        return super().named_columns() | {"text": [self.column]}

    def members(self) -> dict[str, Self]:
        """The rows keep the name of their column if all sources read the same one."""
        members = super().members()
        first, *others = (listed(member.text) for member in members.values())
        if len(first) == 1 and all(own == first for own in others) and first[0] not in (ID, SOURCE, GROUP):
            for member in members.values():
                member.column = first[0] if isinstance(first[0], str) else member.column
        return members

    def open_shard(self, file: DataFile) -> TableReader:
        def opened(columns: Sequence[str | int], optional: bool = False) -> TableReader:
            wanted = [Wanted(f"{self.context.key}.text", column, optional) for column in columns]
            return TableReader(file, wanted, self.read_options(), documents=True, unit=self.unit)

        if self.text is not None:
            return opened(listed(self.text))
        reader = opened(["text"], optional=True)
        return reader if reader.names != [None] else opened([0 if len(reader.header) == 1 else "text"])

    def texts(self, reader: TableReader, skip: int) -> Iterator[str]:
        def text_of(cell: Any) -> str:
            if isinstance(cell, dict | list):
                key = self.context.key
                raise UsageError(f"{reader.file}: the column holds {excerpt(cell)}, not text. Set {key}.text.")
            return (cell if type(cell) is str else as_text(cell)).replace("\r\n", "\n").replace("\r", "\n")

        for cells in reader.records(skip):
            yield cells if type(cells) is str else "\n".join(map(text_of, cells)).strip("\n")

    def stream_columns(self) -> Columns:
        return Columns(text=(self.column,))

    def rows_of(self, texts: Sequence[bytes], ids: Sequence[str]) -> pa.Table:
        return pa.table({self.column: pa.array(texts, pa.large_string()), ID: pa.array(ids, pa.large_string())})

    def skipped(self, empty_texts: int) -> Counter[str]:
        return Counter(blank=empty_texts)

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        if self.split_by == "trimmed":
            rows = rows.append_column(GROUP, pc.ascii_trim_whitespace(rows[self.column]))
        return rows, {}


@dataclass(kw_only=True)
class TextMix(Text):
    """Named corpora. `path` is a folder that holds a file or a folder named after each of them."""

    path_holds_sources: ClassVar[bool] = True
