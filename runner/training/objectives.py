"""Training losses that take the place of the task's. loop/objective.py calls them. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from runner.data.batch import Batch
from runner.errors import Between

# An objective is handed those of these that it has a parameter for.
OFFERED = ("forward", "task_loss", "batch", "model", "task", "epoch", "progress")


@dataclass(frozen=True)
class Objective:
    name: str
    function: Callable[..., Any]  # with the config's settings bound to it
    asks: tuple[str, ...]


def rdrop(
    forward: Callable[..., Any],
    task_loss: Callable[..., Any],
    batch: Batch,
    task: Any,
    alpha: Annotated[float, Between(0)] = 1.0,
) -> dict[str, Any]:
    """Run the model twice, and add how far dropout moved its output to the mean of both losses (Liang et al., 2021)."""
    first, second = forward(batch), forward(batch)
    losses = (task_loss(first, batch) + task_loss(second, batch)) / 2
    return {"task": losses, "gap": alpha * task.divergence(first, second, batch)}
