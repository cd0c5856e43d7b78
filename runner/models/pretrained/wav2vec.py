"""Pretrained speech encoders: with a CTC head, or with their architecture's head for a clip's classes or quantities."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.data.audio.alphabet import Alphabet
from runner.data.batch import Batch, Padded
from runner.errors import require
from runner.models.base import as_told, on_the_right
from runner.models.pretrained.base import PretrainedModel
from runner.models.pretrained.checkpoint import Checkpoint
from runner.models.pretrained.classifier import RowClassifier
from runner.models.pretrained.encoder_decoder import whisper_inputs
from runner.models.sizes import Sizes
from runner.models.speech import SpeechModel, each_alone


class _Wav2VecNetwork(PretrainedModel):
    """What Wav2Vec2 and Wav2Vec2-BERT need under any head. A subclass calls `set_up` once it has loaded."""

    reads_text = False
    may_be_new = ("adapter", "masked_spec_embed")

    def set_up(self, features: Any, freeze_front: bool) -> None:
        network, body = self.network, self.backbone
        self.features, self._masks_time = features, network.config.apply_spec_augment
        if features.adapter:  # a dropped adapter layer would leave twice the steps that the loss is told of
            body.adapter.layerdrop = 0.0
        if freeze_front and features.bins:
            body.feature_projection.requires_grad_(False)
        elif freeze_front:
            network.freeze_feature_encoder()
        # Models with group norm were trained without a mask, and take their statistics over the padding too.
        # The adapter's convolution reads one step past a clip's end, mask or not.
        self._takes_mask = bool(features.bins or features.extractor.return_attention_mask)
        group_norm = getattr(network.config, "feat_extract_norm", None) == "group"
        self.masks_padding = self._takes_mask and not group_norm and not features.adapter

    def logits(self, values: Tensor, mask: Tensor) -> Tensor:
        config = self.network.config
        steps = values.shape[1]
        if not self.features.bins:
            steps = int(self.network._get_feat_extract_output_lengths(steps, add_adapter=False))
        # The model's own masking raises on a batch that is shorter than one of its masks.
        config.apply_spec_augment = self._masks_time and steps >= config.mask_time_length
        try:
            return self.network(values, attention_mask=mask.long() if self._takes_mask else None).logits
        finally:
            config.apply_spec_augment = self._masks_time

    def fit_head(self, sizes: Sizes) -> str:
        if any("masked_spec_embed" in key for key in self.new_weights):  # it is left as whatever the memory held
            nn.init.uniform_(self.backbone.masked_spec_embed)
        return super().fit_head(sizes)


def _config(sizes: Sizes, checkpoint: Checkpoint, mask_time_prob: float | None) -> Any:
    config = checkpoint.config(sizes)
    config.add_adapter = sizes.features.adapter
    if mask_time_prob is not None:
        config.mask_time_prob = mask_time_prob
        config.apply_spec_augment = config.apply_spec_augment or mask_time_prob > 0
    return config


class Wav2VecClassifier(_Wav2VecNetwork, RowClassifier):
    auto_class = "AutoModelForAudioClassification"
    own_classes = ("ForSequenceClassification",)

    def __init__(
        self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool, freeze_front: bool, mask_time_prob: float | None
    ) -> None:
        super().__init__(sizes, checkpoint, keep_head, _config(sizes, checkpoint, mask_time_prob))
        self.set_up(sizes.features, freeze_front)

    def run_network(self, field: Padded, masked: bool) -> Tensor:
        field = on_the_right(as_told(field, masked))
        if self.masks_padding or self.training or not masked:
            return self.logits(field.values, field.mask)
        return torch.cat([self.logits(clip.values, clip.mask) for clip in each_alone(field)])


class WhisperClassifier(RowClassifier):
    auto_class = "AutoModelForAudioClassification"
    own_classes = ("ForAudioClassification",)
    reads_text = False
    may_be_new = ()

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, keep_head: bool) -> None:
        super().__init__(sizes, checkpoint, keep_head, checkpoint.config(sizes))
        self.frames = sizes.features.frames

    @property
    def backbone(self) -> Any:
        return self.unwrapped.encoder

    def check_inputs(self, batch: Batch) -> None:
        require(batch.masked, "padding.mask=false cannot apply: Whisper fills every clip with silence by itself.")

    def run_network(self, field: Padded, masked: bool) -> Tensor:
        logits: Tensor = self.network(whisper_inputs(field, self.frames)[0].to(self.network.dtype)).logits
        return logits


class Wav2Vec(_Wav2VecNetwork, SpeechModel):
    auto_class = "AutoModelForCTC"

    def __init__(self, sizes: Sizes, checkpoint: Checkpoint, freeze_front: bool, mask_time_prob: float | None) -> None:
        super().__init__(sizes)
        config = _config(sizes, checkpoint, mask_time_prob)
        config.vocab_size, config.pad_token_id = sizes.num_outputs, sizes.encoding.tokenizer.pad_id
        self.load(sizes, checkpoint, config)
        self.set_up(sizes.features, freeze_front)

    def fit_head(self, sizes: Sizes) -> str:
        super().fit_head(sizes)
        tokenizer = sizes.encoding.tokenizer
        own_vocabulary = isinstance(tokenizer, Alphabet) and tokenizer.is_own and tokenizer.name == self.checkpoint.name
        own_vocabulary |= sizes.earlier_run is not None  # init_from keeps the vocabulary that the head was taught
        parts = ["an adapter"] if any(".adapter." in key for key in self.new_weights) else []
        # A head for another vocabulary is replaced also where it happens to be of the same size.
        if not own_vocabulary or "lm_head.weight" in self.new_weights:
            self.renew(self.network.lm_head)
            parts.append(f"a head for {sizes.num_outputs} tokens")
        return f"That is {' and '.join(parts)}." if parts else ""
