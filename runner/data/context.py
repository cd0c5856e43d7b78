"""What a source is told about the run that opens it. None of this is a key under `data`."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.data.cache import Cache
from runner.runs.folder import FORMAT


def _built_in_reader(kind: str | None) -> Any:
    return importlib.import_module("runner.tasks.kinds").target_reader(kind)


@dataclass(frozen=True)
class Context:
    """The cache that a source may fill, the format of the run that it serves, and any rows passed from Python.

    A run keeps the rows, the splits and the meanings of `null` that it began with. So where a later release reads the
    same files in another way, it looks at `format` and reads as before for a run of an earlier format.
    """

    cache: Cache = field(default_factory=lambda: Cache("~/.cache/runner"))
    format: int = FORMAT
    rows: Any = field(default=None, compare=False, repr=False)  # what was passed as `data=`, in place of data.path
    # From data.task, which may be None, to the TargetReader of that task.
    target_reader: Callable[[str | None], Any] = field(default=_built_in_reader, compare=False, repr=False)
    trained_labels: Sequence[str] | None = None  # those of the model, when a file is read to evaluate one
