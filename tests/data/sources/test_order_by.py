import random
from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import TINY, prepare, refuse

START = datetime(2023, 12, 20, tzinfo=UTC)


def dated(folder, spell, suffix="csv"):
    """Write 100 shuffled rows. A row's id is its place in time, and the first row shares a user with the last."""
    numbers = random.Random(0).sample(range(100), 100)
    rows = [{"id": n, "text": f"w{n}", "label": "ab"[n % 2], "when": spell(n), "user": n % 99} for n in numbers]
    path = folder / f"rows.{suffix}"
    if suffix == "csv":
        path.write_text("\n".join(",".join(map(str, line)) for line in [rows[0], *(row.values() for row in rows)]))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    return ["data=table", f"data.path={path}", "data.text=text", "data.target=label", "data.order_by=when", *TINY]


def held_out(*overrides):
    with prepare(*overrides) as prepared:
        return [sorted(map(int, rows["_id"].to_pylist())) for rows in (prepared.corpus.val, prepared.corpus.test)]


@pytest.mark.parametrize(
    ("spell", "suffix"),
    [
        (lambda n: n * 1.5 - 20, "csv"),
        (lambda n: (START + timedelta(n)).date(), "csv"),
        (lambda n: (START + timedelta(minutes=n)).astimezone(timezone(timedelta(hours=n % 5))).isoformat(), "csv"),
        (lambda n: START + timedelta(seconds=n), "parquet"),
    ],
)
def test_the_latest_rows_are_held_out(tmp_path, spell, suffix):
    assert held_out(*dated(tmp_path, spell, suffix)) == [list(range(80, 90)), list(range(90, 100))]


def test_ties_and_groups_stay_together(tmp_path):
    assert held_out(*dated(tmp_path, lambda n: n // 7)) == [list(range(77, 91)), list(range(91, 100))]
    assert held_out(*dated(tmp_path, lambda n: n), "data.group=user") == [list(range(81, 91)), [0, *range(91, 100)]]


@pytest.mark.parametrize(
    ("spell", "more", "said"),
    [
        (lambda n: f"03/04/{1900 + n}", [], "March or April"),
        (lambda n: f"03.04.{1900 + n}", [], "March or April"),
        (lambda n: n or "", [], "every row needs a time"),
        (lambda n: f"{1900 + n}-01-01T10:00{'Z' * (n % 2)}", [], "no time zone"),
        (lambda n: 1, [], "finer column"),
        (lambda n: n, ["data.folds=2", "data.fold=0"], "data.folds cannot apply"),
        (lambda n: n, ["data.split_seed=1"], "data.split_seed cannot apply"),
    ],
)
def test_an_unclear_order_is_refused(tmp_path, spell, more, said):
    assert said in refuse("inspect", *dated(tmp_path, spell), *more)
