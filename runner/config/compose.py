"""From overrides to one resolved config of plain values: what config.yaml holds, and all that the rest ever sees."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.arguments import convert
from runner.config.frozen import freeze, thaw
from runner.config.loader import ROOT_CONFIG, Loader, short
from runner.config.overrides import parse
from runner.config.refresh import refuse_unknown
from runner.config.snapshot import find_snapshot
from runner.console import notice
from runner.data.sources.origin import is_hub_id
from runner.errors import UsageError, require


@dataclass(frozen=True)
class Composed:
    """A run's resolved config, which cannot be changed, with the overrides that gave it and the run's folder."""

    config: dict[str, Any]
    overrides: list[str]
    folder: Path
    conf_files: dict[str, str] = field(default_factory=dict)  # for a new run to keep as its snapshot

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", freeze(self.config))

    def with_settings(self, section: str, values: dict[str, Any]) -> "Composed":
        return replace(self, config=self.config | {section: self.config[section] | values})

    @property
    def given(self) -> set[str]:
        """The keys that were set on the command line."""
        return {line.partition("=")[0].lstrip("+~") for line in self.overrides}


def compose(overrides: Sequence[str], loader: Loader | None = None) -> Composed:
    """Compose the config of one run from `overrides`, which have been through `quote_overrides`.

    If the run's folder holds a run already, the defaults are those that it began with, unless a `loader` is given.
    """
    if loader is not None:
        return _resolve_run(_load(overrides, loader), loader)
    loader = Loader()
    config = _load(overrides, loader)
    with _resolving():
        folder = Path(config.hydra.run.dir)
    snapshot = find_snapshot(folder)
    if snapshot is None:
        return replace(_resolve_run(config, loader), conf_files=loader.used)
    loader = Loader(snapshot)
    as_it_began = _resolve_run(_load(overrides, loader), loader)
    tell_of_changed_defaults(loader, folder, "hydra.run.dir")
    return replace(as_it_began, folder=folder)


def _load(overrides: Sequence[str], loader: Loader) -> DictConfig:
    config = loader.load_configuration(ROOT_CONFIG, list(overrides), RunMode.RUN)
    HydraConfig.instance().set_config(config)
    return config


def _resolve_run(config: DictConfig, loader: Loader) -> Composed:
    return resolve(config, config.hydra, loader, "run")


@contextmanager
def _resolving() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(f"The config cannot be resolved: {short(error)}") from None


def tell_of_changed_defaults(loader: Loader, folder: Path, folder_key: str) -> None:
    if names := loader.outdated():
        notice(
            f"{folder} keeps the defaults that it began with, although these files of conf/ have changed since: "
            f"{', '.join(names)}. To use them as they are today, set another {folder_key}."
        )


def resolve(composed: DictConfig, hydra: Any, loader: Loader, mode: str) -> Composed:
    """Turn Hydra's config into plain values that need neither conf/ nor the working folder."""
    with _resolving():
        # The format is no setting, so no YAML file decides it. A config of format 1 has no such key.
        config: dict[str, Any] = {"format": loader.format} if loader.format > 1 else {}
        for key in composed:
            if key not in ("hydra", "presets", "format"):
                value = composed[key]
                is_container = OmegaConf.is_config(value)
                config[str(key)] = (
                    OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_container else value
                )
        folder = Path(hydra.run.dir if mode == "run" else hydra.runtime.output_dir)
    for group in ("data", "model"):
        _section(config, group).pop("requires", None)
        refuse_unknown(
            _section(config, group).pop("suggested", None) or {}, loader.suggestions(), f"{group}.suggested."
        )
    _make_paths_absolute(config)
    stages = _section(config, "refresh").get("stages") or []
    convert(stages, list, "refresh.stages")  # only checked: the stages are changed in place below, and it gives a copy
    for holder, key in [(_section(config, "padding"), "eval"), *((each, "padding") for each in stages)]:
        if isinstance(holder, dict) and holder.get(key) is not None:
            holder[key] = _spell_out_option(holder[key], _section(config, "padding"), loader)
    config["choice"] = {group: option for group, option in hydra.runtime.choices.items() if "/" not in group and option}
    config["choice"] = dict(sorted(config["choice"].items()))
    return Composed(config, list(hydra.overrides.task), folder)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}


def _spell_out_option(patch: Any, base: dict[str, Any], loader: Loader) -> Any:
    """`fixed` or `{option: fixed, ...}` as that option's `_target_` and own keys, so a saved config needs no conf/."""
    patch = {"option": patch} if isinstance(patch, str) else patch
    if not isinstance(patch, dict) or "option" not in patch:
        return patch
    option = patch.pop("option")
    loader.check_option("padding", option)
    other = loader.load_configuration(ROOT_CONFIG, [f"padding={option}"], RunMode.RUN).padding
    own = {key: other[key] for key in other if key == "_target_" or key not in base}
    return {**OmegaConf.to_container(OmegaConf.create(own), resolve=True), **patch}  # type: ignore[dict-item]


def _make_paths_absolute(config: dict[str, Any]) -> None:
    """So that a run can be resumed from any folder. Hub ids and URLs stay."""

    def visit(node: Any) -> None:
        if isinstance(node, dict):
            for key in ("path", "val_path", "test_path"):
                if isinstance(path := node.get(key), str) and path and "://" not in path and not is_hub_id(path):
                    node[key] = _absolute(path)
            for value in node.values():
                visit(value)

    visit(config.get("data"))
    model, tokenizer = _section(config, "model"), _section(config, "tokenizer")
    for section, key in ((config, "cache_dir"), (model, "vectors")):
        if isinstance(section.get(key), str):
            section[key] = _absolute(section[key])
    for section in (model, tokenizer):
        if isinstance(section.get("name"), str) and (Path(section["name"]).expanduser() / "config.json").is_file():
            section["name"] = _absolute(section["name"])


def _absolute(path: str) -> str:
    expanded = Path(path).expanduser()
    is_pattern = glob.has_magic(path) and not expanded.exists()
    return str(Path(glob.escape(str(Path.cwd()))) / expanded if is_pattern else expanded.absolute())


def with_values(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of a saved config with plain KEY=VALUE overrides set in it."""
    config = thaw(config)
    for override in map(parse, overrides):
        *path, last = override.key_or_group.split(".")
        require(override.key_or_group != "format", "format is not a setting.")
        if not path and isinstance(config.get(last), dict):
            raise UsageError(
                f"{override.input_line}: options cannot be picked here. Set single keys, as in {last}.KEY=VALUE."
            )
        node = config
        for name in path:
            node[name] = dict(_section(node, name))
            node = node[name]
        node[last] = override.value()
    _make_paths_absolute(config)
    return config
