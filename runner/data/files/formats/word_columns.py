"""Tells by their contents which columns of a CoNLL file hold the words and the tags."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.data.words import OUTSIDE, is_span_tag

_FILLERS = {"-", "_", "--", "*"}
_MANY_TAGS = 60


@dataclass
class WordColumns:
    """`sentences` are those at the file's start, as the fields of each line."""

    sentences: Sequence[Sequence[Sequence[str]]]
    width: int

    def __post_init__(self) -> None:
        self._cells = [[line[n] for lines in self.sentences for line in lines] for n in range(self.width)]
        self.numbers = next((n for n in range(self.width - 1) if self._counts_up(n)), None)
        after = range(0 if self.numbers is None else self.numbers + 1, self.width)
        self._filled = [n for n in after if not set(self._cells[n]) <= _FILLERS]
        self._spans = [n for n in self._filled if sum(map(is_span_tag, self._cells[n])) >= 0.9 * len(self._cells[n])]

    def _counts_up(self, column: int) -> bool:
        """Tell whether a column numbers the words, within each sentence or through the file."""
        cells = [[line[column] for line in lines] for lines in self.sentences]
        longer = [own for own in cells if len(own) > 1]
        return bool(longer) and all(
            own[0].isdecimal() and own == [str(int(own[0]) + place) for place in range(len(own))] for own in longer
        )

    def _distinct(self, column: int) -> int:
        return len(set(self._cells[column]))

    def words(self, tags: int | None) -> int:
        """Return the column of words. `tags` is that of the tags, if the user has named it."""
        others = [n for n in self._filled if n != tags]
        first, *rest = [n for n in others if n not in self._spans] or others or [0]
        are_turned = self.width == 2 and rest and self._distinct(rest[0]) >= 2 * self._distinct(first)
        are_letters = all(len(cell) == 1 for cell in self._cells[first])  # these may be fewer than their tags
        return rest[0] if are_turned and not are_letters else first

    def tags(self, words: int) -> list[int]:
        """Return the columns that may hold the tags, of which there is one unless it is unclear."""
        last, others = self.width - 1, [n for n in self._filled if n != words]
        spans = [n for n in others if n in self._spans]
        marked = [n for n in spans if set(self._cells[n]) - {OUTSIDE}]
        entities = [n for n in marked if not {"B-NP", "I-NP"} & set(self._cells[n])]  # the others are chunks
        if words == 0 and last in spans and (last in marked or not entities):  # CoNLL's own layout
            return [last]
        if spans:
            return entities or marked or spans
        if words == 0 and last in others and not self._is_like_words(last, words):
            return [last]
        return others

    def _is_like_words(self, column: int, words: int) -> bool:
        return self._distinct(column) > max(self._distinct(words) / 2, min(_MANY_TAGS, self._distinct(words) - 1))

    def example(self, column: int) -> str:
        return " ".join(list(dict.fromkeys(self._cells[column]))[:3])
