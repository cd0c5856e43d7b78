"""A user's own nn.Module. Its `forward` names the tensors that it wants, and nothing is left out without a word."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.console import notice
from runner.data.batch import Batch
from runner.errors import UsageError, closest, nearest
from runner.models.base import Model, as_told, positions_of
from runner.models.speech import one_by_one


def named_tensors(batch: Batch) -> dict[str, dict[str, Tensor]]:
    """Grouped by the columns that they tell of. The first of each group is the data itself."""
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


class WholeModel(Model):
    def __init__(self, network: nn.Module, inputs: Mapping[str, str]) -> None:
        super().__init__()
        self.network, self.inputs = network, inputs
        self.parameters_wanted = inspect.signature(network.forward).parameters

    def forward(self, batch: Batch) -> Any:
        takes_frames = any(field.values.is_floating_point() for field in batch.fields.values())
        if takes_frames and batch.masked and not self.training:
            supplied = self._supplied(_flat(named_tensors(batch))).values()
            if not {"attention_mask", "lengths"}.intersection(supplied):
                return one_by_one(self._call, batch)
        return self._call(batch)

    def _call(self, batch: Batch) -> Any:
        tensors = _flat(named_tensors(batch))
        output = self.network(**{parameter: tensors[name] for parameter, name in self._supplied(tensors).items()})
        if isinstance(output, Mapping):
            return output.get("logits", output)
        return getattr(output, "logits", output)

    def _supplied(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Parameter -> the tensor that it gets."""
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self.parameters_wanted.values())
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
        unmet = [name for name, each in named.items() if name not in supplied and each.default is each.empty]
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


def _flat(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor for group in groups.values() for name, tensor in group.items()}
