"""A config section as the arguments of a class or function: every key is one it takes, every value of its type."""

import functools
import inspect
import pkgutil
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, is_dataclass
from inspect import Parameter
from typing import Any

from runner.config.frozen import thaw
from runner.config.value_types import alternatives, check_value
from runner.errors import UsageError, nearest, require
from runner.runs.migrate import moved
from runner.training.settings import refuse_other_lightning

# `_convert_` changes nothing here, since arguments are always plain lists and dicts.
_READ_BY_HYDRA = ("_args_", "_partial_", "_recursive_", "_convert_")


@dataclass(frozen=True)
class Nested:
    """A `_target_` among the arguments of a user's own code, which has been checked and is yet to be called."""

    target: Callable[..., Any]
    positional: list[Any]
    keywords: dict[str, Any]
    partial: bool


def instantiate(value: Any) -> Any:
    """Return `value` with a new object in place of each Nested, at any depth."""
    if isinstance(value, Nested):
        call = functools.partial(value.target, *instantiate(value.positional), **instantiate(value.keywords))
        return call if value.partial else call()
    if isinstance(value, dict):
        return {key: instantiate(inner) for key, inner in value.items()}
    return [instantiate(inner) for inner in value] if isinstance(value, list) else value


def locate(name: Any, key: str) -> Callable[..., Any]:
    """Import what a `_target_` names. An error inside the user's module keeps its traceback."""
    require(isinstance(name, str) and "." in name, f"{key} must name a class or function, as in my_module.Net.")
    if name.startswith("lightning.pytorch."):  # before the import, since that package may not be installed
        refuse_other_lightning(name, key)
    module_name, _, attribute = moved(name).rpartition(".")
    try:
        module = _module_or_class(module_name)
    except (ModuleNotFoundError, ValueError) as error:
        missing = getattr(error, "name", module_name)
        if not f"{module_name}.".startswith(f"{missing}."):
            raise
        raise UsageError(f"{key}={name}: there is no module '{missing}'. Run from the folder that holds it.") from None
    if not callable(getattr(module, attribute, None)):
        known = [member for member, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise UsageError(f"{key}={name}: {module_name} has no '{attribute}'. {nearest(attribute, known)}")
    target: Callable[..., Any] = getattr(module, attribute)
    return target


def _module_or_class(name: str) -> Any:
    """Import a module, or the class whose method is the target, as in transformers.AutoModel.from_pretrained."""
    try:
        return pkgutil.resolve_name(f"{name}:")
    except ModuleNotFoundError as error:
        parent, _, last = name.rpartition(".")
        if parent and error.name == name and hasattr(module := pkgutil.resolve_name(f"{parent}:"), last):
            return getattr(module, last)
        raise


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
    deferred: bool = False,
) -> dict[str, Any]:
    """Check a section's keys and values against the target's signature, and return them as keyword arguments.

    `supplied` parameters are filled in later, by code. `also` are keys of the section that something else reads.
    A `_target_` among the arguments of a user's own code is called now, or if `deferred`, by `instantiate`.
    """
    require(not values.get("_partial_"), f"{key}._partial_ cannot apply: the run calls {key}._target_ itself.")
    positional = convert(values.get("_args_", []), list, f"{key}._args_")
    kinds = {name: parameter.kind for name, parameter in inspect.signature(target).parameters.items()}
    free = [name for name, kind in kinds.items() if kind is Parameter.POSITIONAL_OR_KEYWORD and name not in supplied]
    by_position = dict(zip(free, positional, strict=False))
    require(
        len(by_position) == len(positional) and not by_position.keys() & values.keys(),
        f"{key}._args_ does not fit the parameters {', '.join(free)}. Give the arguments by name.",
    )
    arguments = _checked(target, by_position | dict(values), key, supplied, also)
    return arguments if deferred else instantiate(arguments)


def _nested(value: Any, key: str) -> Any:
    """Return `value` with a checked Nested in place of each mapping that has a `_target_`."""
    if isinstance(value, list):
        return [_nested(inner, f"{key}.{number}") for number, inner in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" not in value:
        return {name: _nested(inner, f"{key}.{name}") for name, inner in value.items()}
    values = dict(value)
    target = locate(values.pop("_target_"), f"{key}._target_")
    positional = convert(values.get("_args_", []), list, f"{key}._args_")
    partial = convert(values.get("_partial_", False), bool, f"{key}._partial_")
    keywords = _checked(target, values, key, complete=not (partial or positional))
    recursive = values.get("_recursive_", True)
    return Nested(target, _nested(positional, f"{key}._args_") if recursive else positional, keywords, partial)


def _checked(
    target: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
    complete: bool = True,
) -> dict[str, Any]:
    # Our own targets never get objects from a config, so a stranger's model/ that names only them runs no other code.
    is_ours = str(getattr(target, "__module__", "")).startswith("runner.")
    recursive = convert(values.get("_recursive_", True), bool, f"{key}._recursive_") and not is_ours
    values = {name: value for name, value in values.items() if name not in _READ_BY_HYDRA}
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # some built-in functions do not tell theirs
        return {name: _nested(value, f"{key}.{name}") if recursive else value for name, value in values.items()}
    starred = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    named = {name: parameter for name, parameter in parameters.items() if parameter.kind not in starred}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    settable = [name for name in named if name not in supplied]
    for name in values:
        if name not in named and not takes_any:
            known = [f"{key}.{other}" for other in (*settable, *also)]
            offer = nearest(f"{key}.{name}", known).replace(f" {key}.", " ")
            owner = "" if is_ours else f" of {getattr(target, '__name__', target)}"  # a name that the user wrote
            raise UsageError(f"{key}.{name} is not a key{owner}. {offer}")
    missing = [name for name in settable if name not in values and named[name].default is Parameter.empty]
    if complete and missing:
        raise UsageError(f"{key}.{missing[0]} needs a value.")
    hints, arguments = _hints(target), {}
    for name, value in values.items():
        wants_mapping = any(option in (dict, dict[str, Any]) for option in alternatives(hints.get(name)))
        as_it_is = not recursive or (wants_mapping and isinstance(value, Mapping) and "_target_" in value)
        with_objects = value if as_it_is else _nested(value, f"{key}.{name}")
        holds_objects = isinstance(value, Mapping | list) and with_objects != value
        arguments[name] = with_objects if holds_objects else convert(value, hints.get(name, Any), f"{key}.{name}")
    return arguments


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


def refuse_unknown(values: dict[str, Any], known: Collection[str], key: str) -> None:
    for name in values:
        if name not in known:
            raise UsageError(f"{key}{name} is not a key. {nearest(name, known)}")
