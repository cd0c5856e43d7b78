"""A config section as the arguments of a class or function: every key is one it takes, every value of its type."""

import dataclasses
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, Union

from runner.errors import Between, UsageError, closest, nearest, require

_TYPE_NAMES = {
    int: "a whole number", float: "a number", str: "a text", bool: "true or false", type(None): "null",
    list: "a list", dict: "a mapping",
}  # fmt: skip


class _Mismatch(Exception):
    pass


def locate(name: Any, key: str) -> Callable[..., Any]:
    """What a `_target_` names. An error inside the user's module keeps its traceback."""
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
    require(isinstance(value, Mapping), f"{key} must be a mapping of keys to values, not {value!r}.")
    return dict(value)


def arguments_for(
    target: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> dict[str, Any]:
    """`supplied` parameters are filled in later, by code. `also` are keys of the section that something else reads."""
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
    plain_class = inspect.isclass(target) and not dataclasses.is_dataclass(target)
    try:
        return typing.get_type_hints(target.__init__ if plain_class else target, include_extras=True)
    except (NameError, TypeError):  # a user's annotations may name what is imported only for type checking
        return {}


def convert(value: Any, hint: Any, key: str) -> Any:
    try:
        return _convert(value, hint, key)
    except _Mismatch:
        choices = [each for each in _literals(hint) if isinstance(each, str)]
        wrong = [each for each in (value if isinstance(value, list) else [value]) if each not in choices]
        offer = f"Did you mean '{close}'?" if wrong and (close := closest(wrong[0], choices)) else ""
        require(value is not None, f"{key} needs a value: {_describe(hint)}.")
        raise UsageError(f"{key}={value}: expected {_describe(hint)}. {offer}".strip()) from None


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        value = _convert(value, parts[0], key)
        fits = all(each.low <= value <= each.high for each in parts[1:] if isinstance(each, Between))
    elif origin in (Union, types.UnionType):
        for part in parts:
            try:
                return _convert(value, part, key)
            except _Mismatch:
                continue
        fits = False
    elif origin is Literal:
        fits = any(value == each and type(value) is type(each) for each in parts)
    elif origin is float:
        fits = type(value) in (int, float) and value == value
        value = float(value) if fits else value
    elif origin in (int, str, bool, type(None)):
        fits = type(value) is origin
    elif origin is list:
        fits = isinstance(value, list)
        value = [_convert(each, parts[0], f"{key}.{n}") for n, each in enumerate(value)] if fits and parts else value
    elif origin is dict:
        fits = isinstance(value, dict)
        value = (
            {name: convert(each, parts[1], f"{key}.{name}") for name, each in value.items()}
            if fits and parts
            else value
        )
    elif dataclasses.is_dataclass(origin) and callable(origin):
        fits = isinstance(value, dict)
        value = build(origin, value, key) if fits else value
    else:
        fits = True
    if not fits:
        raise _Mismatch
    return value


def _literals(hint: Any) -> list[Any]:
    parts = typing.get_args(hint)
    return list(parts) if typing.get_origin(hint) is Literal else [each for part in parts for each in _literals(part)]


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        bounds = parts[1]
        return _describe(parts[0]) + (
            f" of {bounds.low} or more" if bounds.high == float("inf") else f" from {bounds.low} to {bounds.high}"
        )
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(dict.fromkeys(map(str, parts)))
    return _TYPE_NAMES.get(origin, "a mapping")
