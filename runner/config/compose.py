"""From overrides to one resolved config of plain values: what config.yaml holds, and all that the rest ever sees."""

import copy
import glob
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from runner.config.arguments import convert, refuse_unknown
from runner.config.frozen import freeze, thaw
from runner.config.loader import Loader, short_message
from runner.config.overrides import escaped, override_key, parse, value_of
from runner.config.search_path import DEFAULT_ROOT, ROOT_CONFIG, Root
from runner.console import notice
from runner.data.files.locate.listing import check_url
from runner.data.rows.hub import is_hub_id
from runner.errors import UsageError, require
from runner.runs import migrate
from runner.runs.folder import RunFolder, flatten

SECTIONS = (
    *("data", "tokenizer", "padding", "refresh", "model", "optim"),
    *("trainer", "monitor", "checkpoint", "samples", "logger"),
)
TOP_LEVEL = (
    *("format", "seed", "name", "init_from", "init_weights", "fork_from", "cache_dir"),
    *SECTIONS,
    *("loss", "baseline", "calibrate", "generate", "objective", "callbacks", "experiment", "choice"),
)
LAUNCH_CALLBACKS = "as_launched"  # the option of hydra/callbacks under which a run's snapshot keeps its own
_NOT_SETTINGS = ("hydra", "presets", "format", "choice", "search")


@dataclass(frozen=True)
class Composed:
    """A run's resolved config, which cannot be changed, with the overrides that gave it and the run's folder."""

    config: dict[str, Any]
    overrides: list[str]
    folder: Path
    conf_files: dict[str, str] = field(default_factory=dict)  # for a new run to keep as its snapshot
    from_own_files: frozenset[str] = frozenset()  # the keys whose values come from the user's own YAML
    variables: tuple[str, ...] = ()  # the user's top-level keys that were interpolated, which `config` leaves out
    root: Root = DEFAULT_ROOT
    source: DictConfig | None = field(default=None, compare=False, repr=False)  # as Hydra composed it, unresolved

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", freeze(self.config))

    def with_settings(self, section: str, values: dict[str, Any]) -> "Composed":
        return replace(self, config=self.config | {section: self.config[section] | values})

    @property
    def given(self) -> set[str]:
        """The keys that the user set, on the command line or in a file of their own."""
        return {override_key(line) for line in self.overrides} | self.from_own_files

    @property
    def asks_for_sweep(self) -> bool:
        return self.source is not None and self.source.hydra.mode == RunMode.MULTIRUN


def compose(overrides: Sequence[str], loader: Loader | None = None, root: Root = DEFAULT_ROOT) -> Composed:
    """Compose the config of one run from `overrides`, which have been through `quote_overrides`.

    If the run's folder holds a run already, the defaults are those that it began with, unless a `loader` is given.
    """
    if loader is not None:
        return _resolve_run(_load(overrides, loader), loader)
    loader = Loader(root=root)
    config = _load(overrides, loader)
    with _resolving():
        folder = Path(config.hydra.run.dir)
    snapshot = RunFolder(folder).snapshot()
    if snapshot is None:
        return replace(_resolve_run(config, loader), conf_files=loader.used | _callbacks_file(config))
    loader = Loader(snapshot, root)
    as_it_began = _resolve_run(_load(overrides, loader), loader)
    tell_of_changed_defaults(loader, folder, "hydra.run.dir")
    return replace(as_it_began, folder=folder)


def _load(overrides: Sequence[str], loader: Loader) -> DictConfig:
    config = loader.load_configuration(loader.root.name, list(overrides), RunMode.RUN)
    config.hydra.mode = config.hydra.mode or RunMode.RUN
    HydraConfig.instance().set_config(config)
    with _resolving(), read_write(config.hydra):
        config.hydra.runtime.output_dir = escaped(str(Path(config.hydra.run.dir).expanduser().absolute()))
    HydraConfig.instance().set_config(config)
    return config


def _callbacks_file(config: DictConfig) -> dict[str, str]:
    """Return the run's hydra.callbacks as a file for its snapshot, since config.yaml has no `hydra` section."""
    if not config.hydra.callbacks:
        return {}
    with _resolving():
        callbacks = escaped(OmegaConf.to_container(config.hydra.callbacks, resolve=True))
    return {f"hydra/callbacks/{LAUNCH_CALLBACKS}.yaml": yaml.safe_dump(callbacks, sort_keys=False)}


def _resolve_run(config: DictConfig, loader: Loader) -> Composed:
    from_own_files = frozenset() if loader.stored else _still_as_set(config, loader.own_values)  # checked as it began
    return replace(resolve(config, config.hydra, loader, "run"), from_own_files=from_own_files, source=config)


def _still_as_set(config: DictConfig, own_values: dict[str, Any]) -> frozenset[str]:
    """Return the keys of the user's files that hold a value which nothing has replaced."""
    final = flatten(OmegaConf.to_container(config)) if own_values else {}  # type: ignore[arg-type]
    return frozenset(
        key
        for key, value in own_values.items()
        if value is not None and final.get(key) == value and "${suggested:" not in str(value)
    )


@contextmanager
def _resolving() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(f"The config cannot be resolved: {short_message(error)}") from None


def tell_of_changed_defaults(loader: Loader, folder: Path, folder_key: str) -> None:
    if names := loader.outdated():
        notice(
            f"{folder} keeps the defaults that it began with, although these files of conf/ have changed since: "
            f"{', '.join(names)}. To use them as they are today, set another {folder_key}."
        )


