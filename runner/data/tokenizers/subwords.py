"""Subword tokenizers, on the `tokenizers` library: one that is trained here, and a pretrained model's own."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
import xxhash

from runner.data.pretrained import load_pretrained
from runner.data.tokenizers.base import SPECIAL_TOKENS, Tokenizer, refuse_huge_vocabulary
from runner.data.tokenizers.case import Lowercase, settle_lowercase
from runner.data.tokenizers.word_cache import Memo, Pieces, spaces_after_words
from runner.errors import require

_BYTES = 256
# GPT-2's rule, but a word keeps its combining marks and joiners, and a run is cut after 64 characters, since merging
# takes time in the square of a word's length.
_UNICODE_RULE = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}\x{200C}\x{200D}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{N}]{1,64}"
    r"|\s{1,64}(?!\S)|\s{1,64}"
)


def _safe_cuts(backend: Any) -> np.ndarray | None:
    """Return the safe cuts of GPT-2's and BERT's rules, which start anew at a space after a word.

    Other rules are not known to, and get None.
    """
    rule, normalizer = backend.pre_tokenizer, type(backend.normalizer).__name__
    like_gpt2 = type(rule).__name__ == "ByteLevel" and rule.use_regex and normalizer in ("NoneType", "Lowercase")
    like_bert = type(rule).__name__ == "BertPreTokenizer" and normalizer in ("NoneType", "BertNormalizer")
    added = backend.get_added_tokens_decoder().values()
    added_tokens_stay_within_words = all(re.fullmatch("[!-~]+", token.content) and not token.rstrip for token in added)
    repeatable = not getattr(backend.model, "dropout", None)
    return spaces_after_words() if (like_gpt2 or like_bert) and added_tokens_stay_within_words and repeatable else None


class _Encoder:
    def __init__(self, backend: Any, safe_cuts: np.ndarray | None = None) -> None:
        self._backend, self._memo = backend, Memo()
        self._safe_cuts = _safe_cuts(backend) if safe_cuts is None else safe_cuts

    def __call__(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        pieces = Pieces.of(texts, self._safe_cuts)
        packed = self._memo.recall(pieces.distinct, self._packed_ids)
        lengths = pc.binary_length(packed).to_numpy() // 4
        return pieces.joined(np.frombuffer(packed.buffers()[2], np.int32, lengths.sum()), lengths)

    def _packed_ids(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]


@dataclass(kw_only=True)
class BytePairs(Tokenizer):
    """Byte-level BPE, so no text is unknown. The special ids are kept apart, so a text cannot spell them."""

    vocab_size: int = 8000
    min_count: int = 2
    lowercase: Lowercase = False
    compose_accents: bool = False
    split: Literal["gpt2", "unicode"] = "gpt2"  # the rule that cuts a text into words, within which bytes are merged

    def __post_init__(self) -> None:
        super().__post_init__()
        least = _BYTES + len(SPECIAL_TOKENS)
        require(self.vocab_size >= least, f"tokenizer.vocab_size must be {least} or more: a token for every byte.")
        refuse_huge_vocabulary(self.vocab_size)
        require(self.min_count >= 1, "tokenizer.min_count must be 1 or more.")
        self._use(tokenizers.Tokenizer(tokenizers.models.BPE()))

    def _use(self, backend: Any) -> None:
        self._backend = backend
        self._encode = _Encoder(backend, spaces_after_words() if self.split == "unicode" else None)

    @property
    def size(self) -> int:
        return len(SPECIAL_TOKENS) + self._backend.get_vocab_size()

    def identity(self) -> Any:
        return [super().identity(), tokenizers.__version__]

    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        """Learn the merges. Augmented texts are not needed: their bytes are all in the vocabulary."""
        normalizers, rules = tokenizers.normalizers, tokenizers.pre_tokenizers
        steps = [normalizers.Lowercase()] if settle_lowercase(self.lowercase, texts) else []
        if self.compose_accents:
            self._backend.normalizer = normalizers.Sequence([normalizers.NFC(), *steps])
        elif steps:
            self._backend.normalizer = steps[0]
        if self.split == "gpt2":
            self._backend.pre_tokenizer = rules.ByteLevel(add_prefix_space=True)
        else:
            first_space = rules.Metaspace(replacement=" ", split=False)  # ByteLevel would put one before every word
            words = rules.Split(tokenizers.Regex(_UNICODE_RULE), "isolated")
            as_bytes = rules.ByteLevel(add_prefix_space=False, use_regex=False)
            self._backend.pre_tokenizer = rules.Sequence([first_space, words, as_bytes])
        self._backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.vocab_size - len(SPECIAL_TOKENS),
            min_frequency=self.min_count,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        chunks = (texts[start : start + 1000].to_pylist() for start in range(0, len(texts), 1000))
        self._backend.train_from_iterator(chunks, trainer)
        self._use(self._backend)

    def encode_chunk(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        ids, lengths = self._encode(texts)
        return ids + len(SPECIAL_TOKENS), lengths

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode([n - len(SPECIAL_TOKENS) for n in ids if n >= len(SPECIAL_TOKENS)])
        return text.removeprefix(" ")

    def save(self, folder: Path) -> None:
        self._backend.save(str(folder / "tokenizer.json"))

    def export(self, folder: Path) -> dict[str, Any]:
        self.save(folder)
        return {"first_id": len(SPECIAL_TOKENS)}

    def load(self, folder: Path) -> None:
        self._use(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@dataclass(kw_only=True)
class Pretrained(Tokenizer):
    name: str | None = None
    revision: str | None = None

    learns: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.name, "Name the pretrained model or tokenizer, with model.name or tokenizer.name.")
        self._loaded: Any = None

    @property
    def size(self) -> int:
        return len(self._loaded)

    @property
    def loaded(self) -> Any:
        """The tokenizer as `transformers` loaded it."""
        return self._loaded

    @property
    def added_ids(self) -> set[int]:
        """The tokens that were added to the trained vocabulary, which a text gives only by spelling them out."""
        return set(self._backend.get_added_tokens_decoder())

    def identity(self) -> Any:
        if self._loaded is None:
            self._use(load_pretrained("AutoTokenizer", str(self.name), revision=self.revision))
        return [super().identity(), xxhash.xxh3_64_hexdigest(self._backend.to_str().encode())]

    def _use(self, loaded: Any) -> None:
        require(hasattr(loaded, "backend_tokenizer"), f"{self.name} has no fast tokenizer. Choose another model.")
        self._loaded = loaded
        self._backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._encode = _Encoder(self._backend)

        def first_of(*names: str) -> int:
            return next((n for name in names if (n := getattr(loaded, f"{name}_token_id")) is not None), 0)

        # GPT-2 has no pad token. Any id will do, since masks go by position.
        self.pad_id = first_of("pad", "eos")
        self.start_id, self.end_id = first_of("bos", "cls", "eos"), first_of("eos", "sep")
        self.unknown_id = None if loaded.unk_token_id == loaded.eos_token_id else loaded.unk_token_id

    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        self.identity()

    def frame(self) -> tuple[list[int], list[int]]:
        example = self._backend.encode("a")
        inner = [place for place, special in enumerate(example.special_tokens_mask) if not special]
        return example.ids[: inner[0]], example.ids[inner[-1] + 1 :]

    def encode_chunk(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        return self._encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        self._loaded.save_pretrained(folder)

    def export(self, folder: Path) -> dict[str, Any]:
        self._backend.save(str(folder / "tokenizer.json"))
        return {"first_id": 0}

    def load(self, folder: Path) -> None:
        self._use(load_pretrained("AutoTokenizer", str(folder)))
