"""A pretrained causal language model, used whole."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.errors import require
from runner.models.base import StepLosses, as_told, positions_of
from runner.models.pretrained.base import PretrainedModel, generate
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.step_losses import ends_in_its_output_layer, step_losses
from runner.models.search import Search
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
        self.scores_target = "answers" in sizes.of_fields  # `speed_up` sets it for plain text too
        self.in_chunks = ends_in_its_output_layer(self.network)

    def forward(self, batch: Batch) -> Tensor | StepLosses:
        (field,) = batch.fields.values()
        field = as_told(field, batch.masked)
        # Restarting positions keep packed pieces apart only with no cache and no attention mask.
        inputs: dict[str, Any] = {"attention_mask": field.mask.long()} if field.segments is None else {}
        if self.takes_positions:
            inputs["position_ids"] = positions_of(field)
        inputs |= {"input_ids": field.values, "use_cache": False}
        if self.scores_target and isinstance(batch.target, Padded):
            return StepLosses(step_losses(self.network, inputs, batch.target, self.in_chunks))
        logits = self.network(**inputs).logits
        if (lacking := self.num_outputs - logits.shape[-1]) > 0:  # special tokens with no embedding are never written
            return functional.pad(logits, (0, lacking), value=_NEVER)
        return logits

    def continue_prompts(self, prompts: list[list[int]], settings: Search) -> list[list[int]]:
        """Continue prompts, which are padded on the left so that each one's next token comes at the same step."""
        width, device = max(map(len, prompts)), self.network.device
        ids = torch.tensor([settings.stop_ids[:1] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return generate(self.unwrapped, settings, width, input_ids=ids.to(device), attention_mask=mask.to(device))

    def next_logits(self, field: str, tokens: Tensor, memory: Any) -> tuple[Tensor, Any]:
        output = self.network(
            input_ids=tokens if memory is None else tokens[:, -1:], past_key_values=memory, use_cache=True
        )
        return output.logits[:, -1], getattr(output, "past_key_values", None)
