"""Which parts of a model are gathered one at a time. All its other weights are gathered together for a whole pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.data.batch import Batch
from runner.models.assembler import Assembler


def find_blocks(model: nn.Module, batch: Batch) -> list[nn.Module]:
    """Return the members of the model's outermost ModuleLists that have their weights to themselves.

    A block's weights are whole only while it is being called. So it must not share one with another part, and no
    other code may compute with one, which a pass over `batch` shows.
    """
    candidates = list(dict.fromkeys(_listed_modules(model)))
    names = _names_of_each_weight(model)
    used_outside = _used_outside(candidates, model, batch)
    return [
        block
        for block in candidates
        if block not in used_outside
        and (own := _names_of_each_weight(block))
        and all(names[weight] == count for weight, count in own.items())
    ]


def _listed_modules(module: nn.Module) -> Iterator[nn.Module]:
    """A single layer, such as a category's embedding, is left out: it is seldom worth a gather of its own."""
    for child in module.children():
        if isinstance(module, Assembler) and child is module.backbones:  # each is a stack of blocks itself
            for backbone in module.backbones:
                yield from _listed_modules(backbone)
        elif isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if list(child.children()):
                yield child
        else:
            yield from _listed_modules(child)


def _names_of_each_weight(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _used_outside(blocks: list[nn.Module], model: nn.Module, batch: Batch) -> set[nn.Module]:
    watcher = _WeightWatcher(blocks)
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as hooks, torch.no_grad():
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: watcher.running.add(block)))
            hooks.enter_context(block.register_forward_hook(lambda block, *_: watcher.running.discard(block)))
        with watcher:
            model.eval()(batch)
    for module, training in modes.items():
        module.training = training
    return watcher.used_outside


class _WeightWatcher(TorchFunctionMode):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.running: set[nn.Module] = set()
        self.used_outside: set[nn.Module] = set()
        self._owners = {id(weight): block for block in blocks for weight in block.parameters()}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(value, Tensor) for value in _flat([result])):  # asking for a dtype or a shape does no harm
            given = _flat([*args, *(kwargs or {}).values()])
            self.used_outside |= {
                self._owners[id(value)] for value in given if id(value) in self._owners
            } - self.running
        return result


def _flat(values: list[Any]) -> list[Any]:
    return [inner for value in values for inner in (value if isinstance(value, list | tuple) else [value])]
