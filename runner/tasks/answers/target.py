"""Which field holds the answer of `data=seq2seq`. The model decides: a decoder's sequence, or the rest of a prompt."""

from typing import Any

from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import TargetField
from runner.errors import require
from runner.tasks.answers.decoder import DecoderField
from runner.tasks.answers.prompted import AnswerField
from runner.tasks.answers.whisper import WhisperField


class Seq2SeqField(TargetField):
    """It has no instances, and hands each call on to the field that suits the model."""

    uses_tokenizer = True

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        return _field_for(fitting).input_fields(fitting)

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Any:
        return _field_for(fitting).fit(columns, fitting)


def _field_for(fitting: Fitting) -> type[TargetField]:
    needs = fitting.needs
    if fitting.corpus.columns.audio:
        require(
            needs.has_decoder(),
            "To write from clips, a model needs a decoder. Use model=gru, model=transformer or a Whisper model; a "
            "Wav2Vec2 model takes data=audio.",
        )
        return WhisperField if needs.pretrained else DecoderField
    return DecoderField if needs.has_decoder() else AnswerField
