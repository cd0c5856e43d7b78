"""What --cfg, --info and tab completion print."""

import contextlib
import logging
from collections.abc import Sequence
from enum import Enum
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.compose import Composed
from runner.config.frozen import thaw
from runner.config.hydra_private import Hydra
from runner.config.loader import Loader
from runner.config.search_path import Root
from runner.errors import UsageError, nearest, require


def config_text(composed: Composed, part: str, package: str | None, resolve: bool) -> str:
    """Return the `job` config, the `hydra` one or `all` as YAML, or only the `package` within it.

    The interpolations of our own conf/ are always resolved, since they only choose defaults. `resolve` is about the
    user's.
    """
    assert composed.source is not None
    raw: Any = OmegaConf.to_container(composed.source, enum_to_str=True)
    shown: Any = {}
    if part != "job":
        hydra = _resolved(composed.source.hydra) if resolve else raw["hydra"]
        shown["hydra"] = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
    if part != "hydra":
        shown |= thaw(composed.config) | {name: _resolved(composed.source[name]) for name in composed.variables}
        if not resolve:
            _put_back_interpolations(shown, raw, composed.given, "")
    header = ""
    if package not in (None, "_global_"):
        for name in str(package).split("."):
            known = shown if isinstance(shown, dict) else {}
            require(name in known, f"--package {package}: the config has no '{name}'. {nearest(name, known)}")
            shown = known[name]
        if not isinstance(shown, dict | list):
            return f"{shown}\n"
        header = f"# @package {package}\n"
    return header + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def _resolved(node: Any) -> Any:
    """Resolve what can be resolved. Some of Hydra's keys, such as a job's number, get a value only in a sweep."""
    if not OmegaConf.is_dict(node):
        plain = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_list(node) else node
        return plain.name if isinstance(plain, Enum) else plain
    values: Any = OmegaConf.to_container(node, enum_to_str=True)
    for key in values:
        with contextlib.suppress(OmegaConfBaseException):
            values[key] = values[key] if key in ("overrides", "override_dirname") else _resolved(node[key])
    return values


def _put_back_interpolations(shown: dict[str, Any], raw: dict[str, Any], given: set[str], prefix: str) -> None:
    for name in shown.keys() & raw.keys():
        if f"{prefix}{name}" in given and "${" in str(raw[name]) and "${suggested:" not in str(raw[name]):
            shown[name] = raw[name]
        elif isinstance(shown[name], dict) and isinstance(raw[name], dict):
            _put_back_interpolations(shown[name], raw[name], given, f"{prefix}{name}.")


def print_info(topic: str, overrides: Sequence[str], root: Root) -> None:
    logger = logging.getLogger()  # Hydra prints through it, and would leave it set up for that
    handlers, level = logger.handlers[:], logger.level
    try:
        Hydra("runner", Loader(root=root)).show_info(topic, root.name, list(overrides))
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def completions(overrides: Sequence[str], root: Root) -> list[str]:
    """Return what the last of the overrides, which may be empty, can be completed to."""
    *finished, last = overrides
    try:
        found = Loader(root=root).completions(
            root.name, " ".join([*(word for word in finished if "," not in word), last])
        )
    except (UsageError, HydraException, OmegaConfBaseException):  # a message would garble the line being typed
        return []
    return [word for word in found if not {"presets", "suggested", "requires"} & set(word.split("."))]
