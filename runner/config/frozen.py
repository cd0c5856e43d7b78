"""A config that cannot be changed, so that the objects built from it and the saved config.yaml always agree."""

from collections.abc import Mapping
from typing import Any, NoReturn

import yaml


class FrozenDict(dict[str, Any]):
    """A dict that refuses changes. It stays a dict, so that JSON, YAML and W&B take it as it is."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A composed config cannot be changed. Make a changed copy with `config | {...}` or `thaw`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)  # pickle would otherwise fill an empty one key by key


yaml.SafeDumper.add_representer(FrozenDict, yaml.SafeDumper.represent_dict)


def freeze(value: Any) -> Any:
    """Return a copy in which every mapping is a FrozenDict."""
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(inner) for key, inner in value.items()})
    return [freeze(inner) for inner in value] if isinstance(value, list) else value


def thaw(value: Any) -> Any:
    """Return a copy made of plain dicts and lists, which its owner may change."""
    if isinstance(value, Mapping):
        return {key: thaw(inner) for key, inner in value.items()}
    return [thaw(inner) for inner in value] if isinstance(value, list) else value
