"""The `optim` section: the optimizer, its parameter groups and its rates. It is checked before torch is imported."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from runner.errors import Between, Share, UsageError, require
from runner.models.parameters import matches, patterns_like
from runner.training.settings import NotNegative

_DEFAULT_GROUP = "default"
_HIGHEST_SCALED_RATE = 2e-3  # a model may ask for a multiple of optim.lr for some layers, up to this


@dataclass(kw_only=True)
class Group:
    match: str | list[str] | None = None  # None: the group's name is its pattern
    lr: NotNegative | None = None
    weight_decay: NotNegative | None = None

    @property
    def settings(self) -> dict[str, float]:
        both = {"lr": self.lr, "weight_decay": self.weight_decay}
        return {key: value for key, value in both.items() if value is not None}


@dataclass
class Scheduler:
    """A learning rate scheduler of torch's kind, which takes the optimizer and counts steps or epochs by itself."""

    name: str
    make: Callable[[Any], Any]
    interval: Literal["step", "epoch"]


@dataclass(kw_only=True)
class Optim:
    optimizer: str = "torch.optim.AdamW"
    lr: NotNegative = 1e-3
    weight_decay: NotNegative = 0.01
    arguments: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    warmup: Share = 0.1
    warmup_steps: Annotated[int, Between(0)] | None = None
    decay: Literal["linear", "cosine", "none"] = "linear"
    boost_new_layers: bool = True
    follow_max_time: bool = True
    # These two are set by config/experiment.py.
    lr_is_auto: bool = field(default=False, init=False)  # the job sets `lr` to its model's `default_lr`
    schedule: Callable[[float], float] | Scheduler | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for key in ("lr", "weight_decay"):
            require(key not in self.arguments, f"optim.arguments.{key} cannot apply. Set optim.{key}.")
        require(_DEFAULT_GROUP not in self.groups, f"optim.groups.{_DEFAULT_GROUP} is reserved. Choose another name.")
        for name, group in self.groups.items():
            require(group.settings, f"optim.groups.{name} changes nothing. Give it an lr or a weight_decay.")

    def build(self, model: Any, scales_loss: bool = False) -> Any:
        """Return a new optimizer for the model's trainable parameters. `scales_loss` is true under 16-mixed."""
        scales = getattr(model, "lr_scales", {}) if self.boost_new_layers else {}
        rates = {pattern: min(self.lr * scale, _HIGHEST_SCALED_RATE) for pattern, scale in scales.items()}
        defaults = {pattern: Group(lr=rate) for pattern, rate in rates.items() if rate > self.lr}
        if self.groups or defaults:
            parameters = _split_parameters(model, self.groups, defaults)
        else:  # a plain list, which an optimizer of the user's may split by itself
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            kind = pkgutil.resolve_name(self.optimizer)
            arguments = {"lr": self.lr, **({"weight_decay": self.weight_decay} if self.weight_decay else {})}
            accepted = inspect.signature(kind).parameters
            if "weight_decay" in accepted:  # or AdamW would fall back on its own default
                arguments["weight_decay"] = self.weight_decay
            # Fused SGD is left with uninitialised momentum when the loss scaler skips the first step, as it often does.
            if "fused" in accepted and not (scales_loss and "momentum" in accepted):
                arguments["fused"] = True  # 4 ms a step on a 30,000 x 128 embedding, against 30 ms
            optimizer = kind(parameters, **(arguments | self.arguments))
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            also = " and optim.groups" if self.groups else ""
            raise UsageError(
                f"optim.optimizer={self.optimizer} with optim.arguments={self.arguments}{also}: {error}"
            ) from None
        for name, group in self.groups.items():
            for key in group.settings:
                require(
                    key in optimizer.defaults, f"optim.groups.{name}.{key} cannot apply: {self.optimizer} has none."
                )
        getattr(model, "suit_optimizer", lambda settings: None)(optimizer.defaults)
        return optimizer

    @property
    def is_constant(self) -> bool:
        warmup = self.warmup if self.warmup_steps is None else self.warmup_steps
        return self.schedule is None and not warmup and self.decay == "none"

    def rate(self, done: float, peak: float | None = None, warmup: float | None = None) -> float:
        """Return the rate when the share `done` of the run is over. `peak` and `warmup` default to the config's."""
        peak = self.lr if peak is None else peak
        warmup = self.warmup if warmup is None else warmup
        if callable(self.schedule):
            return peak * _checked_factor(self.schedule(done), done)
        if done < warmup:
            return peak * done / warmup
        decayed = (done - warmup) / ((1 - warmup) or 1)
        return peak * {"linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2, "none": 1}[self.decay]


def _checked_factor(factor: Any, done: float) -> float:
    require(
        hasattr(factor, "__float__") and 0 <= float(factor) < math.inf,
        f"optim.schedule gave {factor!r} at {done:.4g}. It takes the share of the run that is done, from 0 to 1, and "
        "has to return a factor for the learning rates that is 0 or more.",
    )
    return float(factor)


def _split_parameters(model: Any, groups: Mapping[str, Group], defaults: Mapping[str, Group]) -> list[dict[str, Any]]:
    """Return the trainable parameters as an optimizer's `param_groups`, with those that no group matches first.

    A parameter takes each setting from the first group that matches it and has that setting. The model's `defaults`
    come after the user's `groups`, and may go unused.
    """
    named = dict(model.named_parameters(remove_duplicate=False))  # a tied weight answers to each of its names
    ranked = [(name, group, _members(name, group, named)) for name, group in groups.items()]
    for name, group in defaults.items():
        ranked.append((name, group, {id(named[full]) for full in named if matches(name, full)}))
    split: dict[tuple[str, ...], dict[str, Any]] = {(): {"name": _DEFAULT_GROUP, "params": []}}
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
