"""Tokenizers that cut a text by a rule and number the commonest tokens: words, characters, SMILES atoms, spaCy's."""

import importlib.metadata
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.background import Workers, cores
from runner.data.tokenizers import spacy_rules
from runner.data.tokenizers.base import SPECIAL_TOKENS, Tokenizer, map_chunks, source_digest
from runner.data.tokenizers.case import Lowercase, settle_lowercase
from runner.data.tokenizers.counting import NO_COUNTS, summed_counts
from runner.data.tokenizers.cutting import characters_of, cut_around, normalized
from runner.data.tokenizers.word_cache import Memo, Pieces, every_space
from runner.errors import import_extra, require

_CASE_FILE = "case.json"  # what lowercase=auto came to
_SIGN = r"[^\pL\pN\pM_\s]"
_ATOM = r"\[[^\]]*\]|Br|Cl|%\d\d|\S"


@dataclass(kw_only=True)
class Vocabulary(Tokenizer):
    vocab_size: int | None = None  # the special tokens included
    min_count: int = 1
    lowercase: Lowercase = False
    compose_accents: bool = False

    joiner: ClassVar[str] = " "
    exported_cut: ClassVar[tuple[str, ...]] = ()  # the function of cutting.py that `cut` is, and its first arguments

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.vocab_size is None or self.vocab_size > 4, "tokenizer.vocab_size must exceed its 4 special tokens."
        )
        require(self.min_count >= 1, "tokenizer.min_count must be 1 or more.")
        self._tokens = pa.array([], pa.large_string())
        self._lowercases = self.lowercase is True

    @abstractmethod
    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Return all tokens end to end, and how many each text has."""

    def safe_cuts(self) -> np.ndarray | None:
        """Return the spaces that `cut` never looks across, so that each distinct piece is cut once. See pieces.py."""
        return None

    @property
    def size(self) -> int:
        return len(SPECIAL_TOKENS) + len(self._tokens)

    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        self._lowercases = settle_lowercase(self.lowercase, texts)
        # Transforms only add the tokens that they alone make, or copies of a row would lift its words over min_count.
        made, kept = pa.concat_tables(self._count(augmented)), NO_COUNTS
        for counts in self._count(texts):
            if len(made):
                made = made.filter(pc.invert(pc.is_in(made["token"], counts["token"].combine_chunks())))
            kept = self._commonest(kept, counts)
        self._tokens = self._commonest(kept, made)["token"].combine_chunks()
        require(
            len(self._tokens), "The vocabulary is empty. Lower tokenizer.min_count, or raise tokenizer.fit_fraction."
        )

    def _commonest(self, kept: pa.Table, more: pa.Table) -> pa.Table:
        """Merge more tokens into those kept so far, commonest first, and keep as many as the vocabulary holds."""
        room = len(kept) + len(more) if self.vocab_size is None else self.vocab_size - len(SPECIAL_TOKENS)
        fewest = kept["count"][-1].as_py() if 0 < room == len(kept) else self.min_count
        counts = pa.concat_tables([kept, more.filter(pc.greater_equal(more["count"], fewest))])
        return counts.sort_by([("count", "descending"), ("token", "ascending")])[:room]

    def _count(self, texts: pa.ChunkedArray) -> Iterator[pa.Table]:
        def count_chunk(chunk: pa.Array) -> pa.Table:
            pieces = Pieces.of(chunk, self.safe_cuts())
            tokens, lengths = self._cut_normalized(pieces.distinct)
            encoded = tokens.dictionary_encode()
            counts = np.bincount(encoded.indices.to_numpy(), np.repeat(pieces.counts, lengths))
            return self.candidates(pa.table({"token": encoded.dictionary, "count": counts.astype(np.int64)}))

        return summed_counts(map_chunks(count_chunk, texts, "Counting tokens"), self.scratch)

    def candidates(self, counts: pa.Table) -> pa.Table:
        """From the `token` and `count` of what was cut, return those of what may enter the vocabulary."""
        return counts

    def _cut_normalized(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return self._cut_cased(normalized(texts) if self.compose_accents else texts)

    def _cut_cased(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return self.cut(pc.utf8_lower(texts) if self._lowercases else texts)

    def encode_chunk(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        pieces = Pieces.of(texts, self.safe_cuts())
        return pieces.joined(*self.ids_of(*self._cut_normalized(pieces.distinct)))

    def ids_of(self, tokens: pa.Array, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Number the tokens that `cut` gave. Return the ids, and how many each text has."""
        ids = pc.add(pc.index_in(tokens, value_set=self._tokens), len(SPECIAL_TOKENS))
        return pc.fill_null(ids, self.unknown_id).to_numpy(), lengths

    def words(self) -> list[str]:
        return [*SPECIAL_TOKENS, *self._tokens.to_pylist()]

    def decode(self, ids: Sequence[int]) -> str:
        first = len(SPECIAL_TOKENS)
        return self.joiner.join(SPECIAL_TOKENS[n] if n < first else self._tokens[n - first].as_py() for n in ids)

    def save(self, folder: Path) -> None:
        (folder / "vocabulary.json").write_text(json.dumps([*SPECIAL_TOKENS, *self._tokens.to_pylist()]))
        if self.lowercase == "auto":
            (folder / _CASE_FILE).write_text(json.dumps({"lowercase": self._lowercases}))

    def export(self, folder: Path) -> dict[str, Any]:
        if not self.exported_cut:
            return super().export(folder)
        self.save(folder)
        rules = {"cut": self.exported_cut, "lowercase": self._lowercases, "compose_accents": self.compose_accents}
        return rules | {"first_id": len(SPECIAL_TOKENS), "unknown_id": self.unknown_id}

    def load(self, folder: Path) -> None:
        words = json.loads((folder / "vocabulary.json").read_text())
        self._tokens = pa.array(words[len(SPECIAL_TOKENS) :], pa.large_string())
        if self.lowercase == "auto":
            self._lowercases = json.loads((folder / _CASE_FILE).read_text())["lowercase"]


