"""A table that maps input columns, or clips, to a target text. See docs/answers.md."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa

from runner.data.audio.source import Audio
from runner.data.corpus import Columns, Corpus, TaskName
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.sources.cells import is_blank
from runner.data.sources.origin import Origin
from runner.data.sources.table import Table, listed
from runner.errors import Between, require

_KEYS_OF_CLIPS = ("clips", "duration", "max_unusable")


@dataclass(kw_only=True)
class Seq2Seq(Table):
    """Each row is one input with one of its references. With `audio`, the table is read as `data=audio` reads it."""

    task: TaskName | None = "seq2seq"
    audio: str | int | None = None
    clips: str | None = None
    duration: str | int | None = None
    max_unusable: Annotated[float, Between(0, 1)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.task == "seq2seq", f"data.task={self.task} cannot apply to data=seq2seq. Use data=table.")
        for key in ("pair", "categorical", "numeric"):
            require(not listed(getattr(self, key)), f"data.{key} cannot apply here. List the column under data.text.")
        self.speech: Audio | None = None
        if self.audio is None:
            for key in _KEYS_OF_CLIPS:
                require(getattr(self, key) is None, f"data.{key} cannot apply without data.audio. Remove it.")
        else:
            given = {key.name: getattr(self, key.name) for key in fields(self) if getattr(self, key.name) is not None}
            self.speech = Audio(**given)

    def open(self) -> Corpus:
        return self.speech.open() if self.speech else super().open()

    def files(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        return self.speech.files(scratch) if self.speech else super().files(scratch)

    def for_predicting(self, rows: pa.Table, columns: Columns) -> pa.Table:
        return self.speech.for_predicting(rows, columns) if self.speech else rows

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        return rows, {"no_input": is_blank(rows.select(columns.text))}

    def code_version(self) -> str | None:
        return "" if type(self) is Seq2Seq else None
