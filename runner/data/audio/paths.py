"""From the cells of an audio column to files."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from runner.console import notice
from runner.data.audio.sound import ENDINGS
from runner.data.files import DataFile
from runner.data.files.columns import with_column
from runner.errors import require

_CELLS_TRIED = 200
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")


def folders_to_search(table: DataFile, clips: str | None, training_table: DataFile | None = None) -> list[Path]:
    """List where a table's relative paths may start. `clips` is data.clips: absolute, or from the table's folder.

    A held-out table that lies elsewhere may also mean the clips beside the training table.
    """
    homes = dict.fromkeys(file.path.absolute().parent for file in (table, training_table or table))
    if clips is None:
        own, *others = ([home, home / "clips"] for home in homes)
        return [*own, *itertools.chain(*others), Path.cwd()]
    folders = [home / Path(clips).expanduser() for home in homes]
    require(
        any(folder.is_dir() for folder in folders),
        f"data.clips: there is no folder {folders[0]}. Give it in full, or from the table's folder.",
    )
    return folders


def with_full_paths(rows: pa.Table, name: str, folders: Sequence[Path]) -> pa.Table:
    paths = pa.array(full_paths(rows[name].to_pylist(), folders), pa.large_string())
    return with_column(rows, name, paths)


def full_paths(cells: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Find all clips in the one way that finds the most, so that a missing clip is never taken for a namesake."""
    names = [os.path.expanduser(cell.strip()) for cell in cells]
    tried = names[:: max(1, len(names) // _CELLS_TRIED)]

    def found(way: _Way) -> int:
        return sum(os.path.isfile(way.path(name)) for name in tried)

    as_written = max((_Way(folder, slash) for folder in folders for slash in ("\\", "/")), key=found)
    if found(as_written):
        return [as_written.path(name) for name in names]
    ways = [_Way(folder, ending=ending) for folder in folders for ending in ENDINGS]
    # Of another machine's paths, as many last parts are kept as can be, and never so few that two clips become one.
    distinct = set(names)
    for kept in range(max((len(_parts(name)) for name in tried if _ABSOLUTE.match(name)), default=0), 0, -1):
        if len({tuple(_parts(name)[-kept:]) for name in distinct}) == len(distinct):
            ways += [_Way(folder, last_parts=kept) for folder in folders]
    best = max([as_written, *ways], key=found)
    if best.last_parts:
        notice(f"The table's paths are not on this machine, so {names[0]} is read as {best.path(names[0])}.")
    return [best.path(name) for name in names]


@dataclass(frozen=True)
class _Way:
    """One way to turn a cell into a path."""

    folder: Path
    backslash: str = "/"  # what a backslash stands for: a table may have been written on Windows
    ending: str = ""  # for cells that are ids without an extension
    last_parts: int = 0  # for another machine's absolute paths; 0 keeps the whole path

    def path(self, name: str) -> str:
        if self.last_parts:
            return os.path.join(self.folder, *_parts(name)[-self.last_parts :])
        return os.path.join(self.folder, name.replace("\\", self.backslash) + self.ending)


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", name) if part]
