"""Command-line overrides, quoted for the user where Hydra's grammar would refuse or misread a path or a name."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.console import notice
from runner.errors import UsageError

_ALWAYS_TEXT = re.compile(
    r"(^|\.)(path|val_path|test_path|exclude|dir|cache_dir|init_from|fork_from|name|"
    r"vectors|separator|decimal|revision|max_time)$"
)
_COLUMNS = re.compile(r"data\.(text|target|categorical|numeric|extra)")
_KEY = re.compile(r"(\+\+|\+|~)?[\w$-]+([./@][\w$-]+)*", re.ASCII)
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")
_QUOTED = "|".join(rf"{mark}(?:\\.|[^{mark}\\])*{mark}" for mark in "'\"")
_DICT_KEY = re.compile(rf"\s*({_QUOTED}|[^:,{{}}\[\]]+?)\s*:")
_ELEMENT = re.compile(rf"\s*([\[\]{{}},]|{_QUOTED}|(?:\$\{{[^}}]*\}}|[^,{{}}\[\]])+)\s*")
# Hydra's grammar takes only plain ASCII as a mapping's key, and no quotes. Any other key travels percent-encoded after
# this mark, since sweepers and launchers parse each override again.
_ENCODED = "%%"


def parse(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


def override_key(line: str) -> str:
    """Return the key of an override, without the + or ~ before it."""
    return line.partition("=")[0].lstrip("+~")


def value_of(override: Override) -> Any:
    """Return an override's value, with the keys of its mappings as they were typed."""

    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                unquote(key.removeprefix(_ENCODED)) if str(key).startswith(_ENCODED) else key: decoded(inner)
                for key, inner in value.items()
            }
        return [decoded(inner) for inner in value] if isinstance(value, list) else value

    return decoded(override.value())


def escaped(value: Any) -> Any:
    """Return resolved values in the form that OmegaConf reads back unchanged, even where a text holds `${`."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def from_agent(argument: str) -> str:
    """Turn `--key=value`, whose value a W&B sweep agent prints as Python does, into an override."""
    key, _, text = argument.removeprefix("--").partition("=")
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = text
    if value is None or isinstance(value, list | dict):
        return f"{key}={_written(value)}"
    parsed = _try_parse(f"{key}={text}")
    return f"{key}={_in_quotes(text) if parsed and parsed.is_sweep_override() else text}"


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_written_key(key)}:{_written(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return _in_quotes(value) if isinstance(value, str) else "null" if value is None else repr(value)


def _written_key(key: Any) -> str:
    parsed = _try_parse(f"key={{{key}:0}}")
    is_plain = parsed is not None and parsed.value() == {key: 0} and not str(key).startswith(_ENCODED)
    return str(key) if is_plain else _ENCODED + quote(str(key), safe="").replace("~", "%7E")


def _with_quoted_parts(value: str) -> str:
    """Rewrite a list or a mapping with each key and element in a form that Hydra's grammar takes."""
    parts: list[str] = []
    brackets, position = "", 0
    while position < len(value):
        if brackets.endswith("{") and parts[-1] in ("{", ",") and (match := _DICT_KEY.match(value, position)):
            as_value = _try_parse(f"key={match[1]}")
            parts.append(f"{_written_key(as_value.value() if as_value else match[1])}:")
        elif match := _ELEMENT.match(value, position):
            part = match[1].strip()
            if part in ("[", "{"):
                brackets += part
            elif part in ("]", "}"):
                brackets = brackets[:-1]
            elif part != "," and _try_parse(f"key={part}") is None:
                part = _in_quotes(part)
            parts.append(part)
        else:
            return value
        position = match.end()
    return "".join(parts)


def refuse_lost_repeats(arguments: Sequence[str]) -> None:
    """Refuse or point out a repeated key where the user likely meant both values, since only the last counts."""
    earlier: dict[str, str] = {}
    for argument in arguments:
        typed, equals, value = argument.partition("=")
        key = typed.lstrip("+")
        first, earlier[key] = earlier.get(key, value), value
        if not equals or first == value:
            continue
        if key == "callbacks" or typed == "+logger":
            both = f"{first.strip('[]')},{value.strip('[]')}"
            raise UsageError(f"{key} is given twice, and only the last would count. For both, write '{key}=[{both}]'.")
        parsed = _try_parse(f"key={first}")
        if _COLUMNS.fullmatch(key) or (parsed is not None and parsed.is_sweep_override()):
            notice(f"{key} is given twice: {value} replaces {first}.")


def quote_overrides(arguments: Sequence[str], sweep: bool) -> list[str]:
    return [_quoted(argument, sweep) for argument in arguments]


def _quoted(argument: str, sweep: bool) -> str:
    key, equals, value = argument.partition("=")
    if not _KEY.fullmatch(key) or not (equals or key.startswith("~")):
        raise UsageError(f"'{argument}' is not an override. Write KEY=VALUE, as in padding=fixed or optim.lr=0.01.")
    if not equals:
        return argument
    is_text = bool(_ALWAYS_TEXT.search(key))
    left_to_hydra = (
        value == "null" or "${" in value or value[:1] in ("'", '"') or bool(_SWEEP_FUNCTION.fullmatch(value))
    )
    candidates = [] if is_text and not left_to_hydra else [value]
    if not is_text and value.startswith("[") and value.endswith("]") and not re.search(r"[{'\"]", value):
        candidates.append(f"[{_each_quoted(value[1:-1], False)}]")
    elif sweep and value.strip(",") and not _exists(value) and value[:1] not in "[{":
        candidates.append(_each_quoted(value, is_text))
    candidates.append(_in_quotes(value) if is_text or value[:1] not in ("[", "{") else _with_quoted_parts(value))
    for candidate in candidates:
        if (parsed := _try_parse(f"{key}={candidate}")) is not None:
            if parsed.is_sweep_override() and not sweep:
                raise UsageError(
                    f"{argument} names several values. Add -m to sweep over them, write {key}=[{value}] for a list, "
                    f"or \"{key}='{value}'\" for one text."
                )
            return f"{key}={candidate}"
    raise UsageError(f"Cannot read {argument}. Check its brackets, and put texts inside them in quotes.")


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _try_parse(line: str) -> Override | None:
    try:
        return parse(line)
    except HydraException:
        return None


def _in_quotes(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def _each_quoted(values: str, is_text: bool) -> str:
    parts = [part.strip() for part in values.split(",")]
    plain = [part == "null" or (not is_text and _try_parse(f"key={part}") is not None) for part in parts]
    return ",".join(part if stays else _in_quotes(part) for part, stays in zip(parts, plain, strict=True))
