"""What `~key` does. Dropping a key of ours would bring its default back unseen, so it is switched off or refused."""

import re
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.errors import UsageError, nearest, require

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


def remove(parent: DictConfig | ListConfig, place: Any, override: Override) -> None:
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
