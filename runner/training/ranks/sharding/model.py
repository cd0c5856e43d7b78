"""A model whose weights are divided among the ranks, by torch's `fully_shard`.

Its blocks are gathered one at a time. All its other weights are gathered together for a whole pass.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from runner.data.batch import Batch
from runner.errors import UsageError, require
from runner.models.assembler import Assembler
from runner.models.base import Model, on_trial
from runner.tasks.running import device_of
from runner.training.ranks.group import Ranks

OR_DDP = "or set trainer.strategy=ddp."


class ShardedModel:
    """Shards `model` in place. Every rank has to call each method, and the model itself, when the others do."""

    def __init__(
        self, model: Model, blocks: Sequence[nn.Module], mesh: DeviceMesh, ranks: Ranks, in_bf16: bool = False
    ) -> None:
        self.model, self.ranks = model, ranks
        self._blocks: Sequence[Any] = blocks
        self._outline = _without_weights(model)
        self._may_take_turns: bool | None = None  # None outside the model's forward pass
        self._batch: Batch | None = None  # while FSDP is shown a copy of it
        self._got_gradient: dict[str, bool] = {}  # on this rank, in this step
        for weight in model.parameters():
            weight.data = weight.data.contiguous()
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN would move the weights out of the memory that FSDP gathers into
                vars(layer)["flatten_parameters"] = lambda: None
        names = {module: name for name, module in model.named_modules()}
        for number, block in enumerate(blocks):
            block.register_forward_hook(lambda block, inputs, output: _without_views(output))
            fully_shard(block, mesh=mesh, mp_policy=_bf16_policy(block, mesh) if in_bf16 else MixedPrecisionPolicy())
            block.register_forward_pre_hook(partial(self._before_block, number), prepend=True)
            block.register_forward_pre_hook(partial(self._watch_gradients, names[block]))
        # A rank that did not use a weight has to take part in adding up its gradients all the same.
        fully_shard(model, mesh=mesh, reshard_after_forward=False).set_reduce_scatter_unused_params(True)
        model.register_forward_pre_hook(self._hide_position, prepend=True)
        model.register_forward_pre_hook(partial(self._watch_gradients, ""))
        model.register_forward_pre_hook(self._before_pass)
        model.register_forward_hook(self._after_pass)

    @torch.no_grad()
    def gather(self, device: torch.device | None) -> Model | None:
        """Return an ordinary copy of the model on `device`. A rank that gives None only sends its shards."""
        copies: dict[int, Any] = {}
        for name, empty in self._outline.named_parameters():
            sharded: Any = self.model.get_parameter(name)
            whole = sharded.full_tensor()
            if device is not None:
                copies[id(empty)] = nn.Parameter(whole.to(device), sharded.requires_grad)
        if device is None:
            return None
        for name, buffer in self._outline.named_buffers():
            copies[id(buffer)] = self.model.get_buffer(name).to(device, copy=True)
        return copy.deepcopy(self._outline, copies).to(device).eval()

    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, such as running means, as DDP does."""
        saved = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            if name in saved:
                torch.distributed.broadcast(shared := buffer.contiguous(), src=0)
                buffer.copy_(shared)

    def drop_unused_gradients(self) -> None:
        """Take the zeros from each weight that no rank used, or the optimizer would decay it and count a step."""
        for name, used in zip(self._got_gradient, self.ranks.greatest(*self._got_gradient.values()), strict=True):
            if not used:
                self.model.get_parameter(name).grad = None
            self._got_gradient[name] = False

    def _watch_gradients(self, prefix: str, module: nn.Module, inputs: Any) -> None:
        """The gathered weights, which get the gradients, are the same objects at each call."""
        if not torch.is_grad_enabled():
            return
        for name, weight in module.named_parameters(prefix):
            if weight.requires_grad and not isinstance(weight, DTensor) and name not in self._got_gradient:
                self._got_gradient[name] = False
                weight.register_post_accumulate_grad_hook(partial(self._note_gradient, name))

    def _note_gradient(self, name: str, weight: Tensor) -> None:
        self._got_gradient[name] = True

    def _hide_position(self, model: Any, inputs: tuple[Batch]) -> tuple[Batch]:
        """FSDP searches its inputs for tensors, and from the position would walk the plan of the whole window."""
        (self._batch,) = inputs
        return (replace(self._batch, position=None),)

    def _before_pass(self, model: Any, inputs: Any) -> tuple[Any]:
        self._may_take_turns = not torch.is_grad_enabled()
        batch, self._batch = self._batch, None
        return (batch,)

    def _before_block(self, number: int, block: Any, inputs: Any) -> None:
        if self._may_take_turns is not None:  # gradient checkpointing calls blocks again in the backward pass
            self._wait_for_turn(number)

    def _after_pass(self, model: Any, inputs: Any, output: Any) -> None:
        self._wait_for_turn(len(self._blocks))
        if self._may_take_turns:  # no backward pass follows that would free the gathered weights
            model.reshard()
        self._may_take_turns = None

    def _wait_for_turn(self, wanted: int) -> None:
        """Agree on the block that is gathered next. Unasked, FSDP would hang, or join the shards of different blocks.

        In evaluation the ranks may differ, as when a speech model runs once for each clip. Then the earliest block
        goes first, and the ranks that do not want it only send their shards. The end of a pass counts as the last.
        """
        while True:
            last, negated_first = self.ranks.greatest(wanted, -wanted)
            first = -negated_first
            require(
                first == last or self._may_take_turns,
                "The model runs other members of an nn.ModuleList on one rank than on another, which "
                f"trainer.strategy=fsdp cannot follow in training. Keep such members in an nn.ModuleDict, {OR_DDP}",
            )
            if first == wanted:
                return
            self._blocks[first].unshard()
            self._blocks[first].reshard()


