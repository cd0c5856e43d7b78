"""What a pretrained network makes of rows before it is trained: the mean of its last layer over each input."""

import numpy as np
import torch
from torch import Tensor

from runner.data.held_out import HeldOut
from runner.models.base import Model
from runner.models.pretrained.base import pretrained_parts
from runner.tasks.base import Task
from runner.tasks.running import evaluating, run_model


def frozen_vectors(model: Model, task: Task, rows: HeldOut) -> np.ndarray:
    """Return float32 [rows, width], with the vectors of several inputs side by side."""
    places, vectors, means = [], [], list[Tensor]()

    def keep_mean(states: Tensor, mask: Tensor | None) -> None:
        steps = torch.arange(states.shape[1], device=states.device)
        if mask is None:
            mask = states.new_ones(states.shape[:2])
        elif mask.shape[1] != len(steps):  # a speech model has fewer steps than its input
            mask = steps < mask.float().mean(1, keepdim=True) * len(steps)
        means.append((states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))

    with evaluating(model), pretrained_parts(model)[0].showing_states(keep_mean):
        for batch in rows.batches():
            run_model(model, task, batch)
            # The network has run once for each input, or once for each row.
            vectors.append(torch.cat(means).unflatten(0, (-1, len(batch.rows))).transpose(0, 1).flatten(1).cpu())
            places.append(batch.rows)
            means.clear()
    return torch.cat(vectors).numpy()[np.argsort(np.concatenate(places))]
