"""Wav2Vec2 and Wav2Vec2-BERT from Hugging Face, with their CTC head or a new one."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.console import notice
from runner.data.audio.alphabet import Alphabet
from runner.data.audio.features import Extracted
from runner.data.pretrained import load_pretrained, transformers
from runner.errors import require
from runner.models.pretrained import CONFIG_FOLDER, load_config
from runner.models.sizes import Sizes
from runner.models.speech import SpeechModel


class Wav2Vec(SpeechModel):
    def __init__(
        self,
        sizes: Sizes,
        name: str,
        revision: str | None,
        dropout: float | None,
        freeze_front: bool,
        mask_time_prob: float | None,
    ) -> None:
        super().__init__(sizes)
        features = self.features
        assert isinstance(features, Extracted)
        config = load_config(sizes, name, revision, dropout)
        config.add_adapter, config.vocab_size = features.adapter, sizes.num_outputs
        config.pad_token_id = sizes.encoding.tokenizer.pad_id
        if mask_time_prob is not None:
            config.mask_time_prob = mask_time_prob
            config.apply_spec_augment = config.apply_spec_augment or mask_time_prob > 0
        if sizes.saved is None:
            network = _load(sizes, name, revision, config)
        else:
            network = transformers().AutoModelForCTC.from_config(config, dtype=torch.float32, trust_remote_code=False)
        self.network, body = network.train(), network.base_model
        self._masks_time = config.apply_spec_augment
        if features.adapter:  # a dropped adapter layer would leave twice the steps that the loss is told of
            body.adapter.layerdrop = 0.0
        if freeze_front and features.bins:
            body.feature_projection.requires_grad_(False)
        elif freeze_front:
            network.freeze_feature_encoder()
        # Models with group norm were trained without a mask, and take their statistics over the padding too.
        # The adapter's convolution reads one step past a clip's end, mask or not.
        self._takes_mask = bool(features.bins or features.extractor.return_attention_mask)
        group_norm = getattr(config, "feat_extract_norm", None) == "group"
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

    def save_extras(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder / CONFIG_FOLDER)


def _load(sizes: Sizes, name: str, revision: str | None, config: Any) -> Any:
    network, report = load_pretrained(
        "AutoModelForCTC", name, config=config, revision=revision, dtype=torch.float32,
        ignore_mismatched_sizes=True, output_loading_info=True,
    )  # fmt: skip
    new = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    lost = sorted(key for key in new if not any(part in key for part in ("lm_head.", ".adapter.", "masked_spec_embed")))
    require(not lost, f"model.name: {name} lacks weights that its config asks for, such as {lost[:3]}. Save it again.")
    if any("masked_spec_embed" in key for key in new):  # it is left as whatever the memory held
        nn.init.uniform_(network.base_model.masked_spec_embed)
    tokenizer = sizes.encoding.tokenizer
    own_vocabulary = isinstance(tokenizer, Alphabet) and tokenizer.is_own and tokenizer.name == name
    parts = ["an adapter"] * any(".adapter." in key for key in new)
    if not own_vocabulary or "lm_head.weight" in new:  # also where the old head happens to be of the same size
        nn.init.normal_(network.lm_head.weight, std=config.initializer_range)
        nn.init.zeros_(network.lm_head.bias)
        parts.append(f"a head for {sizes.num_outputs} tokens")
    if parts:
        notice(f"New, and so untrained, on top of {name}: {' and '.join(parts)}.")
    return network
