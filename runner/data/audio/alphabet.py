"""The characters that a pretrained speech model writes. The pad token is CTC's blank."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from runner.data.audio.features import has_ctc_head, speech_config
from runner.data.pretrained import load_pretrained, transformers
from runner.data.tokenizers.base import Tokenizer
from runner.errors import require

_FILE = "alphabet.json"
_WORD_DELIMITER = "|"  # how the tokenizers of CTC models spell a space


@dataclass(kw_only=True)
class Alphabet(Tokenizer):
    """The model's own vocabulary. If it has none, as one that has not been taught to write, the transcripts'."""

    name: str | None = None
    revision: str | None = None

    learns: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.name, "Name the pretrained model with model.name, as in model.name=facebook/w2v-bert-2.0.")
        self._use(tokens=[], blank=0, unknown=1, is_own=False)

    def _use(self, tokens: list[str], blank: int, unknown: int, is_own: bool) -> None:
        self._tokens, self.pad_id, self.unknown_id, self.is_own = tokens, blank, unknown, is_own
        self._ids = {token: n for n, token in reversed(list(enumerate(tokens))) if n != blank}

    @cached_property
    def _published(self) -> dict[str, Any] | None:
        name = str(self.name)
        config = speech_config(name, self.revision)
        if not has_ctc_head(config) or (Path(name).is_dir() and not Path(name, "vocab.json").exists()):
            return None
        loaded = load_pretrained("AutoTokenizer", name, revision=self.revision)
        require(
            type(loaded).__name__ == "Wav2Vec2CTCTokenizer",
            f"{name} does not write characters: it has a {type(loaded).__name__}. Use tokenizer=char for a new head.",
        )
        tokens = loaded.convert_ids_to_tokens(list(range(config.vocab_size)))  # the head's, without those added later
        tokens = [" " if token == loaded.word_delimiter_token else token for token in tokens]
        require(
            all(n is not None and n < len(tokens) for n in (loaded.pad_token_id, loaded.unk_token_id)),
            f"The head of {name} lacks its tokenizer's pad or unknown token. Use tokenizer=char for a new head.",
        )
        tokens = [token.lower() for token in tokens] if loaded.do_lower_case else tokens
        return {"tokens": tokens, "blank": loaded.pad_token_id, "unknown": loaded.unk_token_id, "is_own": True}

    def writes_capitals(self) -> bool:
        return self._published is not None and "".join(t for t in self._published["tokens"] if len(t) == 1).isupper()

    @property
    def size(self) -> int:
        return len(self._tokens)

    def identity(self) -> Any:
        return [super().identity(), self._published]

    def fit(self, texts: pa.ChunkedArray, augmented: pa.ChunkedArray) -> None:
        if self._published is not None:
            self._use(**self._published)
        else:
            characters = {char for text in (*texts.to_pylist(), *augmented.to_pylist()) for char in text}
            self._use(["<pad>", "<unk>", *sorted(characters)], blank=0, unknown=1, is_own=False)

    def encode_chunk(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        strings = texts.to_pylist()
        ids = [self._ids.get(char, self.unknown_id) for text in strings for char in text]
        return np.array(ids, dtype=np.int32), np.array([len(text) for text in strings], dtype=np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._tokens[n] for n in ids)

    def save(self, folder: Path) -> None:
        state = {"tokens": self._tokens, "blank": self.pad_id, "unknown": self.unknown_id, "is_own": self.is_own}
        (folder / _FILE).write_text(json.dumps(state))

    def load(self, folder: Path) -> None:
        self._use(**json.loads((folder / _FILE).read_text()))

    def for_transformers(self, folder: Path) -> Any:
        """Return the same alphabet as a CTC tokenizer, whose vocabulary is written into `folder`."""
        delimiter = _WORD_DELIMITER if _WORD_DELIMITER not in self._tokens else "<space>"
        file = folder / "vocab.json"
        file.write_text(json.dumps({delimiter if token == " " else token: n for n, token in enumerate(self._tokens)}))
        return transformers().Wav2Vec2CTCTokenizer(
            str(file),
            pad_token=self.decode([self.pad_id]),
            unk_token=self.decode([self.unknown_id or 0]),
            bos_token=None,
            eos_token=None,
            word_delimiter_token=delimiter,
        )
