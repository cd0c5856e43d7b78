"""A source's parsed and split rows, and their Arrow files in the cache, which later launches map instead of parsing."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from runner.console import notice, recorded_notices
from runner.data.cache import Cache, checksum
from runner.data.corpus import Columns, TaskName, take_rising
from runner.data.files.formats.parallel import ParallelFiles
from runner.data.files.in_memory import LoadedRows
from runner.data.files.open import DataFile
from runner.data.rows.splitting import GROUP
from runner.data.scratch import slices
from runner.data.seen import SPLIT, RowHashes
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import require

FEWEST_BYTES_CACHED = 1 << 20  # smaller files are parsed in a few hundredths of a second
MOST_BYTES_HASHED = 64 << 20
HEAD_ROWS = 1000
_SUMMARY = "summary.json"


@dataclass
class Summary:
    """What parsing a table finds out, beside its rows."""

    columns: Columns
    task: TaskName
    labels: tuple[str, ...]
    digest: str
    dropped: dict[str, int]
    class_weights: Literal["balanced"] | dict[str, float] | None
    id_name: str | None
    from_lists: bool = False
    named_classes: bool = False
    has_classes: bool = False
    positive: str | None = None


@dataclass
class Parsed:
    summary: Summary
    rows: pa.Table  # all that were read, with every column
    columns: list[str]  # those that the corpus keeps
    usable: np.ndarray  # bool [rows]
    splits: np.ndarray  # int [rows]: TRAIN, VAL, TEST or LEFT_OUT
    hashes: RowHashes  # of all rows, without SPLIT

    def chunks(self) -> dict[str, Iterable[pa.Table]]:
        """Return one or more chunks for each of the corpus's tables. They are made as they are asked for."""
        kept = self.rows.select(self.columns)
        for_judge = kept.append_column(GROUP, self.rows[GROUP]) if GROUP in self.rows.column_names else kept
        return {
            "train": _rows_where(for_judge, self.splits == TRAIN),
            "val": _rows_where(kept, self.splits == VAL),
            "test": _rows_where(kept, self.splits == TEST),
            "head": [take_rising(kept, first_places(self.usable, HEAD_ROWS))],
            "hashes": _rows_where(self.hashes.table.append_column(SPLIT, [self.splits]), self.splits >= TRAIN),
        }


Stored = tuple[Summary, dict[str, pa.Table]]


def first_places(mask: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([part.start + np.flatnonzero(mask[part])[:count] for part in slices(len(mask))])[:count]


def _rows_where(rows: pa.Table, mask: np.ndarray) -> Iterator[pa.Table]:
    """Yield `rows.filter(mask)`, a chunk at a time."""
    start = 0
    for batch in rows.to_batches():
        for part in slices(len(batch)):
            yield pa.Table.from_batches([batch[part].filter(mask[start + part.start : start + part.stop])])
        start += len(batch)


def in_scratch(store: Cache, parsed: Parsed) -> Stored:
    """Keep the rows for this process alone."""
    chunks = parsed.chunks()
    return parsed.summary, {name: pa.concat_tables(store.scratch.tables(rows)) for name, rows in chunks.items()}


def in_cache(
    store: Cache, files: Mapping[int, Sequence[DataFile]], made_in: Path, settings: object, parse: Callable[[], Parsed]
) -> Stored:
    """Map the rows from the cache, and call `parse` only if these files were never read with these settings.

    Either way, the notices of the parsing are printed. `made_in` is the temporary folder of files made for this launch.
    """
    stored = [(split, _stored_in(file)) for split, of_split in files.items() for file in of_split]
    listed = [(split, file) for split, own in stored for file in own]
    if not all(own for _, own in stored) or sum(_size(file) for _, file in listed) < FEWEST_BYTES_CACHED:
        return in_scratch(store, parse())

    def versions() -> list[Any]:
        return [(split, _version(file, made_in)) for split, file in listed]

    before, parsed_here = versions(), False

    def build(folder: Path) -> None:
        nonlocal parsed_here
        parsed_here = True
        with recorded_notices() as notices:
            parsed = parse()
        require(
            versions() == before, "The data's files changed while they were read. Launch again once they are whole."
        )
        for name, rows in parsed.chunks().items():
            _write(folder / f"{name}.arrow", rows)
        (folder / _SUMMARY).write_text(json.dumps({**asdict(parsed.summary), "notices": notices}))

    folder = store.entry("tables", [before, settings, code_version(), pa.__version__], build)
    saved = json.loads((folder / _SUMMARY).read_text())
    for message in saved.pop("notices"):
        if not parsed_here:
            notice(message)
    saved["columns"] = Columns(**{role: tuple(names) for role, names in saved["columns"].items()})
    saved["labels"] = tuple(saved["labels"])
    tables = {path.stem: pa.ipc.open_file(pa.memory_map(str(path))).read_all() for path in folder.glob("*.arrow")}
    return Summary(**saved), tables


def _stored_in(file: DataFile) -> list[DataFile]:
    """Give the local files that decide these rows, or none if there is no telling when the rows change."""
    if isinstance(file, LoadedRows):
        return [DataFile(path) for path in file.stored_in]
    return [] if file.remote else [side for _, side in file.sides] if isinstance(file, ParallelFiles) else [file]


def _size(file: DataFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:  # the reader says what is wrong with the file
        return 0


def _version(file: DataFile, made_in: Path) -> list[Any]:
    """Return what changes whenever the file does.

    A large file is not read for this. Every write moves its ctime, which no program can set back.
    """
    name = str(file).replace(str(made_in), "")
    with file.open():  # refuses a file that cannot be read
        status = file.path.stat()
    if status.st_size <= MOST_BYTES_HASHED or file.path.is_relative_to(made_in):
        return [name, checksum(file.path)]
    return [name, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


@cache
def code_version() -> list[str]:
    """Return the checksums of the code that reads and splits, so that another release parses again."""
    package = Path(__file__).parents[2]
    return [checksum(path) for folder in ("data", "tasks") for path in sorted((package / folder).rglob("*.py"))]


def _write(path: Path, chunks: Iterable[pa.Table]) -> None:
    chunks = iter(chunks)
    first = next(chunks)
    with path.open("wb") as file, pa.ipc.new_file(file, first.schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(chunk)
