"""A task from outside the package that has no target column, and gives a vector for each text."""

import numpy as np
import torch

import runner


class Sketch(runner.Task):
    """Learns the share of a text's tokens whose ids fall into each of some bins."""

    kind = "sketch"
    target_field = runner.NoTarget
    directions = {"distance": "min"}
    monitor = "distance"

    def __init__(self, encoding, shape: list[int] | None = None):
        super().__init__(encoding)
        self.output_shape = tuple(shape or [6])

    def losses(self, logits, batch):
        (text,) = batch.fields.values()
        bins = torch.nn.functional.one_hot(text.values % self.num_outputs, self.num_outputs) * text.mask[..., None]
        shares = (bins.sum(1) / text.mask.sum(1, keepdim=True)).view_as(logits)
        return (logits - shares).square().flatten(1).sum(1), torch.ones(len(logits), device=logits.device)

    def predict(self, logits, batch):
        return logits.cpu().numpy()

    def row_metrics(self, scored, rows):
        return {"distance": runner.RowMetric.mean(np.sqrt(scored.losses))}
