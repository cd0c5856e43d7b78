"""Fits a trained classifier's temperature and thresholds. It is given the validation rows, and never sees others."""

import numpy as np
import pyarrow as pa
import torch

from runner.console import excerpt, notice
from runner.errors import require
from runner.inference.predictor import Predictor
from runner.tasks.base import Task
from runner.tasks.classification.calibration import (
    TEMPERATURES,
    Calibrate,
    Calibration,
    best_temperature,
    best_threshold,
)
from runner.tasks.classification.task import Binary, Multiclass, Multilabel


def check_calibrate(settings: Calibrate, task: Task, val: pa.Table) -> None:
    for key in (key for key, is_on in vars(settings).items() if is_on):
        require(
            isinstance(task, Multiclass | Multilabel),
            f"calibrate.{key} cannot apply: it is for the built-in tasks with class labels, and this is a {task.kind} "
            "task. Remove it.",
        )
        require(len(val), f"calibrate.{key} cannot apply: it is fitted on validation rows, and there are none.")
    require(
        not settings.thresholds or isinstance(task, Binary | Multilabel),
        "calibrate.thresholds cannot apply: a multiclass model answers with its likeliest class. Remove it.",
    )


@torch.no_grad()
def fit_calibration(settings: Calibrate, predictor: Predictor, val: pa.Table) -> Calibration:
    """Fit the temperature and then the thresholds, so that these apply to the probabilities that users see."""
    task = predictor.task
    outputs = [(task.shaped(logits, batch), batch) for logits, batch in predictor.outputs(val)]

    def loss_at(temperature: float) -> float:
        return sum(float(task.losses(logits / temperature, batch)[0].double().sum()) for logits, batch in outputs)

    temperature = best_temperature(loss_at) if settings.temperature else None
    if temperature:
        notice(f"Fitted on {len(val):,} validation rows: a temperature of {temperature:.3g}.")
        if loss_at(TEMPERATURES[0]) <= loss_at(temperature):
            notice("The validation rows hold too few mistakes to fit a temperature, so the model may be overconfident.")
    if not settings.thresholds:
        return Calibration(temperature)

    probabilities = task.join([task.score(logits / (temperature or 1), batch) for logits, batch in outputs]).predictions
    labels, truth = task.target.labels, task.target.truth(val)
    if isinstance(task, Binary):
        labels, truth, probabilities = labels[1:], truth[:, None], probabilities[:, 1:]
    thresholds = {}
    for label, flags, of_label in zip(labels, truth.T, probabilities.T, strict=True):
        known = ~np.isnan(flags)
        if (threshold := best_threshold(of_label[known], flags[known] >= 0.5)) is not None:
            thresholds[label] = threshold
    if thresholds:
        shown = ", ".join(f"{excerpt(label, 30)} {threshold:.3g}" for label, threshold in thresholds.items())
        notice(f"Fitted on {len(val):,} validation rows, the thresholds with the best F1: {excerpt(shown, 300)}.")
    if unfitted := [label for label in labels if label not in thresholds]:
        notice(f"These labels keep a threshold of 0.5, as all validation rows or none have them: {excerpt(unfitted)}.")
    return Calibration(temperature, thresholds)
