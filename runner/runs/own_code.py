"""The user's own modules that a config names. Their digests are stored, so that an edit does not go unnoticed."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.console import notice

PREFIX = "code/"


def _names(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _names(inner, str(name))
    elif isinstance(value, list):
        for inner in value:
            yield from _names(inner, key)
    elif isinstance(value, str) and key in ("_target_", "task", "transforms", "batch_transforms", "rotate"):
        yield value


def _module_of(target: str) -> str:
    """Return the module of a target, which may be a method, as in my_module.Net.from_file."""
    holder = target.rpartition(".")[0]
    module, _, name = holder.rpartition(".")
    return module if isinstance(getattr(sys.modules.get(module), name, None), type) else holder


def _optim_names(optim: Mapping[str, Any]) -> list[str]:
    """Name the optimizer and the schedule, unless they are a library's."""
    names = [optim.get("optimizer"), optim.get("schedule"), *_names(optim)]
    return [name for name in names if isinstance(name, str) and not name.startswith(("torch.", "transformers."))]


def own_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the `code/<module>` keys of the modules that have been imported, but not of what those import."""
    names = [*_names({**config, "optim": None}), *_optim_names(config.get("optim") or {})]
    names += ((config.get("generate") or {}).get("metrics") or {}).values()
    modules = sorted({_module_of(name) for name in names if not name.startswith("runner.")})
    files = {name: Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in modules}
    return {
        PREFIX + name: hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
        for name, file in files.items()
        if file.is_file()
    }


def tell_of_edits(stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Warn of edited modules. They are not refused, since a user should be able to mend a transform and resume."""
    for key, digest in own_code(config).items():
        if stored.get(key, digest) != digest:
            notice(f"Warning: the module {key.removeprefix(PREFIX)} has been edited since this run began.")
