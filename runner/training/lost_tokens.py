"""Tells the user when a length limit keeps a real share of the text from the model."""

import numpy as np

from runner.console import notice
from runner.data.padding import Padding

_SHARE_WORTH_TELLING = 0.01


def tell_of_lost_tokens(lengths: np.ndarray, padding: Padding, rows: str, section: str) -> bool:
    """Warn of truncation, and return whether there was any to tell. `lengths` is [items, fields], before it."""
    key = f"{section}.max_length"
    lost = lengths - padding.kept(lengths)
    if lost.sum() <= _SHARE_WORTH_TELLING * lengths.sum():
        return False
    notice(
        f"{key} cuts off {lost.sum() / lengths.sum():.0%} of the tokens of the {rows}, and shortens "
        f"{lost.any(axis=1).mean():.0%} of them. To keep all, set {key}={lengths.max()}."
    )
    return True
