"""Transforms and models as a user would write them, and ones that misbehave on purpose."""

import os
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def fan_out_of(row_id):
    return zlib.crc32(row_id.encode()) % 6


def fan_out(row, rng):
    """0 to 5 items, a number that a test can work out from the id."""
    return [f"{row['review']} copy{rng.integers(100)}" for _ in range(fan_out_of(row["_id"]))]


def shout(row, rng, times: int = 1):
    return {"review": row["review"] + " !" * times}


def double_frame(rows: pd.DataFrame, rng):
    return pd.concat([rows, rows.assign(review=rows["review"].str.upper())])


def happy_only(rows: pa.Table, rng):
    return rows.filter(pc.equal(rows["mood"], "happy"))


def only_ids(row, rng, ids: list):
    return row if row["_id"] in ids else None


def fail_on(row, rng, row_id: str):
    return {"review": str(1 / (row["_id"] != row_id))}


def die(row, rng):
    os._exit(3)


def give(row, rng, value):
    return value


def forget_row(df, rng):
    return df.drop(columns="_row")


def fill(batch, rng, token: int):
    batch.fields["review"].values = batch.fields["review"].values * 0 + token
    return batch


def empty_file(batch, rng, path: str):
    open(path, "w").close()
    return batch


def swap_moods(row, rng):
    return row | {"mood": {"happy": "sad", "sad": "happy"}[row["mood"]]}
