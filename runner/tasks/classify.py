"""Binary, multiclass and multilabel classification. Predictions are a probability for each label."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch
from runner.tasks.base import Metrics, Scored, Task, mean_over_cells


def _auc(probabilities: np.ndarray, positive: np.ndarray) -> float | None:
    """None where the rows are of one class: torchmetrics would say 0."""
    from torchmetrics.functional.classification import binary_auroc  # takes seconds, and `predict` does without

    if positive.all() or not positive.any() or np.isnan(probabilities).any():
        return None
    return float(binary_auroc(torch.tensor(probabilities), torch.tensor(positive).long()))


def _f1(predicted: np.ndarray, positive: np.ndarray) -> float | None:
    """None for a label that is neither present nor predicted."""
    either = predicted.sum() + positive.sum()
    return float(2 * (predicted & positive).sum() / either) if either else None


def _mean(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _over_labels(labels: list[str], probabilities: np.ndarray, predicted: np.ndarray, positive: np.ndarray) -> Metrics:
    aucs = list(map(_auc, probabilities.T, positive.T))
    by_label = {f"auc/{label}": auc for label, auc in zip(labels, aucs, strict=True)}
    return {"auc": _mean(aucs), "f1": _mean(list(map(_f1, predicted.T, positive.T))), **by_label}


class Multiclass(Task):
    kind = "multiclass"
    directions = {"accuracy": "max", "auc": "max", "f1": "max"}
    monitor = "accuracy"
    takes_class_loss = True

    def losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        losses = functional.cross_entropy(logits, torch.as_tensor(batch.target), reduction="none")
        return losses, torch.ones_like(losses)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        losses, counts = self.losses(logits, batch)
        if not self.class_loss.is_plain:
            losses = self.class_loss.of_classes(logits, torch.as_tensor(batch.target))
        if self.target.class_weights:
            losses = losses * logits.new_tensor(self.target.class_weights)[torch.as_tensor(batch.target)]
        return losses, counts

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return logits.cpu().double().softmax(-1).numpy()  # float32 would round confident rows into ties

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        truth, predicted = self.target.truth(rows), scored.predictions.argmax(axis=1)
        classes = np.arange(len(self.target.labels))
        averaged = _over_labels(
            self.target.labels, scored.predictions, predicted[:, None] == classes, truth[:, None] == classes
        )
        return {"accuracy": float((predicted == truth).mean()), **averaged}


class Binary(Multiclass):
    """The second label is the positive one. A model gives its logit, or a logit for each label."""

    kind = "binary"
    monitor = "auc"

    @property
    def num_outputs(self) -> int:
        return 1

    def shaped(self, logits: Any, batch: Batch) -> Tensor:
        if isinstance(logits, Tensor) and logits.shape == (len(batch.rows), 2):
            return logits.float()
        return functional.pad(super().shaped(logits, batch), (1, 0))

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        positive, probabilities = self.target.truth(rows) == 1, scored.predictions[:, 1]
        accuracy = float(((probabilities > 0.5) == positive).mean())
        return {"auc": _auc(probabilities, positive), "accuracy": accuracy, "f1": _f1(probabilities > 0.5, positive)}


class Multilabel(Task):
    kind = "multilabel"
    directions = Multiclass.directions
    monitor = "auc"
    takes_class_loss = True

    def losses(self, logits: Tensor, batch: Batch, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        flags = torch.as_tensor(batch.target)
        losses = functional.binary_cross_entropy_with_logits(logits, flags, pos_weight=weights, reduction="none")
        return mean_over_cells(losses, batch)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        weights = logits.new_tensor(self.target.class_weights) if self.target.class_weights else None
        if not self.class_loss.is_plain:
            return mean_over_cells(self.class_loss.of_flags(logits, torch.as_tensor(batch.target), weights), batch)
        return self.losses(logits, batch) if weights is None else self.losses(logits, batch, weights)

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return logits.cpu().double().sigmoid().numpy()

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        positive, predicted = self.target.truth(rows) == 1, scored.predictions > 0.5
        averaged = _over_labels(self.target.labels, scored.predictions, predicted, positive)
        return {**averaged, "accuracy": float((predicted == positive).all(axis=1).mean())}
