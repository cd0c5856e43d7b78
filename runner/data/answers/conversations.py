"""The columns in which conversations are published, each form read into one list of messages.

A corpus holds a conversation in two columns: PROMPT, the JSON of all messages before the last answer, and ANSWER.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.console import excerpt
from runner.data.answers.messages import (
    CALLS,
    REASONING,
    TOOLS,
    Message,
    Unusable,
    as_cell,
    as_messages,
    clean_text,
    message,
    with_tools,
    without,
)
from runner.data.files import TableReader, Wanted
from runner.data.files.strings import parsed
from runner.errors import UsageError

PROMPT, ANSWER = "prompt", "answer"

_WHOLE = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
    ("prompt", "chosen"),
)
_BESIDE_AN_INSTRUCTION = ("input", "context")
_HISTORY = "history"
_USUAL = tuple(dict.fromkeys([*_WHOLE, *(name for pair in _PAIRS for name in pair), *_BESIDE_AN_INSTRUCTION, _HISTORY]))
# Columns that bear on a conversation whichever others hold it, by what they are.
_BESIDE = {
    "tools": (TOOLS, "functions"),
    "system": ("system", "system_prompt"),
    "rating": ("label", "kto_tag"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "reasoning": (REASONING, "thinking"),
    "media": ("image", "images", "audios", "video", "videos"),
}
_TRANSCRIBED = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Form:
    """Which columns of one file hold the parts of a conversation."""

    prompt: tuple[str, ...]  # one that holds the messages, or those whose texts make the user's turn
    answer: str | None = None
    history: str | None = None  # Alpaca's earlier turns, as pairs of a prompt and its answer
    is_whole: bool = False  # the one prompt column has to be a list of messages
    is_named: bool = False  # the user has named the columns
    beside: Mapping[str, str] = field(default_factory=dict)  # by the keys of _BESIDE
    pads_objects: bool = False  # every object of a column has the keys of all the others, with null for its own

    @staticmethod
    def wanted(text: Sequence[str | int], target: Sequence[str | int], key: str = "data") -> list[Wanted]:
        """Return the columns to ask a file for: those that the user named, or else all the usual ones."""
        named = [Wanted(f"{key}.text", name) for name in text] + [Wanted(f"{key}.target", name) for name in target]
        usual = [*([] if named else _USUAL), *(name for names in _BESIDE.values() for name in names)]
        return named + [Wanted(f"{key}.text", name, optional=True) for name in usual]

    @classmethod
    def of(cls, reader: TableReader, wanted: Sequence[Wanted], needs_answers: bool = True) -> "Form":
        """Tell the form from the columns that the reader found for `wanted`, which may be followed by others."""
        found = {asked.column: name for asked, name in zip(wanted, reader.names, strict=False) if name is not None}
        # A column that the user has named for another purpose serves that alone.
        named = {name for asked, name in zip(wanted, reader.names, strict=False) if not asked.optional}
        named |= set(reader.names[len(wanted) :])
        beside = {
            what: found[name]
            for what, names in _BESIDE.items()
            for name in reversed(names)
            if name in found and found[name] not in named
        }
        has_target = any(asked.key.endswith(".target") for asked in wanted)
        if not beside.pop("rejected", None) or has_target:  # without the other, `chosen` may be a flag or a letter
            beside.pop("chosen", None)
        chosen = beside.get("chosen")
        form = cls._of_columns(reader, wanted, found, needs_answers and not chosen, chosen)
        return replace(form, answer=chosen or form.answer, beside=beside, pads_objects=reader.pads_objects)

    @classmethod
    def _of_columns(
        cls,
        reader: TableReader,
        wanted: Sequence[Wanted],
        found: Mapping[str | int, str],
        needs_answers: bool,
        chosen: str | None,
    ) -> "Form":
        if named := [asked for asked in wanted if not asked.optional]:
            text = tuple(found[asked.column] for asked in named if asked.key.endswith(".text"))
            answer = next((found[asked.column] for asked in named if asked.key.endswith(".target")), None)
            return cls(text, answer, is_whole=answer is None and needs_answers, is_named=True)
        if whole := next((found[name] for name in _WHOLE if name in found), None):
            return cls((whole,), next((found[name] for _, name in _PAIRS if name in found), None), is_whole=True)
        pairs = [pair for pair in _PAIRS if set(pair) <= found.keys()]
        if not needs_answers:  # an instruction comes first, since the `prompt` beside it is a template filled in
            pairs += [(name, "") for name in ("instruction", "prompt", "question", "input") if name in found]
        if chosen and not pairs:
            return cls((chosen,), is_whole=True)
        if not pairs:
            key = wanted[0].key.removesuffix(".text")
            raise UsageError(
                f"{reader.file} has no conversations under the usual names: messages, conversations, instruction and "
                f"output, or prompt and completion. It has: {excerpt(', '.join(reader.header), 300)}. Name a column of "
                f"messages with {key}.text=NAME, or a prompt and its answer with {key}.text=NAME {key}.target=NAME."
            )
        asked, answered = pairs[0]
        parts = [asked, *(_BESIDE_AN_INSTRUCTION if asked == "instruction" else ())]
        return cls(tuple(found[name] for name in parts if name in found), found.get(answered), found.get(_HISTORY))

    def messages(self, row: Mapping[str, Any], roles: Mapping[str, str]) -> list[Message]:
        """Read a row, whose cells are stored values or their text. `roles` gives the user's own names for roles."""
        beside = {what: row[name] for what, name in self.beside.items()}
        if parsed(clean_text(beside.get("media"))):
            raise Unusable("not_text", f"'{self.beside['media']}' is not empty, and only text is trained on")
        messages = self._turns(row[self.prompt[0]], roles) if len(self.prompt) == 1 else None
        # Beside texts in columns that the user has named, `system` may mean anything.
        system = clean_text(beside.get("system")) if messages or not self.is_named else ""
        if messages is None:
            text = "\n\n".join(part for name in self.prompt if (part := clean_text(row[name])).strip())
            if self.is_whole and text:
                raise Unusable("unreadable", f"'{self.prompt[0]}' is not a list of messages: {excerpt(text, 40)}")
            messages = [message("user", text)] if text else []
        if self.history and isinstance(history := parsed(row[self.history]), list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise Unusable("unreadable", f"'{self.history}' is not a list of prompts, each with its answer")
            turns = [
                message(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
            messages = turns + messages
        if self.answer:
            answer = self._turns(row[self.answer], roles) or [message("assistant", row[self.answer])]
            if "chosen" in beside and answer[0]["role"] != "assistant":  # it repeats the prompt
                messages = []
            elif "chosen" in beside and messages:
                messages = to_be_answered(messages)
            elif self.is_whole and not (
                messages and messages[-1]["role"] != "assistant" and clean_text(row[self.answer])
            ):
                answer = []  # beside whole conversations, such a column only completes those that end in a question
            messages += answer
        tools = beside.get("tools") or (messages[0].get(TOOLS) if messages else None)
        if system.strip() and messages and messages[0]["role"] != "system":
            messages = [message("system", system), *without(messages, TOOLS)]
        if (reasoning := clean_text(beside.get("reasoning"))).strip() and messages and self.has_answers:
            messages[-1].setdefault(REASONING, reasoning)
        return with_tools(messages, _without_nulls(parsed(tools)) if self.pads_objects else tools)

    @property
    def of_prompts(self) -> "Form":
        """The form for rows that are to be answered. A chosen conversation may hold turns that its prompt lacks."""
        return self if "chosen" in self.beside else replace(self, answer=None)

    @property
    def has_answers(self) -> bool:
        return self.is_whole or self.answer is not None

    def rating(self, row: Mapping[str, Any]) -> str:
        """Return the row's label in lower case. It says whether the answer is a good one if it is true or false."""
        return clean_text(row[self.beside["rating"]]).strip().lower() if "rating" in self.beside else ""

    def _turns(self, cell: Any, roles: Mapping[str, str]) -> list[Message] | None:
        turns = parsed(cell)
        if "chosen" in self.beside and isinstance(turns, str) and turns.lstrip().startswith("Human:"):
            _, *parts = _TRANSCRIBED.split("\n\n" + turns.lstrip())
            turns = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
        if isinstance(turns, dict) and turns.get("role", turns.get("from")) in ("assistant", "gpt", "function_call"):
            turns = [turns] if turns.keys() & {"content", "value", CALLS} else turns
        return as_messages(_without_nulls(turns) if self.pads_objects else turns, roles)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def up_to_last_answer(messages: list[Message]) -> list[Message]:
    """Return a conversation to learn from. Turns after the last answer teach nothing, and are left off."""
    answers = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    if not answers:
        raise Unusable("no_answer", "the assistant has no turn")
    if not (answers := [place for place in answers if "weight" not in messages[place]]):
        raise Unusable("weight_zero", "every answer has the weight 0")
    if not all(messages[place]["content"].strip() or CALLS in messages[place] for place in answers):
        raise Unusable("no_answer", "an answer is empty")
    if not any(turn["content"].strip() for turn in messages[: answers[-1]]):
        raise Unusable("no_prompt", "nothing comes before the answer")
    return messages[: answers[-1] + 1]


def to_be_answered(messages: list[Message]) -> list[Message]:
    """Return the prompt of a row to predict, which may still have its answer."""
    has_answer = bool(messages) and messages[-1]["role"] == "assistant"
    return messages[: -1 if has_answer else None] or [message("user", "")]


def opening(messages: Sequence[Message]) -> str:
    """Return the messages up to the user's first, which the threads that branch from one question share."""
    first = next((place for place, turn in enumerate(messages) if turn["role"] == "user"), len(messages))
    return as_cell(without(messages[: first + 1], TOOLS))
