"""A pretrained network as the backbone under our own pooling and head."""

from dataclasses import replace

from runner.data.batch import Padded
from runner.models.pretrained.base import PretrainedModel, text_inputs
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.sizes import Sizes


class Encoder(PretrainedModel):
    """Of an encoder-decoder, only the encoder is run and trained."""

    auto_class = "AutoModel"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.load(sizes, checkpoint)
        # Unused parts are frozen, since ranks would wait for their gradients.
        if getattr(self.network, "pooler", None) is not None:
            self.network.pooler.requires_grad_(False)
        if self.network.config.is_encoder_decoder:
            self.network.requires_grad_(False).get_encoder().requires_grad_(True)
        self.width = self.network.config.get_text_config().hidden_size

    def forward(self, sequence: Padded) -> Padded:
        inputs = text_inputs(sequence)
        encoder = self.network.get_encoder() if self.network.config.is_encoder_decoder else self.network
        hidden = encoder(**inputs).last_hidden_state.float()  # our head is in float32, whatever model.dtype is
        return replace(sequence, values=hidden, mask=inputs["attention_mask"].bool(), side="right")
