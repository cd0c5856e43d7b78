"""The forms in which conversations are published, each read into one list of messages with a role and a content.

A corpus holds a conversation in two columns: PROMPT, the JSON of all messages before the last answer, and ANSWER.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from runner.console import excerpt
from runner.data.files import TableReader, Wanted
from runner.data.files.strings import as_text
from runner.errors import UsageError

Role = Literal["system", "user", "assistant"]
Message = dict[str, str]

PROMPT, ANSWER = "prompt", "answer"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
_WHOLE = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
_BESIDE_AN_INSTRUCTION = ("input", "context")
_SYSTEM, _HISTORY = ("system", "system_prompt"), "history"
_USUAL = tuple(
    dict.fromkeys([*_WHOLE, *(name for pair in _PAIRS for name in pair), *_BESIDE_AN_INSTRUCTION, *_SYSTEM, _HISTORY])
)


class Unusable(Exception):
    """A row that is no conversation to learn from. `reason` is what it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Form:
    """Which columns of one file hold the parts of a conversation."""

    prompt: tuple[str, ...]  # one that holds the messages, or those whose texts make the user's turn
    answer: str | None = None
    system: str | None = None
    history: str | None = None  # Alpaca's earlier turns, as pairs of a prompt and its answer
    is_whole: bool = False  # the one prompt column has to be a list of messages

    @staticmethod
    def wanted(text: Sequence[str | int], target: Sequence[str | int], key: str = "data") -> list[Wanted]:
        """Return the columns to ask a file for: those that the user named, or else all the usual ones."""
        named = [Wanted(f"{key}.text", name) for name in text] + [Wanted(f"{key}.target", name) for name in target]
        return named or [Wanted(f"{key}.text", name, optional=True) for name in _USUAL]

    @classmethod
    def of(cls, reader: TableReader, wanted: Sequence[Wanted], needs_answers: bool = True) -> "Form":
        """Tell the form from the columns that the reader found for `wanted`, which may be followed by others."""
        found = {asked.column: name for asked, name in zip(wanted, reader.names, strict=False) if name is not None}
        if not wanted[0].optional:
            text = tuple(found[asked.column] for asked in wanted if asked.key.endswith(".text"))
            answer = next((found[asked.column] for asked in wanted if asked.key.endswith(".target")), None)
            return cls(text, answer, is_whole=answer is None and needs_answers)
        system = next((found[name] for name in _SYSTEM if name in found), None)
        if whole := next((found[name] for name in _WHOLE if name in found), None):
            return cls((whole,), system=system, is_whole=True)
        pairs = [pair for pair in _PAIRS if set(pair) <= found.keys()]
        if not needs_answers:  # an instruction comes first, since the `prompt` beside it is a template filled in
            pairs += [(name, "") for name in ("instruction", "prompt", "question", "input") if name in found]
        if not pairs:
            key = wanted[0].key.removesuffix(".text")
            raise UsageError(
                f"{reader.file} has no conversations under the usual names: messages, conversations, instruction and "
                f"output, or prompt and completion. It has: {excerpt(', '.join(reader.header), 300)}. Name a column of "
                f"messages with {key}.text=NAME, or a prompt and its answer with {key}.text=NAME {key}.target=NAME."
            )
        asked, answered = pairs[0]
        parts = [asked, *(_BESIDE_AN_INSTRUCTION if asked == "instruction" else ())]
        return cls(
            tuple(found[name] for name in parts if name in found), found.get(answered), system, found.get(_HISTORY)
        )

    def messages(self, row: Mapping[str, Any], roles: Mapping[str, str]) -> list[Message]:
        """Read a row, whose cells are stored values or their text. `roles` gives the user's own names for roles."""
        messages = as_messages(row[self.prompt[0]], roles) if len(self.prompt) == 1 else None
        if messages is None:
            text = "\n\n".join(part for name in self.prompt if (part := _text(row[name])).strip())
            if self.is_whole and text:
                raise Unusable("unreadable", f"'{self.prompt[0]}' is not a list of messages: {excerpt(text, 40)}")
            messages = [message("user", text)] if text else []
        if self.history and isinstance(history := _parsed(row[self.history]), list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise Unusable("unreadable", f"'{self.history}' is not a list of prompts, each with its answer")
            turns = [
                message(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
            messages = turns + messages
        if self.system and (system := _text(row[self.system])).strip() and messages and messages[0]["role"] != "system":
            messages = [message("system", system), *messages]
        if self.answer:
            messages += as_messages(row[self.answer], roles) or [message("assistant", row[self.answer])]
        return messages


def message(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content)}


def as_messages(cell: Any, roles: Mapping[str, str]) -> list[Message] | None:
    """Read a list of turns, as `messages` and ShareGPT have them. Return None for a cell that holds something else."""
    turns = _parsed(cell)
    if isinstance(turns, dict) and all(isinstance(values, list) for values in turns.values()):
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=False)]
    if not (isinstance(turns, list) and turns and all(map(_is_turn, turns))):
        return None
    messages = []
    for turn in turns:
        name = as_text(turn.get("role") or turn.get("from"))
        if not (role := roles.get(name) or _ROLES.get(name.strip().lower())):
            raise Unusable(
                "unknown_role",
                f"the role '{excerpt(name, 30)}' is not system, user or assistant. To read it as one of them, set "
                f"+data.roles.{excerpt(name, 30) or 'NAME'}=user",
            )
        content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), "")
        messages.append(message(role, _joined_parts(content) if isinstance(content, list) else content))
    return messages


def up_to_last_answer(messages: list[Message]) -> list[Message]:
    """Return a conversation to learn from. Turns after the last answer teach nothing, and are left off."""
    answers = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    if not answers:
        raise Unusable("no_answer", "the assistant has no turn")
    if not all(messages[place]["content"].strip() for place in answers):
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
    return as_cell(messages[: first + 1])


def as_cell(messages: Sequence[Message]) -> str:
    return json.dumps(messages, ensure_ascii=False)


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys())


def _joined_parts(parts: list[Any]) -> str:
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise Unusable("unreadable", "a message holds something other than text")
    return "".join(part["text"] for part in parts)


def _text(cell: Any) -> str:
    text = as_text(cell).replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode()  # JSON can spell half a character


def _parsed(cell: Any) -> Any:
    """Return the list or object that a cell spells, in JSON or as pandas writes one to a CSV file, or else the cell."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # a numpy array has no commas
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell
