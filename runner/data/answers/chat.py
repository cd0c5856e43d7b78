"""Conversations as a table: read whole, checked row by row, and split by their opening. See docs/answers.md."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from runner.console import notice
from runner.data.answers.chat_stream import ChatSource, ChatStream
from runner.data.corpus import ID, Columns, Corpus, TaskName
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.sources.cells import Cells, Part
from runner.data.sources.conversations import ANSWER, PROMPT, Form, Role, Unusable, as_cell, opening, up_to_last_answer
from runner.data.sources.file_cells import open_reader
from runner.data.sources.origin import Origin
from runner.data.sources.splitting import GROUP
from runner.data.sources.table import Table, listed
from runner.data.split import TEST, TRAIN, VAL, hash_rows
from runner.data.streams.settings import OnEnd
from runner.errors import UsageError, require

_PROBLEM = "_problem"  # why a row is left out, or ""
KEYS_OF_STREAMS = ("weight", "mix_by", "on_end", "eval_rows", "eval_mb", "retries", "retry_wait_s")
# An opening that more rows than both of these share is a greeting or a fixed example, and not one question's threads.
_CROWD_ROWS, _CROWD_SHARE = 50, 0.05


@dataclass(kw_only=True)
class Chat(Table):
    """With `stream` or `sources`, the conversations are read as training goes, as `data=text` reads texts."""

    task: TaskName | None = "chat"
    roles: dict[str, Role] = field(default_factory=dict)

    stream: bool = False
    sources: dict[str, ChatSource] = field(default_factory=dict)
    weight: float | None = None
    mix_by: Literal["rows", "tokens"] | None = None
    on_end: OnEnd | None = None
    eval_rows: int | None = None
    eval_mb: float | None = None
    retries: int | None = None
    retry_wait_s: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.task == "chat", f"data.task={self.task} cannot apply to data=chat. Remove it.")
        for key in ("pair", "categorical", "numeric", "labels", "drop_labels", "positive"):
            require(not getattr(self, key), f"data.{key} cannot apply to conversations. Remove it.")
        require(len(listed(self.target)) <= 1, "data.target names the one column of answers.")
        require(listed(self.text) or self.target is None, "data.target needs data.text, the column of the prompts.")
        require(
            self.fallback == "error" and self.origin != "sample",
            "data=chat has no built-in sample. Set data.path, and remove data.fallback and data.origin.",
        )
        self._stream = self._as_stream() if self.stream or self.sources else None
        given = [key for key in KEYS_OF_STREAMS if getattr(self, key) is not None]
        if given and not self._stream:
            raise UsageError(f"data.{given[0]} applies to streams. Set data.stream=true, or remove it.")

    def _as_stream(self) -> ChatStream:
        defaults, accepted = Chat(context=self.context), {key.name for key in fields(ChatStream)}
        settings: dict[str, Any] = {}
        for key in fields(self):
            value = getattr(self, key.name)
            if key.name in accepted and value is not None:
                settings[key.name] = value
            elif key.name not in ("stream", "how_to_get"):
                require(
                    value == getattr(defaults, key.name),
                    f"data.{key.name} cannot apply to a stream or a mixture of conversations. Remove it.",
                )
        return ChatStream(**settings)

    def open(self) -> Corpus:
        return self._stream.open() if self._stream else super().open()

    def files(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        """Give the files of each split. A stream offers none to be read whole."""
        return ("path", {}) if self._stream else super().files(scratch)

    def check_columns(self) -> None:
        """Require no column, since each file's form is told from its header."""

    def read_cells(self, files: FilesBySplit) -> Cells:
        of_form = Form.wanted(listed(self.text), listed(self.target))
        others = [
            Wanted(f"data.{key}", name)
            for key in ("extra", "group", "row_weight")
            for name in listed(getattr(self, key))
        ]
        wanted = [*of_form, *others, *(Wanted("data.id", name) for name in listed(self.id))]
        parts: list[_ChatFile] = []
        names: dict[str, list[str]] = {"data.text": [PROMPT], "data.target": [ANSWER]}
        told: set[str] = set()
        for split in (TRAIN, VAL, TEST):
            first_file_of: dict[int, DataFile] = {}
            for file in files.get(split, []):
                reader, id_name = open_reader(file, wanted, self.read_options())
                theirs = [str(name) for name in reader.names[len(of_form) :][: len(others)]]
                if not parts:
                    # A column that is also read as the prompt or the answer keeps its cells under another name.
                    ours = [f"{name} as written" if name in (PROMPT, ANSWER) else name for name in theirs]
                    for asked, name in zip(others, ours, strict=True):
                        names.setdefault(asked.key, []).append(name)
                form = Form.of(reader, of_form, needs_answers=split != TEST)
                if not (form.is_whole or form.answer or listed(self.text)):
                    notice(f"{file} has no answers, so it serves `predict` only; test rows are held out instead.")
                    continue
                columns, earlier = dict(zip(ours, theirs, strict=True)), [p for p in parts if p.split == split]
                parts.append(_ChatFile(reader, form, self.roles, columns, id_name, split, earlier, first_file_of, told))
        return Cells(parts, names, parts[0].id_name, self.context.cache.scratch)

    def typed_columns(self, cells: Cells, columns: Columns) -> list[str]:
        return []

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        problems = rows[_PROBLEM].to_numpy()
        left_out = {reason: problems == reason for reason in sorted(set(problems) - {""})}
        openings, prompts = (hash_rows([rows[name]], 0) for name in (GROUP, PROMPT))
        _, place, sizes = np.unique(openings, return_inverse=True, return_counts=True)
        crowded = sizes[place] > max(_CROWD_ROWS, _CROWD_SHARE * len(rows))
        groups = pa.array(np.where(crowded, prompts, openings)).cast(pa.large_string())
        return rows.drop_columns([GROUP, _PROBLEM]).append_column(GROUP, groups), left_out

    def code_version(self) -> str | None:
        return "" if type(self) is Chat else None