@dataclass(kw_only=True)
class Words(Vocabulary):
    """Runs of letters and digits, in any script. Every other sign is a token by itself."""

    exported_cut = ("cut_around", _SIGN)

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return cut_around(_SIGN, texts)

    def safe_cuts(self) -> np.ndarray | None:
        return every_space() if type(self).cut is Words.cut else None  # a subclass's rule may span words


@dataclass(kw_only=True)
class Atoms(Vocabulary):
    """SMILES: a bracketed atom, Br, Cl and a two-digit ring number are one token each."""

    exported_cut = ("cut_around", _ATOM)
    joiner: ClassVar[str] = ""

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return cut_around(_ATOM, texts)


@dataclass(kw_only=True)
class Characters(Vocabulary):
    """Unicode code points, white space among them."""

    exported_cut = ("characters_of",)
    joiner: ClassVar[str] = ""

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return characters_of(texts)


@dataclass(kw_only=True)
class Spacy(Vocabulary):
    """spaCy's rules for the language `name`. They hold the GIL, so each core gets a process."""

    name: str = "en"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._workers, self._memo = Workers(cores()), Memo()
        self._safe_cuts: list[np.ndarray | None] = []

    def identity(self) -> Any:
        try:
            version = importlib.metadata.version("spacy")  # importing it takes seconds, and only the workers need to
        except importlib.metadata.PackageNotFoundError:
            version = import_extra("spacy", "spacy").__version__
        return [super().identity(), version, source_digest([spacy_rules])]

    def safe_cuts(self) -> np.ndarray | None:
        if type(self).cut is not Spacy.cut:
            return None
        self._safe_cuts = self._safe_cuts or self._workers.map(spacy_rules.safe_cuts, [(self.name,)])
        return self._safe_cuts[0]

    def cut(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        ended = self._memo.recall(texts, lambda new: self._workers.map(spacy_rules.cut, [(self.name, new)])[0])
        lists = pc.split_pattern(ended, spacy_rules.TOKEN_END)
        tokens = lists.flatten().cast(pa.large_string())
        return tokens.filter(pc.not_equal(tokens, "")), pc.list_value_length(lists).to_numpy() - 1

    def _cut_cased(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        tokens, lengths = self.cut(texts)  # before lower-casing: its rules tell "Mr." from "mr."
        return pc.utf8_lower(tokens) if self._lowercases else tokens, lengths

    def close(self) -> None:
        self._workers.close()
        self._workers, self._memo = Workers(cores()), Memo()
