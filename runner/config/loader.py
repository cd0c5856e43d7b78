"""Hydra's loader, with the user's ./conf in front of ours, and with values applied by our own rules.

Hydra picks the options. Values are set by us, with or without a `+`, and `build` then checks every key against the code
that reads it. Sweepers and launchers compose through this class too, so a job's config is that of a single run.
"""

import copy
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import yaml
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config import init_from
from runner.config.hydra_private import HookedLoader, create_config_search_path, get_overrides_dirname
from runner.config.hydra_setup import refuse_logging_option, refuse_unused, set_up_hydra
from runner.config.init_from import inherit_settings, take_earlier_run
from runner.config.overrides import escaped, override_key, parse
from runner.config.search_path import DEFAULT_ROOT, ROOT_CONFIG, Root
from runner.config.values import set_values
from runner.errors import UsageError, nearest, require
from runner.runs.folder import flatten, read_versioned
from runner.runs.migrate import stamped, with_todays_names
from runner.runs.yaml_aliases import refuse_alias_nest

_PACKAGE = Path(__file__).parents[1]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
_ONE_OPTION = ("data", "tokenizer", "padding", "refresh", "model", "optim", "trainer")
_PLACES = ("hydra.run.dir=", "hydra.sweep.dir=")
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}  # Hydra's option `none`
_PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


