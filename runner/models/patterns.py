"""The patterns by which `optim.groups` and `model.freeze` name parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from runner.errors import nearest


def matches(pattern: str, name: str) -> bool:
    """Match a glob to whole parts of a dotted name: `head` matches `net.head.bias`, and not `heads.bias`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def patterns_like(pattern: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the patterns which would match something, with as many dotted parts as this one."""
    paths = [name.split(".") for name in names]
    size = min(pattern.count(".") + 1, max(map(len, paths)))
    runs = (".".join(parts[start : start + size]) for parts in paths for start in range(len(parts) - size + 1))
    return nearest(pattern, dict.fromkeys(runs))
