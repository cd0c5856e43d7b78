"""Makes a conversation fit a number of tokens, with its last answer and the template's own tokens left whole."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from runner.data.answers.messages import TOOLS, Message, message, with_tools, without
from runner.data.answers.template import Encoded
from runner.data.items import Truncate

_NO_TEXT = "\ue000"  # a private character, whose tokens no real prompt starts or ends with


def shorten(
    messages: Sequence[Message], encode_whole: Callable[[Sequence[Message]], Encoded], limit: int, truncate: Truncate
) -> Encoded | None:
    """Drop the earliest turns, then part of the user's last message, and the system message only if that is too little.

    `truncate` says which end of the user's message stays. Return None if no token of it can stay.
    """
    tools, messages = messages[0].get(TOOLS), without(messages, TOOLS)

    def encode(turns: Sequence[Message]) -> Encoded:
        return encode_whole(with_tools(turns, tools))

    starts = [place for place, turn in enumerate(messages) if turn["role"] == "user"]
    if not starts:
        return None
    system = [turn for turn in messages[: starts[0]] if turn["role"] == "system"]

    @cache
    def starting_at(start: int) -> Encoded:
        return encode([*system, *messages[start:]])

    fitting = bisect_left(starts, True, key=lambda start: len(starting_at(start).ids) <= limit)
    if fitting < len(starts):
        return starting_at(starts[fitting])
    asked, *rest = messages[starts[-1] :]
    for kept in [system, []] if system else [[]]:
        whole = encode([*kept, asked, *rest]) if kept != system else starting_at(starts[-1])
        frame = encode([*kept, message("user", _NO_TEXT), *rest])
        if (cut := _cut_between(whole, frame.ids, limit, truncate)) is not None:
            return cut
    return None


def _cut_between(whole: Encoded, frame: np.ndarray, limit: int, truncate: Truncate) -> Encoded | None:
    """Cut from the tokens in which `whole` differs from `frame`, which are those of the user's message."""
    excess = len(whole.ids) - limit
    if excess <= 0:
        return whole
    start = _shared_length(whole.ids, frame)
    end = len(whole.ids) - _shared_length(whole.ids[start:][::-1], frame[start:][::-1])
    kept = end - start - excess
    if kept < 1:
        return None
    first = start + {"head": kept, "tail": 0, "both": (kept + 1) // 2}[truncate]
    return Encoded(*(np.delete(values, slice(first, first + excess)) for values in whole))


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
