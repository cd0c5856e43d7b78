"""Every random choice derives from a seed, a purpose and a position, so no generator is ever shared or saved."""

import enum

import numpy as np


class Purpose(enum.IntEnum):
    """Stored runs resume through these numbers: add to them, never renumber."""

    FIT_SUBSET = 0
    WINDOW_ROWS = 1
    WINDOW_ORDER = 2
    TRANSFORM = 3
    PLAN = 4
    BATCH_TRANSFORM = 5
    INITIAL_WEIGHTS = 6
    STEP = 7
    SAMPLING = 8
    STREAM = 9
    FIELDS = 10


def _sequence(seed: int, purpose: Purpose, position: tuple[int, ...]) -> np.random.SeedSequence:
    # As entropy, [1, 2] and [1, 2, 0] would be the same seed; as a spawn key they differ.
    return np.random.SeedSequence(seed, spawn_key=(int(purpose), *map(int, position)))


def generator(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, position))


def integer_seed(seed: int, purpose: Purpose, *position: int) -> int:
    """Return 32 bits, for libraries that keep a generator of their own."""
    return int(_sequence(seed, purpose, position).generate_state(1)[0])