class Loader(HookedLoader):
    """Looks for each file in the user's folders, then in the `snapshot` of a stored run or sweep, then in our conf/."""

    def __init__(self, snapshot: Path | None = None, root: Root = DEFAULT_ROOT) -> None:
        set_up_hydra()
        self.snapshot: dict[str, Any] = read_versioned(snapshot) if snapshot else stamped({"files": {}})
        self.root, self.saved_run = root, root.saved_run()
        self.stored: dict[str, str] = self.snapshot["files"]
        self.used: dict[str, str] = {}  # the text of each file of ours that has been composed from, by its name
        self.own_values: dict[str, Any] = {}  # what the user's own files set in the latest config, by dotted key
        self._hydra_lines: list[str] = []  # what Hydra itself was given for the latest config
        self._groups: set[str] = set()  # those that the latest config has an option of
        self._several_loggers: list[str | None] = []
        self._merged: dict[tuple[Any, ...], tuple[DictConfig, dict[str, Any], set[str]]] = {}
        own = [folder for folder in root.folders() if folder.resolve() != BUILT_IN.resolve()]
        checkouts = [folder for folder in own if folder.name == "conf" and (folder / "../runner/__main__.py").is_file()]
        self.folders = [*own, BUILT_IN]
        search_path = create_config_search_path(str(BUILT_IN))
        sources = [("user", f"file://{folder}") for folder in own if folder not in checkouts]
        sources += [("snapshot", f"snapshot://{snapshot}")] if snapshot else []
        sources += [("checkout", f"file://{folder}") for folder in checkouts]  # their conf/ holds our defaults
        for provider, path in sources:
            search_path.prepend(provider, path, anchor="main")
        super().__init__(search_path)

    def for_options(self) -> "Loader":
        """Return a loader of the same files that composes from runner.yaml, also if this one is of a run's config."""
        other = copy.copy(self)
        other.saved_run, other._merged = None, {} if self.saved_run else self._merged
        return other

    def files_to_merge(self, defaults: list[ResultDefault]) -> list[ResultDefault]:
        """Put runner.yaml's own keys under a primary config that does not list it."""
        self.own_values = {}
        self._groups = {str(default.override_key) for default in defaults}
        self._groups |= {str(default.config_path).rpartition("/")[0] for default in defaults}
        loggers = [default.config_path for default in defaults if default.package == "logger"]
        children = [default for default in defaults if default.parent in loggers]
        inherited = [child.config_path for child in children if child.parent != child.config_path]
        picked = [path for path in loggers if path not in inherited]
        self._several_loggers = picked if len(picked) > 1 else []
        if any(default.config_path == ROOT_CONFIG for default in defaults):
            return defaults
        hydras = [default for default in defaults if str(default.config_path).startswith("hydra/")]
        base = ResultDefault(config_path=ROOT_CONFIG, package="", is_self=True)
        return [*hydras, base, *(default for default in defaults if default not in hydras)]

    def check_file(self, file: Path) -> None:
        refuse_alias_nest(file.read_text(encoding="utf-8", errors="replace"), file)

    def load_file(self, default: ResultDefault, load: Callable[[], ConfigResult]) -> ConfigResult:
        loaded, name = load(), f"{str(default.config_path).removesuffix('.yaml')}.yaml"
        if loaded.provider == "snapshot":
            self.used[name] = self.stored[name]
        elif loaded.provider in ("main", "checkout"):
            self.used[name] = (Path(loaded.path.removeprefix("file://")) / name).read_text(encoding="utf-8")
        if self.saved_run and default.primary:
            picked = {override_key(line) for line in self._hydra_lines}
            kept = {key: value for key, value in self.saved_run.items() if key not in picked}
            return replace(loaded, config=OmegaConf.create(escaped(kept)))
        if self.saved_run and default.config_path == ROOT_CONFIG:  # today's defaults must not reach a saved config
            return replace(loaded, config=OmegaConf.masked_copy(loaded.config, "hydra"))  # type: ignore[arg-type]
        if default.package == "logger" and self._several_loggers:
            loaded = self._under_its_name(default, loaded)
        is_own = loaded.provider == "user" or loaded.provider.startswith("hydra.searchpath")
        if is_own and not (BUILT_IN / name).is_file():  # a copy of a file of ours lists defaults, as ours does
            self.own_values |= flatten(OmegaConf.to_container(loaded.config))  # type: ignore[arg-type]
            file = Path(loaded.path.removeprefix("file://")) / name
            if not self.stored and file.is_file():
                refuse_logging_option(file.read_text(encoding="utf-8"))
        return loaded

    def _under_its_name(self, default: ResultDefault, loaded: ConfigResult) -> ConfigResult:
        """Move one of `logger=[wandb,csv]` to logger.wandb, since merged loggers would overwrite each other."""
        values: Any = OmegaConf.to_container(OmegaConf.select(loaded.config, "logger"))
        if all(isinstance(value, dict) and "_target_" in value for value in values.values()):
            return loaded
        option = default.parent if default.parent in self._several_loggers else default.config_path
        return replace(loaded, config=OmegaConf.create({"logger": {Path(str(option)).stem: values}}))

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        """List what glob(*) and tab completion offer."""
        return _offered(super().get_group_options(group_name, results_filter, config_name or self.root.name, overrides))

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        self.load_configuration(config_name, overrides, run_mode)
        return super().compute_defaults_list(config_name, self._hydra_lines, run_mode)

    def outdated(self) -> list[str]:
        """Return the names of the snapshot's files in use whose settings are not those of today's conf/."""

        def settings(text: str) -> Any:
            return with_todays_names(OmegaConf.to_container(OmegaConf.create(text)))

        names = []
        for name in sorted(self.used.keys() & self.stored.keys()):
            file = next((folder / name for folder in self.folders if (folder / name).is_file()), None)
            text = file.read_text(encoding="utf-8") if file else ""
            if text != self.stored[name] and settings(text) != settings(self.stored[name]):
                names.append(name)
        return names

    def options(self) -> dict[str, list[str]]:
        """Return the options of each group."""
        groups = [group for group in self.repository.get_group_options("", ObjectType.GROUP) if group != "hydra"]
        return {group: names for group in groups if (names := _offered(self.repository.get_group_options(group)))}

    @cached_property
    def suggestions(self) -> list[str]:
        """The names that some option reads with ${suggested:NAME}."""
        texts = [file.read_text(errors="replace") for folder in self.folders for file in folder.glob("**/*.yaml")]
        return sorted(set(re.findall(r"\$\{suggested:\s*(\w+)", "".join([*texts, *self.stored.values()]))))

    def check_option(self, group: str, option: Any, files: Any) -> None:
        if not files.config_exists(f"{group}/{option}"):
            known = _offered(files.get_group_options(group))
            raise UsageError(f"There is no option {group}={option}. {nearest(option, known)}")

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        set_up_hydra()  # a launcher's process has none yet
        parsed = [parse(line) for line in overrides]
        task = [override for override in parsed if not override.is_hydra_override()]
        of_hydra = [str(override.input_line) for override in parsed if override.is_hydra_override()]
        appended: set[str] = set()

        def compose(choices: dict[str, Any], removed: Collection[str] = ()) -> DictConfig:
            picked = {f"+{group}" if group in appended else group: option for group, option in choices.items()}
            lines = [f"{key}={_as_typed(option)}" for key, option in picked.items() if option]
            self._hydra_lines = [*lines, *(f"{group}=[]" for group in removed), *of_hydra]
            try:
                return self._merge_files(config_name, run_mode, from_shell, validate_sweep_overrides)
            except HydraException as error:
                # Whether a group is in the defaults, or needs a +, can depend on the experiment that was picked.
                absent = {group for group in choices.keys() - appended if f"use +{group}=" in str(error)}
                if not absent:
                    raise
                appended.update(absent)
                return compose(choices, removed)

        try:
            chosen, values = self._split(task, self.search(config_name, of_hydra))
            config = self._pick_and_set(compose, chosen, values)
            self._settle_hydra_keys(config, of_hydra)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            said = short_message(error.__cause__ or error)
            hints = [
                f" If it is not installed: pip install {name}" for place, name in _PLUGINS.items() if place in said
            ]
            raise UsageError(f"The config cannot be composed: {said}{''.join(hints)}") from None
        config.hydra.overrides.task = [override.input_line for override in task]
        naming = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            task, naming.exclude_keys, naming.item_sep, naming.kv_sep
        )
        return config

    def _merge_files(self, config_name: str | None, run_mode: RunMode, *flags: bool) -> DictConfig:
        """Have Hydra merge the picked options' files, and only once for the jobs of a sweep that pick the same."""
        key = (config_name, run_mode, *flags, *self._hydra_lines)
        if key not in self._merged:
            config = super().load_configuration(config_name, self._hydra_lines, run_mode, *flags)
            self._merged[key] = config, self.own_values, self._groups
        config, self.own_values, self._groups = self._merged[key]
        return copy.deepcopy(config)

    def _pick_and_set(
        self, compose: Callable[..., DictConfig], chosen: dict[str, Any], values: list[Override]
    ) -> DictConfig:
        """Compose the `chosen` options with those that an earlier run or the model brings, and then set the values."""
        config, earlier = compose(chosen), None
        if not self.saved_run:  # a run's config.yaml has inherited already
            earlier, values = take_earlier_run(config, values)
        if earlier:
            options = {group: earlier.option(group) for group in init_from.SECTIONS if group not in chosen}
            chosen |= {group: option for group, option in options.items() if option in self.options()[group]}
            config = compose(chosen)
        if removed := [group for group, option in chosen.items() if not option and group in self._groups]:
            config = compose(chosen, removed)
        for group, needed in (OmegaConf.select(config, "model.requires") or {}).items():
            model = config.hydra.runtime.choices.get("model")
            allowed = list(needed) if isinstance(needed, ListConfig) else [needed]  # the first is the default
            option = chosen.get(group, allowed[0])
            require(option in allowed, f"model={model} needs {group}={allowed[0]}. Remove {group}={option}.")
            if config.hydra.runtime.choices.get(group) != option:
                chosen[group] = option
                config = compose(chosen, removed)
        # A preset cannot set data.fallback as a plain value, since data with no sample has no such key.
        if (fallback := OmegaConf.select(config, "presets.fallback")) and "fallback" in (config.get("data") or {}):
            config.data.fallback = fallback
        with open_dict(config):
            for group, option in chosen.items():  # Hydra records no list of options
                config.hydra.runtime.choices[group] = option or None
                if self.saved_run and not option and group in config:
                    config[group] = {}
            if self.saved_run and "origin" in config.data and any(map(_moves_the_data, values)):
                config.data.origin = None
            if earlier:
                inherit_settings(config, earlier, values, self.options())
            set_values(config, values)
        return config

    def _settle_hydra_keys(self, config: DictConfig, of_hydra: list[str]) -> None:
        """Turn Hydra's default logging off, and refuse the settings under `hydra` that a run would ignore."""
        given = [*self.own_values, *of_hydra]
        for name in ("job_logging", "hydra_logging"):  # where the primary config does not list runner.yaml
            is_set = any(key.startswith(f"hydra.{name}") for key in given)
            if config.hydra.runtime.choices.get(f"hydra/{name}") == "default" and not is_set:
                config.hydra[name] = _NO_LOGGING
        # A stored run's own settings were checked as it began.
        if not self.stored or any(not line.startswith(_PLACES) for line in of_hydra):
            refuse_unused(config.hydra, given)

    def _split(self, overrides: list[Override], files: Any) -> tuple[dict[str, Any], list[Override]]:
        """Return the option or options picked for each group, and the overrides that set values."""
        chosen, values = {}, []
        for override in filterfalse(Override.is_sweep_override, overrides):
            group = override.key_or_group
            known = _offered(files.get_group_options(group))
            option = None if override.is_delete() else override.value()
            if not known or isinstance(option, dict):
                require(override.package is None, f"{override.input_line}: there is no group '{group}'.")
                values.append(override)
                continue
            require(
                not self.saved_run or group in ("logger", "callbacks", "cluster", "search"),
                f"{override.input_line}: a run's config.yaml has its options spelled out, so no other can be picked. "
                "Set single keys, as in optim.lr=0.1.",
            )
            require(
                option or group not in (*_ONE_OPTION, "logger") or override.package,
                f"{group} cannot be null or removed. Pick one of: {', '.join(known)}.",
            )
            names = option if isinstance(option, list) else [] if option is None else [option]
            require(len(names) < 2 or group not in _ONE_OPTION, f"{group} takes one option. To try several, use -m.")
            for name in names:
                self.check_option(group, name, files)
            key = f"{group}@{override.package}" if override.package else group
            chosen[key] = str(names[0]) if len(names) == 1 else list(map(str, names))
        return chosen, values


def _offered(names: list[str]) -> list[str]:
    """Leave out the files that start with an underscore, which hold what options share."""
    return [name for name in names if not name.startswith("_")]


def _as_typed(option: str | list[str]) -> str:
    return f"[{','.join(map(_as_typed, option))}]" if isinstance(option, list) else f"'{option}'"


def _moves_the_data(override: Override) -> bool:
    return bool(re.fullmatch(r"data\.(.*\.)?(path|hub|fallback|sources)", override.key_or_group))


def short_message(error: BaseException) -> str:
    """Return a library's message without its search paths and object types."""
    lines = str(error).partition("Config search path")[0].strip().splitlines()
    return " ".join(line.strip() for line in lines if line.strip() and "object_type=" not in line)
