"""The target of tagging: a tag at the first token of each word."""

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
from runner.data.words import LISTS, OUTSIDE, are_spans, parse_word_list, split_sentence, word_lists
from runner.errors import UsageError, require
from runner.tasks.tagging.spans import RULES, in_scheme, scheme_of


@dataclass
class TagsField(TargetField):
    text: str = ""  # the column of words
    rules: list[str] = field(default_factory=list)  # those of spans.RULES that predictions keep
    as_classes: bool = False  # the tags are scored word by word, though they look like those of spans
    scheme: list[str] = field(default_factory=list)  # a trained head's, if the data's tags are rewritten in it

    labels_a_row = 10
    labels_compete = True
    labels_words = True
    takes_keys = ("labels",)
    takes_inputs = ("text",)

    @classmethod
    def read(cls, cells: Cells, keys: TargetKeys) -> Targets:
        """Take the tags as the source of sentences has parsed them."""
        if keys.trained_labels is not None:
            cells_of_tags = pc.unique(cells.table[cells.names("data.target")[0]]).to_pylist()
            tags = {str(tag) for cell in cells_of_tags for tag in parse_word_list(cell) or cell.split()}
            if are_spans(tags) and are_spans(keys.trained_labels):  # entities are scored in any scheme
                types = {tag[2:] for tag in keys.trained_labels}
                tags = {tag for tag in tags if tag[2:] not in types}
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
        fitted._keep_whole(_trained_tags(fitting, fitted.labels), corpus)
        # A pretrained tagger decides word by word, so that its export gives the same tags in `transformers`.
        if fitted.marks_spans and fitting.needs.pretrained is None:
            sentences = (tags for rows in chunks(corpus.train) for tags in fitted.truth(rows))
            pairs = {pair for tags in sentences for pair in pairwise([OUTSIDE, *tags, OUTSIDE])}
            fitted.rules = [name for name, holds in RULES.items() if all(holds(*pair) for pair in pairs)]
        return fitted

    def _keep_whole(self, trained: list[str], corpus: Corpus) -> None:
        """Add the tags of a trained head that knows some of the data's, and take over its scheme.

        Without an output, the words that the head would give that tag get its second choice.
        """
        both_spans = self.marks_spans and are_spans(trained)
        ours, theirs = ({tag[2 * both_spans :] for tag in tags if tag != OUTSIDE} for tags in (self.labels, trained))
        if not ours & theirs:
            return
        sentences = (tags for rows in chunks(corpus.train) for tags in self.truth(rows))
        if both_spans and (scheme := scheme_of(trained)) and any(in_scheme(tags, scheme) != tags for tags in sentences):
            notice(
                f"The data's entities are tagged as the trained head tags them, with {', '.join(sorted({*scheme}))}."
            )
            self.scheme, self.labels = scheme, [OUTSIDE, *(start + kind for kind in sorted(ours) for start in scheme)]
        self.labels = list(dict.fromkeys([*self.labels, *trained]))

    def in_own_scheme(self, sentences: list[list[str]]) -> list[list[str]]:
        return [in_scheme(tags, self.scheme) for tags in sentences] if self.scheme else sentences

    def _tags(self, rows: pa.Table) -> Any:
        """Return the tags of all words, end to end."""
        column = pa.array(self.truth(rows), LISTS) if self.scheme else word_lists(rows[self.columns[0]])
        return pc.list_flatten(column)

    @property
    def marks_spans(self) -> bool:
        return are_spans(self.labels) and not self.as_classes

    def truth(self, rows: pa.Table) -> list[list[str]]:
        """Return each row's tags by name, so that one which the model lacks is still scored."""
        return self.in_own_scheme(rows[self.columns[0]].to_pylist())

    def encode(self, rows: pa.Table, precomputed: None, items: Items) -> None:
        if not self.is_labelled(rows):
            return
        self._check_lengths(rows)
        numbers = pc.index_in(self._tags(rows), pa.array(self.labels, "large_string"))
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
        counted = pc.value_counts(self._tags(rows)).to_pylist()
        counts = Counter({str(entry["values"]): entry["counts"] for entry in counted})
        return dict.fromkeys(self.labels, 0) | counts

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        return {self.columns[0]: self.truth(rows)}

    def format_item(self, item: Any) -> str:
        return excerpt(" ".join(map("/".join, zip(item[self.text], item[self.columns[0]], strict=True))), 110)


def _trained_tags(fitting: Fitting, own: list[str]) -> list[str]:
    """Return the tags of the head that the model starts from. A checkpoint's are spelled in the data's case."""
    needs, earlier = fitting.needs, fitting.earlier
    if needs.new_head or not (earlier or needs.pretrained):
        return []
    if earlier:
        return list(earlier.target.labels) if isinstance(earlier.target, TagsField) else []
    config, start = needs.config(), 2 * are_spans(own)
    if not any(name.endswith("ForTokenClassification") for name in config.architectures or ()):
        return []
    spelled = {tag[start:].casefold(): tag[start:] for tag in own}
    tags = (config.id2label[number] for number in sorted(config.id2label))
    return [tag[:start] + spelled.get(tag[start:].casefold(), tag[start:]) for tag in tags]


def _split(steps: np.ndarray, tokens: Tokens, limit: int) -> list[np.ndarray]:
    """Cut one sentence's steps into pieces, each with the special tokens."""
    before, inner, after = np.split(steps, [tokens.frame[0], len(steps) - tokens.frame[1]])
    parts = split_sentence(tokens.extras[WORD_STARTS][inner], limit - len(before) - len(after))
    return [np.concatenate([before, inner[part], after]) for part in parts]