def resolve(composed: DictConfig, hydra: Any, loader: Loader, mode: str) -> Composed:
    """Turn Hydra's config into plain values that need neither conf/ nor the working folder."""
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)  # as typed, with their interpolations
    unknown = [str(key) for key in composed if key not in (*TOP_LEVEL, *_NOT_SETTINGS)]
    variables = unknown  # a sweep's jobs were all checked before the first one started
    if mode == "run":
        typed = [override_key(line) for line in overrides]
        variables = _variables_in_use(composed, unknown, typed, str(loader.own_values))
    with _resolving():
        config: dict[str, Any] = {}
        for key in composed:
            if key not in (*_NOT_SETTINGS, *variables):
                value = composed[key]
                is_container = OmegaConf.is_config(value)
                config[str(key)] = (
                    OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_container else value
                )
        folder = Path(hydra.run.dir if mode == "run" else hydra.runtime.output_dir)
    require(
        "data" in config or loader.root.name == ROOT_CONFIG,
        f"{loader.root.name}.yaml picks no data. Begin it with `defaults: [{ROOT_CONFIG}, _self_]` to build on ours.",
    )
    for group in ("data", "model"):
        _section(config, group).pop("requires", None)
        refuse_unknown(_section(config, group).pop("suggested", None) or {}, loader.suggestions, f"{group}.suggested.")
    _make_paths_absolute(config)
    stages = _section(config, "refresh").get("stages") or []
    convert(stages, list, "refresh.stages")  # only checked: the stages are changed in place below, and it gives a copy
    for holder, key in [(_section(config, "padding"), "eval"), *((stage, "padding") for stage in stages)]:
        if isinstance(holder, dict) and holder.get(key) is not None:
            holder[key] = _spell_out_option(holder[key], _section(config, "padding"), loader)
    choices: Any = OmegaConf.to_container(hydra.runtime.choices)
    choices = (loader.saved_run or {}).get("choice", {}) | choices
    choices.pop("search", None)  # a trial is the same run with or without its search
    config["choice"] = {group: option for group, option in sorted(choices.items()) if "/" not in group and option}
    config = migrate.config(migrate.stamped(config, like=loader.saved_run or loader.snapshot))
    return Composed(config, overrides, folder, variables=tuple(variables), root=loader.root)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}


def _spell_out_option(patch: Any, base: dict[str, Any], loader: Loader) -> Any:
    """Replace `fixed` or `{option: fixed, ...}` by that option's own keys, so that a saved config needs no conf/."""
    patch = {"option": patch} if isinstance(patch, str) else patch
    if not isinstance(patch, dict) or "option" not in patch:
        return patch
    option = patch.pop("option")
    loader.check_option("padding", option, loader.repository)
    plain = loader.for_options()
    other = plain.load_configuration(ROOT_CONFIG, [f"padding={option}"], RunMode.RUN).padding
    own = {key: other[key] for key in other if key == "_target_" or key not in base}
    return {**OmegaConf.to_container(OmegaConf.create(own), resolve=True), **patch}  # type: ignore[dict-item]


def _make_paths_absolute(config: dict[str, Any]) -> None:
    """Make paths absolute, so that a run can be resumed from any folder. Hub ids and URLs stay."""

    def visit(node: Any) -> None:
        if isinstance(node, dict):
            for key in ("path", "val_path", "test_path"):
                if isinstance(path := node.get(key), str) and path and "://" not in path and not is_hub_id(path):
                    node[key] = _absolute(path)
            for value in node.values():
                visit(value)

    visit(config.get("data"))
    if isinstance(exclude := _section(config, "data").get("exclude"), str):
        config["data"]["exclude"] = _absolute(exclude)
    model, tokenizer = _section(config, "model"), _section(config, "tokenizer")
    for key in ("cache_dir", "init_from", "fork_from"):
        if isinstance(config.get(key), str):
            config[key] = _absolute(config[key])
    if isinstance(vectors := model.get("vectors"), str):
        check_url(vectors, "model.vectors")
        model["vectors"] = vectors if "://" in vectors else _absolute(vectors)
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
        require(not override.is_delete(), f"{override.input_line}: a key cannot be removed here. Set its value.")
        node[last] = value_of(override)
    _make_paths_absolute(config)
    return config


def _variables_in_use(config: DictConfig, names: Collection[str], typed: Collection[str], texts: str) -> list[str]:
    """Return those of the top-level `names` that are interpolated, as `width` is in `model.hidden=${width}`.

    The others are typos, and are refused later.

    A key that was `typed` on the command line has to reach a setting. For a key of a file it is enough that the user's
    files, whose `texts` these are, mention it, since an override may have replaced the setting that read it.
    """
    if not names:
        return []
    raw: Any = OmegaConf.to_container(config)
    of_hydra = str({key: value for key, value in raw.get("hydra", {}).items() if key not in ("overrides", "job")})
    settings = _settings(config, names)

    def is_read(key: str) -> bool:
        if _mentions(of_hydra if key in typed else of_hydra + texts, key):
            return True
        changed = copy.deepcopy(config)
        with open_dict(changed):
            OmegaConf.update(changed, key, "another value", merge=False)
        return bool(_settings(changed, names) != settings)

    used = []
    for name in names:
        keys = list(flatten({name: raw[name]}))
        unread = [key for key in keys if not is_read(key)]
        if unread != keys:
            require(not unread, f"Nothing reads {', '.join(unread)}. Check the spelling, or remove it.")
            used.append(name)
    return used


def _mentions(text: str, key: str) -> bool:
    return bool(re.search(rf"\$\{{(?:[^}}]*[:,])?[\s.]*{re.escape(key)}\s*[}},]", text))


def _settings(config: DictConfig, variables: Collection[str]) -> Any:
    try:
        values = {key: config[key] for key in config if key != "hydra" and key not in variables}
        return {
            key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            for key, value in values.items()
        }
    except OmegaConfBaseException:
        return None
