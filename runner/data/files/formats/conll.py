"""Files with a word on each line and a blank line after each sentence, and raw text that is to be tagged.

These formats are tried only when the caller wants a column `per_word`. A row is a sentence, and each of its cells is
a JSON list with an entry for each word, which is also how a list column of any other format reads as text.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from runner.console import excerpt
from runner.data.files.columns import count_found
from runner.data.files.decoding import text_start
from runner.data.files.formats.base import RowFormat
from runner.data.files.formats.blocks import line_blocks
from runner.data.files.formats.layout import Row
from runner.data.files.formats.plain_text import JSON_OBJECT
from runner.data.files.formats.word_columns import WordColumns
from runner.data.files.request import START_BYTES, Request
from runner.data.files.strings import as_text
from runner.errors import UsageError

WORDS, TAGS = "tokens", "tags"  # these names stand for the usual columns, wherever the format has them
_CONLL_NAME = re.compile(r".*\.(conll\w*|iob\w?|bio(es)?|bmes)", re.I)
_TABLE_NAME = re.compile(r".*\.(csv|psv|jsonl?|ndjson)", re.I)
_COMMENT_STARTS = ("# ", "#\t")
_SETTING = re.compile(r"# ?[\w.]+ = ")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")

Line = tuple[int, list[str]]  # a line's number and its fields


class Conll(RowFormat):
    """`Oslo B-LOC`. Tabs or spaces separate the columns, which go by position."""

    kind = "a CoNLL file"

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        if _CONLL_NAME.fullmatch(request.file.base_name):
            return request.wants_words
        if not _may_be_lines(request):
            return False
        lines = _head(request)
        filled = [line for line in lines if line and not line.startswith("# ")]
        sentences = sum(bool(line) and not following for line, following in pairwise(lines))
        if _names_columns(request) and len(filled) < 2 * sentences + 2:
            return False
        if not sentences:  # one sentence, or a table that has a row on each line
            return not _names_columns(request) and _is_one_sentence(filled)
        if _wants_tags(request):
            return True
        # Raw text has blank lines too, but its lines do not all have the same number of words.
        widths = Counter(len(line.split("\t") if "\t" in line else line.split()) for line in filled)
        return len(filled) > sentences + 1 and max(widths.values()) >= 0.9 * len(filled)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow(self.kind, "encoding", "skip_lines")
        lines = [line for line in _head(request) if line and not line.startswith((*_COMMENT_STARTS, "-DOCSTART-"))]
        if not lines:
            raise self.empty()
        self.tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        self.width = Counter(len(self._fields(line)) for line in lines).most_common(1)[0][0]
        self.check_width(self.width)
        self._headed = self.width > 1 and _names_columns(request)
        self.header = self._fields(lines[0]) if self._headed else [str(place) for place in range(self.width)]
        self.hint = (
            f"In {self.kind}, data.text={WORDS} and data.target={TAGS} are the columns that hold words and tags. "
            "Name any other by its position from 0."
        )
        # With a tab behind it, # is a word only where words can stand.
        self._words_first = True
        columns = self._columns()
        if (unmarked := self._columns(without="#\t")).words(None) != 0:
            self._words_first, columns = False, unmarked
        if not self._headed:
            self._name_usual_columns(*self._usual_columns(columns))

    def _columns(self, without: str | tuple[()] = ()) -> WordColumns:
        blocks = (lines for filled, lines in groupby(_head(self.request), bool) if filled)
        kept = (
            [line for line in lines if not (self._is_comment(line) or line.startswith(without))] for lines in blocks
        )
        sentences = [[own for own in map(self._fields, lines) if len(own) == self.width] for lines in kept]
        return WordColumns([lines for lines in sentences if lines and lines[0][0] != "-DOCSTART-"], self.width)

    def _usual_columns(self, columns: WordColumns) -> tuple[int, int]:
        given = {asked.key: asked.column for asked in self.request.wanted or () if asked.per_word}
        places = {key: int(column) for key, column in given.items() if str(column).isdecimal()}
        words = places.get("data.text", columns.words(places.get("data.target")))
        if given.get("data.target") != TAGS or words not in range(self.width):
            return words, words
        if len(tags := columns.tags(words)) > 1:
            each = ", ".join(f"{n} ({excerpt(columns.example(n), 40)})" for n in tags)
            raise UsageError(
                f"It is unclear which column of {self.request.file} holds the tags: {each}. Name it by its position "
                f"from 0, as in data.text={words} data.target={tags[0]}."
            )
        if tags and (words, tags[0]) != (0, self.width - 1):
            self.request.note(f"the words are read from column {words}, and the tags from column {tags[0]}.")
        return words, tags[0] if tags else words

    def _name_usual_columns(self, words: int, tags: int) -> None:
        for wanted in self.request.wanted or ():
            name = wanted.column
            if not wanted.per_word or isinstance(name, int) or name in self.header:
                continue
            # A model that was trained on list columns asks for its words under the name that they had there.
            if wanted.key == "data.text" and (name == WORDS or not _wants_tags(self.request)):
                self.header[words] = name
            elif name == TAGS and tags != words:
                self.header[tags] = name

    def _fields(self, line: str) -> list[str]:
        """Split a line at ASCII white space only, since a no-break space can be a word or a part of one."""
        if self.tabs:
            return [field.strip(" ") for field in line.split("\t")]
        return re.split(r"[ \t]+", line.lstrip(" \t"))

    def _is_comment(self, line: str) -> bool:
        """Tell whether a line is a comment. A word may start with # too, but its line fits the columns."""
        if not line.startswith(_COMMENT_STARTS):
            return False
        return not self._words_first or len(self._fields(line)) != self.width or bool(_SETTING.match(line))

    def _sentences(self) -> Iterator[list[Line]]:
        sentence: list[Line] = []
        in_header = self._headed
        for first, block in line_blocks(self.request, self.request.options.skip_lines or 0):
            for number, encoded in enumerate(block.splitlines(), first):
                line = encoded.decode().rstrip(" \t")
                if not line.strip() or line.startswith("-DOCSTART-"):
                    if sentence:
                        yield sentence
                    sentence = []
                elif not sentence and self._is_comment(line):
                    continue
                elif in_header:
                    in_header = False
                else:
                    sentence.append((number, self._checked_fields(number, line)))
        if sentence:
            yield sentence

    def _checked_fields(self, number: int, line: str) -> list[str]:
        fields = self._fields(line)
        if len(fields) != self.width:
            raise self.request.refuse(
                number,
                f"'{excerpt(line)}' has {len(fields)} columns, and the other lines have {self.width}, with "
                f"{'tabs' if self.tabs else 'spaces'} between them. Correct the line, or remove it.",
            )
        return fields

    def _words(self, sentence: list[Line]) -> Iterable[list[str]]:
        return (fields for _, fields in sentence)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for sentence in self._sentences():
            words = list(self._words(sentence))
            yield sentence[0][0], [as_text([fields[column] for fields in words]) for column in columns]


