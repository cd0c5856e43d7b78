"""A config as settings: the keys that can change a result, spelled as on the command line."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from runner.runs.folder import flatten
from runner.runs.same_run import affects_results
from runner.runs.spreadsheet import NUMBER


def settings_of(config: Mapping[str, Any]) -> dict[str, str]:
    """{"padding": "fixed", "padding.mask": "true", ...}: an option goes by its group's name. Repeats are included."""
    flat = {key: value for key, value in flatten(config).items() if value != {}}
    options = {key.removeprefix("choice."): flat.pop(key) for key in list(flat) if key.startswith("choice.")}
    # A study's own group may also be a plain top-level key; then both must survive.
    options = {f"choice.{key}" if flat.get(key, value) != value else key: value for key, value in options.items()}
    return {key: spell(value) for key, value in (options | flat).items() if not is_inert(key)}


def is_inert(key: str) -> bool:
    """A mixture's sources count by their paths, so that a sweep can swap one."""
    return not affects_results(key) and not key.startswith("data.sources.")


def spell(value: Any) -> str:
    """Equal values get equal text, and others do not: 0 and 0.0 agree, 1, true and "1" differ."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(sorted(f'{key}:{spell(each)}' for key, each in value.items()))}}}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        ambiguous = value in ("", "null", "true", "false") or NUMBER.fullmatch(value)
        if not ambiguous and not re.search(r'[\s,"\[{]', value):
            return value
    return json.dumps(value, ensure_ascii=False, default=str)


def spellings(typed: str) -> set[str]:
    """What a value typed on the command line may stand for."""
    try:
        return {typed, spell(typed), spell(_with_numbers(yaml.safe_load(typed)))}
    except (yaml.YAMLError, ValueError):
        return {typed, spell(typed)}


def _with_numbers(value: Any) -> Any:
    """Hydra reads 1e-3 as a number, and PyYAML as a string."""
    if isinstance(value, list):
        return [_with_numbers(each) for each in value]
    return float(value) if isinstance(value, str) and NUMBER.fullmatch(value) else value


def key_of(override: str) -> str:
    """`+model.dropout=0.1` sets `model.dropout`."""
    return override.partition("=")[0].partition("@")[0].strip().lstrip("+~").removeprefix("choice.")
