"""Values within lists and objects: the keys that a name such as `answers.text` leads through, and nested rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from runner.data.files.columns import count_found
from runner.data.files.strings import parsed

_DEEPEST_ROWS = 4


def value_at(cell: Any, keys: Sequence[str]) -> Any:
    """Follow the keys into a cell, or into the JSON that it spells. In a list, they lead into each entry."""
    if not keys:
        return cell
    if isinstance(cell := parsed(cell), list):
        return [inner for entry in cell if isinstance(entry, dict) and (inner := value_at(entry, keys)) is not None]
    return value_at(cell.get(keys[0]), keys[1:]) if isinstance(cell, dict) else None


def paths_in(cell: Any, name: str, depth: int = 3) -> Iterator[str]:
    """Yield the name of each value in a cell of the column `name`."""
    objects = [entry for entry in (cell if isinstance(cell, list) else [cell]) if isinstance(entry, dict)]
    for key, inner in (item for entry in objects if depth for item in entry.items()):
        yield f"{name}.{key}"
        yield from paths_in(inner, f"{name}.{key}", depth - 1)


def way_to_rows(record: Any, names: Sequence[str], depth: int = _DEEPEST_ROWS) -> list[str] | None:
    """Return the keys of the lists within lists under which a record has all these columns, as SQuAD's do."""
    if not isinstance(record, dict):
        return None
    if not (missing := [name for name in names if not count_found([name], list(record))]):
        return []
    for key, value in record.items():
        if (
            depth
            and isinstance(value, list)
            and value
            and (way := way_to_rows(value[0], missing, depth - 1)) is not None
        ):
            return [key, *way]
    return None


def rows_within(record: Any, way: Sequence[str]) -> Iterable[Any]:
    """Return the rows at the end of the `way`, each with the keys of the records around it."""
    if not (way and isinstance(record, dict)):
        return [record]
    around = {key: value for key, value in record.items() if key not in (way[0], "id")}
    inner = (row for entry in record.get(way[0]) or () for row in rows_within(entry, way[1:]))
    return [around | row if isinstance(row, dict) else row for row in inner]
