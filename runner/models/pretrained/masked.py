"""A pretrained encoder with its architecture's own head for hidden tokens."""

from typing import Any

import torch
from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.data.pretrained import transformers
from runner.errors import require
from runner.models.base import StepLosses, as_told, positions_of
from runner.models.pretrained.base import PretrainedModel, text_inputs
from runner.models.pretrained.checkpoint import Checkpoint, position_limit
from runner.models.pretrained.step_losses import ends_in_its_output_layer, step_losses
from runner.models.sizes import Sizes

# These take positions that restart and a mask for each pair of steps. Any other gets a packed piece as a row.
_PACKING = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert", "modernbert")


class MaskedModel(PretrainedModel):
    auto_class = "AutoModelForMaskedLM"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.config(sizes)
        require(
            type(config) in transformers().MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder,
            f"model.name: {checkpoint.name} is no masked language model. Name an encoder, such as BERT.",
        )
        self.load(sizes, checkpoint, config)
        self.in_chunks = ends_in_its_output_layer(self.network)

    def forward(self, batch: Batch) -> Tensor | StepLosses:
        (field,) = batch.fields.values()
        field, target = as_told(field, batch.masked), batch.target
        if field.segments is not None and self.network.config.model_type in _PACKING:
            output = self._run(self._packed_inputs(field, field.segments), target)
        elif field.segments is None and field.side == "right":
            output = self._run(text_inputs(field), target)
        else:
            output = self._run_apart(field, target)
        return output if target is None else StepLosses(output)

    def _run(self, inputs: dict[str, Any], target: Padded | None) -> Tensor:
        """Return each step's logits, or its loss if there is a target."""
        if target is None:
            return self.network(**inputs).logits
        return step_losses(self.network, inputs, target, self.in_chunks)

    def _packed_inputs(self, field: Padded, segments: Tensor) -> dict[str, Any]:
        config, positions, dtype = self.network.config, positions_of(field), self.network.dtype

        def additive(visible: Tensor) -> Tensor:
            return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)

        same_piece = segments[:, None, :, None] == segments[:, None, None, :]
        mask: Any = additive(same_piece)
        if config.model_type == "modernbert":
            is_near = (positions[:, None, :, None] - positions[:, None, None, :]).abs() <= config.sliding_window
            mask = {"full_attention": mask, "sliding_attention": additive(same_piece & is_near)}
        first_position = config.max_position_embeddings - position_limit(self.network)
        return {"input_ids": field.values, "position_ids": positions + first_position, "attention_mask": mask}

    def _run_apart(self, field: Padded, target: Padded | None) -> Tensor:
        """Run each item as a row that is padded on the right, and put the outputs back at the batch's own steps."""
        real, places = field.mask, positions_of(field)
        rows = torch.arange(len(real), device=real.device)[:, None].expand_as(real)
        items = rows if field.segments is None else field.segments.clamp(min=0)
        shape = int(items.max()) + 1, int(places.max()) + 1

        def apart(values: Tensor) -> Tensor:
            return values.new_zeros(shape).index_put_((items[real], places[real]), values[real])

        inputs = {"input_ids": apart(field.values), "attention_mask": apart(real).long()}
        output = self._run(inputs, target and Padded(apart(target.values), apart(target.mask)))[items, places]
        return output if target is None else output * target.mask
