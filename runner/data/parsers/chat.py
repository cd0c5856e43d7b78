"""Conversations, checked row by row and split by their opening. See docs/answers.md."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.console import excerpt, notice
from runner.data.answers.conversations import ANSWER, PROMPT, Form, opening, to_be_answered, up_to_last_answer
from runner.data.answers.messages import Message, Role, Unsupported, Unusable, answer_cell, as_cell, clean_text
from runner.data.corpus import ID, Columns
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.columns import with_column
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.files.strings import parsed
from runner.data.rows.cells import Cells, Part
from runner.data.rows.file_cells import open_reader
from runner.data.rows.splitting import GROUP
from runner.data.rows.target_reader import Targets
from runner.data.scratch import Scratch
from runner.data.seen import SAME_AS, hash_cells
from runner.data.source import listed
from runner.data.split import TEST, TRAIN, VAL, hash_rows
from runner.data.streams.stream import Streamable
from runner.errors import UsageError, require

_PROBLEM = "_problem"  # why a row is left out, or ""
_SHARED = "_shared"  # the messages that keep rows in one split, of which GROUP then holds a hash
_ESCAPED_SPACE = r"\\[nrt]"  # as JSON spells it
# An opening that more rows than both of these share is a greeting or a fixed example, and not one question's threads.
_CROWD_ROWS, _CROWD_SHARE = 50, 0.05


@dataclass(kw_only=True)
class Chat(Streamable):
    """With `stream` or `sources`, the conversations are read as training goes."""

    task: Literal["chat"] = "chat"
    fallback: Literal["error"] = "error"
    roles: dict[str, Role] = field(default_factory=dict)

    def __post_init__(self) -> None:
        key = self.context.key
        require(len(listed(self.target)) <= 1, f"{key}.target names the one column of answers.")
        require(listed(self.text) or self.target is None, f"{key}.target needs {key}.text, the column of the prompts.")
        require(self.origin != "sample", "data=chat has no built-in sample. Set data.path, and remove data.origin.")
        self._greetings: set[bytes] = set()  # the openings that `clean` found too common to keep rows together
        self._unusable: dict[tuple[str, int], str] = {}  # in a stream: the reason for each, by its file and number
        super().__post_init__()

    def named_columns(self) -> dict[str, list[str | int]]:
        """No column has to be named, since each file's form is told from its header."""
        return {"text": [PROMPT], "target": [ANSWER]}

    def conversation(self, form: Form, row: Mapping[str, Any], reader: TableReader, number: int) -> list[Message]:
        """Read a row to learn from. Only the first unusable one of each kind is named, as that reads the file again."""
        if "chosen" in form.beside:
            self.tell_once(f"{reader.file}: training on the answers under '{form.answer}', and on no rejected ones.")
        try:
            if (rating := form.rating(row)) == "false":
                raise Unusable("labelled_false", f"'{form.beside['rating']}' is false, so the answer is a bad one")
            if rating not in ("", "true"):
                self.tell_once(
                    f"{reader.file}: '{form.beside['rating']}' is not used. If it rates the answers, write it as true "
                    "or false."
                )
            messages = form.messages(row, self.roles)
            cell = row[form.answer] if form.answer else None
            is_nested = isinstance(cell, list | dict) or (form.answer and reader.holds_lists(form.answer))
            if is_nested and isinstance(parsed(cell), list | dict) and messages[-1]["content"] == clean_text(cell):
                raise UsageError(
                    f"{reader.locate(number)}: '{form.answer}' holds {excerpt(cell, 60)}, which is no text. For a "
                    f"list of correct answers, use data=seq2seq. Name a key within it as {form.answer}.KEY. To have "
                    "a model write this as JSON, store it as a string."
                )
            return up_to_last_answer(messages)
        except Unsupported as problem:
            raise UsageError(f"{reader.locate(number)}: {problem}. Correct or remove the row.") from None
        except Unusable as problem:
            if problem.reason not in self._told:
                self._told.add(problem.reason)
                notice(f"{reader.locate(number)}: {problem}.")
            raise

    def _of_form(self) -> list[Wanted]:
        return Form.wanted(listed(self.text), listed(self.target), self.context.key)

    def read_cells(self, files: FilesBySplit) -> Cells:
        of_form, others = self._of_form(), self.wanted(("extra", "group", "row_weight"))
        wanted = [*of_form, *others, *self.wanted(["id"])]
        parts: list[_ChatFile] = []
        names: dict[str, list[str]] = {"data.text": [PROMPT], "data.target": [ANSWER]}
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
                if not (form.has_answers or listed(self.text)):
                    notice(f"{file} has no answers, so it serves `predict` only; test rows are held out instead.")
                    continue
                columns, earlier = dict(zip(ours, theirs, strict=True)), [p for p in parts if p.split == split]
                parts.append(_ChatFile(self, reader, form, columns, id_name, split, earlier, first_file_of))
        return Cells(parts, names, parts[0].id_name, self.context.cache.scratch)

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        problems = rows[_PROBLEM].to_numpy()
        left_out = {reason: problems == reason for reason in sorted(set(problems) - {""})}
        if self.split_by == "trimmed":
            return rows, left_out
        openings, prompts = (hash_rows([rows[name]], 0) for name in (GROUP, PROMPT))
        _, place, sizes = np.unique(openings, return_inverse=True, return_counts=True)
        crowded = sizes[place] > max(_CROWD_ROWS, _CROWD_SHARE * len(rows))
        self._greetings = {cell.encode() for cell in rows[GROUP].filter(crowded).unique().to_pylist()}
        groups = pa.array(np.where(crowded, prompts, openings)).cast(pa.large_string())
        rows = rows.append_column(_SHARED, pc.if_else(crowded, rows[PROMPT], rows[GROUP]))
        return with_column(rows, GROUP, groups), left_out

    def cell_hashes(
        self, rows: pa.Table, columns: Columns, used: np.ndarray, scratch: Scratch
    ) -> dict[str, np.ndarray]:
        """Threads whose openings are copies belong together too."""
        if _SHARED in rows.column_names:
            shared = rows[_SHARED]
        else:  # a stream's training rows do not pass through `clean`
            greetings = pa.array(list(self._greetings), pa.large_string())
            shared = pc.if_else(pc.is_in(rows[GROUP], greetings), rows[PROMPT], rows[GROUP])
        shared = scratch.map(lambda cells: pc.replace_substring_regex(cells, _ESCAPED_SPACE, ""), shared)
        return {PROMPT: hash_cells(rows[PROMPT], scratch), SAME_AS: hash_cells(shared, scratch)}

    def typed_columns(self, cells: Cells, columns: Columns, targets: Targets) -> dict[str, pa.ChunkedArray]:
        return {}

    # In a stream, a conversation travels as the JSON of its messages.

    def open_shard(self, file: DataFile) -> TableReader:
        return TableReader(file, self._of_form(), self.read_options(), documents=True)

    def texts(self, reader: TableReader, skip: int) -> Iterator[str]:
        form, names, blank = Form.of(reader, self._of_form()), [name for name in reader.names if name is not None], 0
        for number, cells in enumerate(reader.records(skip), skip):
            text = ""
            if reader.raw_records and all(cell is None for cell in cells):
                blank += 1  # `locate` does not count blank lines
            else:
                try:
                    text = as_cell(
                        self.conversation(form, dict(zip(names, cells, strict=True)), reader, number - blank)
                    )
                except Unusable as problem:
                    self._unusable[str(reader.file), number] = problem.reason
            yield text

    def stream_columns(self) -> Columns:
        return Columns(text=(PROMPT,), target=(ANSWER,))

    def rows_of(self, texts: Sequence[bytes], ids: Sequence[str]) -> pa.Table:
        return pa.table(
            {**_columns([_cells(json.loads(text)) for text in texts]), ID: pa.array(ids, pa.large_string())}
        )

    def skipped(self, empty_texts: int) -> Counter[str]:
        return Counter(self._unusable.values())

    def copy_key(self, text: bytes) -> bytes:
        prompt = json.loads(text)[:-1]
        start = opening(prompt).encode()
        return as_cell(prompt).encode() if start in self._greetings else start

    # A row to predict is its messages without the answer that they may end in.

    def open_inputs(self, file: DataFile, ids: Sequence[Wanted]) -> tuple[TableReader, str | None]:
        return open_reader(file, [*self._of_form(), *ids], self.read_options())

    def inputs_of(self, reader: TableReader, chunk: pa.Table, first_row: int, columns: Columns) -> dict[str, Any]:
        form, prompts = Form.of(reader, self._of_form(), needs_answers=False).of_prompts, []
        for number, row in enumerate(chunk.to_pylist(), first_row):
            try:
                prompts.append(as_cell(to_be_answered(form.messages(row, self.roles))))
            except Unusable as problem:
                raise UsageError(f"{reader.locate(number)}: {problem}. Correct or remove the row.") from None
        return {PROMPT: pa.array(prompts, pa.large_string())}


