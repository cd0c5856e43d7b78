"""The target of tagging: a tag at the first token of each word."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice
from runner.data.corpus import ID, Corpus
from runner.data.fields.base import Field, Fitting, chunks
from runner.data.fields.target import TargetField
from runner.data.fields.words import WORD_STARTS, WordsField
from runner.data.items import Items, Tokens
from runner.data.padding import Padding
from runner.data.rows.cells import Cells
from runner.data.rows.target_reader import TargetKeys, Targets
from runner.data.targets import StepTarget
from runner.data.words import LISTS, OUTSIDE, are_spans, parse_word_list, word_lists
from runner.errors import UsageError, require
from runner.tasks.tagging.spans import RULES


@dataclass
class TagsField(TargetField):
    text: str = ""  # the column of words
    rules: list[str] = field(default_factory=list)  # those of spans.RULES that predictions keep
    as_classes: bool = False  # the tags are scored word by word, though they look like those of spans

    labels_a_row = 10
    labels_words = True
    takes_keys = ("labels",)
    takes_inputs = ("text",)

    @classmethod
    def read(cls, cells: Cells, keys: TargetKeys) -> Targets:
        """Take the tags as the source of sentences has parsed them."""
        if keys.trained_labels is not None:
            cells_of_tags = pc.unique(cells.table[cells.names("data.target")[0]]).to_pylist()
            tags = {str(tag) for cell in cells_of_tags for tag in parse_word_list(cell) or cell.split()}
            if unseen := sorted(tags - set(keys.trained_labels)):
                notice(f"The model lacks these tags, so their words count as mistakes: {excerpt(unseen, 200)}.")
        return Targets(str(keys.task), tuple(map(str, keys.labels or ())), as_stored=True)

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        columns, schema = fitting.corpus.columns, fitting.corpus.train.schema
        as_lists = len(columns.used) == 2 and all(schema.field(name).type == LISTS for name in columns.used)
        require(as_lists, "Tagging reads a list of words and a list of tags. Use data=tagging, and remove data.task.")
        return [WordsField.fit(list(columns.text), fitting)]

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        corpus = fitting.corpus
        fitted = cls(columns, list(corpus.labels), corpus.columns.text[0])
        if not fitted.labels:
            tags = {tag for rows in chunks(corpus.train) for tag in fitted.count_labels(rows)}
            by_type = sorted(tags, key=lambda tag: (tag != OUTSIDE, tag[2:], tag))
            fitted.labels = by_type if are_spans(tags) else sorted(tags)
        # A pretrained tagger decides word by word, so that its export gives the same tags in `transformers`.
        if fitted.marks_spans and fitting.needs.pretrained is None:
            sentences = (tags for rows in chunks(corpus.train) for tags in fitted.truth(rows))
            pairs = {pair for tags in sentences for pair in pairwise([OUTSIDE, *tags, OUTSIDE])}
            fitted.rules = [name for name, holds in RULES.items() if all(holds(*pair) for pair in pairs)]
        return fitted

    @property
    def marks_spans(self) -> bool:
        return are_spans(self.labels) and not self.as_classes

    def truth(self, rows: pa.Table) -> list[list[str]]:
        """Return each row's tags by name, so that one which the model lacks is still scored."""
        return list(rows[self.columns[0]].to_pylist())

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if not self.is_labelled(rows):
            return
        self._check_lengths(rows)
        numbers = pc.index_in(pc.list_flatten(word_lists(rows[self.columns[0]])), pa.array(self.labels, "large_string"))
        word_starts = self._tokens(items).extras[WORD_STARTS]
        tags = np.full(len(word_starts), -1, np.int32)
        tags[word_starts] = numbers.fill_null(-1).to_numpy()
        items.target = StepTarget(self.text, tags.clip(0), tags >= 0)

    def _check_lengths(self, rows: pa.Table) -> None:
        words, tags = (pc.list_value_length(word_lists(rows[name])).to_numpy() for name in (self.text, *self.columns))
        if (uneven := np.flatnonzero(words != tags)).size:
            row = int(uneven[0])
            name = f"The row with id {rows[ID][row]}" if ID in rows.column_names else "A row"
            raise UsageError(
                f"{name} has {words[row]} words and {tags[row]} tags. A transform has to change '{self.text}' and "
                f"'{self.columns[0]}' together."
            )

    def check_transformed(self, rows: pa.Table) -> None:
        self._check_lengths(rows)
        if new := sorted(self.count_labels(rows).keys() - set(self.labels)):
            raise UsageError(f"A transform gave the new tag '{excerpt(new[0])}'. List all tags under data.labels.")

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        return {"blank_text": pc.list_value_length(corpus.train[self.text]).to_numpy() == 0}

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Split each sentence that is over the limit into items of whole words, each with the special tokens."""
        tokens, limit = self._tokens(items), padding.longest_whole
        if (tokens.lengths <= limit).all():
            return items
        steps: list[np.ndarray] = []
        sources: list[int] = []
        for item, (start, length) in enumerate(zip(tokens.starts.tolist(), tokens.lengths.tolist(), strict=True)):
            whole = np.arange(start, start + length)
            pieces = [whole] if length <= limit else _split(whole, tokens, limit)
            steps += pieces
            sources += [item] * len(pieces)
        places, lengths = np.concatenate(steps), np.array([len(piece) for piece in steps])
        split = items.take(np.array(sources))
        extras = {name: values[places] for name, values in tokens.extras.items()}
        split.sequences[self.text] = replace(
            tokens, values=tokens.values[places], starts=np.cumsum(lengths) - lengths, lengths=lengths, extras=extras
        )
        if isinstance(target := items.target, StepTarget) and target.mask is not None:
            split.target = StepTarget(self.text, target.values[places], target.mask[places])
        return split

    def _tokens(self, items: Items) -> Tokens:
        tokens = items.sequences[self.text]
        assert isinstance(tokens, Tokens)
        return tokens

    def count_labels(self, rows: pa.Table) -> dict[str, int]:
        counted = pc.value_counts(pc.list_flatten(rows[self.columns[0]])).to_pylist()
        counts = Counter({str(entry["values"]): entry["counts"] for entry in counted})
        return dict.fromkeys(self.labels, 0) | counts

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.columns[0]: self.truth(rows)}

    def format_item(self, item: Any) -> str:
        return excerpt(" ".join(map("/".join, zip(item[self.text], item[self.columns[0]], strict=True))), 110)


def _split(steps: np.ndarray, tokens: Tokens, limit: int) -> list[np.ndarray]:
    """Cut one sentence's steps into pieces of about equal length, so that no last word is left without context.

    A single word that is over the limit keeps its first tokens.
    """
    before, inner, after = np.split(steps, [tokens.frame[0], len(steps) - tokens.frame[1]])
    room = limit - len(before) - len(after)
    word_ends = np.append(np.flatnonzero(tokens.extras[WORD_STARTS][inner])[1:], len(inner))
    pieces, start = [], 0
    while left := len(inner) - start:
        share = math.ceil(left / math.ceil(left / room))
        first, even, last = word_ends.searchsorted([start, start + share - 1, start + room], "right")
        end = word_ends[max(first, min(even, last - 1))]
        pieces.append(np.concatenate([before, inner[start : min(end, start + room)], after]))
        start = end
    return pieces
