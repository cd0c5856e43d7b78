"""Command-line overrides, quoted for the user where Hydra's grammar would refuse or misread a path or a name."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.errors import UsageError

_ALWAYS_TEXT = re.compile(
    r"(^|\.)(path|val_path|test_path|dir|cache_dir|name|vectors|separator|decimal|revision|max_time)$"
)
_KEY = re.compile(r"(\+\+|\+|~)?[\w$-]+([./@][\w$-]+)*", re.ASCII)
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")


def parse(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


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
    if is_text or value[:1] not in ("[", "{"):
        candidates.append(_in_quotes(value))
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