_Cells = tuple[str, str, str, str]  # a row's prompt, answer, opening and problem


def _cells(messages: Sequence[Message], problem: str = "") -> _Cells:
    return as_cell(messages[:-1]), answer_cell(messages[-1]), opening(messages[:-1]), problem


def _columns(rows: Sequence[_Cells]) -> dict[str, pa.Array]:
    names = (PROMPT, ANSWER, GROUP, _PROBLEM)
    return {name: pa.array([row[place] for row in rows], pa.large_string()) for place, name in enumerate(names)}


@dataclass
class _ChatFile(Part):
    """One file's conversations, in the two columns that a corpus holds them in."""

    source: Chat
    reader: TableReader
    form: Form
    columns: dict[str, str]  # those under data.group and data.extra: the first file's name -> this file's
    id_name: str | None
    split: int
    earlier: Sequence["_ChatFile"]  # the split's files before this one: rows without ids are numbered across them
    first_file_of: dict[int, DataFile]  # by the hash of a conversation; the files of a split share it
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
        columns = _columns([self._read(row, number) for number, row in enumerate(chunk.to_pylist(), self.rows)])
        columns |= {ours: chunk[theirs] for ours, theirs in self.columns.items()}
        columns[ID] = chunk[self.id_name] if self.id_name else pa.array(np.arange(len(chunk)) + rows_before + self.rows)
        return pa.table(columns)

    def _read(self, row: dict[str, str], number: int) -> _Cells:
        try:
            messages = self.source.conversation(self.form, row, self.reader, number)
        except Unusable as problem:
            return "[]", "", str(number), problem.reason
        # Data is often published in two forms side by side, which must not be trained on twice.
        digest = xxhash.xxh3_64_intdigest(json.dumps(messages).encode())
        is_copy = self.first_file_of.setdefault(digest, self.reader.file) is not self.reader.file
        return _cells(messages, "copy_from_another_file" if is_copy else "")

    def locate(self, row: int) -> str:
        return self.reader.locate(row)

    def numbers(self, cells: pa.ChunkedArray, column: str, first_row: int) -> np.ndarray:
        return self.reader.numbers(cells, column, first_row)