@dataclass
class _ChatFile(Part):
    """One file's conversations, in the two columns that a corpus holds them in."""

    reader: TableReader
    form: Form
    roles: Mapping[str, str]
    columns: dict[str, str]  # those under data.group and data.extra: the first file's name -> this file's
    id_name: str | None
    split: int
    earlier: Sequence["_ChatFile"]  # the split's files before this one: rows without ids are numbered across them
    first_file_of: dict[int, DataFile]  # by the hash of a conversation; the files of a split share it
    told: set[str]  # the reasons for which a row has been named; all files share it
    rows: int = 0

    def chunks(self, typed: Sequence[str] = ()) -> Iterator[pa.Table]:
        rows_before, self.rows = sum(file.rows for file in self.earlier), 0
        yield self._table(pa.table({name: pa.array([], pa.large_string()) for name in self.reader.header}), 0)
        for chunk in self.reader.chunks():
            yield self._table(chunk, rows_before)
            self.rows += len(chunk)
        self.dropped = Counter(self.reader.dropped)
        for message in self.reader.notices:
            notice(message)

    def _table(self, chunk: pa.Table, rows_before: int) -> pa.Table:
        read = [self._read(row, number) for number, row in enumerate(chunk.to_pylist(), self.rows)]
        names = (PROMPT, ANSWER, GROUP, _PROBLEM)
        columns = {name: pa.array([row[place] for row in read], pa.large_string()) for place, name in enumerate(names)}
        columns |= {ours: chunk[theirs] for ours, theirs in self.columns.items()}
        columns[ID] = chunk[self.id_name] if self.id_name else pa.array(np.arange(len(chunk)) + rows_before + self.rows)
        return pa.table(columns)

    def _read(self, row: dict[str, str], number: int) -> tuple[str, str, str, str]:
        """Return a row's prompt, answer, opening and problem."""
        try:
            messages = up_to_last_answer(self.form.messages(row, self.roles))
        except Unusable as problem:
            if problem.reason not in self.told:
                self.told.add(problem.reason)
                notice(f"{self.locate(number)}: {problem}.")
            return "[]", "", str(number), problem.reason
        # Data is often published in two forms side by side, which must not be trained on twice.
        digest = xxhash.xxh3_64_intdigest(json.dumps(messages).encode())
        is_copy = self.first_file_of.setdefault(digest, self.reader.file) is not self.reader.file
        return (
            as_cell(messages[:-1]),
            messages[-1]["content"],
            opening(messages[:-1]),
            "copy_from_another_file" if is_copy else "",
        )

    def locate(self, row: int) -> str:
        return self.reader.locate(row)

    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        return self.reader.numbers(cells, column, first_row)
