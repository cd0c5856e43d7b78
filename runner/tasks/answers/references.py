"""Rows that share an input are references for one output, so that input is decoded and scored once."""

import numpy as np
import pyarrow as pa

from runner.data.corpus import SOURCE, Columns


def group_references(rows: pa.Table, columns: Columns) -> tuple[np.ndarray, list[list[str]]]:
    """Return the first row of each distinct input, in rising order, and all the references of that input.

    The sources of a mixture are scored apart, so an input that two of them have counts once in each.
    """
    names = [*columns.inputs, *([SOURCE] if SOURCE in rows.column_names else [])]
    inputs = zip(*(rows[name].to_pylist() for name in names), strict=True)
    groups: dict[tuple[str, ...], tuple[int, list[str]]] = {}
    for place, (cells, reference) in enumerate(zip(inputs, rows[columns.target[0]].to_pylist(), strict=True)):
        groups.setdefault(cells, (place, []))[1].append(reference)
    first_rows = np.array([place for place, _ in groups.values()], dtype=np.int64)
    return first_rows, [references for _, references in groups.values()]
