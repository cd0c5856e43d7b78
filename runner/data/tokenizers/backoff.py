"""A tokenizer for any script: common words stay whole, and the others are spelled out in shorter tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.tokenizers.base import SPECIAL_TOKENS, refuse_huge_vocabulary
from runner.data.tokenizers.vocabulary import Vocabulary, characters_of, end_to_end
from runner.data.tokenizers.word_cache import spaces_between_words

_LONGEST_WORD = 24  # characters; a longer run, such as DNA or a Thai sentence, is never one token
_TOKEN = r"( ?(?:[\pL\pN\pM_\x{200C}\x{200D}]+|\S)|\n)| "  # a space with no token after it is dropped
_PART = 4  # characters
_CUT = "\t"  # free to mark the cuts, since all white space has become a space or a line break by then


def _split(strings: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Split at the marks. Return the parts end to end, and how many each string has."""
    return end_to_end(pc.split_pattern(strings, _CUT))


def _parts_of(words: pa.Array) -> tuple[pa.Array, np.ndarray]:
    return _split(pc.replace_substring_regex(words, f" ?.{{1,{_PART}}}", rf"\0{_CUT}"))


def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Add up consecutive stretches of `values` that have these lengths."""
    return np.diff(np.append(0, values.cumsum())[np.append(0, lengths.cumsum())])


@dataclass(kw_only=True)
class Backoff(Vocabulary):
    """A word that is not in the vocabulary becomes parts of four characters, and such a part becomes characters.

    A token keeps the space before it, so the tokens of a text spell it, and a model can read its character n-grams.
    """

    joiner: ClassVar[str] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_huge_vocabulary(self.vocab_size)

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Cut into runs of letters and digits, single signs and line breaks."""
        words = pc.replace_substring_regex(texts, r"^[\s\v\pZ\x{85}]*|[\t\v\f\r\pZ\x{85}]+", " ")
        words = pc.replace_substring_regex(words, r" ?\n[\n ]*", "\n ")
        return _split(pc.replace_substring_regex(words, _TOKEN, rf"\1{_CUT}"))

    def safe_cuts(self) -> np.ndarray | None:
        return spaces_between_words() if type(self).cut is Backoff.cut else None

    def candidates(self, counts: pa.Table) -> pa.Table:
        """Offer the words, their parts and their characters, each as often as its word occurs."""
        tokens, times = counts["token"].combine_chunks(), counts["count"].to_numpy()
        parts, parts_per_word = _parts_of(tokens)
        characters, characters_per_word = characters_of(tokens)
        # A short word is offered as its one part.
        word_counts = times * ((parts_per_word > 1) & (characters_per_word <= _LONGEST_WORD))
        part_counts = np.repeat(times, parts_per_word) * (pc.utf8_length(parts).to_numpy() > 1)
        all_counts = np.concatenate([word_counts, part_counts, np.repeat(times, characters_per_word)])
        encoded = pa.concat_arrays([tokens, parts, characters]).dictionary_encode()
        sums = np.bincount(encoded.indices.to_numpy(), all_counts).astype(np.int64)
        return pa.table({"token": encoded.dictionary, "count": sums}).filter(sums > 0)

    def ids_of(self, tokens: pa.Array, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for cut_finer in (_parts_of, characters_of):
            unknown = ~pc.is_in(tokens, self._tokens).to_numpy(zero_copy_only=False)
            finer, finer_lengths = cut_finer(tokens.filter(unknown))
            widths = np.ones(len(tokens), np.int64)
            widths[unknown] = finer_lengths
            places = np.repeat(np.arange(len(tokens)), widths)
            places[np.repeat(unknown, widths)] = len(tokens) + np.arange(len(finer))
            tokens, lengths = pa.concat_arrays([tokens, finer]).take(places), _sums(widths, lengths)
        return super().ids_of(tokens, lengths)

    def spellings(self) -> list[str]:
        return [" "] * len(SPECIAL_TOKENS) + self._tokens.to_pylist()

    def words(self) -> list[str]:
        return [token.removeprefix(" ") for token in super().words()]

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids).replace("\n ", "\n").removeprefix(" ")
