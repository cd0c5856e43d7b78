"""A column of sentences, as the tokens of their words with a mark at the first token of each."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import pre_tokenizers

from runner.console import notice
from runner.data.cache import Cache
from runner.data.fields.base import ExportExample, chunks
from runner.data.fields.text import TextField, tokenize
from runner.data.files.strings import as_text
from runner.data.items import Items, Tokens, steps_within
from runner.data.padding import Padding
from runner.data.tokenizers.base import framed
from runner.data.words import LISTS, word_lists
from runner.errors import require

WORD_STARTS = "word_starts"  # among the extras of the input: true at the first token of each word


@dataclass
class WordsField(TextField):
    """Each word is tokenized alone, so no token spans two words, and each word has at least one."""

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        space = pa.scalar(" ", pa.large_string())
        sentences = [pc.binary_join(word_lists(part[self.name]), space) for part in chunks(rows)]
        return [pa.chunked_array(sentences, pa.large_string())]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Any:
        """Keep nothing, since a window's distinct words are few."""
        return None

    def encode(self, rows: pa.Table, precomputed: Any, items: Items) -> None:
        sentences = word_lists(rows[self.name])
        words = sentences.flatten().fill_null("").dictionary_encode()
        pieces = self._tokenize(words.dictionary).take(words.indices.to_numpy())
        sentence_of_word = pc.list_parent_indices(sentences).to_numpy()
        inner = np.bincount(sentence_of_word, pieces.lengths, len(rows)).astype(np.int64)

        before, after = self.tokenizer.frame()
        ids, lengths = framed(pieces.flat(), inner, (before, after))
        word_starts, _ = framed(steps_within(pieces.lengths) == 0, inner, ([0] * len(before), [0] * len(after)))
        tokens = Tokens.end_to_end(ids, lengths, self.tokenizer.pad_id, (len(before), len(after)))
        items.sequences[self.name] = replace(tokens, extras={WORD_STARTS: word_starts.astype(bool)})

    def _tokenize(self, words: pa.Array) -> Tokens:
        """Give each word the tokens that it has in running text, or the unknown token if the tokenizer drops it."""
        if self.needs_space():
            words = pa.array([f" {word}" for word in words.to_pylist()], pa.large_string())
        tokens = tokenize(self.tokenizer, pa.chunked_array([words]), ([], []), None)
        starts = np.where(tokens.lengths == 0, len(tokens.values), tokens.starts)
        return Tokens(np.append(tokens.values, self._stand_in), starts, np.maximum(tokens.lengths, 1))

    @property
    def _stand_in(self) -> int:
        return self.tokenizer.pad_id if self.tokenizer.unknown_id is None else self.tokenizer.unknown_id

    def needs_space(self) -> bool:
        """Tell whether the space before a word is a part of its tokens, as in RoBERTa, and is not added for us."""
        tokens = tokenize(self.tokenizer, pa.chunked_array([["a", "a a"]], pa.large_string()), ([], []), None)
        alone, twice = np.split(tokens.values, tokens.starts[1:])
        return twice.tolist() != 2 * alone.tolist()

    def model_sizes(self) -> dict[str, Any]:
        return {"marks_words": WORD_STARTS}

    def check_padding(self, padding: Padding) -> None:
        super().check_padding(padding)
        require(
            padding.truncate == "head",
            "padding.truncate cannot apply to tagging: a long sentence is split, and no word is lost. Remove it.",
        )

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        counts = pc.list_value_length(word_lists(rows[self.name])).to_numpy()
        return {f"Empty '{self.name}'": int((counts == 0).sum())}

    def from_python(self, cells: list[Any]) -> pa.Array:
        """Convert inputs, each of which is raw text or a sequence of words."""
        is_sequence = list | tuple | np.ndarray
        texts = [as_text([as_text(word) for word in cell] if isinstance(cell, is_sequence) else cell) for cell in cells]
        return pa.array(texts, pa.large_string())

    def export_settings(self) -> dict[str, Any]:
        space = " " if self.needs_space() else ""
        return super().export_settings() | {"read": "words", "space": space, "stand_in": self._stand_in}

    def prepare_export(self, tokenizer: Any) -> None:
        """Have a space put before the first word, as in training. Only GPT-2's kind of tokenizer can be told to."""
        if not self.needs_space():
            return
        rule = tokenizer.backend_tokenizer.pre_tokenizer
        if isinstance(rule, pre_tokenizers.ByteLevel):
            rule.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
        else:
            notice(
                "Put a space before each text, or each listed word, that you give this tagger, as it had in training."
            )

    def export_example(self) -> ExportExample:
        """Compare the logits at the first token of each word."""
        words = ["Ann", "unpacked", "in", "Oslo"]

        def theirs(network: Any, tokenizer: Any) -> Any:
            adds_space = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
            space = " " if self.needs_space() and not adds_space else ""
            inputs = tokenizer([space + word for word in words], is_split_into_words=True, return_tensors="pt")
            return network(**inputs).logits[0, list(map(inputs.word_ids().index, range(len(words))))]

        rows = pa.table({self.name: pa.array([words], LISTS)})
        return ExportExample(rows, lambda logits, batch: logits[batch.fields[self.name].extras[WORD_STARTS]], theirs)
