"""Checking one config value against a type annotation with pydantic, and saying in our own words what was expected."""

import dataclasses
import math
import types
import typing
from typing import Annotated, Any, Literal, Union

# pydantic's validator without its model layer, whose import would slow the start of every command.
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from runner.errors import Between, UsageError, closest, require

_TYPE_NAMES = {
    int: "a whole number", float: "a number", str: "a text", bool: "true or false", type(None): "null",
    list: "a list", dict: "a mapping",
}  # fmt: skip
_PLAIN_SCHEMAS: dict[Any, CoreSchema] = {
    int: core_schema.int_schema(),
    str: core_schema.str_schema(),
    bool: core_schema.bool_schema(),
    type(None): core_schema.none_schema(),
}


def check_value(value: Any, hint: Any, key: str) -> Any:
    """Return the value if it has this type. Nothing is coerced, except a whole number where a float is wanted."""
    try:
        return SchemaValidator(_schema(hint)).validate_python(value, strict=True)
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


def _schema(hint: Any, bounds: Between | None = None) -> CoreSchema:
    """Return pydantic's schema for a type.

    Only what YAML can hold is checked. Another type, such as `tuple` or `Path`, takes any value.
    """
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        return _schema(parts[0], _bounds(hint))
    if origin in (Union, types.UnionType):
        return core_schema.union_schema([_schema(part, bounds) for part in parts])
    if origin is Literal:
        return core_schema.literal_schema(list(parts))
    if origin is list:
        return core_schema.list_schema(_schema(parts[0]) if parts else None)
    if origin is float:
        bounds = bounds or Between(-math.inf)  # NaN is within no bounds
        return core_schema.float_schema(ge=bounds.low, le=bounds.high)
    if origin is int and bounds:
        return core_schema.int_schema(ge=int(bounds.low), le=None if bounds.high == math.inf else int(bounds.high))
    if origin is dict or dataclasses.is_dataclass(origin):
        return core_schema.dict_schema()
    return _PLAIN_SCHEMAS.get(origin, core_schema.any_schema())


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
