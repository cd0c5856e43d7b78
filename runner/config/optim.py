"""The `optim` section as objects, with the user's own schedule."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Literal, cast

from runner.config.arguments import arguments_for, convert, locate, section
from runner.errors import require
from runner.training.loop.optim import Optim, Scheduler

_KEY = "optim.schedule"


def build_optim(config: Mapping[str, Any], given: Collection[str]) -> Optim:
    values = section(config.get("optim"), "optim")
    schedule = values.pop("schedule", None)
    if lr_is_auto := values.get("lr") == "auto":
        del values["lr"]
    optim = Optim(**arguments_for(Optim, values, "optim", also=("schedule",)))
    optim.lr_is_auto = lr_is_auto
    if not optim.optimizer.startswith("torch.") and optim.optimizer.count(":") == 0:
        locate(optim.optimizer, "optim.optimizer")  # imported now, so that its code/* hash is recorded
    sets_warmup = "optim.warmup" in given and optim.warmup > 0
    require(
        optim.warmup_steps is None or not sets_warmup,
        "optim.warmup cannot apply, since optim.warmup_steps takes its place. Set only one of them.",
    )
    require(
        optim.follow_max_time or "optim.follow_max_time" not in given or config["trainer"].get("max_time"),
        "optim.follow_max_time cannot apply without a trainer.max_time.",
    )
    if schedule is not None:
        sets_decay = "optim.decay" in given and optim.decay != "none"
        for key, is_set in {"warmup": sets_warmup, "warmup_steps": optim.warmup_steps, "decay": sets_decay}.items():
            require(not is_set, f"optim.{key} cannot apply, since {_KEY} takes its place. Set only one of them.")
        optim.schedule = _build_schedule({"_target_": schedule} if isinstance(schedule, str) else schedule)
    return optim


def _build_schedule(schedule: Any) -> Callable[[float], float] | Scheduler:
    values = section(schedule, _KEY)
    name = values.pop("_target_", None)
    target = locate(name, f"{_KEY}._target_")
    values.pop("_partial_", None)  # Hydra's way to say that the optimizer comes later, as it always does here
    parameters = inspect.signature(target).parameters
    if "optimizer" in parameters:
        interval = convert(values.pop("interval", "step"), Literal["step", "epoch"], f"{_KEY}.interval")
        as_written = values | {"_recursive_": False}  # inner schedulers need the optimizer, which comes later
        arguments = arguments_for(target, as_written, _KEY, supplied=("optimizer",), also=("interval",))
        return Scheduler(
            name, lambda optimizer: target(optimizer=optimizer, **_with_objects(arguments, optimizer)), interval
        )
    if inspect.isclass(target):
        function: Any = target(**arguments_for(target, values, _KEY))
        require(callable(function), f"{_KEY}={name} needs a __call__(self, done), or a parameter named `optimizer`.")
        return cast(Callable[[float], float], function)
    require(parameters, f"{_KEY}={name} has to take the share of the run that is done, as in `def schedule(done)`.")
    return partial(target, **arguments_for(target, values, _KEY, supplied=list(parameters)[:1]))


def _with_objects(value: Any, optimizer: Any) -> Any:
    """Build the `_target_`s among a scheduler's arguments, such as SequentialLR's schedulers or LambdaLR's function."""
    if isinstance(value, list):
        return [_with_objects(inner, optimizer) for inner in value]
    if not isinstance(value, Mapping):
        return value
    arguments = {key: _with_objects(inner, optimizer) for key, inner in value.items()}
    if "_target_" not in arguments:
        return arguments
    target, is_partial = locate(arguments.pop("_target_"), _KEY), arguments.pop("_partial_", False)
    if "optimizer" in inspect.signature(target).parameters:
        return target(optimizer=optimizer, **arguments)
    return partial(target, **arguments) if is_partial else target(**arguments)
