"""A made-up input for any network. A run stores its own outputs for it, so that an export can be checked on them."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.models.sizes import Sizes

TEXTS = ["A short text.", "Zoë paid 3 euros for a good, if rather small, cup of tea!"]
_OUTPUTS_KEPT = 128


def example_inputs(network: Any, sizes: Sizes) -> dict[str, Tensor]:
    ids = [0, 1, 2]
    if features := sizes.features:
        noise = np.random.default_rng(0).normal(0, 0.1, features.sample_rate).astype(np.float32)
        inputs = dict(features.extractor(noise, sampling_rate=features.sample_rate, return_tensors="pt"))
    else:
        tokenizer = sizes.encoding.tokenizer
        (before, after), (words, _) = tokenizer.frame(), tokenizer.encode_chunk(pa.array(TEXTS, pa.large_string()))
        room = sizes.max_length and sizes.max_length - len(before + after)
        ids = [*before, *words[:room].tolist(), *after]
        inputs = {"input_ids": torch.tensor([ids])}
    if network.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([ids])
    return {name: values.to(network.device) for name, values in inputs.items()}


@torch.no_grad()
def example_outputs(network: Any, sizes: Sizes) -> list[float]:
    """Return an even selection of the outputs of a network, which has to be in evaluation mode."""
    outputs = network(**example_inputs(network, sizes))[0].flatten()
    places = np.linspace(0, len(outputs) - 1, min(len(outputs), _OUTPUTS_KEPT)).round().astype(int)
    selected: list[float] = outputs[places.tolist()].float().tolist()
    return selected
