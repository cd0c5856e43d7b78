"""Sentences with a tag for each word: lists of words and of tags, or a text and the spans of its entities."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import Columns
from runner.data.files import Wanted
from runner.data.files.columns import with_column
from runner.data.files.strings import as_text
from runner.data.parsers.spans import SPELLED_AS_SPANS, tag_words
from runner.data.rows.cells import Cells
from runner.data.rows.parsed import Parsed
from runner.data.rows.target_reader import Targets
from runner.data.scratch import slices
from runner.data.source import Source, listed
from runner.data.split import TRAIN
from runner.data.words import LISTS, OUTSIDE, are_spans, is_span_tag, parse_word_list
from runner.errors import UsageError, require

_ROWS_AT_ONCE = 10_000
_VERDICT = Wanted("data.verdict", "answer", optional=True)  # Prodigy's annotators accept, reject or ignore each row
_OTHER_SPELLINGS = re.compile(r"([BIES])[-_.:](.+)|(.+)[-_]([BIES])", re.I)


@dataclass(kw_only=True)
class TaggedSentences(Source):
    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("text", "target"):
            require(len(listed(getattr(self, key))) <= 1, f"Tagging takes one column under data.{key}.")

    def wanted(self, keys: Iterable[str]) -> list[Wanted]:
        wanted = [replace(asked, per_word=asked.key in ("data.text", "data.target")) for asked in super().wanted(keys)]
        return [*wanted, _VERDICT] if "target" in keys else wanted

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        return rows, {"not_accepted": self._not_accepted}

    def parse(self, cells: Cells) -> Parsed:
        """Spell every list as JSON first, so that the digest and the split do not depend on the file's format."""
        names = [*cells.names("data.text"), *cells.names("data.target")]
        require(len(set(names)) == 2, "Name a column of words with data.text, and another of tags with data.target.")
        labels = [str(label) for label in self.labels or ()]
        require(len(set(labels)) == len(labels), "data.labels lists a tag twice. Remove one of them.")
        self._not_accepted = np.zeros(len(cells.table), bool)
        for name in cells.names(_VERDICT.key):
            self._not_accepted = pc.is_in(cells.table[name], pa.array(["reject", "ignore"])).to_numpy()
        sentences = _Sentences(cells, names[0], names[1], labels)
        spelled = sentences.read_all()
        if not labels and (respelled := _in_usual_spelling(sentences.counts)):
            notice(f"Tags such as {min(respelled)} are read as {respelled[min(respelled)]}.")
            spelled = (sentences := _Sentences(cells, names[0], names[1], labels, respelled)).read_all()
        sentences.check()
        for name in names:
            cells.table = with_column(cells.table, name, spelled[name])
        return super().parse(cells)

    def typed_columns(self, cells: Cells, columns: Columns, targets: Targets) -> dict[str, pa.ChunkedArray]:
        def lists(name: str) -> pa.ChunkedArray:
            parts = (cells.table[name][part].to_pylist() for part in slices(len(cells.table), _ROWS_AT_ONCE))
            return cells.scratch.column(pa.array(map(json.loads, part), LISTS) for part in parts)

        extra = super().typed_columns(cells, columns, replace(targets, as_stored=False))
        return extra | {name: lists(name) for name in columns.used}


