"""Makes the head of a BERT-like classifier read the mean of a text, with no layer that `transformers` lacks.

That head reads the first position, and a sentence encoder was trained to put a text's meaning into the mean. So the
network gets one more layer of its own kind, whose attention starts out even. It stays an ordinary checkpoint.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# For each family, the layer of its head that comes before a tanh.
_BEFORE_TANH = {"bert": "bert.pooler.dense"} | dict.fromkeys(("roberta", "xlm-roberta", "mpnet"), "classifier.dense")
_GAIN = 6.0  # of the attention's values and of its output, so that the mean drowns what the first position held
_NEARLY_LINEAR = 0.2  # a tanh hardly bends a normalised vector that is shrunk by this
# The logits start as this many cosines. A few rows cannot bring such a loss near 0, so they go on shaping the encoder.
_COSINE_SCALE = 10.0
_TOP_LAYER_SCALES = (8.0, 4.0, 2.0)  # times optim.lr; a head that is right from the start lets them move fast


def can_add_mean_layer(config: Any) -> bool:
    return config.model_type in _BEFORE_TANH and not getattr(config, "is_decoder", False)


@torch.no_grad()
def set_up_mean_layer(network: Any) -> None:
    """Start the network's last layer, and the head's hidden layer, so that they pass on the normalised mean."""
    last, dense = network.base_model.encoder.layer[-1], network.get_submodule(_BEFORE_TANH[network.config.model_type])
    for weight in (*last.parameters(), dense.bias):
        weight.zero_()
    for norm in (layer for layer in last.modules() if isinstance(layer, nn.LayerNorm)):
        norm.weight.fill_(1)
    _, _, values, output, *_ = (layer for layer in last.modules() if isinstance(layer, nn.Linear))
    for layer, gain in ((values, _GAIN), (output, _GAIN), (dense, _NEARLY_LINEAR)):
        nn.init.eye_(layer.weight).mul_(gain)


def top_layer_scales(network: Any) -> dict[str, float]:
    """Return the `lr_scales` of the layers just under the added one."""
    from_top = reversed(range(network.config.num_hidden_layers - 1))
    return {f"layer.{number}": scale for number, scale in zip(from_top, _TOP_LAYER_SCALES, strict=False)}


@torch.no_grad()
def start_from_class_means(layer: nn.Linear, means: Tensor, members: Tensor) -> None:
    """Point each output at its class. `means` is [rows, width], and `members` is [rows, classes]."""
    inputs = (_NEARLY_LINEAR * functional.layer_norm(means, means.shape[1:])).tanh()
    counts = members.sum(0)[:, None]
    centres = members.T @ inputs / counts.clamp(min=1e-9)
    middle = centres.sum(0) / (counts > 0).sum()
    spread = (inputs - middle).norm(dim=1).mean().clamp(min=1e-3)
    weight = _COSINE_SCALE / spread * functional.normalize(centres - middle) * (counts > 0)
    layer.weight.copy_(weight)
    layer.bias.sub_((weight @ middle).to(layer.bias))
