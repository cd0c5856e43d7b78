"""The errors that end in a short message instead of a traceback, and the phrases they share."""

import difflib
import importlib
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated


class UsageError(Exception):
    """The user's mistake: exit 2. The message names the key, file, line or column, and the fix."""


class RunError(Exception):
    """A fault that is neither the user's nor a bug, such as a source that stays unreachable: exit 1."""


class Interrupted(BaseException):
    """A signal stopped the run: exit 128 + its number. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@dataclass(frozen=True)
class Between:
    """`Annotated[float, Between(0, 1)]` has the config check refuse a value outside these bounds, which are allowed."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]
Share = Annotated[float, Between(0, 1)]


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def closest(name: object, known: Iterable[object]) -> str | None:
    """Return the known name that `name` is a misspelling or a part of, or None if none is near."""
    by_lower_case = {str(name).lower(): str(name) for name in known}
    typed = str(name).lower()
    for close in difflib.get_close_matches(typed, by_lower_case, n=5, cutoff=0.5):
        # A shared section, as in trainer.strategy and trainer.max_time, makes no two names alike.
        section = re.match(r"(.*[./])?", os.path.commonprefix([typed, close]), re.DOTALL)
        shorter, longer = sorted((text[section.end() if section else 0 :] for text in (typed, close)), key=len)
        one_slip = 0.75 if len(longer) > 3 else 0.65  # what a wrong letter leaves of four, and of three
        if shorter in longer or difflib.SequenceMatcher(None, shorter, longer).ratio() >= one_slip:
            return by_lower_case[close]
    return None


def some_names(names: Iterable[str], most: int = 4) -> str:
    """Join the first few names, and say how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def nearest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the closest of the known names, and lists them."""
    names = [str(name) for name in known]
    offer = f"Did you mean '{close}'? " if (close := closest(name, names)) else ""
    return f"{offer}Known: {some_names(names, 30) or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only some runs need, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UsageError(
            f"This needs the package {error.name}. In runner's checkout, run: pip install '.[{extra}]'"
        ) from None
