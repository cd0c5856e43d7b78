"""Which field holds the answer of `data=seq2seq`. The model decides: a decoder's sequence, or the rest of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.console import excerpt, notice
from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import TargetField
from runner.data.files.nested import paths_in
from runner.data.files.strings import as_text, parsed, without_surrogates
from runner.data.rows.cells import Cells, is_blank
from runner.data.rows.target_reader import TargetKeys, Targets
from runner.data.scratch import slices
from runner.data.split import as_plain_text
from runner.errors import UsageError, require
from runner.tasks.answers.decoder import DecoderField
from runner.tasks.answers.prompted import AnswerField
from runner.tasks.answers.whisper import WhisperField


class Seq2SeqField(TargetField):
    """It has no instances, and hands each call on to the field that suits the model."""

    uses_tokenizer = True
    takes_keys = ()
    takes_inputs = ("text", "audio")
    takes_sections = ("generate",)
    reads_text = True

    @classmethod
    def check(cls, keys: TargetKeys, columns: Mapping[str, Sequence[Any]]) -> None:
        super().check(keys, columns)
        require(
            not (columns.get("audio") and columns.get("text")),
            "data.text cannot apply to speech. Name the transcripts with data.target.",
        )

    @classmethod
    def expand(cls, cells: Cells) -> Cells:
        """Make a row of each answer in a list. Rows with one input stay in one split, and are its references."""
        name, *others = cells.names("data.target")
        if others or (is_stored := cells.holds_lists(name)) is False:
            return cells
        column = cells.table[name]
        texts = (cell for part in slices(len(column)) for cell in column[part].to_pylist())
        if not is_stored and not all(_is_flat(parsed(cell)) for cell in texts if cell.strip()):
            return cells
        for row, value in enumerate(map(parsed, texts)):
            if isinstance(value, list | dict) and not _is_flat(value):
                paths = sorted(dict.fromkeys(paths_in(value, name)), key=lambda path: not path.endswith(".text"))
                way = f"Name the key that holds the answer, as in data.target={paths[0]}. " if paths else ""
                raise UsageError(
                    f"{cells.locate(row)}: '{name}' holds no text, but the nested {excerpt(value, 80)}. {way}To have a "
                    "model write this as JSON, store it as a string."
                )
        notice(
            f"'{name}' holds lists, so each entry is a correct answer and gets a row. To have a model write a whole "
            "list, store it as a string in a JSON Lines file."
        )
        return cells.spread(name, _references)

    @classmethod
    def read(cls, cells: Cells, keys: TargetKeys) -> Targets:
        """Read texts that are to be written. Only their line ends change, since spaces and accents are learned."""
        columns = cells.names("data.target")
        require(len(columns) == 1, f"data.target names the one column of answers, not {len(columns)} columns.")
        texts = cells.table.select(columns)
        values = {columns[0]: cells.scratch.map(as_plain_text, texts[0])}
        return Targets(str(keys.task), (), values, {"no_answer": is_blank(texts)})

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        return _field_for(fitting).input_fields(fitting)

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Any:
        return _field_for(fitting).fit(columns, fitting)


def _is_flat(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(entry, list | dict) for entry in value)


def _references(cell: str) -> list[str]:
    entries = parsed(cell)
    texts = map(without_surrogates, map(as_text, entries)) if isinstance(entries, list) else [cell]
    return list(dict.fromkeys(text for text in texts if text.strip())) or [""]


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
