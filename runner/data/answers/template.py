"""A conversation as token ids, with the answers and their end tokens marked, under any chat template.

Few templates mark their answers. So each conversation is also rendered with a placeholder for every answer, which
shows what the template writes around them. The text between is an answer, however the template has trimmed it.
"""

import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runner.data.answers.conversations import Message, message
from runner.data.tokenizers.base import SPECIAL_TOKENS, Tokenizer
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import UsageError, require

PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)
# This goes in front of a template that writes no end token after an answer, or the model could not learn to stop.
_END_EACH_ANSWER = (
    "{% set ended = namespace(messages=[]) %}{% for turn in messages %}"
    "{% set content = turn['content'] + (eos_token if turn['role'] == 'assistant' else '') %}"
    "{% set ended.messages = ended.messages + [dict(turn, content=content)] %}"
    "{% endfor %}{% set messages = ended.messages %}"
)
END_OF_REASONING = "</think>"
_PLACEHOLDER = "Placeholder5f1c9e"
_EXAMPLE = [message(role, "Text") for role in ("user", "assistant", "user", "assistant")]
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2025, 1, 1)  # in place of today's, so that a run has the same tokens on any day
_OTHER_CONTEXTS = ("\n", ".", "")  # tried in turn for a text that shares a token with what stands before it
_CONTEXT_CHARACTERS = 64
_END_OF_FITTED = SPECIAL_TOKENS[-1]


class Refused(Exception):
    """The template does not take this conversation."""


class Piece(NamedTuple):
    text: str
    trained: bool
    token: int | None = None  # the id of an end token, which a fitted tokenizer cannot spell


class Encoded(NamedTuple):
    ids: np.ndarray  # int32
    trained: np.ndarray  # bool


