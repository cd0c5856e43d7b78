"""A task turns logits into a loss, predictions and metrics. It never knows which model gave them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.data.cache import Cache
from runner.data.corpus import SOURCE, Corpus
from runner.data.encoding import Encoding
from runner.data.fields.target import Skipped, TargetField
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.data.split import as_plain_text
from runner.errors import UsageError, require
from runner.models.base import Model
from runner.models.search import Search
from runner.runs.atomic import write_text
from runner.runs.directions import Direction
from runner.runs.folder import to_json
from runner.runs.row_metrics import RowMetric, scores_of
from runner.runs.spreadsheet import write_csv
from runner.tasks.decisions import Decisions
from runner.tasks.label_noise import Choices
from runner.tasks.settings import ClassLoss, TaskSettings
from runner.tasks.writing import Output, RankShare, group_inputs

Metrics = dict[str, float | None]
# From the corpus, the held-out splits and the cache to the scores of each split.
BaselineScorer = Callable[[Corpus, Mapping[str, HeldOut], Cache], Mapping[str, Metrics]]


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


@dataclass
class OutputFile:
    """A table for the run's folder. A name that ends in .jsonl gives JSON Lines, and any other gives CSV."""

    name: str
    header: list[str]
    lines: list[list[Any]]
    logged: list[list[Any]] = field(default_factory=list)  # the lines that the logger shows, under the same header

    @property
    def stem(self) -> str:
        return Path(self.name).stem

    def write(self, folder: Path) -> None:
        if self.name.endswith(".jsonl"):
            records = (dict(zip(self.header, line, strict=True)) for line in self.lines)
            write_text(folder / self.name, "".join(to_json(record) + "\n" for record in records))
        else:
            write_csv(folder / self.name, self.header, self.lines)


@dataclass
class Findings:
    """What a task adds to a run's folder: keys of results.json, and files."""

    results: dict[str, Any] = field(default_factory=dict)
    files: list[OutputFile] = field(default_factory=list)


