"""Hugging Face models: an encoder as a backbone, and a causal language model whole."""

import inspect
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded
from runner.data.pretrained import load_pretrained, transformers
from runner.errors import require
from runner.models.base import Model, as_told, positions_of, roll
from runner.models.sizes import Sizes

CONFIG_FOLDER = "pretrained"
_KERNEL_SETTING = re.compile(r'(attn|experts)_implementation(_internal)?": (?!null)')  # we never save one
_DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop")


def load_config(sizes: Sizes, name: str, revision: str | None, dropout: float | None) -> Any:
    if sizes.saved is not None:
        file = sizes.saved / CONFIG_FOLDER / "config.json"
        config = load_pretrained("AutoConfig", str(file.parent))
        require(
            not _KERNEL_SETTING.search(json.dumps(json.loads(file.read_bytes()))),
            f"{file} picks an attention or experts implementation, which can be code from the hub. Remove that key.",
        )
        return config
    config = load_pretrained("AutoConfig", name, revision=revision)
    for setting, value in config.to_dict().items():
        if dropout is not None and _DROPOUT_SETTING.search(setting) and type(value) in (int, float):
            setattr(config, setting, float(dropout))
    return config


def _load(auto_class: str, sizes: Sizes, name: str, revision: str | None, dropout: float | None) -> Any:
    config = load_config(sizes, name, revision, dropout)
    require(
        not config.is_encoder_decoder, f"model.name: {name} is an encoder-decoder. Name an encoder or a causal model."
    )
    require(hasattr(config, "vocab_size"), f"model.name: {name} is not a text model.")
    if sizes.saved is not None:
        network = getattr(transformers(), auto_class).from_config(config, dtype=torch.float32, trust_remote_code=False)
    else:
        network = load_pretrained(auto_class, name, config=config, revision=revision, dtype=torch.float32)
    if longest := getattr(config, "max_position_embeddings", None):
        # RoBERTa and its kin count positions from after the pad id.
        table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
        longest -= 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        require(
            sizes.max_length is not None and sizes.max_length <= longest,
            f"{name} takes at most {longest} tokens. Set padding.max_length to that or less.",
        )
    require(
        sizes.encoding.tokenizer.size <= config.vocab_size,
        f"The tokenizer has more tokens than {name}'s {config.vocab_size}. Leave tokenizer.name as it is.",
    )
    return network.train()  # it is loaded in evaluation mode, and Lightning keeps the mode that it finds


class Encoder(nn.Module):
    def __init__(self, sizes: Sizes, name: str, revision: str | None, dropout: float | None) -> None:
        super().__init__()
        self.network = _load("AutoModel", sizes, name, revision, dropout)
        if getattr(self.network, "pooler", None) is not None:  # unused, and ranks would wait for its gradient
            self.network.pooler.requires_grad_(False)
        self.width = self.network.config.hidden_size

    def forward(self, sequence: Padded) -> Padded:
        ids, mask = sequence.values, sequence.mask
        if sequence.side == "left":  # moved to the front, since each family numbers its positions in its own way
            ids, mask = roll(ids, -mask.sum(1, keepdim=True)), mask.flip(1)
        hidden = self.network(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return replace(sequence, values=hidden, mask=mask, side="right")

    def save_extras(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder / CONFIG_FOLDER)


class CausalModel(Model):
    def __init__(self, sizes: Sizes, name: str, revision: str | None, dropout: float | None) -> None:
        super().__init__()
        self.network = _load("AutoModelForCausalLM", sizes, name, revision, dropout)
        self.takes_positions = "position_ids" in inspect.signature(self.network.forward).parameters

    def forward(self, batch: Batch) -> Tensor:
        (field,) = batch.fields.values()
        field = as_told(field, batch.masked)
        # Restarting positions keep packed pieces apart only with no cache and no attention mask.
        inputs = {"attention_mask": field.mask.long()} if field.segments is None else {}
        if self.takes_positions:
            inputs["position_ids"] = positions_of(field)
        return self.network(input_ids=field.values, use_cache=False, **inputs).logits

    def next_logits(self, field: str, tokens: Tensor, memory: Any) -> tuple[Tensor, Any]:
        output = self.network(
            input_ids=tokens if memory is None else tokens[:, -1:], past_key_values=memory, use_cache=True
        )
        return output.logits[:, -1], getattr(output, "past_key_values", None)

    def save_extras(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder / CONFIG_FOLDER)
