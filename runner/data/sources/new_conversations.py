"""Conversations to be answered, from a file in any of the forms that training reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from runner.data.corpus import ID
from runner.data.files import DataFile, ReadOptions, Wanted, as_strings
from runner.data.sources.conversations import PROMPT, Form, Unusable, as_cell, to_be_answered
from runner.data.sources.file_cells import open_reader
from runner.errors import UsageError


def read_prompts(
    files: Sequence[DataFile],
    text: Sequence[str | int],
    ids: Sequence[Wanted],
    options: ReadOptions,
    roles: Mapping[str, str],
) -> Iterator[pa.Table]:
    """Yield each row's messages without the answer that they may end in. `text` may name their columns."""
    wanted, done = Form.wanted(text, ()), 0
    for file in files:
        reader, id_name = open_reader(file, [*wanted, *ids], options)
        form, done_before = replace(Form.of(reader, wanted, needs_answers=False), answer=None), done
        for chunk in reader.chunks():
            prompts = []
            for row in chunk.to_pylist():
                try:
                    prompts.append(as_cell(to_be_answered(form.messages(row, roles))))
                except Unusable as problem:
                    place = reader.locate(done - done_before + len(prompts))
                    raise UsageError(f"{place}: {problem}. Correct or remove the row.") from None
            row_ids = as_strings(chunk[id_name] if id_name else pa.array(np.arange(len(chunk)) + done))
            done += len(chunk)
            if prompts:
                yield pa.table({PROMPT: pa.array(prompts, pa.large_string()), ID: row_ids})
        reader.tell_when_predicting()
