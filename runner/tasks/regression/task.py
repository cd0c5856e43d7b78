"""Regression. The loss is on standardised targets; predictions and metrics are in the file's units."""

import warnings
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
from runner.tasks.base import Metrics, Scored, mean_over_cells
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

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        columns = self.target.truth(rows)
        known = ~np.isnan(columns)
        truth, predicted = columns[known], scored.predictions[known]
        metrics: Metrics = {
            "rmse": _root_mean_square(predicted - truth),
            "mae": float(np.abs(predicted - truth).mean()),
        }
        if (truth >= 0).all():
            metrics["rmsle"] = _root_mean_square(np.log1p(np.maximum(predicted, 0)) - np.log1p(truth))
        return metrics | _correlations(scored.predictions, columns)

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        truth, predicted = self.target.truth(rows), scored.predictions
        known = (~np.isnan(truth)).sum(axis=1)
        log_errors = np.log1p(np.maximum(predicted, 0)) - np.log1p(np.maximum(truth, 0))
        metrics = {
            "rmse": RowMetric.of("root_of_ratio", np.nansum((predicted - truth) ** 2, axis=1), known),
            "mae": RowMetric.of("ratio", np.nansum(np.abs(predicted - truth), axis=1), known),
            "rmsle": RowMetric.of("root_of_ratio", np.nansum(log_errors**2, axis=1), known),
        }
        if self.num_outputs == 1:
            metrics |= {name: RowMetric.of(name, predicted[:, 0], truth[:, 0]) for name in ("pearson", "spearman")}
        return super().row_metrics(scored, rows) | metrics

    def constant_logits(self) -> np.ndarray:
        return np.zeros(self.num_outputs)  # targets are standardised, so this is the training mean

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        return ["prediction"] if self.num_outputs == 1 else self.target.labels, scored.predictions.tolist()


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def _correlations(predicted: np.ndarray, truth: np.ndarray) -> Metrics:
    """Average each correlation over the target columns. One whose values or predictions are all equal has none."""
    from scipy import stats  # takes a second, and `predict` does without

    pairs = [(ours[~np.isnan(own)], own[~np.isnan(own)]) for ours, own in zip(predicted.T, truth.T, strict=True)]
    varying = [pair for pair in pairs if all(len(side) and np.ptp(side) > 0 for side in pair)]
    with warnings.catch_warnings(action="ignore", category=stats.NearConstantInputWarning):
        return {
            name: float(np.mean([correlation(*pair).statistic for pair in varying])) if varying else None
            for name, correlation in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr))
        }
