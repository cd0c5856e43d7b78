"""Finds columns by name: the wanted ones in a file's header, and one to replace in a table."""

import unicodedata
from collections.abc import Sequence

import pyarrow as pa

from runner.console import excerpt
from runner.data.files.request import Request, Wanted
from runner.errors import UsageError, nearest


def fold(name: str) -> str:
    """Return a name without its case, spaces, underscores and invisible characters."""
    letters = unicodedata.normalize("NFKC", name[:1000]).casefold()
    return "".join(letters.split()).replace("_", "").replace("\ufeff", "").replace("\u200b", "")


def count_found(names: Sequence[str], cells: Sequence[str]) -> int:
    """Count the names that are among the cells. A name such as a.b needs only its column, a."""
    known = {fold(cell) for cell in cells} if names else set()
    return sum(fold(name) in known or fold(name.partition(".")[0]) in known for name in names)


def distinct_names(header: Sequence[str]) -> list[str]:
    """Return a name for each column. An unnamed one is called by its position, and a repeat gets that as a suffix."""
    names: dict[str, None] = {}
    taken = set(header)
    for position, given in enumerate(header):
        name = given or str(position)
        while name in names or (name != given and name in taken):
            name = f"{name}.{position}"
        names[name] = None
    return list(names)


def find_column(request: Request, wanted: Wanted, header: Sequence[str], hint: str = "") -> int | None:
    column, names = wanted.column, distinct_names(header)
    if isinstance(column, int):
        found = [column] if 0 <= column < len(header) else []
    else:
        found = (
            [position for position, name in enumerate(header) if name == column]
            or [position for position, name in enumerate(names) if name == column]
            or [position for position, name in enumerate(header) if fold(name) == fold(column)]
        )
    if len(found) > 1:
        raise UsageError(
            f"{wanted.key}: {request.file} has {len(found)} columns named '{column}', at positions "
            f"{', '.join(map(str, found))}. Give the position, e.g. {wanted.key}={found[0]}, or rename one."
        )
    if found or wanted.optional:
        return found[0] if found else None
    shown = [excerpt(name, 60) for name in names]
    if isinstance(column, int):
        offer = f"Positions count from 0, and the last is {len(header) - 1}: {excerpt(', '.join(shown), 400)}."
    else:
        offer = nearest(column, shown)
    raise UsageError(f"{wanted.key}: {request.file} has no column {column!r}. {offer} {hint}".rstrip())


def with_column(rows: pa.Table, name: str, cells: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return the rows with other cells in the column of this name."""
    return rows.set_column(rows.column_names.index(name), name, cells)
