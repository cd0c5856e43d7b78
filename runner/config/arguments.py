"""A config section as the arguments of a class or function: every key is one it takes, every value of its type."""

import inspect
import pkgutil
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from typing import Any

from runner.config.frozen import thaw
from runner.config.value_types import alternatives, check_value
from runner.errors import UsageError, nearest, require


def locate(name: Any, key: str) -> Callable[..., Any]:
    """Import what a `_target_` names. An error inside the user's module keeps its traceback."""
    require(isinstance(name, str) and "." in name, f"{key} must name a class or function, as in my_module.Net.")
    module_name, _, attribute = name.rpartition(".")
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except (ModuleNotFoundError, ValueError) as error:
        missing = getattr(error, "name", module_name)
        if not f"{module_name}.".startswith(f"{missing}."):
            raise
        raise UsageError(f"{key}={name}: there is no module '{missing}'. Run from the folder that holds it.") from None
    if not callable(getattr(module, attribute, None)):
        known = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise UsageError(f"{key}={name}: {module_name} has no '{attribute}'. {nearest(attribute, known)}")
    target: Callable[..., Any] = getattr(module, attribute)
    return target


def section(value: Any, key: str) -> dict[str, Any]:
    """Return a copy of a part of the config, which the caller may change."""
    require(isinstance(value, Mapping), f"{key} must be a mapping of keys to values, not {value!r}.")
    return dict(thaw(value))


def arguments_for(
    target: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> dict[str, Any]:
    """Check a section's keys and values against the target's signature, and return them as keyword arguments.

    `supplied` parameters are filled in later, by code. `also` are keys of the section that something else reads.
    """
    parameters = inspect.signature(target).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    settable = [name for name in named if name not in supplied]
    for name in values:
        if name not in named and not takes_any:
            offer = nearest(f"{key}.{name}", [f"{key}.{each}" for each in (*settable, *also)]).replace(f" {key}.", " ")
            raise UsageError(f"{key}.{name} is not a key of {getattr(target, '__name__', target)}. {offer}")
    for name in settable:
        require(name in values or named[name].default is not named[name].empty, f"{key}.{name} needs a value.")
    hints = _hints(target)
    return {name: convert(value, hints.get(name, Any), f"{key}.{name}") for name, value in values.items()}


def build(target: Callable[..., Any], values: Any, key: str) -> Any:
    return target(**arguments_for(target, section(values, key), key))


def build_target(values: Any, key: str, also: Collection[str] = (), supplied: Mapping[str, Any] | None = None) -> Any:
    """Call what the section's `_target_` names. It is handed those of `supplied` that it has a parameter for."""
    values = {name: value for name, value in section(values, key).items() if name not in also}
    target = locate(values.pop("_target_", None), f"{key}._target_")
    taken = {name: value for name, value in (supplied or {}).items() if name in inspect.signature(target).parameters}
    return target(**taken | arguments_for(target, values, key, supplied=taken, also=also))


def _hints(target: Callable[..., Any]) -> dict[str, Any]:
    plain_class = inspect.isclass(target) and not is_dataclass(target)
    try:
        return typing.get_type_hints(target.__init__ if plain_class else target, include_extras=True)
    except (NameError, TypeError):  # a user's annotations may name what is imported only for type checking
        return {}


def convert(value: Any, hint: Any, key: str) -> Any:
    """Check a value against its annotation. A mapping becomes the dataclass that the annotation asks for, if any."""
    for option in alternatives(hint):
        origin, parts = typing.get_origin(option), typing.get_args(option)
        if isinstance(value, Mapping) and is_dataclass(option) and callable(option):
            return build(option, value, key)
        if isinstance(value, Mapping) and origin is dict and parts:
            return {name: convert(inner, parts[1], f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list) and origin is list and parts and is_dataclass(parts[0]):
            return [convert(inner, parts[0], f"{key}.{number}") for number, inner in enumerate(value)]
    return check_value(thaw(value), hint, key)
