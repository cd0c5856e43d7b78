"""A pretrained network that gives logits for each token, with its architecture's own head or with ours."""

from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.models.assembler import Assembler
from runner.models.base import as_told, roll
from runner.models.pretrained.base import text_inputs
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.labels import LabelledModel
from runner.models.sizes import Sizes


class Tagger(LabelledModel):
    auto_class = "AutoModelForTokenClassification"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool) -> None:
        super().__init__()
        self.load_labelled(
            sizes, checkpoint, sizes.encoding.target.labels, refusal=None if keep_head else "model.head=new"
        )

    def forward(self, batch: Batch) -> Tensor:
        field = _only_field(batch)
        return _as_padded(self.network(**text_inputs(field)).logits, field)


class TaggerWithOurHead(Assembler):
    def forward(self, batch: Batch) -> Tensor:
        return _as_padded(super().forward(batch), _only_field(batch))


def _only_field(batch: Batch) -> Padded:
    (field,) = batch.fields.values()
    return as_told(field, batch.masked)


def _as_padded(logits: Tensor, field: Padded) -> Tensor:
    """Move logits back to where the batch has their tokens: the network was given its padding on the right."""
    return roll(logits, field.mask.sum(1, keepdim=True)) if field.side == "left" else logits
