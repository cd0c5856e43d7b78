"""Reads the `ClassLabel` features that `datasets` stores in the schema of Arrow and Parquet files."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.files.request import Request
from runner.errors import UsageError


@dataclass(frozen=True)
class Classes:
    """The names that a column's numbers stand for. A negative number means that the label is missing."""

    names: tuple[str, ...]
    several: bool = False  # each cell is a list of numbers

    def named(self, numbers: pa.Array | pa.ChunkedArray, where: str) -> pa.Array | pa.ChunkedArray:
        """Give the name for each number, and null for a missing label."""
        if (highest := pc.max(numbers).as_py() or 0) >= len(self.names):
            raise UsageError(
                f"{where} holds the class number {highest}, but its ClassLabel has only {len(self.names)} names. "
                "Correct the feature with Dataset.cast_column."
            )
        return pa.array(self.names, pa.large_string()).take(pc.if_else(pc.less(numbers, 0), None, numbers))

    def named_lists(self, lists: pa.Array, where: str) -> pa.Array:
        """Give a list of names for each list of numbers, such as the tags of a sentence."""
        ends = pc.cumulative_sum(pc.list_value_length(lists).fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), ends])
        return pa.LargeListArray.from_arrays(offsets, self.named(lists.flatten(), where))


def declared_classes(request: Request, schema: pa.Schema) -> dict[str, Classes]:
    """Give the classes of each column that has them. data.numeric and data.class_names=false read the numbers."""
    if request.options.class_names is False:
        return {}
    try:
        features = dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}
    numeric = {asked.column for asked in request.wanted or () if asked.key == "data.numeric"}
    found = {}
    for position, column in enumerate(schema):
        feature, kind = features.get(column.name), column.type
        if several := isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            feature, kind = _item_of(feature), kind.value_type
        # Arrow keeps the metadata of a column that was replaced, so the type has to agree with it.
        if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel" or not pa.types.is_integer(kind):
            continue
        if feature.get("names") and not {column.name, position} & numeric:
            found[column.name] = Classes(tuple(map(str, feature["names"])), several)
    return found


def _item_of(feature: Any) -> Any:
    """Return the feature of a list's items. `datasets` has written it as [item], and as {"feature": item}."""
    if isinstance(feature, list):
        return next(iter(feature), None)
    return feature.get("feature") if isinstance(feature, dict) else None
