"""Tasks and transforms as a user would write them, which read the target."""

import json

import pandas as pd
import torch

from runner.tasks.classification.task import Multiclass


class Focal(Multiclass):
    def losses(self, logits, batch):
        losses, counts = super().losses(logits, batch)
        return (1 - torch.exp(-losses)) * losses, counts


class Unweighted(Multiclass):
    def training_losses(self, logits, batch):
        return self.losses(logits, batch)


def twice_if_one(df, rng):
    return pd.concat([df, df[df.toxic == 1]])


def twice_if_text(row, rng):
    return [row] * (2 if row["toxic"] == "1" else 1)


def tag_from_json(row, rng):
    return {"review": json.loads(row["tags"])[0], "tags": json.dumps(["seen"])}


def tag_from_list(row, rng):
    return {"review": row["review"] + row["tags"][0], "toxic": 1}
