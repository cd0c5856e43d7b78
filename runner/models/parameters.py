"""Choosing parameters by name or by depth, for `optim.groups` and `model.freeze`."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from runner.errors import UsageError, nearest, require

if TYPE_CHECKING:  # a config is checked before torch is imported
    from torch import nn

# A built-in model has a stack for each text column and each direction. They stand side by side, and count as one.
_SIDE_BY_SIDE = re.compile(r"^backbones\.\d+|(forwards|backwards)$")


def matches(pattern: str, name: str) -> bool:
    """Match a glob to whole parts of a dotted name: `head` matches `net.head.bias`, and not `heads.bias`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def patterns_like(pattern: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the patterns which would match something, with as many dotted parts as this one."""
    paths = [name.split(".") for name in names]
    size = min(pattern.count(".") + 1, max(map(len, paths)))
    runs = (".".join(parts[start : start + size]) for parts in paths for start in range(len(parts) - size + 1))
    return nearest(pattern, dict.fromkeys(runs))


def freeze(model: "nn.Module", what: int | str | list[str]) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))  # a tied weight answers to each of its names
    if isinstance(what, int):
        names = _lowest_layers(model, list(named), what)
    else:
        names = []
        for pattern in [what] if isinstance(what, str) else what:
            if not (found := [name for name in named if matches(pattern, name)]):
                raise UsageError(f"model.freeze: '{pattern}' matches no parameter. {patterns_like(pattern, named)}")
            names += found
    for name in names:
        named[name].requires_grad_(False)
    require(
        any(parameter.requires_grad for parameter in named.values()),
        f"model.freeze={what} leaves nothing to train. Freeze less, or set trainer.max_epochs=0 to only evaluate.",
    )


def _lowest_layers(model: "nn.Module", names: list[str], depth: int) -> list[str]:
    """Name the first `depth` layers of the model's stack, and all that comes before it, such as the embeddings."""
    from torch import nn

    sizes = {
        name: sum(parameter.numel() for parameter in layers.parameters())
        for name, layers in model.named_modules()
        if isinstance(layers, nn.ModuleList)
        and len({type(layer) for layer in layers}) == 1
        and name not in ("backbones", "categories")  # those stand side by side, one for each column
    }
    require(sizes, f"model.freeze={depth} counts layers, and this model has no stack of them. Name its parts instead.")
    # An encoder is smaller than its decoder, and a speech model's convolutions are far smaller than its layers.
    joined: Counter[str] = Counter()
    for name, size in sizes.items():
        joined[_SIDE_BY_SIDE.sub("", name)] += size
    chosen = next(name for name, size in joined.items() if size >= max(joined.values()) / 2)
    stacks = [name for name in sizes if _SIDE_BY_SIDE.sub("", name) == chosen]
    layers = len(list(model.get_submodule(stacks[0]).children()))
    require(depth <= layers, f"model.freeze={depth}: the model has {layers} layers.")
    first = next(place for place, name in enumerate(names) if name.startswith(f"{stacks[0]}."))
    lowest = tuple(f"{stack}.{number}." for stack in stacks for number in range(depth))
    return names[:first] + [name for name in names if name.startswith(lowest)]
