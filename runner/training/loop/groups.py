"""`optim.groups`: which parameters get a learning rate or a weight decay of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.errors import UsageError, require
from runner.models.patterns import matches, patterns_like
from runner.training.settings import NotNegative

DEFAULT_GROUP = "default"


@dataclass(kw_only=True)
class Group:
    match: str | list[str] | None = None  # None: the group's name is its pattern
    lr: NotNegative | None = None
    weight_decay: NotNegative | None = None

    @property
    def settings(self) -> dict[str, float]:
        both = {"lr": self.lr, "weight_decay": self.weight_decay}
        return {key: value for key, value in both.items() if value is not None}


def split_parameters(model: Any, groups: Mapping[str, Group], defaults: Mapping[str, Group]) -> list[dict[str, Any]]:
    """Return the trainable parameters as an optimizer's `param_groups`, with those that no group matches first.

    A parameter takes each setting from the first group that matches it and has that setting. The model's `defaults`
    come after the user's `groups`, and may go unused.
    """
    named = dict(model.named_parameters(remove_duplicate=False))  # a tied weight answers to each of its names
    ranked = [(name, group, _members(name, group, named)) for name, group in groups.items()]
    for name, group in defaults.items():
        ranked.append((name, group, {id(named[full]) for full in named if matches(name, full)}))
    split: dict[tuple[str, ...], dict[str, Any]] = {(): {"name": DEFAULT_GROUP, "params": []}}
    used = set()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        settings: dict[str, float] = {}
        owners: list[str] = []
        for name, group, members in ranked:
            new = {key: value for key, value in group.settings.items() if key not in settings}
            if new and id(parameter) in members:
                settings |= new
                owners.append(name)
                used |= {(name, key) for key in new}
        entry = split.setdefault(tuple(owners), {"name": "+".join(dict.fromkeys(owners)), "params": [], **settings})
        entry["params"].append(parameter)
    for name, group in groups.items():
        for key in group.settings:
            require(
                (name, key) in used,
                f"optim.groups.{name}.{key} cannot apply: earlier groups set it for every parameter that this one "
                "matches. Put the narrower group first.",
            )
    return [entry for entry in split.values() if entry["params"]]


def _members(name: str, group: Group, named: Mapping[str, Any]) -> set[int]:
    """Return the ids of the trainable parameters that a group matches. Each of its patterns has to match one."""
    members = set()
    for pattern in group.match if isinstance(group.match, list) and group.match else [str(group.match or name)]:
        found = [parameter for full, parameter in named.items() if matches(pattern, full)]
        if not found:
            raise UsageError(
                f"optim.groups.{name}: '{pattern}' matches no parameter. Give a pattern as optim.groups.{name}.match. "
                + patterns_like(pattern, named)
            )
        trainable = {id(parameter) for parameter in found if parameter.requires_grad}
        require(trainable, f"optim.groups.{name} cannot apply: every parameter that '{pattern}' matches is frozen.")
        members |= trainable
    return members


def describe_groups(optimizer: Any) -> str:
    lines = ["Parameter groups:"]
    for number, group in enumerate(optimizer.param_groups, 1):
        size = sum(parameter.numel() for parameter in group["params"])
        settings = "".join(f", {key} {group[key]:g}" for key in ("lr", "weight_decay") if group.get(key) is not None)
        lines.append(f"  {group.get('name', number)}: {size:,} weights in {len(group['params'])} tensors{settings}")
    return "\n".join(lines)