class Task(ABC):
    """A subclass needs a `kind`, `losses` and `predict`. Other code calls the methods, and never asks the kind."""

    kind: ClassVar[str]  # how a source reads the target columns, and the `task` of results.json
    target_field: ClassVar[type[TargetField] | None] = None  # None: the one that tasks/kinds.py gives for `kind`
    directions: ClassVar[Mapping[str, Direction]] = {}  # which way each metric is better
    monitor = "loss"  # the validation metric that picks the best checkpoint
    output_shape: tuple[int, ...] | None = None  # of a row's logits, where they are not one for each label
    per_step: ClassVar[bool] = False
    causal = False
    skipped_key: str | None = None  # the key of results.json that counts the `skipped_rows`
    takes_class_loss: ClassVar[bool] = False  # whether `training_losses` uses `class_loss`
    class_loss = ClassLoss()  # the config's `loss` section, where the task takes it
    always_writes: ClassVar[bool] = False  # a prediction is a text that `write` gives, and no output of `predict`
    gives_vectors: ClassVar[bool] = False  # a prediction is a vector, which `embed` returns
    settings = TaskSettings()
    calibration: Mapping[str, Any] = {}  # what `calibrate` has fitted, as JSON values; it is saved with the model

    def __init_subclass__(cls) -> None:
        """Keep the `loss` section from replacing a subclass's own loss, unless that subclass asks for it."""
        super().__init_subclass__()
        if "takes_class_loss" not in vars(cls) and vars(cls).keys() & {"losses", "training_losses"}:
            cls.takes_class_loss = False

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.target: Any = encoding.target

    def configure(self, settings: TaskSettings) -> None:
        """Take the config's sections. This follows `__init__`, whose arguments are the keys under data.task."""
        self.settings = settings
        if self.takes_class_loss:
            self.class_loss = settings.loss
            return
        for key, value in ("label_smoothing", settings.loss.smoothing), ("focal_gamma", settings.loss.focal_gamma):
            require(
                not value or f"loss.{key}" not in settings.given,
                f"loss.{key} cannot apply: it is for class labels, and this {self.kind} task has a loss of its own.",
            )

    def check_data(self, corpus: Corpus) -> None:
        """Refuse, before training, a setting that this task cannot honour on this data."""
        for key in self.settings.calibrate.turned_on:
            require(
                self.calibrates,
                f"calibrate.{key} cannot apply: it is for the built-in tasks with class labels, and this is a "
                f"{self.kind} task. Remove it.",
            )
            require(
                len(corpus.val), f"calibrate.{key} cannot apply: it is fitted on validation rows, and there are none."
            )
        require(
            self.settings.baseline.linear is not True or "linear" in self.baselines(corpus),
            "baseline.linear=true cannot apply: it is for classification and regression on a table that is not "
            "streamed and has no audio. Set baseline.linear=auto.",
        )

    def is_built_in(self, *methods: str) -> bool:
        """Tell whether these methods are runner's own, and not those of a user's subclass."""
        return all(getattr(self, name).__module__.startswith("runner.tasks.") for name in methods)

    @property
    def needs_logits(self) -> bool:
        """False if the model may work out each step's loss itself, which spares the logits of a whole batch."""
        return True

    @property
    def model_may_score(self) -> bool:
        """Whether the model reads the target for nothing but working out those losses."""
        return self.causal

    @property
    def all_directions(self) -> dict[str, Direction]:
        return {"loss": "min", **self.directions}

    @property
    def num_outputs(self) -> int:
        require(
            self.output_shape or self.target.labels,
            f"data.task: the target of a {self.kind} task has no labels, so nothing says how many outputs a model "
            "needs. Give the task an `output_shape`, such as (64,).",
        )
        return math.prod(self.output_shape or (len(self.target.labels),))

    def shaped(self, logits: Any, batch: Batch) -> Any:
        """Return the model's output in float32 and in the shape that the other methods expect, or refuse it."""
        flat = (len(batch.rows), self.num_outputs)
        expected = (len(batch.rows), *self.output_shape) if self.output_shape else flat
        if isinstance(logits, Tensor) and (logits.shape == flat or (*logits.shape, 1) == flat):
            logits = logits.reshape(expected)
        return checked(logits, expected, "rows, outputs")

    @abstractmethod
    def losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each item's summed loss, and the number of terms in that sum: 1, or its counted tokens."""

    def training_losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the losses to train on. Class weights go in here only, so that reported losses stay comparable."""
        return self.losses(logits, batch)

    def divergence(self, first: Any, second: Any, batch: Batch) -> Tensor:
        """Return how far two outputs lie apart, for each item or step: the mean of their two KL divergences.

        Quantities count as normal distributions of unit variance, which gives half of their squared difference.
        """
        if self.per_step:
            return ((first.softmax(-1) - second.softmax(-1)) * (first - second)).sum(-1) / 2
        gaps: Tensor = (self.target.activation(first) - self.target.activation(second)) * (first - second)
        return gaps.flatten(1).sum(1) / (2 * self.target.labels_averaged)

    def skipped_rows(self, logits: Any, batch: Batch) -> list[Skipped]:
        """Name the training rows that `losses` had to leave out of this batch. The caller reports and counts them."""
        return []

    def join(self, parts: Sequence[Scored]) -> Scored:
        """Join scored batches into one entry a row. A task whose rows are split passes a `merge` to `Scored.joined`."""
        return Scored.joined(parts)

    @abstractmethod
    def predict(self, logits: Any, batch: Batch) -> np.ndarray:
        """Return an entry for each item. It may have any shape, or be an object such as a text."""

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Define the metrics as functions of the rows. That gives each its value, its interval and `compare --rows`.

        `rows` is a whole split, in the order of `scored`.
        """
        return {}

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        """Return the values of `row_metrics`. A subclass may add plain numbers, which get no interval."""
        return scores_of(self.row_metrics(scored, rows))

    def noise(self, metric: str, rows: int) -> float:
        """Return how far a score on so few rows can move by chance, or 0 if that is not known."""
        return 0.0

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows of predictions.csv, without the ids.

        A number for each label gets a column each. A prediction of any other shape is one cell.
        """
        if scored.predictions.shape[1:] == (len(self.target.labels),):
            return self.target.labels, scored.predictions.tolist()
        return ["prediction"], [[one.tolist() if hasattr(one, "tolist") else one] for one in scored.predictions]

    def answer_table(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows that `predict` gives. They may repeat parts of the input, and hold lists."""
        return self.table(scored)

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        """Return one cell for each row's truth, and one for its prediction. Several values are joined by `|`."""
        columns = [as_plain_text(rows[name]).to_pylist() for name in self.encoding.columns.target]
        if not columns:
            return [""] * len(rows), [""] * len(rows)
        predicted = ["|".join(map(str, values)) for values in self.table(scored)[1]]
        return ["|".join(cells) for cells in zip(*columns, strict=True)], predicted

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
        """Score a batch by its `shaped` logits."""
        logits = self.calibrated(logits)
        nothing = torch.zeros(len(batch.rows))
        is_labelled = batch.target is not None or not self.target.columns
        losses, counts = self.losses(logits, batch) if is_labelled else (nothing, nothing)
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

    def resampled_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Return the metrics that are kept with the run, for their intervals and for `compare --rows`."""
        metrics = self.row_metrics(scored, rows)
        if not self.is_built_in("metrics"):  # it may report another number under a built-in name
            reported = self.metrics(scored, rows)
            metrics = {name: metric for name, metric in metrics.items() if reported.get(name) == metric.value()}
        metrics = {"loss": RowMetric.of("ratio", scored.losses, scored.counts), **metrics}
        return {name: metric for name, metric in metrics.items() if math.isfinite(metric.value())}

    # What a pretrained model's run asks before its first step.

    def start_head(self, model: Model, items: Callable[[], pa.Table], padding: Padding) -> None:  # noqa: B027
        """Start the model's new output layer from the items that training begins with, if it asks for that."""

    def note_frozen(self, model: Model, corpus: Corpus, padding: Padding) -> None:  # noqa: B027
        """Keep what a baseline needs of the untrained model."""

    # What a finished run holds beside its scores.

    def baselines(self, corpus: Corpus) -> dict[str, BaselineScorer | str]:
        """Return, by name, the simple answers that a run is measured against, or the reason why one is skipped."""
        return {}

    def after_test(self, scored: Scored, rows: pa.Table) -> Findings:
        """Return what follows from the scored test rows."""
        return Findings()

    def after_training(self, model: Model, padding: Padding, corpus: Corpus, seed: int) -> Findings:
        """Return what takes the trained model, such as samples."""
        return Findings()

    # What `audit` asks.

    def label_choices(self, rows: pa.Table) -> Choices | None:
        """Return these rows' labels as choices that a linear model can learn, or None if they are no such thing."""
        return None

    def giveaway_columns(self, train: pa.Table) -> dict[str, float]:
        """Name the input columns that nearly tell the target alone, with the share of its variance that each does."""
        return {}

    # Calibration.

    @property
    def calibrates(self) -> bool:
        """Whether `calibrate` is to be called once the best weights are loaded."""
        return False

    def calibrate(self, outputs: Iterable[tuple[Any, Batch]], rows: pa.Table) -> dict[str, Any]:
        """Fit a `calibration` on the `shaped` logits of each batch of the validation rows."""
        return {}

    def calibrated(self, logits: Any) -> Any:
        return logits

    def calibration_results(self) -> dict[str, Any]:
        """Return the `calibration/*` keys of results.json."""
        return {}

    def export_calibration(self, model: Any) -> list[str]:
        """Build the calibration into a network that is to be exported, and name the keys whose effect is left out."""
        return []

    def export_settings(self) -> dict[str, Any]:
        """Return what the predict.py of an ONNX export has to know, if a row's answer is more than its numbers."""
        require(
            not self.per_step and not self.always_writes,
            f"A {self.kind} model cannot be exported as ONNX, which is for classifiers, regressors, taggers and "
            "embeddings. A pretrained one exports without --format.",
        )
        return {}

    def traced_predict(self, logits: Any, batch: Batch) -> Any:
        """End an ONNX graph. `predict` will do, if it is torch's operations followed by `.numpy()`."""
        return self.predict(logits, batch)

    # Using a trained model.

    def decisions(self) -> Decisions | None:
        """Return the way from predictions to labels, or None if they are not a probability for each label."""
        decisions: Decisions | None = self.target.decisions(self.kind, self.calibration.get("thresholds") or {})
        return decisions

    @property
    def averages(self) -> bool:
        """Whether the mean of several models' predictions is a prediction too."""
        return bool(self.target.can_average)

    # Writing text.

    @property
    def decodes(self) -> bool:
        """Whether `decode_split` runs the model."""
        return False

    def decode_split(
        self, model: Model, rows: pa.Table, padding: Padding, split: str, share: RankShare
    ) -> dict[int, Any]:
        """Return this rank's share of the predictions that take more than one pass of the model, by row."""
        return {}

    def search(self) -> Search:
        """Return the run's own way to decode."""
        raise UsageError(f"A {self.kind} model writes no text, so a prompt or a way to decode cannot apply.")

    def write(self, model: Model, rows: pa.Table, padding: Padding, settings: Search) -> dict[int, Output]:
        """Return what the model writes for each row. A task that has a `search` has this too."""
        raise NotImplementedError

    def write_rows(self, model: Model, rows: pa.Table, padding: Padding, settings: Search) -> np.ndarray:
        """Return an Output for each row. Each distinct input is decoded once, unless it is sampled."""
        alone = [[place] for place in range(len(rows))]
        groups = alone if settings.temperature else group_inputs(rows, self.encoding.columns.inputs)
        outputs = np.empty(len(rows), dtype=object)
        for number, output in self.write(model, rows.take([group[0] for group in groups]), padding, settings).items():
            outputs[groups[number]] = output
        return outputs

    def sample(
        self, model: Model, padding: Padding, count: int, temperature: float, max_length: int | None, seed: int
    ) -> list[str]:
        """Return texts that are written from nothing."""
        raise UsageError(f"Only a language model can write samples, and this is a {self.kind} model.")


def mean_over_cells(losses: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Average losses of [rows, columns] over each row's known cells. A row that has none does not count."""
    if batch.known_cells is None:
        return losses.mean(1), losses.new_ones(len(losses))
    known = batch.known_cells.sum(1)
    return torch.where(batch.known_cells, losses, 0).sum(1) / known.clamp(min=1), (known > 0).to(losses.dtype)


def sum_by_item(values: Tensor, batch: Batch) -> Tensor:
    """Add up values of [rows, steps] over the steps of each item that the loss counts, in packed rows too."""
    target = batch.target
    assert isinstance(target, Padded)
    counted = torch.where(target.mask, values, 0)
    if target.segments is None:
        return counted.sum(1)
    return counted.new_zeros(len(batch.rows)).index_add(0, target.segments.flatten().clamp(min=0), counted.flatten())


def checked(logits: Any, expected: tuple[int, ...], meaning: str) -> Tensor:
    if not isinstance(logits, Tensor) or tuple(logits.shape) != expected:
        got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"The model gave {got}, and the task needs logits of shape {list(expected)} ({meaning}). "
            "Give the model's constructor a `num_outputs` parameter, and return one tensor of that width."
        )
    return logits.float()
