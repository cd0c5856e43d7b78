"""A user's own top-level keys, such as `width` in `model.hidden=${width}`, which exist only to be interpolated."""

import copy
import re
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.errors import require
from runner.runs.folder import flatten


def variables_in_use(config: DictConfig, names: Collection[str], typed: Collection[str], texts: str) -> list[str]:
    """Return those of the top-level `names` that something reads. The others are typos, and are refused later.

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
