"""Binary, multiclass and multilabel classification. Predictions are a probability for each label."""

import inspect
import math
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, tensor_like
from runner.data.corpus import WEIGHT, Corpus
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.errors import require
from runner.models.pretrained.mean_layer import start_from_class_means
from runner.runs.directions import Direction
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import Findings, Scored, mean_over_cells
from runner.tasks.baselines import RowTask
from runner.tasks.class_counts import ClassCounts
from runner.tasks.classification.calibration import fit_least_confidence, fit_temperature, fit_thresholds, rows_to_show
from runner.tasks.decisions import PLAIN_THRESHOLD, Decisions
from runner.tasks.frozen import frozen_vectors
from runner.tasks.label_noise import Choices
from runner.tasks.settings import TaskSettings

_MOST_CELLS_KEPT = 2_000_000  # of probabilities, which resampling an AUC needs
_AUTO_SMOOTHING = 0.1
_LEAST_RATE = 1e-6  # keeps the constant answer's loss finite for a class that no training row has


def _auc(probabilities: np.ndarray, flags: np.ndarray) -> RowMetric:
    """Both arrays are [rows, labels]. A flag is 1, 0, or -1 where the label is not known."""
    return RowMetric.of("auc", probabilities, flags.astype(np.int8))


def _f1(predicted: np.ndarray, positive: np.ndarray) -> RowMetric:
    return RowMetric.of("ratio", 2 * (predicted & positive).astype(np.int8), predicted.astype(np.int8) + positive)


