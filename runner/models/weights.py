"""A model's weights as model/ stores them: each tensor once, and none that the hub gives again."""

from collections import defaultdict
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor, nn

from runner.models.base import Model
from runner.models.pretrained.base import PretrainedModel, pretrained_parts

_ADDED_BY_LORA = ("lora_", "modules_to_save", "original_module")


def hashes_of_base(part: PretrainedModel) -> dict[str, int]:
    """Hash the weights that lie under a network's adapter, as its checkpoint gave them."""
    return {
        name: _hash(weight)
        for name, weight in part.network.named_parameters()
        if not any(word in name for word in _ADDED_BY_LORA) and not name.endswith(tuple(part.new_weights))
    }


def _hash(weight: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)


def _on_the_hub(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that the base's commit gives again. That goes by the hash, since a callback may train one."""
    unchanged = {
        weight
        for part in pretrained_parts(model)
        for name, weight in part.network.named_parameters()
        if name in part.base_hashes and part.base_hashes[name] == _hash(weight)
    }
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in unchanged}


def weights_to_store(model: nn.Module) -> dict[str, Tensor]:
    """Return each tensor under the last of its names.

    They are cloned, since safetensors refuses the views that cuDNN makes of an RNN's weights.
    """
    own, left_out = model.state_dict(), _on_the_hub(model)
    names = [names[-1] for names in _tied_names(model)]
    return {name: own[name].cpu().contiguous().clone() for name in names if name not in left_out}


def load_weights(model: Model, stored: Mapping[str, Tensor]) -> None:
    """Load what `weights_to_store` gave, and untie the weights that the model ties although they were stored apart.

    Flan-T5's config ties its output layer to its embedding, and only the weights show that the two differ.
    """
    model.take_table_sizes(stored)
    weights = _on_the_hub(model) | dict(stored)
    for names in _tied_names(model):
        if not (found := [name for name in names if name in stored]):
            continue
        tensor, untied = stored[found[-1]], None
        for name in reversed(names):
            if name in found[:-1] and not torch.equal(stored[name], tensor):
                tensor, untied = stored[name], nn.Parameter(torch.empty_like(model.get_parameter(name)))
            if untied is not None:
                layer, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(layer), attribute, untied)
            weights[name] = tensor
    model.load_state_dict(weights)


def _tied_names(model: nn.Module) -> list[list[str]]:
    """List the names of each distinct tensor, in the model's order."""
    names = defaultdict(list)
    for name, tensor in model.state_dict().items():
        names[tensor.data_ptr(), tensor.shape].append(name)
    return list(names.values())
