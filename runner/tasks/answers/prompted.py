"""The target of a causal model that learns to answer: a whole conversation, of which only the answers count."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice, progress
from runner.data.answers import jinja, shapes, turns
from runner.data.answers.jinja import Lost, Refused
from runner.data.answers.messages import (
    CALLS,
    END_OF_REASONING,
    REASONING,
    TOOLS,
    WHOLE_ANSWER,
    Message,
    Unusable,
    answer_of,
    as_messages,
    message,
)
from runner.data.answers.rendered import Conversations, Outcome, concatenated
from runner.data.answers.shortening import shorten
from runner.data.answers.template import ChatTemplate, Encoded, Piece
from runner.data.batch import Batch
from runner.data.cache import Cache, digest_texts
from runner.data.corpus import ID, Columns, Corpus
from runner.data.fields.base import Field, Fitting, chunks, strings_from_python
from runner.data.fields.target import TargetField
from runner.data.files.columns import with_column
from runner.data.files.strings import as_text
from runner.data.items import Items
from runner.data.padding import Padding
from runner.data.padding.base import NO_LIMIT
from runner.data.scratch import slices
from runner.data.targets import StepTarget
from runner.data.tokenizers.base import Tokenizer, source_digest
from runner.errors import UsageError, require
from runner.tasks.language_model.target import unshifted_tensors

SEQUENCE = "conversation"
_ROWS_AT_ONCE = 500
_WINDOWS_TOLD = 3
_SHOWN_CHARACTERS = 400  # of each piece of an item that `inspect` lists
_MARKS = "\u27e6", "\u27e7"  # the double square brackets that `inspect` puts around what is trained on
_FILES = {"ids.int32": np.int32, "trained.bool": np.bool_, "lengths.int64": np.int64}


@dataclass
class AnswerField(TargetField):
    """It lays out the input too, as the prompt with its answer under the model's chat template."""

    inputs: list[str]
    is_chat: bool  # the one input holds a list of messages
    positions: int | None = None  # the most tokens that a pretrained model takes; None for any other
    reasons: bool = False  # the answers that it learns from start with reasoning
    has_tools: bool = False  # the conversations list tools, or call them
    unchecked: bool = False  # as in ChatTemplate
    template: str | None = None  # in Jinja; it is settled when the tokenizer is attached
    stop_ids: list[int] = field(default_factory=list)

    uses_tokenizer: ClassVar[bool] = True
    can_pack: ClassVar[bool] = True
    whole_when_held_out: ClassVar[bool] = True
    takes_keys = ()
    takes_inputs = ("text",)
    reads_text = True
    takes_sections = ("generate",)
    _last_is_input: ClassVar[bool] = False  # the last end token is only a target

    def __post_init__(self) -> None:
        self._windows_to_tell_of = 0  # it belongs to the run, and is not saved

    @classmethod
    def input_fields(cls, fitting: Fitting) -> list[Field]:
        return []

    @classmethod
    def fit(cls, columns: list[str], fitting: Fitting) -> Self:
        corpus, needs, positions = fitting.corpus, fitting.needs, None
        require(
            not corpus.columns.audio,
            "This model cannot write a text for a clip. Name an encoder-decoder for speech under model.name, such as "
            "openai/whisper-tiny, or use data=audio.",
        )
        if needs.pretrained:
            config = needs.config()
            require(
                not config.is_encoder_decoder,
                f"model.name: {needs.pretrained} is an encoder-decoder, which cannot hold a conversation. Name a "
                "causal model, or give it prompts and answers with data=seq2seq.",
            )
            stated = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
            positions = stated if stated > 0 else NO_LIMIT
        is_chat = corpus.task == "chat"

        def occurs(text: str, names: Sequence[str]) -> bool:
            return any(pc.any(pc.match_substring(corpus.train[name], text)).as_py() for name in names)

        # Within a message's text, the quotes of such a key would be escaped.
        keys = {key: is_chat and occurs(f'"{key}": ', corpus.columns.text) for key in (REASONING, CALLS, TOOLS)}
        whole = pc.filter(corpus.train[columns[0]], pc.starts_with(corpus.train[columns[0]], WHOLE_ANSWER))
        for key in REASONING, CALLS:
            keys[key] = keys[key] or (is_chat and bool(pc.any(pc.match_substring(whole, f'"{key}": ')).as_py()))
        reasons = keys[REASONING] or occurs(END_OF_REASONING, columns)
        return cls(columns, [], list(corpus.columns.text), is_chat, positions, reasons, keys[CALLS] or keys[TOOLS])

    def attach(self, tokenizer: Tokenizer) -> None:
        super().attach(tokenizer)
        if self.template is None:
            self._chat = ChatTemplate.of(tokenizer, self.reasons, self.has_tools)
        else:
            self._chat = ChatTemplate(self.template, tokenizer, self.reasons or self.has_tools, self.unchecked)
        self.template, self.stop_ids = self._chat.source, self._chat.stop_ids

    def texts(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        """Return the turns under the plain template's headings, since a fitted tokenizer always comes with that."""
        texts = [jinja.plain_text(turn) for messages in self._conversations(rows) for turn in messages]
        return [pa.chunked_array([texts], pa.large_string())]

    def precompute(self, rows: pa.Table, cache: Cache | None) -> Conversations:
        pad_id = self.tokenizer.pad_id
        if not self.is_labelled(rows) or not len(rows):  # such rows are only answered, from their `prompts`
            return Conversations.of(*concatenated([None] * len(rows), pad_id), pad_id)
        if cache is None:
            ids, trained, lengths = map(np.concatenate, zip(*self._encode_rows(rows), strict=True))
            return Conversations.of(ids, trained, lengths, pad_id)

        texts = digest_texts(rows.select([*self.inputs, *self.columns]).columns)
        in_use = (ChatTemplate, as_messages, Conversations, AnswerField)
        code = source_digest([sys.modules[part.__module__] for part in in_use] + [jinja, shapes, turns])
        ingredients = [self.tokenizer.identity(), self.tokenizer.checksums, self.state(), texts, code]
        ids, trained, lengths = cache.arrays(ingredients, _FILES, self._encode_rows(rows, visible=True))
        return Conversations.of(ids, trained, lengths, pad_id)

    def encode(self, rows: pa.Table, precomputed: Conversations, items: Items) -> None:
        self._lay_out(replace(precomputed, table=rows), items, labelled=self.is_labelled(rows))

    def check_transformed(self, rows: pa.Table) -> None:
        if not self.is_chat:
            return
        for cell in rows[self.inputs[0]].to_pylist():
            require(
                as_messages(cell, {}),
                f"A transform has made '{self.inputs[0]}' into {excerpt(cell)}, and it has to stay a JSON list of "
                "messages. Transforms of plain text cannot apply to conversations: remove them from refresh.",
            )

    def sequences(self) -> dict[str, float | None]:
        return {SEQUENCE: None}

    def apply_limits(self, items: Items, padding: Padding, held_out: bool) -> Items:
        """Shorten the conversations that are too long. One whose answer cannot fit is left out of the loss.

        Held-out ones go by the model's positions, so that every padding.max_length is scored on the same tokens.
        """
        if items.target is None:
            return items
        whole = self._whole(items)
        limit = self._held_out_limit(padding) if held_out else int(padding.limits[0])
        fitted = self._within(whole, items.rows, limit, padding)
        outcome = Outcome.of(whole, fitted)
        items = replace(items, lost=np.where(outcome.shortened, whole.lengths - fitted.lengths, 0))
        self._lay_out(fitted, items, labelled=True)
        if held_out:
            outcome.tell_of_held_out(f"the model's {limit:,} positions" if self.positions else "padding.max_length")
            return items
        if self._windows_to_tell_of and (outcome.shortened | ~outcome.usable).any():
            self._windows_to_tell_of -= 1
            outcome.tell_of_training(f"this window's {len(items):,} rows")
        return items.take(np.flatnonzero(outcome.usable))

    def unusable_rows(
        self, corpus: Corpus, encode: Callable[[pa.Table], Items], paddings: Sequence[Padding]
    ) -> dict[str, np.ndarray]:
        padding, parts = max(paddings, key=lambda padding: int(padding.limits[0])), []
        for rows in chunks(corpus.train):
            whole = self._whole(encode(rows))
            fitted = self._within(whole, np.arange(len(rows)), int(padding.limits[0]), padding)
            parts.append(Outcome.of(whole, fitted))
        outcome = Outcome(*map(np.concatenate, zip(*parts, strict=True)))
        rendered, usable = outcome.rendered, outcome.usable
        if not rendered.all():
            row = corpus.train.slice(int(rendered.argmin()), 1)
            reason = self._pieces(self._conversations(row)[0])
            refusal = f"The chat template refuses the row {row[ID][0].as_py()}: {reason}."
            require(rendered.any(), f"{refusal} It takes no other row either. Check data.roles and tokenizer.name.")
            notice(refusal)
        require(
            usable.any(),
            f"No row is left to train on: no answer fits padding.max_length={padding.max_length} together with the "
            "chat template, and an answer is never cut. Raise padding.max_length.",
        )
        if corpus.streamed:  # its training rows are only a sample, so each window is counted as it comes
            self._windows_to_tell_of = _WINDOWS_TOLD
            return {}
        outcome.tell_of_training(f"the {len(usable):,} training rows")
        return {"refused_by_template": ~rendered, "answer_too_long": rendered & ~usable}

    def prompts(self, rows: pa.Table, padding: Padding, room: int) -> list[list[int]]:
        """Return each row's prompt, ready for the answer, and short enough to leave `room` for one.

        A prompt keeps at least half of the model's positions, however much room is asked for.
        """
        most = self._held_out_limit(padding)
        limit = most if self.positions is None else max(most - room, most // 2)

        def encode(messages: Sequence[Message]) -> Encoded:
            return self._chat.encode([self._chat.prompt(messages)])[0]

        prompts, shortened = [], 0
        for messages in self._prompts(rows):
            try:
                ids = encode(messages).ids
                if len(ids) > limit:
                    cut, shortened = shorten(messages, encode, limit, padding.truncate), shortened + 1
                    ids = ids[-limit:] if cut is None else cut.ids
            except Refused as error:
                raise UsageError(f"The chat template refuses the prompt {excerpt(messages)}: {error}.") from None
            prompts.append(ids.tolist())
        if shortened:
            notice(f"{shortened:,} of {len(rows):,} prompts were shortened to {limit:,} tokens, to be answered.")
        return prompts

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.stop_ids])

    def joined_columns(self, columns: Columns) -> tuple[str, ...]:
        return columns.text if len(columns.text) > 1 else ()

    def chat_template(self) -> str | None:
        return self._chat.exported

    def with_references(self, rows: pa.Table) -> pa.Table:
        """Return the rows with each answer as the template spells it, with its calls and reasoning."""
        if not (self.reasons or self.has_tools):
            return rows
        texts = []
        for messages in self._conversations(rows):
            try:
                texts.append(self._chat.written(messages))
            except Refused:
                texts.append(messages[-1]["content"])
        return with_column(rows, self.columns[0], pa.array(texts, pa.large_string()))

    def text_columns(self, columns: Columns) -> tuple[str, ...]:
        """A conversation is one text, whose answer is its target."""
        return columns.used if self.is_chat else columns.text

    def model_sizes(self) -> dict[str, Any]:
        return {"answers": self}

    def describe(self, rows: pa.Table) -> dict[str, list[Any]]:
        """Decode the tokens themselves, so that what is marked is what the loss counts."""
        shown = []
        for ids, trained in self.precompute(rows, None).encoded():
            edges = np.flatnonzero(np.diff(trained)) + 1
            parts = zip(np.split(ids, edges), trained[[0, *edges]], strict=True)
            texts = [(self.tokenizer.decode(part.tolist()), counts) for part, counts in parts]
            shown.append("".join(text.join(_MARKS) if counts else text for text, counts in texts))
        return {SEQUENCE: shown}

    def format_item(self, item: Any) -> str:
        half, parts = _SHOWN_CHARACTERS // 2, re.split(f"([{''.join(_MARKS)}])", item)
        text = "".join(part if len(part) <= 2 * half else f"{part[:half]} [...] {part[-half:]}" for part in parts)
        return f"The loss counts what is between {' and '.join(_MARKS)}:\n{text}".replace("\n", "\n    ")

    def facts(self) -> dict[str, Any]:
        return {"chat/template": self.template, "chat/stop_ids": self.stop_ids}

    def is_one_cell(self, given: Mapping[str, Any]) -> bool:
        return self.is_chat and "messages" in given

    def from_python(self, cells: list[Any]) -> pa.Array | pa.ChunkedArray:
        return strings_from_python([as_text(cell) for cell in cells])

    def for_transformers(self) -> TargetField:
        unshifted = UnshiftedAnswerField(**self.state())
        unshifted.attach(self.tokenizer)
        return unshifted

    def _prompts(self, rows: pa.Table) -> list[list[Message]]:
        """Return the messages before each row's last answer. Several columns become a line `name: cell` each."""
        prompts = []
        for row in rows.select(self.inputs).to_pylist():
            text = "\n".join(f"{name}: {cell}" for name, cell in row.items()) if len(row) > 1 else row[self.inputs[0]]
            try:
                messages = as_messages(text, {}) if self.is_chat else None
            except Unusable as problem:
                raise UsageError(f"The conversation {excerpt(text)} cannot be read: {problem}.") from None
            prompts.append(messages or [message("user", text)])
        return prompts

    def _conversations(self, rows: pa.Table) -> list[list[Message]]:
        read = answer_of if self.is_chat else partial(message, "assistant")
        answers = map(read, rows[self.columns[0]].to_pylist())
        return [[*prompt, answer] for prompt, answer in zip(self._prompts(rows), answers, strict=True)]

    def _pieces(self, messages: Sequence[Message]) -> list[Piece] | Refused:
        try:
            return self._chat.pieces(messages)
        except Lost as error:
            asked = next((turn for turn in messages if turn["role"] == "user"), messages[0])["content"]
            raise UsageError(
                f"The chat template cannot write the conversation that starts with '{excerpt(asked, 60)}': {error}. "
                "Name a model whose template can, or a copy of its tokenizer with another chat_template.jinja under "
                "tokenizer.name, or take that part out of the data."
            ) from None
        except Refused as error:
            return error

    def _encode_rows(
        self, rows: pa.Table, visible: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        with progress("Encoding", len(rows), visible) as update:
            for part in slices(len(rows), _ROWS_AT_ONCE):
                rendered = [self._pieces(messages) for messages in self._conversations(rows[part])]
                encoded = iter(self._chat.encode([pieces for pieces in rendered if isinstance(pieces, list)]))
                by_row = [next(encoded) if isinstance(pieces, list) else None for pieces in rendered]
                yield concatenated(by_row, self.tokenizer.pad_id)
                update(part.stop)

    def _lay_out(self, whole: Conversations, items: Items, labelled: bool) -> None:
        shift = 0 if self._last_is_input else 1
        items.sequences = {SEQUENCE: replace(whole, lengths=whole.lengths - shift)}
        items.target = StepTarget(SEQUENCE, whole.values[shift:], whole.trained[shift:]) if labelled else None

    def _whole(self, items: Items) -> Conversations:
        """Undo `_lay_out`."""
        tokens = items.sequences[SEQUENCE]
        assert isinstance(tokens, Conversations)
        return tokens if self._last_is_input else replace(tokens, lengths=tokens.lengths + 1)

    def _held_out_limit(self, padding: Padding) -> int:
        """Return the most tokens of a held-out row.

        A model that is not pretrained was built for padding.max_length, and may have no position beyond it.
        """
        return self.positions or int(padding.limits[0])

    def _within(self, whole: Conversations, rows: np.ndarray, limit: int, padding: Padding) -> Conversations:
        """Return the conversations with at most `limit` tokens each. `rows` are their places in `whole.table`."""
        if not (over := whole.lengths > limit).any():
            return whole
        assert whole.table is not None
        encoded: list[Encoded | None] = list(whole.encoded())
        too_long = self._conversations(whole.table.take(rows[over]))
        for place, messages in zip(np.flatnonzero(over), too_long, strict=True):
            encoded[place] = None
            with suppress(Refused):
                encoded[place] = shorten(messages, self._encode_one, limit, padding.truncate)
        pad_id = self.tokenizer.pad_id
        return replace(Conversations.of(*concatenated(encoded, pad_id), pad_id), table=whole.table)

    def _encode_one(self, messages: Sequence[Message]) -> Encoded:
        return self._chat.encode([self._chat.pieces(messages)])[0]


@dataclass
class UnshiftedAnswerField(AnswerField):
    """The same targets for a model that shifts its labels itself, as the causal models of `transformers` do."""

    _last_is_input: ClassVar[bool] = True

    def named_tensors(self, batch: Batch) -> dict[str, Any]:
        return unshifted_tensors(super().named_tensors(batch), batch, SEQUENCE)