class Classification(RowTask):
    """What the three tasks share: calibration, and the files that count each label's mistakes."""

    linear_is_logistic = True

    @abstractmethod
    def class_counts(self, scored: Scored, rows: pa.Table) -> ClassCounts: ...

    @abstractmethod
    def are_right(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        """Mark the rows whose whole answer is right."""

    @property
    def all_directions(self) -> dict[str, Direction]:
        answers: dict[str, Direction] = {"coverage": "max", "answered_precision": "max"}
        return super().all_directions | (answers if self.settings.calibrate.precision else {})

    def answered_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Return what calibrate.precision adds, once it is fitted."""
        if (least := self.calibration.get("confidence")) is None:
            return {}
        answered = self.decisions().confidence(scored.predictions) >= least
        precision = RowMetric.of("ratio", self.are_right(scored, rows) & answered, answered)
        return {"coverage": RowMetric.mean(answered), "answered_precision": precision}

    def noise(self, metric: str, rows: int) -> float:
        """Return the largest standard error that a share of these rows can have."""
        return 0.5 / math.sqrt(rows) if metric in Binary.directions else 0.0

    def decisions(self) -> Decisions:
        decisions = self.target.decisions(self.kind, self.calibration.get("thresholds") or {})
        return decisions and replace(decisions, least_confidence=self.calibration.get("confidence"))

    def _features(self, rows: pa.Table) -> Any:
        from runner.tasks.tfidf import features_of  # scikit-learn takes a second to import

        return features_of(rows, rows[:1], self.encoding.columns)[0]

    def after_test(self, scored: Scored, rows: pa.Table) -> Findings:
        return Findings(files=self.class_counts(scored, rows).files())

    def resampled_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        metrics = super().resampled_metrics(scored, rows)
        if "auc" in metrics and metrics["auc"].arrays[0].size > _MOST_CELLS_KEPT:
            del metrics["auc"]
        return metrics

    @property
    def thresholded(self) -> list[str]:
        """The last of the labels, which are predicted where their probability is above a threshold."""
        return list(self.target.labels)

    def thresholds(self) -> np.ndarray:
        fitted = self.calibration.get("thresholds") or {}
        return np.array([fitted.get(label, PLAIN_THRESHOLD) for label in self.thresholded])

    def check_data(self, corpus: Corpus) -> None:
        super().check_data(corpus)
        require(
            self.thresholded or not self.settings.calibrate.thresholds,
            "calibrate.thresholds cannot apply: a multiclass model answers with its likeliest class. Remove it.",
        )
        if precision := self.settings.calibrate.precision:
            require(
                len(corpus.val) >= (needed := rows_to_show(precision)),
                f"calibrate.precision={precision:g} takes {needed:,} validation rows to show, even if all are right, "
                f"and there are {len(corpus.val):,}. Lower it, or raise data.val_size.",
            )

    @property
    def calibrates(self) -> bool:
        return bool(self.settings.calibrate.turned_on)

    @torch.no_grad()
    def calibrate(self, outputs: Iterable[tuple[Any, Batch]], rows: pa.Table) -> dict[str, Any]:
        """Fit the temperature, the thresholds and the least confidence, each on what the ones before it give."""
        settings, shaped = self.settings.calibrate, list(outputs)

        def loss_at(temperature: float) -> float:
            return sum(float(self.losses(logits / temperature, batch)[0].double().sum()) for logits, batch in shaped)

        self.calibration = fitted = dict[str, Any](temperature=None, thresholds=None)
        if settings.temperature:
            fitted["temperature"] = fit_temperature(loss_at, len(rows))
        scored = self.join([self.score(logits, batch) for logits, batch in shaped])
        if settings.thresholds:
            labels, truth = self.thresholded, self.target.truth(rows).reshape(len(rows), -1)
            fitted["thresholds"] = fit_thresholds(labels, scored.predictions[:, -len(labels) :], truth)
        if settings.precision:
            confidence = self.decisions().confidence(scored.predictions)
            fitted["confidence"] = fit_least_confidence(confidence, self.are_right(scored, rows), settings.precision)
        return fitted

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits / temperature if (temperature := self.calibration.get("temperature")) else logits

    def calibration_results(self) -> dict[str, Any]:
        fitted, thresholds = self.calibration, self.calibration.get("thresholds") or {}
        found = {f"calibration/{key}": fitted[key] for key in ("temperature", "confidence") if fitted.get(key)}
        return found | {f"calibration/threshold/{label}": cut for label, cut in thresholds.items()}

    @torch.no_grad()
    def export_calibration(self, model: Any) -> list[str]:
        for weight in model.output_layer.parameters():
            weight.copy_(self.calibrated(weight))
        lost = []
        if thresholds := self.calibration.get("thresholds"):
            model.network.config.thresholds = thresholds
            lost.append("calibrate.thresholds, and decides at 0.5 (an export has them in config.json)")
        if confidence := self.calibration.get("confidence"):
            model.network.config.least_confidence = confidence
            lost.append("calibrate.precision, and answers every row (an export has the threshold in config.json)")
        return lost

    def _rates(self) -> np.ndarray:
        return np.clip(self.target.rates, _LEAST_RATE, 1 - _LEAST_RATE)


class Multiclass(Classification):
    kind = "multiclass"
    directions = {"accuracy": "max", "auc": "max", "f1": "max"}
    monitor = "accuracy"
    takes_class_loss = True

    def configure(self, settings: TaskSettings) -> None:
        super().configure(settings)
        if type(self) is Multiclass and settings.loss.label_smoothing == "auto":  # a user's task keeps its plain loss
            self.class_loss = replace(settings.loss, label_smoothing=_AUTO_SMOOTHING)

    @property
    def thresholded(self) -> list[str]:
        return []

    def losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        losses = functional.cross_entropy(logits, torch.as_tensor(batch.target), reduction="none")
        return losses, torch.ones_like(losses)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        losses, counts = self.losses(logits, batch)
        truth = torch.as_tensor(batch.target)
        soft = truth.is_floating_point()  # then it is [rows, classes], with a probability for each
        if not self.class_loss.is_plain:
            losses = self.class_loss.of_classes(logits, truth)
        if self.target.class_weights:
            weights = tensor_like(logits, self.target.class_weights)
            losses = losses * (truth @ weights if soft else weights[truth])
        return losses, counts

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return logits.cpu().double().softmax(-1).numpy()  # float32 would round confident rows into ties

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the number of each row's predicted class."""
        return probabilities.argmax(axis=1)

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        labels, truth, predicted = self.target.labels, self.target.truth(rows), self.decide(scored.predictions)
        return {
            "accuracy": RowMetric.mean(truth == predicted),
            "auc": _auc(scored.predictions, truth[:, None] == np.arange(len(labels))).with_columns(labels),
            "f1": RowMetric.of("macro_f1", truth, predicted),
        } | self.answered_metrics(scored, rows)

    def are_right(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        return self.target.truth(rows) == self.decide(scored.predictions)

    def label_choices(self, rows: pa.Table) -> Choices:
        labels, truth = np.array(self.target.labels, dtype=object), self.target.truth(rows)[:, None]
        return Choices(
            self._features(rows), np.arange(len(rows)), truth, len(labels), lambda own: labels[own[:, 0]].tolist()
        )

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        labels = np.array(self.target.labels, dtype=object)
        return labels[self.target.truth(rows)].tolist(), labels[self.decide(scored.predictions)].tolist()

    def class_counts(self, scored: Scored, rows: pa.Table) -> ClassCounts:
        return ClassCounts.of(*self.row_answers(scored, rows))

    def constant_logits(self) -> np.ndarray:
        return np.log(self._rates())

    def linear_targets(self, rows: pa.Table) -> np.ndarray:
        """Tell each class from all the others."""
        return (self.target.truth(rows)[:, None] == np.arange(len(self.target.labels))).astype(float)

    def linear_logits(self, outputs: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, -outputs)  # a softmax of these divides each class's probability by their sum

    def regression_logits(self, seen: np.ndarray, unseen: np.ndarray, train: pa.Table) -> np.ndarray:
        """Fit all classes at once, which on dense vectors is both better and quicker than one at a time."""
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore"):  # they advise on settings that a user cannot reach
            fitted = LogisticRegression(C=10, max_iter=300).fit(seen, self.target.truth(train))
        probabilities = np.zeros((len(unseen), len(self.target.labels)))
        probabilities[:, fitted.classes_] = fitted.predict_proba(unseen)
        return np.log(probabilities.clip(_LEAST_RATE))

    def start_head(self, model: Any, items: Callable[[], pa.Table], padding: Padding) -> None:
        if not getattr(model, "has_mean_layer", False):
            return
        train = items()
        means = frozen_vectors(model, self, HeldOut.of(train, self.encoding, padding))
        members = functional.one_hot(torch.tensor(self.target.truth(train)), len(self.target.labels)).float()
        if WEIGHT in train.column_names:
            members *= torch.tensor(train[WEIGHT].to_numpy())[:, None]
        start_from_class_means(model.output_layer, torch.tensor(means), members)
        self.class_loss = self.settings.loss  # `auto` then smooths nothing, since these logits are small already


class Binary(Multiclass):
    """The second label is the positive one. A model gives its logit, or a logit for each label."""

    kind = "binary"
    directions = {**Multiclass.directions, "f1_macro": "max"}
    monitor = "auc"

    @property
    def num_outputs(self) -> int:
        return 1

    def shaped(self, logits: Any, batch: Batch) -> Tensor:
        if isinstance(logits, Tensor) and logits.shape == (len(batch.rows), 2):
            return logits.float()
        return functional.pad(super().shaped(logits, batch), (1, 0))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities[:, 1] > self.thresholds()[0]).astype(np.int64)

    @property
    def thresholded(self) -> list[str]:
        return list(self.target.labels[1:])

    def linear_targets(self, rows: pa.Table) -> np.ndarray:
        return super().linear_targets(rows)[:, 1:]

    def linear_logits(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        truth, predicted = self.target.truth(rows), self.decide(scored.predictions)
        return {
            "auc": _auc(scored.predictions[:, 1:], truth[:, None]),
            "accuracy": RowMetric.mean(truth == predicted),
            "f1": _f1(predicted == 1, truth == 1),
            "f1_macro": RowMetric.of("macro_f1", truth, predicted),
        } | self.answered_metrics(scored, rows)


class Multilabel(Classification):
    kind = "multilabel"
    directions = Multiclass.directions
    monitor = "auc"
    takes_class_loss = True

    def losses(self, logits: Tensor, batch: Batch, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        flags = torch.as_tensor(batch.target)
        losses = functional.binary_cross_entropy_with_logits(logits, flags, pos_weight=weights, reduction="none")
        return mean_over_cells(losses, batch)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        weights = tensor_like(logits, self.target.class_weights) if self.target.class_weights else None
        if not self.class_loss.is_plain:
            return mean_over_cells(self.class_loss.of_flags(logits, torch.as_tensor(batch.target), weights), batch)
        # A subclass's `losses` may take no weights. data.class_weights is then refused before training.
        if weights is None or len(inspect.signature(self.losses).parameters) < 3:
            return self.losses(logits, batch)
        return self.losses(logits, batch, weights)

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return logits.cpu().double().sigmoid().numpy()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return whether each row is predicted to have each label."""
        return probabilities > self.thresholds()

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        positive, predicted, known = self._flags(scored, rows)
        return {
            "auc": _auc(scored.predictions, np.where(known, positive, -1)).with_columns(self.target.labels),
            "f1": _f1(predicted, positive),
            "accuracy": RowMetric.mean(self.are_right(scored, rows)),
        } | self.answered_metrics(scored, rows)

    def are_right(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        positive, predicted, _ = self._flags(scored, rows)
        return (predicted == positive).all(axis=1)

    def label_choices(self, rows: pa.Table) -> Choices:
        labels, truth = np.array(self.target.labels, dtype=object), self.target.truth(rows)
        flags = np.where(np.isnan(truth), -1, truth >= 0.5)
        return Choices(
            self._features(rows),
            np.arange(len(rows)),
            flags,
            2,
            lambda own: ["|".join(labels[row == 1]) for row in own],
        )

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        labels = np.array(self.target.labels, dtype=object)
        positive, predicted = self._flags(scored, rows)[0], self.decide(scored.predictions)
        return ["|".join(labels[flags]) for flags in positive], ["|".join(labels[flags]) for flags in predicted]

    def class_counts(self, scored: Scored, rows: pa.Table) -> ClassCounts:
        positive, predicted, _ = self._flags(scored, rows)

        def count(flags: np.ndarray) -> Counter[str]:
            return Counter(dict(zip(self.target.labels, flags.sum(axis=0).tolist(), strict=True)))

        return ClassCounts(count(positive), count(predicted), count(positive & predicted))

    def constant_logits(self) -> np.ndarray:
        return np.log(self._rates() / (1 - self._rates()))

    def _flags(self, scored: Scored, rows: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return which cells are positive, predicted and known. An empty cell is neither positive nor predicted."""
        truth = self.target.truth(rows)
        known = ~np.isnan(truth)
        return truth >= 0.5, self.decide(scored.predictions) & known, known
