"""Changing how often each class is seen."""

from typing import Annotated

import numpy as np
import pyarrow as pa

from runner.data.corpus import Columns
from runner.data.split import rarest_labels
from runner.errors import Between, require


def resample_classes(
    table: pa.Table,
    rng: np.random.Generator,
    columns: Columns,
    task: str,
    has_classes: bool,
    balance: Annotated[float, Between(0, 1)] = 1.0,
) -> pa.Table:
    """Draw about as many items as there are rows: at `balance` 1 equally many of each class, at 0 as they come.

    A multilabel row's class is its rarest label. No row is repeated before all of its class are taken.
    """
    require(has_classes, f"Resampling classes cannot apply to a {task} task.")
    if pa.types.is_floating(table[columns.target[0]].type):
        classes = rarest_labels(np.stack([table[name].to_numpy() >= 0.5 for name in columns.target], axis=1))
    else:
        classes = table[columns.target[0]].combine_chunks().dictionary_encode().indices.to_numpy()
    members = [np.flatnonzero(classes == number) for number in np.unique(classes)]
    shares = np.array([len(rows) for rows in members]) ** (1.0 - balance)
    counts = np.round(shares / shares.sum() * len(table)).astype(int)
    drawn = [np.resize(rng.permutation(rows), count) for rows, count in zip(members, counts, strict=True)]
    return table.take(np.sort(np.concatenate(drawn)))