class ConllU(Conll):
    """Universal Dependencies' ten columns. The first is called `number` here, since `id` would name a whole row."""

    kind = "a CoNLL-U file"
    columns = ("number", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        if not request.wants_words:
            return False
        first = next((line.split("\t") for line in _head(request) if line and line[0] != "#"), [])
        fits = len(first) == len(cls.columns) and bool(_WORD_NUMBER.fullmatch(first[0]))
        return fits or request.file.base_name.lower().endswith(".conllu")

    def __init__(self, request: Request) -> None:
        RowFormat.__init__(self, request)
        request.allow(self.kind, "encoding", "skip_lines")
        self.tabs, self.width, self._headed = True, len(self.columns), False
        self.header = list(self.columns)
        self.hint = f"In {self.kind}, data.text={WORDS} is the column form, and data.target={TAGS} is upos."
        self._name_usual_columns(self.columns.index("form"), self.columns.index("upos"))

    def _is_comment(self, line: str) -> bool:
        return line.startswith("#")

    def _words(self, sentence: list[Line]) -> Iterator[list[str]]:
        """Leave out the lines for a range of words (3-4) and for an empty node (5.1), which are not words."""
        expected = 1
        for number, fields in sentence:
            if fields[0] == str(expected):
                expected += 1
                yield fields
            elif fields[0].isdigit() or not _WORD_NUMBER.fullmatch(fields[0]):
                raise self.request.refuse(
                    number,
                    f"this should be word {expected} of its sentence, but its number is '{excerpt(fields[0])}'. "
                    "Correct the number, or put a blank line between the sentences.",
                )


class RawSentences(RowFormat):
    """Text to be tagged, with a row on each line. Its one column has whatever name the model asks for."""

    @classmethod
    def recognizes(cls, request: Request) -> bool:
        if not _may_be_lines(request) or _wants_tags(request):
            return False
        is_tsv = request.file.base_name.lower().endswith((".tsv", ".tab"))
        return not (request.options.describes_a_table or is_tsv or _names_columns(request))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        request.allow("raw text", "encoding", "skip_lines")
        request.note("read as raw text, a line at a time. If it is a CoNLL file, end its name in .conll.")
        column = next(wanted.column for wanted in request.wanted or () if wanted.per_word)
        self.header = [column] if isinstance(column, str) else [str(place) for place in range(column + 1)]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for first, block in line_blocks(self.request, self.request.options.skip_lines or 0):
            for number, encoded in enumerate(block.splitlines(), first):
                if (line := encoded.decode()).strip():  # the line itself is not stripped, so that offsets fit it
                    yield number, [line] * len(columns)


def _wants_tags(request: Request) -> bool:
    return any(wanted.key == "data.target" for wanted in request.wanted or ())


def _may_be_lines(request: Request) -> bool:
    if not request.wants_words or _TABLE_NAME.fullmatch(request.file.base_name):
        return False
    start = text_start(request).lstrip()
    return not JSON_OBJECT.match(start) and not re.match(r'\[\s*\{\s*"', start)


def _head(request: Request) -> list[str]:
    """Give the file's first whole lines, with "" for a blank one."""
    lines = text_start(request).split("\n")
    if len(request.start) == START_BYTES or not lines[-1]:
        lines.pop()
    return [line.rstrip(" \t") if line.strip() else "" for line in lines[request.options.skip_lines :]]


def _names_columns(request: Request) -> bool:
    """Tell whether the first line is a header, which holds every name that was asked for."""
    names = [asked.column for asked in request.wanted or () if asked.per_word and isinstance(asked.column, str)]
    first = next(filter(None, _head(request)), "")
    return bool(names) and count_found(names, re.split(r"[\t,;|]", first.replace('"', ""))) == len(names)


def _is_one_sentence(lines: list[str]) -> bool:
    """Tell whether each line is single words with tabs between them, or ends in the tag of an entity."""
    return bool(lines) and all(re.fullmatch(r"[^ \t]+(\t[^ \t]+)+|.* (O|[BIES]-\S+)", line) for line in lines)
