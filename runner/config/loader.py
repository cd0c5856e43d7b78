"""Hydra's loader, with the user's ./conf in front of ours, and with values applied by our own rules.

Hydra picks the options. Values are set here, with or without a `+`, and `build` then checks every key against the code
that reads it. Sweepers and launchers compose through this class too, so a job's config is that of a single run.
"""

import re
import secrets
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config.overrides import parse
from runner.config.snapshot import SnapshotSource
from runner.errors import UsageError, nearest, require
from runner.runs.folder import FORMAT, read_versioned

_PACKAGE = Path(__file__).parents[1]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
ROOT_CONFIG = "runner"  # not "config", which a user's own ./conf is likely to hold
_ALTERNATIVES = ("batch_size", "batch_tokens")
_PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


def _suggested(key: str, default: Any = None, *, _root_: DictConfig) -> Any:
    """${suggested:lr,0.001}: what the model, else the data, publishes for the other groups."""
    for group in ("model", "data"):
        published = OmegaConf.select(_root_, f"{group}.suggested")
        if published is not None and key in published:
            return published[key]
    return default


def register_resolvers() -> None:
    version.setbase("1.3")
    setup_globals()
    SourcesRegistry.instance().register(SnapshotSource)
    JobRuntime().set("name", "runner")
    OmegaConf.register_new_resolver("suggested", _suggested, replace=True)
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(2), replace=True, use_cache=True)


class Loader(ConfigLoaderImpl):
    """Looks for each file in the user's ./conf, then in the `snapshot` of a stored run or sweep, then in our conf/."""

    def __init__(self, snapshot: Path | None = None) -> None:
        register_resolvers()
        stored: dict[str, Any] = read_versioned(snapshot) if snapshot else {"format": FORMAT, "files": {}}
        self.format: int = stored["format"]
        self.stored: dict[str, str] = stored["files"]
        self.used: dict[str, str] = {}  # the text of each file of ours that has been composed from, by its name
        self.folders = [BUILT_IN]
        search_path = create_config_search_path(str(BUILT_IN))
        own = Path.cwd() / "conf"
        has_own = own.is_dir() and own.resolve() != BUILT_IN.resolve()
        is_a_checkout = (own.parent / "runner" / "__main__.py").is_file()  # then ./conf holds our defaults
        if has_own:
            self.folders.insert(0, own)
            search_path.prepend("checkout" if is_a_checkout else "user", f"file://{own}", anchor="main")
        if snapshot:
            behind = "checkout" if has_own and is_a_checkout else "main"
            search_path.prepend("snapshot", f"snapshot://{snapshot}", anchor=behind)
        super().__init__(search_path)

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        loaded = super()._load_single_config(default, repo)
        name = f"{default.config_path.removesuffix('.yaml')}.yaml"
        if loaded.provider == "snapshot":
            self.used[name] = self.stored[name]
        elif loaded.provider in ("main", "checkout"):
            self.used[name] = (Path(loaded.path.removeprefix("file://")) / name).read_text(encoding="utf-8")
        return loaded

    def outdated(self) -> list[str]:
        """Return the names of the snapshot's files in use whose settings are not those of today's conf/."""

        def settings(text: str) -> Any:
            return OmegaConf.to_container(OmegaConf.create(text))

        names = []
        for name in sorted(self.used.keys() & self.stored.keys()):
            file = next((folder / name for folder in self.folders if (folder / name).is_file()), None)
            text = file.read_text(encoding="utf-8") if file else ""
            if text != self.stored[name] and settings(text) != settings(self.stored[name]):
                names.append(name)
        return names

    def options(self) -> dict[str, list[str]]:
        """Return the options of each group. Files that start with an underscore hold what options share."""
        files = [file for folder in self.folders for file in folder.glob("*/*.yaml")]
        files += [Path(name) for name in self.stored if name.count("/") == 1]
        found: dict[str, set[str]] = {}
        for file in files:
            if not file.name.startswith("_"):
                found.setdefault(file.parent.name, set()).add(file.stem)
        return {group: sorted(names) for group, names in sorted(found.items()) if group != "hydra"}

    def suggestions(self) -> list[str]:
        """Return the names that some option reads with ${suggested:NAME}."""
        texts = [file.read_text(errors="replace") for folder in self.folders for file in folder.glob("**/*.yaml")]
        return sorted(set(re.findall(r"\$\{suggested:\s*(\w+)", "".join([*texts, *self.stored.values()]))))

    def check_option(self, group: str, option: Any) -> None:
        known, name = self.options()[group], f"{group}/{option}.yaml"
        if name not in self.stored and not any((folder / name).is_file() for folder in self.folders):
            raise UsageError(f"There is no option {group}={option}. {nearest(option, known)}")

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        register_resolvers()  # a launcher's process has none yet
        parsed, groups = [parse(line) for line in overrides], self.options()
        task = [each for each in parsed if not each.is_hydra_override()]
        picks = [each for each in task if each.key_or_group in groups and not each.is_sweep_override()]
        values = [each for each in task if each.key_or_group not in groups and not each.is_sweep_override()]
        chosen = {each.key_or_group: None if each.is_delete() else each.value() for each in picks}
        for group, option in chosen.items():
            if option is not None:
                self.check_option(group, option)
        appended: set[str] = set()

        def compose(choices: dict[str, Any]) -> DictConfig:
            lines = [f"{'+' * (group in appended)}{group}={option}" for group, option in choices.items() if option]
            lines += [str(each.input_line) for each in parsed if each.is_hydra_override()]
            try:
                return ConfigLoaderImpl.load_configuration(
                    self, config_name, lines, run_mode, from_shell, validate_sweep_overrides
                )
            except HydraException as error:
                # Whether a group is in the defaults, or needs a +, can depend on the experiment that was picked.
                absent = {group for group in choices.keys() - appended if f"use +{group}=" in str(error)}
                if not absent:
                    raise
                appended.update(absent)
                return compose(choices)

        try:
            config = compose(chosen)
            for group in (group for group, option in chosen.items() if option is None):
                require(
                    config.hydra.runtime.choices.get(group) is None,
                    f"{group} cannot be null or removed. Pick one of: {', '.join(groups[group])}.",
                )
            for group, needed in (OmegaConf.select(config, "model.requires") or {}).items():
                model = config.hydra.runtime.choices.model
                allowed = list(needed) if isinstance(needed, ListConfig) else [needed]  # the first is the default
                option = chosen.get(group, allowed[0])
                require(option in allowed, f"model={model} needs {group}={allowed[0]}. Remove {group}={option}.")
                if config.hydra.runtime.choices[group] != option:
                    config = compose(chosen := chosen | {group: option})
            # Not a plain value in the preset's file, since data with no sample has no such key.
            if (fallback := OmegaConf.select(config, "presets.fallback")) and "fallback" in (config.get("data") or {}):
                config.data.fallback = fallback
            with open_dict(config):
                _set_values(config, values)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            said = short(error.__cause__ or error)
            hints = [
                f" If it is not installed: pip install {name}" for place, name in _PLUGINS.items() if place in said
            ]
            raise UsageError(f"The config cannot be composed: {said}{''.join(hints)}") from None
        config.hydra.overrides.task = [each.input_line for each in task]
        naming = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            task, naming.exclude_keys, naming.item_sep, naming.kv_sep
        )
        return config


