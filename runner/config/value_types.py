"""Checks one config value against a type annotation with pydantic, and says in our own words what was expected."""

import dataclasses
import functools
import math
import types
import typing
from typing import Annotated, Any, Literal, Union

from pydantic import Field, TypeAdapter, ValidationError

from runner.errors import Between, UsageError, closest, require

_TYPE_NAMES = {
    int: "a whole number", float: "a number", str: "a text", bool: "true or false", type(None): "null",
    list: "a list", dict: "a mapping",
}  # fmt: skip
_adapter = functools.cache(TypeAdapter)


def check_value(value: Any, hint: Any, key: str) -> Any:
    """Return the value if it has this type. Nothing is coerced, except a whole number where a float is wanted."""
    try:
        return _adapter(_as_in_yaml(hint)).validate_python(value, strict=True)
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


def _as_in_yaml(hint: Any, bounds: Between | None = None) -> Any:
    """Narrow a type to what YAML can hold. Another type, such as `tuple` or `Path`, takes any value."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        return _as_in_yaml(parts[0], _bounds(hint))
    if origin in (Union, types.UnionType, list) and parts:
        inner = tuple(_as_in_yaml(part, None if origin is list else bounds) for part in parts)
        return types.GenericAlias(list, inner) if origin is list else Union[inner]  # noqa: UP007
    if origin is float or (origin is int and bounds):
        return _bounded(origin, bounds or Between(-math.inf))  # NaN is within no bounds
    if origin is Literal:
        return hint
    return dict if dataclasses.is_dataclass(origin) else origin if origin in list(_TYPE_NAMES) else Any


@functools.cache  # pydantic tells its Fields apart by identity
def _bounded(kind: type, bounds: Between) -> Any:
    return Annotated[kind, Field(ge=bounds.low, le=None if bounds.high == math.inf else bounds.high)]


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
