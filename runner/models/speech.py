"""Models that transcribe. Each gives logits [B, T', tokens] and the number of real steps in each row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded
from runner.models.base import Model, as_told, roll
from runner.models.embedding import Subsampling, normalize_frames
from runner.models.host import on_host, send
from runner.models.sizes import Sizes


class SpeechModel(Model):
    """The real steps of its output are on the same side as those of its input."""

    masks_padding = True  # a row's output is the same with padding as without

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.features = sizes.features

    def logits(self, values: Tensor, mask: Tensor) -> Tensor:
        """Score each step of clips that are padded on the right."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.masked and not self.masks_padding and not self.training:
            return one_by_one(lambda alone: self._padded(alone)[0], batch)
        return self._padded(batch)

    def _padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        (field,) = batch.fields.values()
        lengths, told = field.mask.sum(1), as_told(field, batch.masked)
        outputs = send(self.features.output_lengths(on_host(field.mask).sum(1)), lengths.device)
        if told.side == "right":
            return self.logits(told.values, told.mask), outputs
        logits = self.logits(roll(told.values, -lengths[:, None]), told.mask.flip(1))
        return roll(logits.contiguous(), outputs[:, None]), outputs


def each_alone(field: Padded) -> list[Padded]:
    """Return each clip as a batch of its own, with no padding that could change its answer."""
    clips = zip(field.values, field.mask, strict=True)
    return [Padded(values[real][None], real[real][None], bins=field.bins) for values, real in clips]


def one_by_one(forward: Callable[[Batch], Any], batch: Batch) -> Any:
    """Run each clip alone, and pad the logits of their steps together again."""
    ((name, field),) = batch.fields.items()
    rows = []
    for alone in each_alone(field):
        output = forward(replace(batch, fields={name: alone}))
        logits = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(logits, Tensor) or logits.dim() != 3 or len(logits) != 1:
            return forward(batch)  # for the task to say what is wrong with it
        rows.append(logits[0])
    lengths = torch.tensor([len(row) for row in rows], device=field.mask.device)
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=field.side), lengths


class Transcriber(SpeechModel):
    """A strided convolution over log-mel frames, any backbone, and a linear head."""

    def __init__(self, sizes: Sizes, width: int, backbone: Any, dropout: float) -> None:
        super().__init__(sizes)
        self.subsample, self.front = Subsampling(sizes, width), normalize_frames(width, dropout)
        self.backbone = backbone
        self.head = nn.Sequential(nn.Dropout(dropout / 2), nn.Linear(backbone.width, sizes.num_outputs))

    def logits(self, values: Tensor, mask: Tensor) -> Tensor:
        steps = self.subsample(Padded(values, mask))
        return self.head(self.backbone(Padded(self.front(steps.values).contiguous(), steps.mask)).values)