def short(error: BaseException) -> str:
    """A library's message without its search paths and object types."""
    lines = str(error).partition("Config search path")[0].strip().splitlines()
    return " ".join(line.strip() for line in lines if line.strip() and "object_type=" not in line)


def _set_values(config: DictConfig, overrides: list[Override]) -> None:
    for each in overrides:
        group, _, key = each.key_or_group.rpartition(".")
        if key == "_target_" and group in config and config[group].get(key) != each.value():
            config[group] = {}  # the option's other keys were for another target
    given = {each.key_or_group for each in overrides if each.value() is not None}
    # A whole list before a key inside it, in whatever order they come: Optuna puts the searched keys first.
    for each in sorted(overrides, key=lambda each: each.key_or_group.count(".")):
        key = each.key_or_group
        require(not {"suggested", "requires", "presets", "choice"} & set(key.split(".")), f"{key} is not a setting.")
        require(key != "format", "format is not a setting.")
        *path, last = key.split(".")
        parent = _container_at(config, path, key)
        place = _place_in(parent, last, key)
        if each.is_delete():
            require(isinstance(place, int) or place in parent, f"~{key}: there is no such key. {nearest(last, parent)}")
            del parent[place]
        elif isinstance(value := each.value(), dict) and isinstance(OmegaConf.select(parent, last), DictConfig):
            parent[place] = OmegaConf.merge(OmegaConf.to_container(parent[place]), value)
        else:
            parent[place] = value
    _clear_the_other_batch_limit(config.get("padding") or {}, given)


def _container_at(config: Any, path: list[str], key: str) -> Any:
    node = config
    for name in path:
        place = _place_in(node, name, key)
        child = node[place] if isinstance(place, int) else node.get(place)
        if isinstance(child, DictConfig | ListConfig) and OmegaConf.is_interpolation(node, place):
            node[place] = OmegaConf.to_container(child, resolve=True)  # a copy, so that the change stays here
        elif not isinstance(child, DictConfig | ListConfig):
            # padding.eval=fixed padding.eval.side=left
            node[place] = {"option": child} if isinstance(child, str) and name in ("eval", "padding") else {}
        node = node[place]
    return node


def _place_in(container: Any, name: str, key: str) -> Any:
    if not isinstance(container, ListConfig):
        return name
    require(
        name.isdigit() and int(name) < len(container), f"{key}: that list has {len(container)} entries, counted from 0."
    )
    return int(name)


def _clear_the_other_batch_limit(padding: Any, given: set[str]) -> None:
    """The command line beats a file, and a file beats what the data suggests."""

    def strength(key: str) -> int:
        return 2 if f"padding.{key}" in given else 0 if OmegaConf.is_interpolation(padding, key) else 1

    if all(padding.get(key) is not None for key in _ALTERNATIVES):
        weaker, stronger = sorted(_ALTERNATIVES, key=strength)
        if strength(weaker) < strength(stronger):
            padding[weaker] = None
