"""What a source is told about the run that opens it. None of this is a key under `data`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from runner.data.cache import Cache
from runner.data.seen import Record
from runner.errors import UsageError


@dataclass(frozen=True)
class Context:
    cache: Cache = field(default_factory=lambda: Cache("~/.cache/runner"))
    rows: Any = field(default=None, compare=False, repr=False)  # what was passed as `data=`, in place of data.path
    # From data.task, which may be None, to the TargetReader of that task. Without it, only inputs can be read.
    target_reader: Callable[[str | None], Any] | None = field(default=None, compare=False, repr=False)

    earlier: Record = field(default=Record(), compare=False, repr=False)  # the rows of the runs under init_from

    # For one of the sources of a mixture or a stream: its name, and where its keys stand in the config.
    member: str | None = None
    key: str = "data"

    # For a file that a model is evaluated on: no rows are held out, and the labels are the model's.
    only_scored: bool = False
    trained_labels: Sequence[str] | None = None

    def named(self, message: str) -> str:
        """Say which source a message is about, and where the keys that it names are set for that source."""
        names_keys = self.key != "data" and re.search(r"(?<![\w/.-])data\.(?!sources\.)", message)
        return f"Source {self.member}{f' (its keys go under {self.key})' if names_keys else ''}: {message}"

    @contextmanager
    def naming_the_source(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(self.named(str(error))) from None
