"""`data.order_by`: reading a column of times, and holding out the latest rows."""

import re
from datetime import UTC, datetime

import numpy as np
import pyarrow.compute as pc

from runner.console import excerpt
from runner.data.sources.cells import Cells, is_numeric
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError


def read_times(cells: Cells, column: str, wanted: np.ndarray) -> np.ndarray:
    """Return a float64 for each of the `wanted` rows, which is higher for a later one."""
    places, text = np.flatnonzero(wanted), cells.table[column]

    def refusal(marked: np.ndarray, problem: str) -> UsageError:
        row = int(places[marked.argmax()])
        return UsageError(
            f"{cells.locate(row)}: data.order_by: '{column}' is '{excerpt(text[row].as_py())}', {problem}"
        )

    own = pc.utf8_trim_whitespace(text.filter(wanted))
    if is_numeric(own):
        times = cells.numbers(column)[wanted]
        if np.isnan(times).any():
            raise refusal(np.isnan(times), "and every row needs a time. Fill it in, or remove the row.")
        return times
    distinct = pc.unique(own)
    moments, of_row = [_moment(cell) for cell in distinct.to_pylist()], pc.index_in(own, distinct).to_numpy()
    if (unread := np.array([moment is None for moment in moments])).any():
        raise refusal(
            unread[of_row],
            "which is no ISO date. Write every row as 2024-03-31 or 2024-03-31T14:05:00, or every row as a number. "
            "Other spellings are refused, since 03/04/2024 can mean March or April.",
        )
    read = [moment for moment in moments if moment is not None]
    zoned = np.array([moment.tzinfo is not None for moment in read])
    if zoned.any() and not zoned.all():
        raise refusal(~zoned[of_row], "which has no time zone, while other rows have one. Give one to all or to none.")
    return np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in read])[of_row]


def _moment(cell: str) -> datetime | None:
    try:
        return datetime.fromisoformat(f"{cell}-01" if re.fullmatch(r"\d{4}-\d\d", cell) else cell)
    except ValueError:
        return None


def hold_out_latest(times: np.ndarray, groups: np.ndarray | None, val_size: float, test_size: float) -> np.ndarray:
    """Return TEST for the latest rows, VAL for those before them, and TRAIN for the rest. Equal times stay together.

    A group counts as late as its last row, so that no training row is later than the start of the held-out period.
    """
    if groups is not None:
        distinct, group_of_row = np.unique(groups, return_inverse=True)
        latest = np.full(len(distinct), -np.inf)
        np.maximum.at(latest, group_of_row, times)
        times = latest[group_of_row]
    _, time_of_row, sizes = np.unique(-times, return_inverse=True, return_counts=True)
    share_after = (np.cumsum(sizes) - sizes / 2) / len(times)
    splits = np.where(share_after < test_size, TEST, np.where(share_after < test_size + val_size, VAL, TRAIN))
    return splits.astype(np.int8)[time_of_row]