class ChatTemplate:
    """`source` is the template's Jinja text."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer = source, tokenizer
        try:
            frames = self._frames(_EXAMPLE)
            asking, asked = self._render(_EXAMPLE[:3]), self._render(_EXAMPLE[:3], add_generation_prompt=True)
        except Refused as error:
            raise UsageError(
                f"The tokenizer's chat template cannot write a plain conversation: {error}. Name a tokenizer with "
                "another template under tokenizer.name."
            ) from None
        self._opens_answers = asked != asking
        before_answer = _PLACEHOLDER.join(frames[:2]).replace(_PLACEHOLDER, "Text")
        # What stands between the generation prompt and an answer: a space, or an empty block of reasoning.
        self._lead = before_answer.removeprefix(asked) if before_answer.startswith(asked) else ""
        self._space_starts_answer = before_answer.endswith(" ") and not asked.endswith(" ")
        special = _special_tokens(tokenizer)
        ends = [max(filter(frame.lstrip().startswith, special), key=len, default="") for frame in frames[1:]]
        self._end_ids = {end: special[end] for end in ends} if all(ends) else {}
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, self._end_ids))})")

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatTemplate":
        """Return the tokenizer's own template, or the plain one if it has none."""
        if not isinstance(tokenizer, Pretrained):
            return cls(PLAIN, tokenizer)
        loaded = tokenizer.loaded
        if loaded.chat_template:
            source = _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), loaded.get_chat_template())
            if (own := cls(source, tokenizer))._end_ids:
                return own
            source = _END_EACH_ANSWER + source
        else:
            source = ("{{ bos_token }}" if tokenizer.frame()[0] == [loaded.bos_token_id] else "") + PLAIN
        require(
            loaded.eos_token and (ended := cls(source, tokenizer))._end_ids,
            f"The tokenizer of {tokenizer.name} has no end token to close an answer with. Name a causal language "
            "model or an encoder-decoder under model.name.",
        )
        return ended

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer, and the one that ends a text."""
        return list(dict.fromkeys([*self._end_ids.values(), self._tokenizer.end_id]))

    def pieces(self, messages: Sequence[Message]) -> list[Piece]:
        """Render a conversation up to the end token of its last answer, in pieces that are trained on or not."""
        messages, text = self._accepted(messages)
        answers = [turn["content"].strip() for turn in messages if turn["role"] == "assistant"]
        before, *frames = self._frames(messages)
        pieces, done = [], 0
        for answer, after in zip(answers, frames, strict=True):
            if not text.startswith(before, done) and END_OF_REASONING in answer:  # it replaces the empty block
                opened = [before.removesuffix(self._lead), *(before.rsplit("<", tags)[0] for tags in (1, 2))]
                before = next((start for start in opened if text.startswith(start, done)), before)
            closing = self._closing.match(after)
            if not (closing and text.startswith(before, done)):
                raise Refused("its answers cannot be told from the text around them")
            start = done + len(before) - (self._space_starts_answer and before.endswith(" "))
            # An answer may quote the end token, so the search starts behind it if it stands there as written.
            found = text.find(answer, start)
            as_written = found >= 0 and not text[start:found].strip()
            end = text.find(closing[1], found + len(answer) if as_written else start)
            if end < 0:
                raise Refused("an answer has no end token")
            end_token = Piece(closing[1], True, self._end_ids[closing[1]])
            pieces += [Piece(text[done:start], False), Piece(text[start:end], True), end_token]
            before, done = after[closing.end() :], end + len(closing[1])
        return pieces

    def prompt(self, messages: Sequence[Message], reasons: bool = False) -> list[Piece]:
        """Render the messages that are to be answered, up to where an answer starts in training.

        That includes any empty block of reasoning that the template writes, unless the model `reasons` itself.
        """
        if reasons and self._opens_answers:
            return [Piece(self._accepted(messages, add_generation_prompt=True)[1], False)]
        text = self._accepted([*messages, message("assistant", _PLACEHOLDER)])[1].rpartition(_PLACEHOLDER)[0]
        return [Piece(text.removesuffix(" ") if self._space_starts_answer else text, False)]

    def encode(self, conversations: Sequence[Sequence[Piece]]) -> list[Encoded]:
        """Tokenize rendered conversations. No token spans two pieces, so a prompt has the tokens that it has alone.

        A piece is tokenized behind the end of the one before it, since many tokenizers treat a text's start specially.
        """
        pairs = [
            (before[-_CONTEXT_CHARACTERS:], piece.text)
            for pieces in conversations
            for before, piece in zip(["", *(piece.text for piece in pieces)], pieces, strict=False)
            if piece.token is None
        ]
        tokenized = iter(self._tokenize_behind(pairs))
        encoded = []
        for pieces in conversations:
            ids = [next(tokenized) if piece.token is None else np.array([piece.token]) for piece in pieces]
            trained = np.repeat([piece.trained for piece in pieces], [len(own) for own in ids])
            encoded.append(Encoded(np.concatenate(ids).astype(np.int32), trained))
        return encoded

    def _tokenize_behind(
        self, pairs: list[tuple[str, str]], others: Sequence[str] = _OTHER_CONTEXTS
    ) -> list[np.ndarray]:
        """Return the tokens of each text, given as (context, text)."""
        if not pairs:
            return []
        texts = [text for context, own in pairs for text in (context, context + own)]
        flat, lengths = self._tokenizer.encode_chunk(pa.array(texts, pa.large_string()))
        ids, tokenized = np.split(flat, np.cumsum(lengths)[:-1]), []
        for (_, text), alone, together in zip(pairs, ids[::2], ids[1::2], strict=True):
            if np.array_equal(together[: len(alone)], alone):
                tokenized.append(together[len(alone) :])
            else:
                tokenized += self._tokenize_behind([(others[0], text)], others[1:])
        return tokenized

    def _accepted(self, messages: Sequence[Message], **options: bool) -> tuple[Sequence[Message], str]:
        """Return the messages in a form that the template takes, and their text."""
        try:
            return messages, self._render(messages, **options)
        except Refused:
            return (alternating := _alternating(messages)), self._render(alternating, **options)

    def _frames(self, messages: Sequence[Message]) -> list[str]:
        """Return what the template writes before the first answer, and after each."""
        hidden = [message("assistant", _PLACEHOLDER) if turn["role"] == "assistant" else turn for turn in messages]
        frames = self._render(hidden).split(_PLACEHOLDER)
        if len(frames) != 1 + sum(turn["role"] == "assistant" for turn in messages):
            raise Refused("it does not write each answer once")
        return frames

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        options: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
        try:
            if isinstance(self._tokenizer, Pretrained):
                render: Callable[..., str] = self._tokenizer.loaded.apply_chat_template
                return render(list(messages), chat_template=self.source, tokenize=False, **options)
            return _compiled(self.source).render(messages=messages, eos_token=_END_OF_FITTED, **options)
        except TemplateError as error:
            raise Refused(str(error).rstrip(".")) from None


@cache
def _compiled(source: str) -> Template:
    return ImmutableSandboxedEnvironment().from_string(source)  # a saved model's template may be a stranger's


def _special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    if not isinstance(tokenizer, Pretrained):
        return {_END_OF_FITTED: tokenizer.end_id}
    return {text: number for text, number in tokenizer.loaded.get_added_vocab().items() if text.strip()}


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join the turns that follow one another on one side, with the system's on the user's, as strict templates ask."""
    sides = groupby(messages, key=lambda turn: "assistant" if turn["role"] == "assistant" else "user")
    return [message(role, "\n\n".join(turn["content"] for turn in turns)) for role, turns in sides]
