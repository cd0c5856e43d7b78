"""Sets the values of KEY=VALUE overrides in a config that Hydra has composed."""

from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.config.overrides import escaped, value_of
from runner.config.removal import remove
from runner.errors import require

_ALTERNATIVES = ("batch_size", "batch_tokens")


def set_values(config: DictConfig, overrides: list[Override]) -> None:
    for override in overrides:
        group, _, key = override.key_or_group.rpartition(".")
        if key == "_target_" and group in config and config[group].get(key) != override.value():
            config[group] = {}  # the option's other keys were for another target
    given = {override.key_or_group for override in overrides if override.value() is not None}
    # A whole list before a key inside it, in whatever order they come: Optuna puts the searched keys first.
    for override in sorted(overrides, key=lambda override: override.key_or_group.count(".")):
        key = override.key_or_group
        require(not {"suggested", "requires", "presets", "choice"} & set(key.split(".")), f"{key} is not a setting.")
        require(key != "format", "format is not a setting.")
        *path, last = key.split(".")
        parent = _container_at(config, path, key)
        place = _place_in(parent, last, key)
        if override.is_delete():
            remove(parent, place, override)
        elif isinstance(value := value_of(override), dict) and isinstance(OmegaConf.select(parent, last), DictConfig):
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
            node[place] = escaped(OmegaConf.to_container(child, resolve=True))  # a copy, so the change stays here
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
    """Keep batch_size or batch_tokens: the command line beats a file, which beats what the data suggests."""

    def strength(key: str) -> int:
        return 2 if f"padding.{key}" in given else 0 if OmegaConf.is_interpolation(padding, key) else 1

    if all(padding.get(key) is not None for key in _ALTERNATIVES):
        weaker, stronger = sorted(_ALTERNATIVES, key=strength)
        if strength(weaker) < strength(stronger):
            padding[weaker] = None
