"""Lightning comes as two packages, which do not accept each other's classes. Telling them apart imports neither."""

from typing import Any

from runner.errors import require


def refuse_other_lightning(target: Any, key: str) -> None:
    """Refuse a class, or a `_target_`'s dotted name, that comes from the package `lightning`."""
    if isinstance(target, type):
        name, paths = target.__name__, [parent.__module__ for parent in target.__mro__]
    else:
        name, paths = str(target), [str(target)]
    require(
        not any(path.startswith("lightning.") for path in paths),
        f"{key}: {name} is built on lightning.pytorch, and runner uses pytorch_lightning. Change `lightning.pytorch` "
        "to `pytorch_lightning` in the import or the _target_, as in `import pytorch_lightning as L`.",
    )
