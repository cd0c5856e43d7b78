"""Regression. The loss is on standardised targets; predictions and metrics are in the file's units."""

from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch
from runner.data.encoding import Encoding
from runner.errors import Between
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import Scored, mean_over_cells
from runner.tasks.baselines import RowTask


class Regression(RowTask):
    kind = "regression"
    directions = {"rmse": "min", "mae": "min", "rmsle": "min", "pearson": "max", "spearman": "max"}
    linear_is_logistic = False

    def __init__(self, encoding: Encoding, huber: Annotated[float, Between(0.001)] | None = None) -> None:
        """In training, errors beyond `huber` standard deviations count linearly. For targets with wild values."""
        super().__init__(encoding)
        self.huber = huber
        self.monitor = "rmsle" if self.target.log else "rmse"

    def losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return mean_over_cells((logits - torch.as_tensor(batch.target)).square(), batch)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.huber is None:
            return self.losses(logits, batch)
        losses = functional.huber_loss(logits, torch.as_tensor(batch.target), "none", self.huber)
        halves, counts = mean_over_cells(losses, batch)
        return 2 * halves, counts

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return self.target.in_original_units(logits.cpu().double().numpy())

    def traced_predict(self, logits: Tensor, batch: Batch) -> Tensor:
        scale, mean = torch.tensor([self.target.scale, self.target.mean], dtype=torch.float64)
        values = logits.double() * scale + mean
        return values.clamp(min=0).exp() - 1 if self.target.log else values

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Errors are pooled over the known cells. A correlation is the mean over the target columns."""
        truth, predicted = self.target.truth(rows), scored.predictions
        known = ~np.isnan(truth)

        def over_cells(formula: str, errors: np.ndarray) -> RowMetric:
            return RowMetric.of(formula, np.where(known, errors, 0).sum(axis=1), known.sum(axis=1))

        metrics = {
            "rmse": over_cells("root_of_ratio", (predicted - truth) ** 2),
            "mae": over_cells("ratio", np.abs(predicted - truth)),
        }
        if (truth[known] >= 0).all():
            metrics["rmsle"] = over_cells("root_of_ratio", (np.log1p(np.maximum(predicted, 0)) - np.log1p(truth)) ** 2)
        return metrics | {name: RowMetric.of(name, predicted, truth) for name in ("pearson", "spearman")}

    def constant_logits(self) -> np.ndarray:
        return np.zeros(self.num_outputs)  # targets are standardised, so this is the training mean

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        return ["prediction"] if self.num_outputs == 1 else self.target.labels, scored.predictions.tolist()
