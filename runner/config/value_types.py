"""Checking one config value against a type annotation with pydantic, and saying in our own words what was expected."""

import dataclasses
import functools
import math
import types
import typing
from typing import Annotated, Any, Literal, Union

from annotated_types import Interval
from pydantic import TypeAdapter, ValidationError

from runner.errors import Between, UsageError, closest, require

_TYPE_NAMES = {
    int: "a whole number", float: "a number", str: "a text", bool: "true or false", type(None): "null",
    list: "a list", dict: "a mapping",
}  # fmt: skip


def check_value(value: Any, hint: Any, key: str) -> Any:
    """Return the value if it has this type. Nothing is coerced, except a whole number where a float is wanted."""
    try:
        return _adapter(_yaml_type(hint)).validate_python(value, strict=True)
    except ValidationError:
        require(value is not None, f"{key} needs a value: {_describe(hint)}.")
        choices = [choice for choice in _literals(hint) if isinstance(choice, str)]
        wrong = [entry for entry in (value if isinstance(value, list) else [value]) if entry not in choices]
        close = closest(wrong[0], choices) if wrong else None
        offer = f" Did you mean '{close}'?" if close else ""
        raise UsageError(f"{key}={value}: expected {_describe(hint)}.{offer}") from None


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the hint alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in (Union, types.UnionType) else (hint,)


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint)


def _yaml_type(hint: Any) -> Any:
    """Reduce an annotation to what YAML can hold. Other types, such as `tuple` or `Path`, take any value."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        bounds = _bounds(hint)
        if bounds is None:
            return _yaml_type(parts[0])
        return Annotated[parts[0], Interval(ge=bounds.low, le=None if bounds.high == math.inf else bounds.high)]
    if origin in (Union, types.UnionType):
        return Union[tuple(map(_yaml_type, parts))]  # noqa: UP007
    if origin is list:
        return types.GenericAlias(list, _yaml_type(parts[0])) if parts else list
    if origin is float:
        return Annotated[float, Interval(ge=-math.inf)]  # which NaN is not
    if origin is dict or dataclasses.is_dataclass(origin):
        return dict
    return hint if origin in (Literal, int, str, bool, type(None)) else Any


def _bounds(hint: Any) -> Between | None:
    return next((note for note in typing.get_args(hint) if isinstance(note, Between)), None)


def _literals(hint: Any) -> list[Any]:
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return list(parts)
    return [choice for part in parts for choice in _literals(part)]


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        bounds = _bounds(hint)
        if bounds is None:
            return _describe(parts[0])
        span = f"of {bounds.low} or more" if bounds.high == math.inf else f"from {bounds.low} to {bounds.high}"
        return f"{_describe(parts[0])} {span}"
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(dict.fromkeys(map(str, parts)))
    return _TYPE_NAMES.get(origin, "a mapping")
