"""Which way a metric is better. A task states that, and results.json keeps it under `direction/<metric>`."""

from typing import Literal

Direction = Literal["min", "max"]
PREFIX = "direction/"

# Runs of format 1 stored no directions, and a task that was written for release 1 states none. Both go by these names.
# A new metric belongs in its task's `directions`, and not here.
FORMAT_1_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(("loss", "perplexity", "rmse", "rmsle", "mae", "wer", "cer"), "min"),
    **dict.fromkeys(("auc", "accuracy", "f1"), "max"),
}
