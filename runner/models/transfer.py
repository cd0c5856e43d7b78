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
            if theirs.shape[1:] == ours.shape[1:] and _copy_outputs(ours, theirs, then, now):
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


def _copy_outputs(ours: Tensor, theirs: Tensor, then: Encoding, now: Encoding) -> bool:
    """Copy the rows of an output layer's weight or bias for the labels that both runs have. Tell if there were any."""
    before, after = list(then.target.labels), list(now.target.labels)
    kinds = {then.task, now.task}
    if len(kinds) > 1 and kinds != {"binary", "multiclass"}:
        return False
    if len(ours) != len(after) or len(theirs) != len(before):  # one logit stands for two classes
        if set(before) != set(after) or ours.shape != theirs.shape:
            return False
        ours.copy_(theirs if before == after else -theirs)
        return True
    if now.task == "regression":
        if not set(after) <= set(before) or then.target.log != now.target.log:  # type: ignore[attr-defined]
            return False
        ours.copy_(_in_new_units(theirs[[before.index(label) for label in after]], then, now))
        return True
    shared = [label for label in after if label in before]
    ours[[after.index(label) for label in shared]] = theirs[[before.index(label) for label in shared]]
    return bool(shared)


def _in_new_units(rows: Tensor, then: Encoding, now: Encoding) -> Tensor:
    """Convert a head to this run's units, since each run standardises its targets by its own mean and scale."""
    places = [then.target.labels.index(label) for label in now.target.labels]
    old_mean, old_scale = (rows.new_tensor(getattr(then.target, name))[places] for name in ("mean", "scale"))
    new_mean, new_scale = (rows.new_tensor(getattr(now.target, name)) for name in ("mean", "scale"))
    if rows.dim() == 1:
        return (rows * old_scale + old_mean - new_mean) / new_scale
    return rows * (old_scale / new_scale)[:, None]
