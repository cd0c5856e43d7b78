"""`init_from`: copy an earlier run's weights into a new model, as far as they fit, and say what is new."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.console import excerpt, notice
from runner.data.encoding import Encoding
from runner.errors import require
from runner.models.base import Model


@torch.no_grad()
def copy_weights(model: Model, weights: Mapping[str, Tensor], then: Encoding, now: Encoding, source: str) -> None:
    """Copy by name and shape. Output layers are copied label by label, and only within one kind of task."""
    own, label_axes = model.state_dict(), model.label_weights()
    same_categories = then.columns.categorical == now.columns.categorical
    copied, new_labels = set(), []
    for name, tensor in own.items():
        theirs = weights.get(name)
        if theirs is None or (name.startswith("categories.") and not same_categories):
            continue
        if name in label_axes and (then.target.labels or now.target.labels):
            ours, theirs = (each.movedim(label_axes[name], 0) for each in (tensor, theirs))
            if theirs.shape[1:] == ours.shape[1:] and now.target.copy_outputs(ours, theirs, then.target):
                copied.add(tensor.data_ptr())
                new_labels = [label for label in now.target.labels if label not in then.target.labels]
        elif theirs.shape == tensor.shape:
            tensor.copy_(theirs)
            copied.add(tensor.data_ptr())  # a tied weight is stored under one of its names
    require(copied, f"init_from: no weight of {source} fits this model. Leave out the model keys that differ from it.")
    new = dict.fromkeys(name.rpartition(".")[0] or name for name in own if own[name].data_ptr() not in copied)
    listed = [*new, *(f"the output for '{label}'" for label in new_labels)]
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.data_ptr() in copied)
    about_new = f"New, and so untrained: {excerpt(', '.join(listed), 400)}." if listed else "None are new."
    notice(f"Loaded {size:,} parameters from {source}. {about_new}")
