"""A pretrained causal language model, used whole."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch
from runner.errors import require
from runner.models.base import as_told, positions_of
from runner.models.pretrained.base import PretrainedModel
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.sizes import Sizes

_NEVER = -1e4  # a logit whose probability is 0 in float32


class CausalModel(PretrainedModel):
    auto_class = "AutoModelForCausalLM"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.config(sizes)
        require(
            not config.is_encoder_decoder,
            f"model.name: {checkpoint.name} is an encoder-decoder. Name a causal model, or use data=seq2seq.",
        )
        self.load(sizes, checkpoint, config)
        self.num_outputs = sizes.num_outputs
        self.takes_positions = "position_ids" in inspect.signature(self.network.forward).parameters

    def forward(self, batch: Batch) -> Tensor:
        (field,) = batch.fields.values()
        field = as_told(field, batch.masked)
        # Restarting positions keep packed pieces apart only with no cache and no attention mask.
        inputs = {"attention_mask": field.mask.long()} if field.segments is None else {}
        if self.takes_positions:
            inputs["position_ids"] = positions_of(field)
        logits = self.network(input_ids=field.values, use_cache=False, **inputs).logits
        if (lacking := self.num_outputs - logits.shape[-1]) > 0:  # special tokens with no embedding are never written
            return functional.pad(logits, (0, lacking), value=_NEVER)
        return logits

    def next_logits(self, field: str, tokens: Tensor, memory: Any) -> tuple[Tensor, Any]:
        output = self.network(
            input_ids=tokens if memory is None else tokens[:, -1:], past_key_values=memory, use_cache=True
        )
        return output.logits[:, -1], getattr(output, "past_key_values", None)
