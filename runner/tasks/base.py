"""A task turns logits into a loss, predictions and metrics. It never knows which model gave them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.data.batch import Batch
from runner.data.corpus import SOURCE
from runner.data.encoding import Encoding
from runner.data.fields.target import Skipped, TargetField
from runner.data.split import as_plain_text
from runner.errors import UsageError
from runner.runs.directions import Direction
from runner.runs.row_metrics import RowMetric
from runner.tasks.class_counts import ClassCounts
from runner.tasks.classification.calibration import Calibration
from runner.tasks.classification.loss import ClassLoss

Metrics = dict[str, float | None]


@dataclass
class Scored:
    """What a model made of some rows. Each array has one entry an item, and after `joined` one a row, in order."""

    rows: np.ndarray
    losses: np.ndarray  # summed over what `counts` counts
    counts: np.ndarray
    predictions: np.ndarray
    items: np.ndarray  # the number of each item, which orders the items of one row

    @classmethod
    def joined(cls, parts: Sequence["Scored"], merge: Callable[[np.ndarray], Any] | None = None) -> "Scored":
        """Add up each row's losses. Its prediction is `merge` of its items' predictions in order, or one of them."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        rows, losses, counts, predictions, items = map(np.concatenate, columns)
        distinct, first, place = np.unique(rows, return_index=True, return_inverse=True)
        of_rows = predictions[first]
        if merge is not None:
            of_rows = np.empty(len(distinct), dtype=object)
            in_order = predictions[np.lexsort((items, rows))]
            for number, pieces in enumerate(np.split(in_order, np.cumsum(np.bincount(place))[:-1])):
                of_rows[number] = merge(pieces)
        return cls(distinct, np.bincount(place, losses), np.bincount(place, counts), of_rows, items[first])

    def take(self, places: np.ndarray) -> "Scored":
        return Scored(*(column[places] for column in vars(self).values()))

    @property
    def loss(self) -> float | None:
        return float(self.losses.sum() / self.counts.sum()) if self.counts.sum() else None


class Task(ABC):
    kind: ClassVar[str]  # how a source reads the target columns, and the `task` of results.json
    target_field: ClassVar[type[TargetField] | None] = None  # None: the one that tasks/kinds.py gives for `kind`
    directions: ClassVar[Mapping[str, Direction]] = {}  # which way each metric is better
    monitor = "loss"  # the validation metric that picks the best checkpoint
    per_step: ClassVar[bool] = False
    causal = False
    skipped_key: str | None = None  # the key of results.json that counts the `skipped_rows`
    takes_class_loss: ClassVar[bool] = False  # whether `training_losses` uses `class_loss`
    class_loss = ClassLoss()  # the config's `loss` section, where the task takes it
    calibration = Calibration()  # what the `calibrate` section has fitted, once training has ended

    def __init_subclass__(cls) -> None:
        """Keep the `loss` section from replacing a subclass's own loss, unless that subclass asks for it."""
        super().__init_subclass__()
        if "takes_class_loss" not in vars(cls) and vars(cls).keys() & {"losses", "training_losses"}:
            cls.takes_class_loss = False

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.target: Any = encoding.target

    @property
    def all_directions(self) -> dict[str, Direction]:
        return {"loss": "min", **self.directions}

    @property
    def num_outputs(self) -> int:
        return len(self.target.labels)

    def run_model(self, model: Any, batch: Batch) -> Any:
        """Return the model's output for a batch that is to be trained on or scored."""
        return model(batch)

    def shaped(self, logits: Any, batch: Batch) -> Any:
        """Return the model's output in float32 and in the shape that the other methods expect, or refuse it."""
        expected = (len(batch.rows), self.num_outputs)
        if isinstance(logits, Tensor) and self.num_outputs == 1 and logits.dim() == 1:
            logits = logits[:, None]
        return checked(logits, expected, "rows, outputs")

    @abstractmethod
    def losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each item's summed loss, and the number of terms in that sum: 1, or its counted tokens."""

    def training_losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the losses to train on. Class weights go in here only, so that reported losses stay comparable."""
        return self.losses(logits, batch)

    def skipped_rows(self, logits: Any, batch: Batch) -> list[Skipped]:
        """Name the training rows that `losses` had to leave out of this batch. The caller reports and counts them."""
        return []

    def join(self, parts: Sequence[Scored]) -> Scored:
        """Join scored batches into one entry a row. A task whose rows are split passes a `merge` to `Scored.joined`."""
        return Scored.joined(parts)

    @abstractmethod
    def predict(self, logits: Any, batch: Batch) -> np.ndarray: ...

    @abstractmethod
    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        """Compute the metrics of a whole split. `rows` is in the order of `scored`."""

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows of predictions.csv, without the ids."""
        return self.target.labels, scored.predictions.tolist()

    def answer_table(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows that `predict` gives. They may repeat parts of the input, and hold lists."""
        return self.table(scored)

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Give metrics as functions of their rows. Those get an interval, and work with `compare --rows`."""
        return {"loss": RowMetric.of("ratio", scored.losses, scored.counts)}

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        """Return one cell for each row's truth, and one for its prediction. Several values are joined by `|`."""
        columns = [as_plain_text(rows[name]).to_pylist() for name in self.encoding.columns.target]
        if not columns:
            return [""] * len(rows), [""] * len(rows)
        predicted = ["|".join(map(str, values)) for values in self.table(scored)[1]]
        return ["|".join(cells) for cells in zip(*columns, strict=True)], predicted

    def class_counts(self, scored: Scored, rows: pa.Table) -> ClassCounts | None:
        """Count what classes.csv and confusions.csv show, if the task has classes."""
        return None

    def badness(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        """Return a number for each row, by which worst.csv is sorted."""
        return scored.losses / np.maximum(scored.counts, 1)

    def as_scored(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]] | None:
        """Return the header and rows of scored.csv, without the ids, if texts are normalised before scoring."""
        return None

    def unanswered(self, scored: Scored, rows: pa.Table) -> list[str]:
        """Name the inputs that could not be read."""
        return []

    def score(self, logits: Any, batch: Batch) -> Scored:
        logits = self.shaped(logits, batch)
        if self.calibration.temperature:
            logits = logits / self.calibration.temperature
        nothing = torch.zeros(len(batch.rows))
        losses, counts = (nothing, nothing) if batch.target is None else self.losses(logits, batch)
        rows = batch.rows.cpu().numpy()
        items = rows if batch.items is None else batch.items.cpu().numpy()
        scored = Scored(rows, losses.cpu().numpy(), counts.cpu().numpy(), self.predict(logits, batch), items)
        return scored.take(batch.weights.cpu().numpy() > 0)

    def report(self, scored: Scored, rows: pa.Table) -> Metrics:
        """Return the loss and the metrics: of the whole split, and of each source of a mixture."""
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


def mean_over_cells(losses: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Average losses of [rows, columns] over each row's known cells. A row that has none does not count."""
    if batch.known_cells is None:
        return losses.mean(1), losses.new_ones(len(losses))
    known = batch.known_cells.sum(1)
    return torch.where(batch.known_cells, losses, 0).sum(1) / known.clamp(min=1), (known > 0).to(losses.dtype)


def checked(logits: Any, expected: tuple[int, ...], meaning: str) -> Tensor:
    if not isinstance(logits, Tensor) or tuple(logits.shape) != expected:
        got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"The model gave {got}, and the task needs logits of shape {list(expected)} ({meaning}). "
            "Give the model's constructor a `num_outputs` parameter, and return one tensor of that width."
        )
    return logits.float()
