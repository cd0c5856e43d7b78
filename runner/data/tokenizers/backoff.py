"""A tokenizer for any script: common words stay whole, and the others are spelled out in shorter tokens."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.tokenizers.base import SPECIAL_TOKENS, map_chunks, refuse_huge_vocabulary
from runner.data.tokenizers.cutting import characters_of, parts_of, spaced_words, spelled_out
from runner.data.tokenizers.ngrams import Ngrams
from runner.data.tokenizers.vocabulary import Vocabulary
from runner.data.tokenizers.word_cache import spaces_between_words
from runner.errors import Count, require

_LONGEST_WORD = 24  # characters; a longer run, such as DNA or a Thai sentence, is never one token
_BYTES_FOR_NGRAMS = 1 << 22  # of evenly spaced texts, which is enough to tell the commonest
_NGRAMS_FILE = "ngrams.npy"


@dataclass(kw_only=True)
class Backoff(Vocabulary):
    """A word that is not in the vocabulary becomes parts of four characters, and such a part becomes characters.

    A token keeps the space before it, so the tokens of a text spell it, and a model can read its character n-grams.
    """

    ngrams: Count | None = None  # the size of their vocabulary; None: there is none, and they are hashed

    joiner: ClassVar[str] = ""
    exported_cut = ("spaced_words",)

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_huge_vocabulary(self.vocab_size)
        self._ngrams: np.ndarray | None = None
        self._finder: Ngrams | None = None

    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        super().fit(texts, augmented)
        if self.ngrams:
            every = 1 + pc.sum(pc.binary_length(texts)).as_py() // _BYTES_FOR_NGRAMS
            sample = texts.filter(np.arange(len(texts)) % every == 0)
            chunks = map_chunks(self.encode_chunk, sample)
            self._ngrams = Ngrams(self.spellings(), self.pad_id).fit(chunks, self.ngrams)
        self._finder = None

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return spaced_words(texts)

    def safe_cuts(self) -> np.ndarray | None:
        return spaces_between_words() if type(self).cut is Backoff.cut else None

    def candidates(self, counts: pa.Table) -> pa.Table:
        """Offer the words, their parts and their characters, each as often as its word occurs."""
        tokens, times = counts["token"].combine_chunks(), counts["count"].to_numpy()
        parts, parts_per_word = parts_of(tokens)
        characters, characters_per_word = characters_of(tokens)
        # A short word is offered as its one part.
        word_counts = times * ((parts_per_word > 1) & (characters_per_word <= _LONGEST_WORD))
        part_counts = np.repeat(times, parts_per_word) * (pc.utf8_length(parts).to_numpy() > 1)
        all_counts = np.concatenate([word_counts, part_counts, np.repeat(times, characters_per_word)])
        encoded = pa.concat_arrays([tokens, parts, characters]).dictionary_encode()
        sums = np.bincount(encoded.indices.to_numpy(), all_counts).astype(np.int64)
        return pa.table({"token": encoded.dictionary, "count": sums}).filter(sums > 0)

    def ids_of(self, tokens: pa.Array, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().ids_of(*spelled_out(tokens, lengths, self._knows))

    def _knows(self, tokens: pa.Array) -> np.ndarray:
        return pc.is_in(tokens, self._tokens).to_numpy(zero_copy_only=False)

    def export(self, folder: Path) -> dict[str, Any]:
        return super().export(folder) | {"spells_out": True}

    def spellings(self) -> list[str]:
        """Return the text of each id. Special tokens are a space."""
        return [" "] * len(SPECIAL_TOKENS) + self._tokens.to_pylist()

    def ngram_finder(self) -> Ngrams:
        self._finder = self._finder or Ngrams(self.spellings(), self.pad_id, self._ngrams)
        return self._finder

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._ngrams is not None:
            np.save(stored := io.BytesIO(), self._ngrams)  # numpy's own writing hides that the disk is full
            (folder / _NGRAMS_FILE).write_bytes(stored.getvalue())

    def load(self, folder: Path) -> None:
        super().load(folder)
        stored = folder / _NGRAMS_FILE
        require(
            not self.ngrams or stored.exists(),
            f"tokenizer.ngrams={self.ngrams} needs {stored}, which is missing. Copy the whole folder again. Under "
            "init_from, set tokenizer.ngrams=null if the earlier run had none.",
        )
        self._ngrams, self._finder = np.load(stored) if self.ngrams else None, None

    def words(self) -> list[str]:
        return [token.removeprefix(" ") for token in super().words()]

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids).replace("\n ", "\n").removeprefix(" ")
