"""A config as settings: the keys that can change a result, spelled as on the command line."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from runner.runs.folder import flatten
from runner.runs.same_run import affects_results
from runner.runs.spreadsheet import NUMBER

# The folders of an absolute path. One that is a whole value may hold spaces, and one within a sentence may not.
_FOLDERS = re.compile(r"""(?:^|(?<=[='"\[,])|(?<=file://))/(?:(?! -)[^=,'"\n])*/(?=\S)|(?<=[\s(])/\S*/(?=\S)""")
_LONG_NUMBER = re.compile(r"(?<![\w.])\d+\.0*[1-9]\d{6,}(e[-+]?\d+)?")


def settings_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Flatten a config to {"padding": "fixed", "padding.mask": "true", ...}, with the keys of repeats included."""
    flat = {key: value for key, value in flatten(config).items() if value != {}}
    options = {key.removeprefix("choice."): flat.pop(key) for key in list(flat) if key.startswith("choice.")}
    # A study's own group may also be a plain top-level key; then both must survive.
    options = {f"choice.{key}" if flat.get(key, value) != value else key: value for key, value in options.items()}
    return {key: spell(value) for key, value in (options | flat).items() if not is_inert(key)}


def is_inert(key: str) -> bool:
    """Tell whether a key makes no variant. A mixture's sources count by their paths, so a sweep can swap one."""
    return not affects_results(key) and not key.startswith("data.sources.")


def spell(value: Any) -> str:
    """Write a value so that only equal values get equal text: 0 and 0.0 agree, but 1, true and "1" differ."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(sorted(f'{key}:{spell(inner)}' for key, inner in value.items()))}}}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        ambiguous = value in ("", "null", "true", "false") or NUMBER.fullmatch(value)
        if not ambiguous and not re.search(r'[\s,"\[{]', value):
            return value
    return json.dumps(value, ensure_ascii=False, default=str)


def without_folders(text: str, kept: int = 0) -> str:
    """Cut each absolute path in a text down to its name, and to the `kept` folders above that."""
    return _FOLDERS.sub(lambda found: "/".join(found.group().split("/")[-1 - kept :]), text)


def shortened(text: str, more: int = 0) -> str:
    """Shorten paths and drawn numbers for a label. With `more`, they keep as many more folders or digits."""
    return _LONG_NUMBER.sub(lambda found: f"{float(found.group()):.{3 + more}g}", without_folders(text, more))


@functools.lru_cache(256)
def short_names(values: frozenset[str]) -> dict[str, str]:
    """Shorten the values of one key as far as they stay distinct."""
    names = ({value: shortened(value, more) for value in values} for more in range(15))
    return next((one for one in names if len(set(one.values())) == len(one)), {value: value for value in values})


def spellings(typed: str) -> set[str]:
    """Return what a value typed on the command line may stand for."""
    try:
        return {typed, spell(typed), spell(_with_numbers(yaml.safe_load(typed)))}
    except (yaml.YAMLError, ValueError):
        return {typed, spell(typed)}


def _with_numbers(value: Any) -> Any:
    """Turn texts such as 1e-3 into numbers, as Hydra does and PyYAML does not."""
    if isinstance(value, list):
        return [_with_numbers(inner) for inner in value]
    return float(value) if isinstance(value, str) and NUMBER.fullmatch(value) else value


def key_of(override: str) -> str:
    """Return the setting that an override names: `model.dropout` for `+model.dropout=0.1`."""
    return override.partition("=")[0].partition("@")[0].strip().lstrip("+~").removeprefix("choice.")
