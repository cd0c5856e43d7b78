"""Finds what a template writes for each answer of a conversation with tool calls or reasoning.

An answer is all that follows the template's generation prompt when that answer is the last message. So it keeps its
reasoning, which most templates strip from earlier turns, and it starts where a served model starts to write.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from runner.data.answers.jinja import PLACEHOLDER, Lost, Refused, calling, think_block
from runner.data.answers.messages import (
    CALLS,
    END_OF_REASONING,
    REASONING,
    REASONING_KEYS,
    Message,
    message,
    split_reasoning,
    without,
)

_OPEN_BLOCK = re.compile(r"<think>\s*\Z")
_EMPTY_BLOCK = re.compile(r"\s*(<think>)?\s*</think>\s*")
_RESULT = "Result5f1c9e"


class Turn(NamedTuple):
    before: str  # the text since the end of the answer before
    answer: str
    end: str  # the token that ends it


class WholeTurns:
    """`ends` are the tokens that end a plain answer, with that of a last answer last. `tokens` are all added ones."""

    def __init__(self, render: Callable[..., str], ends: Sequence[str], tokens: Sequence[str]) -> None:
        self._render, self._plain_ends, self._tokens = render, ends, tokens

    @cached_property
    def ends(self) -> Sequence[str]:
        """The tokens that end an answer. One that also ends its reasoning cannot serve, and the next one does."""
        if self._reasoning_key:
            text = self._render([message("user", "a"), message("assistant", "b") | {self._reasoning_key: PLACEHOLDER}])
            tokens = any_of(self._tokens).findall(text.rpartition(PLACEHOLDER)[2])
            if tokens.count(self._plain_ends[-1]) > 1:
                return tokens[-1:]
        return self._plain_ends

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key under which the template reads an answer's reasoning."""
        for key in REASONING_KEYS:
            try:
                if PLACEHOLDER in self._render([message("user", "a"), message("assistant", "b") | {key: PLACEHOLDER}]):
                    return key
            except Refused:
                continue
        return None

    @cached_property
    def call_end(self) -> str | None:
        """The token after which a model waits for a tool's result."""
        asked, called = message("user", "Text"), calling("name")
        result = message("tool", _RESULT) | {"name": "name", "tool_call_id": called[CALLS][0]["id"]}
        try:
            texts = [self._render([asked, called, *more]) for more in ([], [result])]
        except Refused:
            return None
        if PLACEHOLDER not in texts[0]:
            return None
        pattern = any_of(self._tokens)
        as_last, answered = (pattern.findall(text.rpartition(PLACEHOLDER)[2].partition(_RESULT)[0]) for text in texts)
        # A closing tag only ends one call of several, so the token that announces the result serves instead.
        others = [token for token in (*as_last[-1:], *answered[len(as_last) :]) if not token.startswith("</")]
        return next(iter([token for token in as_last if token in self.ends] + others), None)

    def spelled(self, turn: Message) -> Message:
        """Return a turn with its reasoning under the template's own key."""
        key = self._reasoning_key if REASONING in turn else None
        return without([turn], REASONING)[0] | ({key: turn[REASONING]} if key else {})

    def of(self, messages: Sequence[Message]) -> Iterator[Turn]:
        hidden = [_hidden(turn) if turn["role"] == "assistant" else turn for turn in messages]
        ends = any_of([*self.ends, *filter(None, [self.call_end])])
        whole = self._render(hidden)
        for place, turn in enumerate(messages):
            if turn["role"] != "assistant":
                continue
            asked = self._render(hidden[:place], ask=True)
            answer = self._answer(hidden[:place], asked, turn)
            empty = _EMPTY_BLOCK.match(answer)
            if empty and empty[1] and whole.startswith(asked) and not whole.startswith(asked + empty[0]):
                answer = answer[empty.end() :]  # the template gives only a last answer its empty block
            _, follows_answer, before = asked.rpartition(PLACEHOLDER)
            if follows_answer:
                ended = ends.search(before)
                before = before[ended.end() :] if ended else ""
            if found := list(ends.finditer(answer)):
                yield Turn(before, answer[: found[-1].start()], found[-1][0])
            else:
                yield Turn(before, answer, (CALLS in turn and self.call_end) or self.ends[-1])

    def _answer(self, history: list[Message], asked: str, turn: Message) -> str:
        """Return what follows the generation prompt `asked`."""
        thought, content = split_reasoning(turn["content"])
        reasoning = "\n\n".join(filter(None, [turn.get(REASONING), thought]))
        as_written = turn["content"].removesuffix(content) if REASONING not in turn else think_block(reasoning)
        bare = without([turn], REASONING)[0] | {"content": content}
        if reasoning and self._reasoning_key:
            text = self._render([*history, self.spelled(bare | {REASONING: reasoning})])
            if text.startswith(asked) and reasoning.strip() in text[len(asked) :]:
                return text[len(asked) :]
        text = self._render([*history, bare])
        shared = os.path.commonprefix([asked, text])
        if shared != asked:
            shared = re.sub(r"<[^<>]*\Z", "", shared)  # <think> and <tool_call> start alike
        answer, is_open = text[len(shared) :], _OPEN_BLOCK.search(asked)
        if not reasoning and (shared == asked and not is_open or is_open and _EMPTY_BLOCK.match(answer)):
            return answer
        if empty := _EMPTY_BLOCK.match(answer):
            answer = answer[empty.end() :]
        if is_open:
            return (as_written or think_block("")).lstrip().removeprefix("<think>").removeprefix("\n") + answer
        if reasoning and asked.rstrip().endswith(END_OF_REASONING):
            raise Lost("its prompt closes the block of reasoning before the model can write any")
        start = len(answer) - len(answer.lstrip())
        return answer[:start] + (as_written if reasoning else "") + answer[start:]


def _hidden(turn: Message) -> Message:
    """Return an answer that ends in the placeholder, and is otherwise what the tools' results after it refer to."""
    if CALLS not in turn:
        return message("assistant", PLACEHOLDER)
    arguments = {"arguments": {PLACEHOLDER: PLACEHOLDER}}
    return message("assistant", "") | {CALLS: [own | {"function": own["function"] | arguments} for own in turn[CALLS]]}


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
