"""Sets and removes the values that overrides name, in a config whose options Hydra has composed."""

import re
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.config.overrides import escaped, value_of
from runner.errors import UsageError, nearest, require

_ALTERNATIVES = ("batch_size", "batch_tokens")
# The value that means "off", for the keys that have one. Elsewhere null is refused, or means "choose for me".
_OFF: dict[str, Any] = {
    **dict.fromkeys(["name", "monitor.patience", "checkpoint.every_n_steps", "checkpoint.every_n_minutes"]),
    **dict.fromkeys(f"data.{key}" for key in ["limit", "categorical", "numeric", "extra", "id", "group", "text"]),
    **dict.fromkeys(
        f"data.{key}" for key in ["pair", "class_weights", "folds", "fold", "hub", "row_weight", "order_by"]
    ),
    **dict.fromkeys(f"trainer.{key}" for key in ["max_steps", "max_time", "max_tokens", "gradient_clip_val"]),
    **dict.fromkeys(["trainer.val_check_interval", "trainer.profiler", "model.vectors", "optim.schedule"]),
    **dict.fromkeys(["padding.max_length", "padding.buckets", "padding.eval"]),
    **dict.fromkeys(["refresh.transforms", "refresh.batch_transforms", "refresh.stages", "data.drop_labels"], ()),
    **dict.fromkeys(["optim.warmup", "optim.weight_decay", "model.dropout"], 0.0),
    "logger.tags": (),
    "optim.arguments": {},
    "optim.decay": "none",
    "refresh.every_n_epochs": 0,
}
# Mappings whose entries the user names, or which patch other settings.
_OPEN_MAPPING = re.compile(
    r"callbacks|data\.(sources|class_weights|normalize\.replace)|optim\.(arguments|groups.*)|model\.inputs"
    r"|padding\.eval|refresh\.stages\.\d+(\.padding|\.data)?"
)


def set_values(config: DictConfig, overrides: list[Override]) -> None:
    for override in overrides:
        group, _, key = override.key_or_group.rpartition(".")
        target = override.value() if key == "_target_" else None
        if not group and isinstance(override.value(), dict):  # a whole section, as in logger={_target_:...}
            group, target = key, override.value().get("_target_")  # type: ignore[union-attr]
        if target and OmegaConf.is_dict(config.get(group)) and config[group].get("_target_") != target:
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
            _remove(parent, place, override)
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


def _remove(parent: DictConfig | ListConfig, place: Any, override: Override) -> None:
    """Apply `~key`. Dropping a key of ours would bring its default back unseen, so it is switched off or refused."""
    key, entries = override.key_or_group, parent
    if isinstance(parent, DictConfig):
        require(place in parent, f"~{key}: there is no such key. {nearest(place, parent)}")
    if (expected := override.value()) is not None:
        require(entries[place] == expected, f"{override.input_line}: {key} is {entries[place]}. Write ~{key} alone.")
    if isinstance(parent, ListConfig) or _is_the_users(parent, place, key):
        del entries[place]
    elif key in _OFF:
        entries[place] = _OFF[key]
    else:
        raise UsageError(f"~{key} would not switch {key} off, since a default would apply. Set {key}=VALUE instead.")


def _is_the_users(parent: DictConfig, place: str, key: str) -> bool:
    """Tell whether this is an entry that the user named, or an argument of the user's own code."""
    holder, child = key.rpartition(".")[0], parent[place]
    is_one_of_several_loggers = holder == "logger" and OmegaConf.is_dict(child) and "_target_" in child
    has_own_target = not str(parent.get("_target_", "runner.")).startswith("runner.")
    return bool(_OPEN_MAPPING.fullmatch(holder)) or is_one_of_several_loggers or has_own_target
