"""Hydra's global state, which a call from the user's own program must hand back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.singleton import Singleton


@contextmanager
def hydra_left_as_found() -> Iterator[None]:
    """Restore Hydra's singletons and OmegaConf's resolvers afterwards, as Hydra's launchers carry them to a job."""
    state = Singleton.get_state()
    try:
        yield
    finally:
        Singleton.set_state(state)
