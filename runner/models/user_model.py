"""A user's own nn.Module. Its `forward` names the tensors that it wants, and nothing is left out without a word."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.console import notice
from runner.data.batch import Batch
from runner.errors import UsageError, closest, nearest, require
from runner.models.base import Model, ModelOutput, as_told, positions_of
from runner.models.speech import one_by_one

_OWN_TRAINING = (
    "To add to the task's loss, return {'logits': ..., 'extra_loss': ...} from forward. To train in your own way, use "
    "runner.datamodule(...) with your own LightningModule and Trainer."
)


def refuse_own_training(model: nn.Module) -> None:
    """Refuse a model that brings a training step, an optimizer or a loss, since the run would ignore them."""
    network = model.network if isinstance(model, UserModel) else model
    for name in ("training_step", "configure_optimizers", "loss"):
        member = getattr(network, name, None)
        is_placeholder = str(getattr(member, "__qualname__", "")).startswith("LightningModule.")
        require(
            not callable(member) or is_placeholder,
            f"{type(network).__name__} defines `{name}`, which this run would not use. Remove or rename it. "
            + _OWN_TRAINING,
        )
    if isinstance(model, UserModel):
        model.may_return_loss = False


def named_tensors(batch: Batch) -> dict[str, dict[str, Tensor]]:
    """Group a batch's tensors by the columns that they tell of. The first of each group is the data itself."""
    groups = {}
    for column, field in batch.fields.items():
        field = as_told(field, batch.masked)
        prefix = batch.key_prefix(column)
        tensors = {
            field.key: field.values,
            "attention_mask": field.mask.long(),
            "lengths": field.mask.sum(1),
            "position_ids": positions_of(field),
            **({} if field.segments is None else {"segment_ids": field.segments}),
            **field.extras,
        }
        groups[f"the column '{column}'"] = {prefix + name: tensor for name, tensor in tensors.items()}
    return groups | {f"the {name} columns": {name: tensor} for name, tensor in batch.dense.items()}


class UserModel(Model):
    def __init__(self, network: nn.Module, inputs: Mapping[str, str]) -> None:
        super().__init__()
        self.network, self.inputs = network, inputs
        self.parameters_wanted = dict(inspect.signature(network.forward).parameters)  # a dict can be deep-copied
        self.has_rnn = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
        self.may_return_loss = True  # a saved model's is ignored

    def most_positions(self, trained_width: int) -> int:
        return trained_width  # it was built for padding.max_length, and may have no position beyond it

    def forward(self, batch: Batch) -> Any:
        takes_frames = any(field.values.is_floating_point() for field in batch.fields.values())
        if takes_frames and batch.masked and not self.training:
            supplied = self._supplied(_flat(named_tensors(batch))).values()
            if not {"attention_mask", "lengths"}.intersection(supplied):
                return one_by_one(self._call, batch)
        return self._call(batch)

    def _call(self, batch: Batch) -> Any:
        tensors = _flat(named_tensors(batch))
        supplied = self._supplied(tensors)
        if self.has_rnn:  # pack_padded_sequence takes lengths only on the CPU
            for name in {batch.key_prefix(column) + "lengths" for column in batch.fields} & set(supplied.values()):
                tensors[name] = tensors[name].cpu()
        output = self.network(**{parameter: tensors[name] for parameter, name in supplied.items()})
        name, extra_loss = type(self.network).__name__, _part(output, "extra_loss")
        if not self.may_return_loss and _part(output, "loss") is not None:
            raise UsageError(f"{name}.forward returns a `loss`, which this run would not use. {_OWN_TRAINING}")
        if extra_loss is not None and not (isinstance(extra_loss, Tensor) and extra_loss.numel() == 1):
            raise UsageError(f"The `extra_loss` of {name}.forward has to be a tensor of one number. Take its mean.")
        logits = _part(output, "logits", output)
        if extra_loss is None or not self.training:
            return logits
        return ModelOutput(logits, extra_loss=extra_loss.reshape(()).float())

    def _supplied(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Map each parameter to the tensor that it gets."""
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters_wanted.values())
        direct = [
            name
            for name in tensors
            if name in self.parameters_wanted or (takes_any and name not in self.inputs.values())
        ]
        return {name: name for name in direct} | dict(self.inputs)

    def check_inputs(self, batch: Batch) -> None:
        groups = named_tensors(batch)
        tensors = _flat(groups)
        named = {n: p for n, p in self.parameters_wanted.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        call = f"{type(self.network).__name__}.forward({', '.join(self.parameters_wanted)})"
        for parameter, name in self.inputs.items():
            if parameter not in named:
                raise UsageError(f"model.inputs: {call} has no parameter '{parameter}'. {nearest(parameter, named)}")
            if name not in tensors:
                raise UsageError(f"model.inputs.{parameter}: the batch has no '{name}'. {nearest(name, tensors)}")
        supplied = self._supplied(tensors)
        used = set(supplied.values())
        unmet = [
            name for name, parameter in named.items() if name not in supplied and parameter.default is parameter.empty
        ]
        if unmet or not any(next(iter(group)) in used for group in groups.values()):
            wanted = unmet or [name for name in named if name not in supplied] or ["x"]
            unused = [name for name in tensors if name not in used] or list(tensors)
            likely = closest(wanted[0], unused) or unused[0]
            has = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
            raise UsageError(
                f"{call} wants {', '.join(wanted)}, which nothing supplies.\nThe batch has: {has}.\n"
                f"Did you mean '{likely}'? Rename the parameter, or map it with model.inputs.{wanted[0]}={likely}"
            )
        left_out = []
        for about, group in groups.items():
            values, mask, lengths = [*group, "", ""][:3]
            if values not in used:
                left_out.append(f"{values} ({about})")
            elif mask and batch.masked and not {mask, lengths} & used:
                left_out.append(f"{mask} (so it sees the padding, despite padding.mask=true)")
        if left_out:
            notice(f"Warning: {call} does not take {'; '.join(left_out)}.")


def _part(output: Any, name: str, default: Any = None) -> Any:
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def _flat(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor for group in groups.values() for name, tensor in group.items()}
