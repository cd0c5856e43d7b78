"""A conversation as token ids, with the answers and their end tokens marked, under any chat template.

Few templates mark their answers. So each conversation is also rendered with a placeholder for every answer, which
shows what the template writes around them. The text between is an answer, however the template has trimmed it.
Conversations with tool calls or reasoning go through `turns` instead.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from runner.data.answers import jinja
from runner.data.answers.jinja import PLACEHOLDER, Lost, Refused
from runner.data.answers.messages import END_OF_REASONING, Message, is_plain, map_texts, message
from runner.data.answers.shapes import ARRANGEMENTS, Arrangement, TurnShape, example_of, shape_of
from runner.data.answers.turns import Turn, WholeTurns, any_of
from runner.data.tokenizers.base import Tokenizer
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import UsageError, require

_EXAMPLE = [message(role, "Text") for role in ("user", "assistant", "user", "assistant")]
_OTHER_CONTEXTS = ("\n", ".", "")  # tried in turn for a text that shares a token with what stands before it
_CONTEXT_CHARACTERS = 64
_BREAK = "\ufdd0"  # no character of Unicode; it stands within a special token that a message spells out


class Piece(NamedTuple):
    text: str
    trained: bool
    token: int | None = None  # the id of an end token, which a fitted tokenizer cannot spell


class Encoded(NamedTuple):
    ids: np.ndarray  # int32
    trained: np.ndarray  # bool


class ChatTemplate:
    """`source` is the template's Jinja text.

    A model that `reasons` or calls tools writes all that follows the generation prompt. An `unchecked` template may
    lose parts of a conversation, and a special token in a message is that token.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, reasons: bool = False, unchecked: bool = False) -> None:
        self.source, self._tokenizer, self._reasons, self._unchecked = source, tokenizer, reasons, unchecked
        self._render = partial(jinja.render, source, tokenizer)
        self._arrangement = lru_cache(4096)(self._find_arrangement)
        try:
            frames = self._frames(_EXAMPLE)
            asking, asked = self._render(_EXAMPLE[:3]), self._render(_EXAMPLE[:3], ask=True)
        except Refused as error:
            raise UsageError(
                f"The tokenizer's chat template cannot write a plain conversation: {error}. Name a tokenizer with "
                "another template under tokenizer.name."
            ) from None
        self._opens_answers = asked != asking
        before_answer = "Text".join(frames[:2])
        # What stands between the generation prompt and an answer: a space, or an empty block of reasoning.
        self._lead = before_answer.removeprefix(asked) if before_answer.startswith(asked) else ""
        self._space_starts_answer = before_answer.endswith(" ") and not asked.endswith(" ")
        self._asks_as_trained = asked == before_answer.removesuffix(" " * self._space_starts_answer)
        self._added = added = _added_tokens(tokenizer)
        ends = [max(filter(frame.lstrip().startswith, added), key=len, default="") for frame in frames[1:]]
        self._end_ids = {end: added[end] for end in ends} if all(ends) else {}
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, self._end_ids))})")
        self._turns = WholeTurns(self._render, ends, list(added))
        # An answer may use a model's other special tokens on purpose, but none that would end its turn or open another.
        marks = [token for token in any_of(list(added)).findall("".join(frames)) if "think" not in token]
        special = tokenizer.loaded.added_tokens_decoder.values() if isinstance(tokenizer, Pretrained) else ()
        self._in_answers = any_of(marks)
        self._in_prompts = any_of([*marks, *(token.content for token in special if token.special)])

    @classmethod
    def of(cls, tokenizer: Tokenizer, reasoning: bool = False, tools: bool = False) -> "ChatTemplate":
        """Return the tokenizer's own template, or the plain one if it has none, for data with or without these."""
        make = partial(cls, tokenizer=tokenizer, reasons=reasoning or tools)
        if not isinstance(tokenizer, Pretrained):
            return make(jinja.PLAIN)
        loaded = tokenizer.loaded
        if loaded.chat_template:
            if (own := make(jinja.own_source(tokenizer, tools, reasoning)))._end_ids:
                return own
            source = jinja.END_EACH_ANSWER + own.source
        else:
            source = ("{{ bos_token }}" if tokenizer.frame()[0] == [loaded.bos_token_id] else "") + jinja.PLAIN
        require(
            loaded.eos_token and (ended := make(source))._end_ids,
            f"The tokenizer of {tokenizer.name} has no end token to close an answer with. Name a causal language "
            "model or an encoder-decoder under model.name.",
        )
        return ended

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer, and the one that ends a text."""
        ends = [self._turns.ends[-1], self._turns.call_end] if self._takes_whole_turns([]) else list(self._end_ids)
        return list(dict.fromkeys([*(self._added[end] for end in ends if end), self._tokenizer.end_id]))

    @property
    def exported(self) -> str:
        """The template whose generation prompt is the prompt of training, with any empty block of reasoning."""
        if self._asks_as_trained or (self._reasons and self._opens_answers):
            return self.source
        return jinja.asking_as_trained(self.source, " " * self._space_starts_answer)

    def pieces(self, messages: Sequence[Message]) -> list[Piece]:
        """Render a conversation up to the end token of its last answer, in pieces that are trained on or not."""
        return self._pieces(self._arrangement(shape_of(messages))(self._as_text(messages)))

    def written(self, messages: Sequence[Message]) -> str:
        """Return the text that a model has to write for a conversation's last answer."""
        if not self._takes_whole_turns(messages):
            return str(messages[-1]["content"])
        return self.pieces(messages)[-2].text.replace(_BREAK, "")

    def prompt(self, messages: Sequence[Message]) -> list[Piece]:
        """Render the messages that are to be answered, up to where an answer starts in training.

        That includes any empty block of reasoning that the template writes, unless the model reasons itself.
        """
        answered = [*self._as_text(messages), message("assistant", PLACEHOLDER)]
        arrange = self._arrangement(shape_of(answered))
        if self._takes_whole_turns(messages) or (self._reasons and self._opens_answers):
            return [Piece(self._render([*map(self._turns.spelled, arrange(answered[:-1]))], ask=True), False)]
        text = self._render(arrange(answered)).rpartition(PLACEHOLDER)[0]
        return [Piece(text.removesuffix(" ") if self._space_starts_answer else text, False)]

    def _takes_whole_turns(self, messages: Sequence[Message]) -> bool:
        return not self._unchecked and (self._reasons or not is_plain(messages))

    def _as_text(self, messages: Sequence[Message]) -> list[Message]:
        """Break up the special tokens that the messages spell out."""

        def broken(turn: Message) -> Message:
            tokens = self._in_answers if turn["role"] == "assistant" else self._in_prompts
            return dict(map_texts(turn, partial(tokens.sub, lambda token: token[0][0] + _BREAK + token[0][1:])))

        return list(messages if self._unchecked else map(broken, messages))

    def _find_arrangement(self, shape: tuple[TurnShape, ...]) -> Arrangement:
        """Return the first way to hand over such a conversation under which all of it comes out, in its place."""
        example, words = example_of(shape)
        refusals = []
        for arrange in ARRANGEMENTS:
            try:
                if self._unchecked:
                    self._render(arrange(example))
                    return arrange
                pieces = self._pieces(arrange(example))
                texts = ["".join(piece.text for piece in pieces if piece.trained == own) for own in (False, True)]
                for text, stands_for, is_trained in words:
                    if text not in texts[is_trained] or (not is_trained and text in texts[True]):
                        raise Lost(f"it leaves out {stands_for}")
                return arrange
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0] if self._unchecked or is_plain(example) else Lost(*refusals[0].args)

    def _pieces(self, messages: Sequence[Message]) -> list[Piece]:
        turns = self._turns.of(messages) if self._takes_whole_turns(messages) else self._plain_turns(messages)
        counted = ["weight" not in turn for turn in messages if turn["role"] == "assistant"]
        return [
            piece
            for (before, answer, end), trained in zip(turns, counted, strict=True)
            for piece in (Piece(before, False), Piece(answer, trained), Piece(end, trained, self._added[end]))
        ]

    def _plain_turns(self, messages: Sequence[Message]) -> Iterator[Turn]:
        text = self._render(messages)
        answers = [turn["content"].strip() for turn in messages if turn["role"] == "assistant"]
        before, *frames = self._frames(messages)
        done = 0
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
            yield Turn(text[done:start], text[start:end], closing[1])
            before, done = after[closing.end() :], end + len(closing[1])

    def encode(self, conversations: Sequence[Sequence[Piece]]) -> list[Encoded]:
        """Tokenize rendered conversations. No token spans two pieces, so a prompt has the tokens that it has alone.

        A piece is tokenized behind the end of the one before it, since many tokenizers treat a text's start specially.
        """
        conversations = [[part for piece in own for part in self._parts(piece)] for own in conversations]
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

    def _parts(self, piece: Piece) -> list[Piece]:
        """Cut a piece within each special token that is text. A fitted tokenizer reads them as text anyway."""
        texts = piece.text.split(_BREAK)
        return [
            piece._replace(text=text)
            for text in (texts if isinstance(self._tokenizer, Pretrained) else ["".join(texts)])
        ]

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

    def _frames(self, messages: Sequence[Message]) -> list[str]:
        """Return what the template writes before the first answer, and after each."""
        hidden = [message("assistant", PLACEHOLDER) if turn["role"] == "assistant" else turn for turn in messages]
        frames = self._render(hidden).split(PLACEHOLDER)
        if len(frames) != 1 + sum(turn["role"] == "assistant" for turn in messages):
            raise Refused("it does not write each answer once")
        return frames


def _added_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    if not isinstance(tokenizer, Pretrained):
        return {jinja.END_OF_FITTED: tokenizer.end_id}
    return {text: number for text, number in tokenizer.loaded.get_added_vocab().items() if text.strip()}
