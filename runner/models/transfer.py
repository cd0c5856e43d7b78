"""`init_from`: copy an earlier run's weights into a new model, as far as they fit, and say what is new."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from runner.console import excerpt
from runner.data.encoding import Encoding
from runner.models.base import Model
from runner.models.pretrained.base import pretrained_parts


class Copied(NamedTuple):
    parameters: int
    about_new: str  # a sentence on what is left untrained


@torch.no_grad()
def copy_weights(model: Model, weights: Mapping[str, Tensor], then: Encoding, now: Encoding) -> Copied:
    """Copy each layer that fits whole. Output layers are copied label by label, and only within one kind of task.

    A pretrained network is left alone, since it has been loaded as a checkpoint.
    """
    loaded = {tensor.data_ptr() for part in pretrained_parts(model) for tensor in part.state_dict().values()}
    own = {name: tensor for name, tensor in model.state_dict().items() if tensor.data_ptr() not in loaded}
    label_axes = model.label_weights() if then.target.labels or now.target.labels else {}

    def shape(tensor: Tensor, name: str) -> list[int]:
        return [size for axis, size in enumerate(tensor.shape) if axis != label_axes.get(name)]

    misfits = {_layer(name) for name in own.keys() & weights if shape(own[name], name) != shape(weights[name], name)}
    same_categories = then.columns.categorical == now.columns.categorical
    copied, new_labels = set(), []
    for name, tensor in own.items():
        if name not in weights or _layer(name) in misfits or (name.startswith("categories.") and not same_categories):
            continue
        if (axis := label_axes.get(name)) is None:
            tensor.copy_(weights[name])
        elif now.target.copy_outputs(tensor.movedim(axis, 0), weights[name].movedim(axis, 0), then.target):
            new_labels = [label for label in now.target.labels if label not in then.target.labels]
        else:
            continue
        copied.add(tensor.data_ptr())  # a tied weight is stored under one of its names
    new = dict.fromkeys(_layer(name) for name in own if own[name].data_ptr() not in copied)
    listed = [*new, *(f"the output for '{label}'" for label in new_labels)]
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.data_ptr() in copied)
    return Copied(size, f"New, and so untrained: {excerpt(', '.join(listed), 400)}." if listed else "None are new.")


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name
