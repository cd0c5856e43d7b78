"""From the cells of an audio column to files."""

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from runner.data.corpus import Columns
from runner.data.files import TableFile
from runner.errors import require

_CELLS_TRIED = 200


def folders_to_search(table: TableFile, clips: str | None) -> list[Path]:
    """`clips` is data.clips: absolute, or relative to the table's folder."""
    beside = table.path.absolute().parent
    if clips is None:
        return [beside, beside / "clips", Path.cwd()]
    folder = beside / Path(clips).expanduser()
    require(folder.is_dir(), f"data.clips: there is no folder {folder}. Give it in full, or from the table's folder.")
    return [folder]


def with_full_paths(rows: pa.Table, columns: Columns, folders: Sequence[Path]) -> pa.Table:
    (name,) = columns.audio
    paths = pa.array(full_paths(rows[name].to_pylist(), folders), pa.large_string())
    return rows.set_column(rows.column_names.index(name), name, paths)


def full_paths(cells: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """All from the one folder that holds the most of them, so that a missing clip is never taken for a namesake."""
    names = [os.path.expanduser(cell.strip()) for cell in cells]
    tried = names[:: max(1, len(names) // _CELLS_TRIED)]

    def joined(way: tuple[Path, str], name: str) -> str:
        return os.path.join(way[0], name.replace("\\", way[1]))

    ways = [(folder, slash) for folder in folders for slash in ("\\", "/")]  # a table may have been written on Windows
    best = max(ways, key=lambda way: sum(os.path.isfile(joined(way, name)) for name in tried))
    return [joined(best, name) for name in names]