class _Sentences:
    """Reads each sentence's two lists, and notes what is needed to judge the set of tags."""

    def __init__(
        self, cells: Cells, text: str, target: str, labels: list[str], names: dict[str, str] | None = None
    ) -> None:
        self.cells, self.text, self.target, self.labels = cells, text, target, labels
        numbered = {str(number): label for number, label in enumerate(labels)}
        self.names = names or ({} if numbered.keys() & set(labels) else numbered)
        self.counts = Counter[str]()
        self.trained_on: set[str] = set()
        self.first_use: dict[str, tuple[int, int, str]] = {}  # of each tag: the row, the word's place, and the word
        self.longest = 0
        self.has_spans = bool(pc.any(pc.match_substring_regex(cells.table[target], SPELLED_AS_SPANS)).as_py())
        self.overlapping: list[tuple[int, str]] = []  # the row and the description of each span that is left out
        self.cuts = 0

    def read_all(self) -> pa.Table:
        parts = slices(len(self.cells.table), _ROWS_AT_ONCE)
        return pa.concat_tables(self.cells.scratch.tables(map(self._read, parts)))

    def _read(self, part: slice) -> pa.Table:
        spelled: dict[str, list[str]] = {self.text: [], self.target: []}
        rows = zip(*(self.cells.table[name][part].to_pylist() for name in spelled), strict=True)
        for row, (text, target) in enumerate(rows, part.start):
            words, tags = self._from_spans(row, text, target) if self.has_spans else (_entries(text), _entries(target))
            tags = [self.names.get(tag, tag) for tag in map(str.strip, tags)]
            self._note(row, words, tags)
            spelled[self.text].append(as_text(words))
            spelled[self.target].append(as_text(tags))
        return pa.table({name: pa.array(own, pa.large_string()) for name, own in spelled.items()})

    def _from_spans(self, row: int, text: str, cell: str) -> tuple[list[str], list[str]]:
        try:
            if (listed := parse_word_list(text)) and all(isinstance(word, str | dict) for word in listed):
                raise ValueError(f"'{self.text}' is a list of words, and spans need the raw text under data.text")
            words, tags, overlapping, cuts = tag_words(text, cell)
        except ValueError as error:
            raise UsageError(
                f"{self.cells.locate(row)}: {error}. A span counts characters from 0, and ends after its last one."
            ) from None
        self.overlapping += [(row, f"{kind} '{excerpt(text[start:end], 30)}'") for start, end, kind in overlapping]
        self.cuts += cuts
        return words, tags

    def _note(self, row: int, words: list[str], tags: list[str]) -> None:
        if len(words) != len(tags):
            raise UsageError(
                f"{self.cells.locate(row)}: '{self.text}' has {len(words)} words, and '{self.target}' has "
                f"{len(tags)} tags. Give one tag for each word."
            )
        self.longest = max(self.longest, len(words))
        self.counts.update(tags)
        if self.cells.official_split[row] == TRAIN:
            self.trained_on.update(tags)
        for tag in set(tags) - self.first_use.keys():
            self.first_use[tag] = row, tags.index(tag), words[tags.index(tag)]

    def check(self) -> None:
        if self.overlapping:
            named = "; ".join(f"{span} in {self.cells.locate(row)}" for row, span in self.overlapping[:3])
            notice(f"Left out {len(self.overlapping):,} spans that overlap one at least as long, first {named}")
        if self.cuts:
            notice(
                f"Spans start or end within a word {self.cuts:,} times. Such words are split here, but not "
                "in raw text to predict."
            )
        require(
            self.longest > 1,
            f"data.text: no row of '{self.text}' has more than one word. Tagging needs a sentence in each row, as a "
            "list or with spaces between its words, or a CoNLL file with a blank line after each sentence.",
        )
        tags = sorted(self.counts, key=self.first_use.__getitem__)
        if "" in tags:
            raise self._refuse("", "is missing", "Give every word a tag")
        if self.labels:
            if unlisted := [tag for tag in tags if tag not in self.labels]:
                raise self._refuse(unlisted[0], "is not among data.labels", "Correct it, or add it there")
            return
        require(
            len(tags) > 1,
            f"data.target: every word has the tag '{excerpt(tags[0])}', so there is nothing to learn. "
            "Name another column.",
        )
        # One slip would otherwise turn entities into word classes, and the entity scores would be gone.
        typed = max(([tag for tag in tags if is_span_tag(tag) and tag[1:2] == mark] for mark in "-_"), key=len)
        odd = [tag for tag in tags if not is_span_tag(tag) or (tag[1:] and tag not in typed)]
        if odd and len(typed) > len(odd) and are_spans(set(tags) - set(odd)):
            fix = "Correct it, or list all tags under data.labels to have them scored as word classes"
            raise self._refuse(odd[0], f"is neither O nor shaped like {excerpt(typed[0])}, as the others are", fix)
        if all(tag.isdigit() for tag in tags):
            notice("The tags are numbers. If they mark entities, name them in order, as in data.labels=[O,B-X,I-X].")
        if unseen := [tag for tag in tags if tag not in self.trained_on]:
            notice(f"Only held-out rows have these tags, so their words count as mistakes: {excerpt(unseen, 200)}.")

    def _refuse(self, tag: str, problem: str, fix: str) -> UsageError:
        row, place, word = self.first_use[tag]
        shown = f" '{excerpt(tag)}'" if tag else ""
        return UsageError(
            f"{self.cells.locate(row)}: in the sentence that starts here, the tag{shown} of word {place + 1} "
            f"('{excerpt(word)}') {problem}. {fix}."
        )


def _in_usual_spelling(tags: Iterable[str]) -> dict[str, str]:
    """Respell a whole set of tags such as PER-B or B.PER. Any other set gives an empty result."""
    found = {tag: _OTHER_SPELLINGS.fullmatch(tag) for tag in tags if tag != OUTSIDE}
    if OUTSIDE not in tags or not all(found.values()) or are_spans(tags):
        return {}
    return {tag: f"{(own[1] or own[4]).upper()}-{own[2] or own[3]}" for tag, own in found.items() if own}


def _entries(cell: str) -> list[str]:
    """Split a cell, which is a list or has white space between its entries."""
    entries: list[Any] | None = parse_word_list(cell)
    return cell.split() if entries is None else [as_text(entry) for entry in entries]
