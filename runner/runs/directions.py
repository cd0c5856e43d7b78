"""Which way a metric is better. A task states that, and results.json keeps it under `direction/<metric>`."""

from typing import Literal

Direction = Literal["min", "max"]
PREFIX = "direction/"

# Where a task or a stored run states no direction, a metric goes by its name.
# A new metric belongs in its task's `directions`, and not here.
USUAL_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(("loss", "perplexity", "rmse", "rmsle", "mae", "wer", "cer"), "min"),
    **dict.fromkeys(("auc", "accuracy", "f1"), "max"),
}
