"""Entities that are given by their characters, as spaCy, Prodigy, doccano and Label Studio write them."""

from itertools import pairwise
from typing import Any, NamedTuple

from runner.console import excerpt
from runner.data.files.strings import as_text, parsed
from runner.data.words import OUTSIDE, cut_words

SPELLED_AS_SPANS = r"^\s*(\[\s*[\[({]|\{\s*[\"'])"  # a list of lists or objects, or an object that holds one
_KEYS = (("start", "start_offset", "start_char", "begin"), ("end", "end_offset", "end_char"))
_TYPE_KEYS = ("label", "labels", "type", "entity", "entity_group", "tag")


class Span(NamedTuple):
    start: int
    end: int
    type: str


class Tagged(NamedTuple):
    words: list[str]
    tags: list[str]  # in IOB2
    overlapping: list[Span]  # left out, since a word has one tag
    cuts: int  # how often a span starts or ends within a word


def tag_words(text: str, cell: str) -> Tagged:
    """Cut a text into words, also wherever a span starts or ends, so that an entity's words are its characters.

    Of spans that overlap, the longest stays. Raise ValueError for a cell that does not fit the text.
    """
    kept, overlapping = list[Span](), list[Span]()
    for span in sorted({_span(entry, text) for entry in _entries(cell)}, key=lambda own: (own.start - own.end, own)):
        overlaps = any(span.start < other.end and other.start < span.end for other in kept)
        (overlapping if overlaps else kept).append(span)
    edges, whole = sorted({edge for span in kept for edge in span[:2]}), cut_words(text)
    offsets = [part for start, end in whole for part in pairwise([start, *(n for n in edges if start < n < end), end])]
    tags = [OUTSIDE] * len(offsets)
    for span in kept:
        places = [place for place, (start, _) in enumerate(offsets) if span.start <= start < span.end]
        for place in places:
            tags[place] = f"{'B' if place == places[0] else 'I'}-{span.type}"
    return Tagged([text[start:end] for start, end in offsets], tags, overlapping, len(offsets) - len(whole))


def _entries(cell: str) -> list[Any]:
    entries = parsed(cell) if cell.strip() else []
    if isinstance(entries, dict) and entries.keys() & {"entities", "spans"}:
        entries = entries.get("entities") or entries.get("spans") or []
    if isinstance(entries, dict) and all(isinstance(values, list) for values in entries.values()):
        entries = [dict(zip(entries, values, strict=True)) for values in zip(*entries.values(), strict=False)]
    if not isinstance(entries, list):
        raise ValueError(f"'{excerpt(cell, 60)}' is not a list of spans, as other rows have")
    return entries


def _span(entry: Any, text: str) -> Span:
    values = list(entry) if isinstance(entry, list | tuple) else []
    if isinstance(entry, dict):
        values = [next((entry[key] for key in keys if key in entry), None) for keys in (*_KEYS, _TYPE_KEYS)]
    if len(values) == 3 and isinstance(values[2], list) and len(values[2]) == 1:
        values[2] = values[2][0]
    parts = [as_text(value).strip() for value in values]
    if len(parts) != 3 or not (parts[0].isdecimal() and parts[1].isdecimal() and parts[2]) or parts[2][0] == "[":
        raise ValueError(f"the span {excerpt(entry, 60)} needs a start, an end and one label")
    span = Span(int(parts[0]), int(parts[1]), parts[2])
    covered, stated = text[span.start : span.end].strip(), entry.get("text") if isinstance(entry, dict) else None
    if span.end > len(text) or not covered:
        raise ValueError(f"the span {excerpt(entry, 60)} lies outside the words of a text of {len(text)} characters")
    if isinstance(stated, str) and stated.strip() != covered:
        raise ValueError(f"the span of '{excerpt(stated, 40)}' covers '{excerpt(covered, 40)}'")
    return span
