"""What every tokenizer offers, and the chunked, threaded encoding that they share."""

import dataclasses
import inspect
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from runner.console import progress
from runner.data.background import cores, in_order
from runner.data.cache import checksums
from runner.data.items import steps_within
from runner.data.scratch import Scratch
from runner.data.tokenizers import case, cutting, ngrams, word_cache
from runner.errors import UsageError, require

T = TypeVar("T")
SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>")
_LARGEST_VOCABULARY = 10_000_000  # the trainer of `tokenizers` allocates it all at once, and aborts if it cannot
_CHUNK_BYTES = 1 << 20
_ROWS_MEASURED = 1 << 18  # at once, to find where the chunks end


@dataclass(kw_only=True)
class Tokenizer(ABC):
    learns: ClassVar[bool] = True  # from the training texts

    def __post_init__(self) -> None:
        self.pad_id, self.start_id, self.end_id = 0, 2, 3
        self.unknown_id: int | None = 1
        self.scratch = Scratch(Path(tempfile.gettempdir()))  # for `fit`; a run puts its cache's here

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        """Learn from training texts, and from what the transforms make of some of them."""

    @abstractmethod
    def encode_chunk(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return all token ids end to end, and how many each text has. Several threads call this at once."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None:
        """Load the fitted state, and note the checksums of its files, under which encoded texts are cached."""
        self.load(folder)
        self.checksums = checksums(folder)

    def words(self) -> list[str] | None:
        """Return the token of each id, where tokens are plain words that a file of word vectors could hold."""
        return None

    def ngram_finder(self) -> ngrams.Ngrams | None:
        """Return what finds the n-grams of token ids, if a text's tokens spell it when they are joined."""
        return None

    def frame(self) -> tuple[list[int], list[int]]:
        """Return the special tokens that go before and after a text which is classified."""
        return [], []

    def export(self, folder: Path) -> dict[str, Any]:
        """Write the files from which the predict.py of an ONNX export tokenizes, and return its settings."""
        raise UsageError(
            f"This model cannot be exported as ONNX: its tokenizer, {type(self).__name__}, would not run there. "
            "Train with tokenizer=backoff, word, char, smiles, bpe or pretrained."
        )

    def close(self) -> None:  # noqa: B027
        """Stop what was started for encoding."""

    def identity(self) -> Any:
        """Return a cache key of the settings and the code of the class and its bases, so that an edit is a new key."""
        modules = [sys.modules[base.__module__] for base in type(self).__mro__ if issubclass(base, Tokenizer)]
        return [
            type(self).__qualname__,
            source_digest([*modules, word_cache, case, cutting, ngrams]),
            dataclasses.asdict(self),
            pa.__version__,
        ]

    def encode(
        self, texts: pa.ChunkedArray, frame: tuple[list[int], list[int]], title: str | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield int32 ids and int64 lengths, chunk by chunk, with `frame` around each text."""
        for ids, lengths in map_chunks(self.encode_chunk, texts, title):
            if any(frame):
                ids, lengths = framed(ids, lengths, frame)
            yield ids.astype(np.int32, copy=False), lengths.astype(np.int64, copy=False)


def framed(values: np.ndarray, inner: np.ndarray, frame: tuple[list[int], list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Put the frame around sequences of the lengths `inner`, which lie end to end. Return int32 values and lengths."""
    before, after = frame
    lengths = inner + len(before) + len(after)
    starts = np.cumsum(lengths) - lengths
    whole = np.empty(lengths.sum(), dtype=np.int32)
    whole[np.repeat(starts + len(before), inner) + steps_within(inner)] = values
    whole[starts[:, None] + np.arange(len(before))] = before
    whole[(starts + lengths - len(after))[:, None] + np.arange(len(after))] = after
    return whole, lengths


def refuse_huge_vocabulary(size: int | None) -> None:
    require(
        (size or 0) <= _LARGEST_VOCABULARY,
        f"tokenizer.vocab_size={size} is over the limit of {_LARGEST_VOCABULARY:,}. Try tokenizer.vocab_size=30000.",
    )


def source_digest(modules: Sequence[ModuleType]) -> str:
    return xxhash.xxh3_64_hexdigest("".join(map(inspect.getsource, modules)).encode())


def map_chunks(function: Callable[[pa.Array], T], texts: pa.ChunkedArray, title: str | None = None) -> Iterator[T]:
    """Apply `function` to about a megabyte of texts at a time, on every core.

    Threads will do, since Arrow and `tokenizers` release the GIL.
    """
    if not len(texts):
        return
    ends, bytes_before = [], 0
    for first in range(0, len(texts), _ROWS_MEASURED):
        bytes_up_to = bytes_before + np.cumsum(pc.binary_length(texts.slice(first, _ROWS_MEASURED)).to_numpy())
        ends += (first + np.flatnonzero(np.diff(bytes_up_to // _CHUNK_BYTES)) + 1).tolist()
        ends.append(first + len(bytes_up_to))
        bytes_before = int(bytes_up_to[-1])
    chunks = ((pa.concat_arrays(texts[start:end].chunks),) for start, end in zip([0, *ends], ends, strict=False))
    with ThreadPoolExecutor(cores()) as threads, progress(title or "", len(ends), visible=bool(title)) as update:
        for done, result in enumerate(in_order(threads, function, chunks, 2 * cores()), start=1):
            update(done)
            yield result
