"""Tags that mark spans of words, such as B-PER and I-PER, and the entities that they stand for."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
# L and U are BILOU's letters for E and S, and M is BMES's for I.
_SPAN_TAG = re.compile(r"([BIESLUM])(?:-(.+))?", re.S)
_OPENING, _CLOSING = "BSU", "ESLU"


class Entity(NamedTuple):
    type: str
    first: int  # the place of its first word
    end: int  # the place after its last word


def is_span_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_SPAN_TAG.fullmatch(tag))


def are_spans(tags: Iterable[str]) -> bool:
    """Tell whether a whole set of tags is one of spans, and not of word classes."""
    distinct = set(tags)
    continued = any(tag == OUTSIDE or tag[:1] in "IME" for tag in distinct)
    return continued and all(map(is_span_tag, distinct))


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Read one sentence's tags by conlleval's rules, which serve IOB1, IOB2 and BIOES alike.

    An I- tag that cannot continue an entity starts one.
    """
    entities: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        letter, _, kind = tag.partition("-")
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and letter not in _OPENING and kind == entities[-1].type:
            entities[-1] = Entity(kind, entities[-1].first, place + 1)
        else:
            entities.append(Entity(kind, place, place + 1))
        is_open = letter not in _CLOSING
    return entities