def _bf16_policy(block: nn.Module, mesh: DeviceMesh) -> MixedPrecisionPolicy:
    """Have a block gathered in bf16, or autocast would keep a copy of each whole weight for the backward pass.

    Its inputs are left as they are, since a mask of float32's lowest number would become infinite.
    """
    if any(isinstance(layer, nn.RNNBase) or hasattr(layer, "running_mean") for layer in block.modules()):
        return MixedPrecisionPolicy()  # these have to run in float32
    for layer in block.modules():
        # A CPU's autocast leaves these alone, and they refuse an input that is more precise than their weights.
        if mesh.device_type == "cpu" and isinstance(layer, nn.LayerNorm | nn.GroupNorm):
            layer.register_forward_pre_hook(lambda layer, inputs: tuple(each.bfloat16() for each in inputs))
    return MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _without_views(output: Any) -> Any:
    """FSDP hangs its hooks on a block's outputs, and a view would lose them if the model changed it in place."""
    if type(output) in (tuple, list):
        return type(output)(map(_without_views, output))
    is_view = isinstance(output, Tensor) and output.requires_grad and output._base is not None
    return output.clone() if is_view else output


def _without_weights(model: Model) -> Model:
    """Copy the model with weights that take no memory. A sharded model can be neither copied nor made whole again."""
    empty = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
    try:
        return copy.deepcopy(model, empty)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"trainer.strategy=fsdp needs a copy of the model to save it, and copy.deepcopy fails: {error} "
            f"Do not keep such a value in the model, {OR_DDP}"
        ) from None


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
            for backbone in child.children():
                yield from _listed_modules(backbone)
        elif isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if list(child.children()):
                yield child
        else:
            yield from _listed_modules(child)


def _names_of_each_weight(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _used_outside(blocks: list[nn.Module], model: nn.Module, batch: Batch) -> set[nn.Module]:
    watcher, batch = _WeightWatcher(blocks), batch.map(partial(torch.as_tensor, device=device_of(model)))
    with ExitStack() as hooks, torch.no_grad(), on_trial(model):
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: watcher.running.add(block)))
            hooks.enter_context(block.register_forward_hook(lambda block, *_: watcher.running.discard(block)))
        with watcher:
            model.eval()(batch)
            for layer in model.modules():  # an extra loss may read weights in training only
                layer.training = not hasattr(layer, "running_mean")  # batch normalisation cannot train on one row
            model(batch)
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
