"""Tags that mark spans of words, such as B-PER and I-PER, and the entities that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.data.words import OUTSIDE, words_and_offsets
from runner.data.words import are_spans as are_spans
from runner.data.words import is_span_tag as is_span_tag

_OPENING, _CLOSING = "BSU", "ESLU"


class Entity(NamedTuple):
    type: str
    first: int  # the place of its first word
    end: int  # the place after its last word


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Read one sentence's tags by conlleval's rules, which serve IOB1, IOB2 and BIOES alike.

    An I- tag that cannot continue an entity starts one.
    """
    entities: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        letter, kind = tag[0], tag[2:]
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and letter not in _OPENING and kind == entities[-1].type:
            entities[-1] = Entity(kind, entities[-1].first, place + 1)
        else:
            entities.append(Entity(kind, place, place + 1))
        is_open = letter not in _CLOSING
    return entities


def tagged_answer(cell: str | list[str], tags: list[str], probabilities: np.ndarray, spans: bool) -> list[Any]:
    """Return a sentence's words, tags and character offsets, and its entities if the tags mark `spans`."""
    text, words, offsets = words_and_offsets(cell)
    entities = []
    for kind, first, last in find_entities(tags) if spans else ():
        start, end, score = offsets[first][0], offsets[last - 1][1], float(probabilities[first:last].mean())
        entities.append({"type": kind, "text": text[start:end], "start": start, "end": end, "score": score})
    return [words, tags, list(map(list, offsets)), *([entities] if spans else [])]


def scheme_of(labels: Sequence[str]) -> list[str]:
    """Return how these labels begin for an entity's first, inner, last and only word. IOB1 and its kin give nothing."""
    starts = {tag[0]: tag[:2] for tag in labels if tag != OUTSIDE}
    opened = {tag[2:] for tag in labels if tag[0] in _OPENING}
    if "B" not in starts or any(tag[2:] not in opened for tag in labels if tag != OUTSIDE):
        return []
    inner = starts.get("M") or "I" + starts["B"][1:]
    return [
        starts["B"],
        inner,
        starts.get("E") or starts.get("L", inner),
        starts.get("S") or starts.get("U", starts["B"]),
    ]


def in_scheme(tags: Sequence[str], scheme: Sequence[str]) -> list[str]:
    """Write one sentence's entities in what `scheme_of` gave."""
    (opening, inner, closing, only), written = scheme, [OUTSIDE] * len(tags)
    for kind, first, end in find_entities(tags):
        starts = [opening, *[inner] * (end - first - 2), closing] if end - first > 1 else [only]
        written[first:end] = [start + kind for start in starts]
    return written


def _continues(before: str, tag: str) -> bool:
    return before[0] in "BIM" and tag[0] in "IMEL" and before[1:] == tag[1:]


# What a scheme may promise of two tags in a row, where O stands for either end of the sentence.
RULES = {
    "entities_open": lambda before, tag: tag[0] not in "IMEL" or _continues(before, tag),  # all but IOB1
    "entities_close": lambda before, tag: before[0] not in "BIM" or _continues(before, tag),  # BIOES and its kin
}


class Decoder:
    """Finds the likeliest tags that keep some of the `RULES`, by Viterbi's algorithm."""

    _PENALTY = -1e6  # finite, since a sentence may have no tags that keep the rules

    def __init__(self, labels: Sequence[str], rules: Sequence[str]) -> None:
        tags = [*labels, OUTSIDE]
        allowed = [[all(RULES[rule](before, tag) for rule in rules) for tag in tags] for before in tags]
        self.penalties = np.where(allowed, 0.0, self._PENALTY)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return a tag's number for each row of `logits` [words, tags]."""
        best = logits.argmax(1)
        if not self.penalties[np.append(-1, best), np.append(best, -1)].any():
            return best
        scores, choices = self.penalties[-1, :-1] + logits[0], []
        for word in logits[1:]:
            paths = scores[:, None] + self.penalties[:-1, :-1]
            choices.append(paths.argmax(0))
            scores = paths.max(0) + word
        path = [(scores + self.penalties[:-1, -1]).argmax()]
        for choice in reversed(choices):
            path.append(choice[path[-1]])
        return np.array(path[::-1])
