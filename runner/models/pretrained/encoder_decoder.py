"""Pretrained encoder-decoders: T5 and BART for text, and Whisper for speech."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.models.base import as_told, on_the_right
from runner.models.encoder_decoder import decoder_inputs
from runner.models.pretrained.base import PretrainedModel, generate, text_inputs
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.search import Search
from runner.models.sizes import Sizes

_T5_LR = 5e-4


class TextToText(PretrainedModel):
    auto_class = "AutoModelForSeq2SeqLM"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.load(sizes, checkpoint)
        self.start_ids = sizes.of_fields["decoder"].start_ids
        if "t5" in self.network.config.model_type:  # its weights are ten times the usual size, and so are its steps
            self.default_lr = _T5_LR

    def forward(self, batch: Batch) -> Tensor:
        # The answer's padding is on the right, where a causal decoder's real steps never see it.
        ids = decoder_inputs(self.start_ids, batch.target)
        logits = self.network(**self._inputs(batch), decoder_input_ids=ids, use_cache=False).logits
        return logits[:, len(self.start_ids) - 1 :]

    def generate(self, batch: Batch, settings: Search) -> list[list[int]]:
        start = batch.rows.new_tensor([self.start_ids] * len(batch.rows))
        return generate(self.unwrapped, settings, start.shape[1], **self._inputs(batch), decoder_input_ids=start)

    def prepare_export(self, sizes: Sizes) -> None:
        """Say so if the output layer is untied, since Flan-T5's config loses that as it is loaded."""
        if self.network.get_output_embeddings().weight is not self.network.get_decoder().embed_tokens.weight:
            self.network.config.tie_word_embeddings = False

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        (field,) = batch.fields.values()
        return text_inputs(as_told(field, batch.masked))


class Whisper(TextToText):
    auto_class = "AutoModelForSpeechSeq2Seq"
    reads_text = False
    default_lr = 1e-5

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__(sizes, checkpoint)
        self.frames, field = sizes.features.frames, sizes.of_fields["decoder"]
        if field.language is not None:  # so that an export transcribes as it was trained to
            published = self.network.generation_config
            published.language, published.task, published.forced_decoder_ids = field.language, field.task, None

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        (field,) = batch.fields.values()
        features, real = whisper_inputs(field, self.frames)
        return {"input_features": features.to(self.network.dtype), "attention_mask": real.long()}


def whisper_inputs(field: Padded, frames: int) -> tuple[Tensor, Tensor]:
    """Fill each clip up to 30 seconds with silence, the lowest value of its features, and mark its own frames."""
    field = on_the_right(field)
    missing = frames - field.mask.shape[1]
    values, real = functional.pad(field.values, (0, 0, 0, missing)), functional.pad(field.mask, (0, missing))
    silence = values.masked_fill(~real[..., None], torch.inf).amin((1, 2), keepdim=True)
    return torch.where(real[..., None], values, silence).mT, real
