"""A task turns logits into a loss, predictions and metrics. It never knows which model gave them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.data.batch import Batch
from runner.data.corpus import SOURCE, TaskName
from runner.errors import UsageError

if TYPE_CHECKING:
    from runner.data.encoders.encoding import Encoding

Metrics = dict[str, float | None]


@dataclass
class Scored:
    """What a model made of some rows. Each array has one entry an item, and after `joined` one a row, in order."""

    rows: np.ndarray
    losses: np.ndarray  # summed over what `counts` counts
    counts: np.ndarray
    predictions: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        rows, losses, counts, predictions = (
            np.concatenate(each) for each in zip(*(vars(p).values() for p in parts), strict=True)
        )
        distinct, first, place = np.unique(rows, return_index=True, return_inverse=True)
        return cls(distinct, np.bincount(place, losses), np.bincount(place, counts), predictions[first])

    def take(self, places: np.ndarray) -> "Scored":
        return Scored(*(each[places] for each in vars(self).values()))

    @property
    def loss(self) -> float | None:
        return float(self.losses.sum() / self.counts.sum()) if self.counts.sum() else None


class Task(ABC):
    kind: ClassVar[TaskName]  # how the target columns are read
    monitor = "loss"  # the validation metric that picks the best checkpoint
    per_step: ClassVar[bool] = False
    causal: ClassVar[bool] = False

    def __init__(self, encoding: "Encoding") -> None:
        self.encoding, self.target = encoding, encoding.target
        self.skipped: list[str] = []  # training rows that proved unusable only in their batch; saved in checkpoints

    @property
    def num_outputs(self) -> int:
        return len(self.target.labels)

    def shaped(self, logits: Any, batch: Batch) -> Any:
        """The model's output in float32 and in the shape that the other methods expect, or the reason why not."""
        expected = (len(batch.rows), self.num_outputs)
        if isinstance(logits, Tensor) and self.num_outputs == 1 and logits.dim() == 1:
            logits = logits[:, None]
        return checked(logits, expected, "rows, outputs")

    @abstractmethod
    def losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each item, its summed loss and how many things that is the sum over: 1, or its tokens."""

    def training_losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """With the class weights, which reported losses leave out so that runs stay comparable."""
        return self.losses(logits, batch)

    @abstractmethod
    def predict(self, logits: Any, batch: Batch) -> np.ndarray: ...

    @abstractmethod
    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        """Over a whole split. `rows` is in the order of `scored`."""

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        """The header and the rows of predictions.csv, without the ids."""
        return self.target.labels, scored.predictions.tolist()

    def badness(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        """[rows]: what the table of the worst predictions is sorted by."""
        return scored.losses / np.maximum(scored.counts, 1)

    def as_scored(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]] | None:
        """The header and rows of scored.csv, without the ids, where the metrics compare other forms than the files'."""
        return None

    def unanswered(self, scored: Scored, rows: pa.Table) -> list[str]:
        """The inputs that could not be read."""
        return []

    def score(self, logits: Any, batch: Batch) -> Scored:
        logits = self.shaped(logits, batch)
        nothing = torch.zeros(len(batch.rows))
        losses, counts = (nothing, nothing) if batch.target is None else self.losses(logits, batch)
        scored = Scored(
            batch.rows.cpu().numpy(), losses.cpu().numpy(), counts.cpu().numpy(), self.predict(logits, batch)
        )
        return scored.take(batch.weights.cpu().numpy() > 0)

    def report(self, scored: Scored, rows: pa.Table) -> Metrics:
        """The loss and the metrics: of the whole split, and of each source of a mixture."""
        # A checkpoint that held a numpy number could not be loaded.
        own = {name: np.asarray(value).item() for name, value in self.metrics(scored, rows).items()}
        report = {"loss": scored.loss, **own}
        if SOURCE in rows.column_names:
            sources = rows[SOURCE].to_numpy()
            for source in sorted(set(sources)):
                places = np.flatnonzero(sources == source)
                own = self.report(scored.take(places), rows.take(places).drop_columns(SOURCE))
                report |= {f"{metric}/{source}": value for metric, value in own.items()}
        return report


def checked(logits: Any, expected: tuple[int, ...], meaning: str) -> Tensor:
    if not isinstance(logits, Tensor) or tuple(logits.shape) != expected:
        got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"The model gave {got}, and the task needs logits of shape {list(expected)} ({meaning}). "
            "Give the model's constructor a `num_outputs` parameter, and return one tensor of that width."
        )
    return logits.float()
