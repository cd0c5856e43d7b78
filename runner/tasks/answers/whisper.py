"""Whisper's answer, which follows the tokens that tell it the language and the task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.audio.features import WhisperMel
from runner.data.fields.audio import AudioField
from runner.data.fields.base import Field, Fitting
from runner.data.padding import Padding
from runner.data.pretrained import load_pretrained
from runner.errors import require
from runner.tasks.answers.decoder import DecoderField, normalizer_of

_FRAMES = 3000


@dataclass
class WhisperField(DecoderField):
    language: str | None = None  # None for a model that knows only English
    task: str | None = None

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        features = WhisperMel.of(str(fitting.needs.pretrained), fitting.needs.revision)
        return [AudioField.fit(list(fitting.corpus.columns.audio), fitting, features)]

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        needs, name = fitting.needs, str(fitting.needs.pretrained)
        config = load_pretrained("AutoConfig", name, revision=needs.revision)
        published = load_pretrained("GenerationConfig", name, revision=needs.revision)
        require(
            hasattr(published, "no_timestamps_token_id"),
            f"model.name: the generation_config.json of {name} lacks Whisper's special tokens. Copy the one of the "
            "model that it was trained from.",
        )
        language, task, told = None, None, []
        if getattr(published, "is_multilingual", False):
            codes = {token.strip("<|>"): number for token, number in published.lang_to_id.items()}
            language, task = needs.language, needs.speech_task or "transcribe"
            require(
                language in codes,
                f"{name} has to be told the language that is spoken, as in model.language=en. It knows: "
                f"{', '.join(sorted(codes))}.",
            )
            told = [codes[language], published.task_to_id[task]]
        else:
            require(
                needs.language in (None, "en") and needs.speech_task in (None, "transcribe"),
                f"{name} only transcribes English. Remove model.language and model.task, or name a multilingual model.",
            )
        start = [config.decoder_start_token_id, *told, published.no_timestamps_token_id]
        positions = config.max_target_positions - len(start)
        return cls(columns, [], start, positions, [], normalizer_of(fitting.corpus), language, task)

    def check_padding(self, padding: Padding) -> None:
        super().check_padding(padding)
        require(padding.mask, "padding.mask=false cannot apply: Whisper fills every clip with silence by itself.")

    def _frame(self) -> tuple[list[int], list[int]]:
        """Return only the end token, since the tokenizer's own frame would repeat the start tokens."""
        return [], [self.tokenizer.end_id]

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        """Return the transcripts with a space before the first word, as Whisper was trained to write them."""
        return [pc.utf8_replace_slice(pc.utf8_ltrim_whitespace(rows[self.columns[0]]), 0, 0, " ")]

    def decode(self, ids: Sequence[int]) -> str:
        """Decode the text alone. All ids from the end token up are special, the timestamps among them."""
        return self.tokenizer.decode([token for token in ids if token < self.tokenizer.end_id]).strip()

    def _longest_clip(self, padding: Padding) -> int:
        return min(padding.longest_whole, _FRAMES)
