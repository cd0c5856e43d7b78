"""One message of a conversation, read from any of its published forms into the one that chat templates take.

Beside `role` and `content`, a message has only what it needs of: `reasoning_content`, `tool_calls`, `tool_call_id`,
`name`, and `weight` if that is 0. A conversation's first message also carries its `tools`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from runner.console import excerpt
from runner.data.files.strings import as_text, parsed

Role = Literal["system", "user", "assistant", "tool"]
Message = dict[str, Any]

REASONING, CALLS, TOOLS = "reasoning_content", "tool_calls", "tools"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
END_OF_REASONING = "</think>"

_CALLING_ROLES = ("function_call", "tool_call", "function-call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
WHOLE_ANSWER = '{"role": "assistant", "content": '
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.S)


class Unusable(Exception):
    """A row that is no conversation to learn from. `reason` is what it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Unsupported(Unusable):
    """A row that asks for a kind of training which is not offered. It stops the run."""


def message(role: str, content: Any) -> Message:
    return {"role": role, "content": clean_text(content)}


def as_messages(cell: Any, roles: Mapping[str, str]) -> list[Message] | None:
    """Read a list of turns, as `messages` and ShareGPT have them. Return None for a cell that holds something else."""
    turns = parsed(cell)
    if isinstance(turns, dict) and isinstance(turns.get("messages"), list):
        return with_tools(as_messages(turns["messages"], roles) or [], turns.get(TOOLS)) or None
    if isinstance(turns, dict) and all(isinstance(values, list) for values in turns.values()):
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=False)]
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return None
    messages: list[Message] = []
    for read in (_read_turn(turn, roles) for turn in turns):
        before = messages[-1] if messages else {}
        # ShareGPT gives each call a turn of its own, after any text that goes with it.
        only_calls = read.keys() - {"weight"} == {"role", "content", CALLS} and not read["content"]
        if only_calls and before.get("role") == "assistant" and before.get("weight") == read.get("weight"):
            before[CALLS] = before.get(CALLS, []) + read[CALLS]
        else:
            messages.append(read)
    tools = (turn[key] for turn in turns for key in (TOOLS, "functions") if turn.get(key))
    return with_tools(messages, next(tools, None))


def is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or {"from", "value"} <= turn.keys())


def _read_turn(turn: dict[str, Any], roles: Mapping[str, str]) -> Message:
    name = as_text(turn.get("role") or turn.get("from"))
    if not (role := roles.get(name) or _ROLES.get(name.strip().lower())):
        raise Unusable(
            "unknown_role",
            f"the role '{excerpt(name, 30)}' is not system, user, assistant or tool. To read it as one of them, set "
            f"+data.roles.{excerpt(name, 30) or 'NAME'}=user",
        )
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), "")
    reasoning = next((turn[key] for key in REASONING_KEYS if turn.get(key)), "")
    calls = parsed(turn.get(CALLS) or turn.get("function_call") or [])
    if name.strip().lower() in _CALLING_ROLES and name not in roles:
        thought, content = split_reasoning(content) if isinstance(content, str) else ("", content)
        reasoning, calls, content = reasoning or thought, parsed(content), ""
    elif isinstance(content, list) and (role != "tool" or all(map(_text_of_part, content))):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        reasoning = reasoning or "".join(part.get(part["type"]) or _text_of_part(part) or "" for part in thoughts)
        content = _joined_parts([part for part in content if part not in thoughts])
    read = message(role, content)
    if role == "assistant":
        if clean_text(reasoning).strip():
            read[REASONING] = clean_text(reasoning)
        if calls := [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]:
            read[CALLS] = calls
        if not _is_trained(turn):
            read["weight"] = 0
    return read | {key: clean_text(turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}


def _is_trained(turn: dict[str, Any]) -> bool:
    key = next((key for key in _WEIGHT_KEYS if as_text(turn.get(key))), None)
    weight = as_text(turn[key]).lower() if key else "1"
    if weight not in ("0", "1", "false", "true"):
        raise Unsupported("weight", f"an answer's {key} is {excerpt(weight, 20)}, and it has to be 0 or 1")
    return weight in ("1", "true")


def _read_call(call: Any) -> dict[str, Any]:
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and function.get("name"):
        arguments = parsed(next((function[key] for key in ("arguments", "parameters") if function.get(key)), {}))
        if isinstance(arguments, dict):
            own = {"type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
            return _clean(({"id": as_text(call["id"])} if call.get("id") else {}) | own)
    raise Unusable("unreadable_call", f"a tool call needs a name, and a JSON object of arguments: {excerpt(call, 80)}")


def _text_of_part(part: Any) -> str | None:
    if isinstance(part, dict) and (part.get("type") or "text").endswith(("text", *REASONING_KEYS)):
        return next((part[key] for key in ("text", "value", "content") if isinstance(part.get(key), str)), None)
    return part if isinstance(part, str) else None


def _joined_parts(parts: list[Any]) -> str:
    if others := [part for part in parts if _text_of_part(part) is None]:
        raise Unusable("unreadable", f"a message holds something other than text: {excerpt(others[0], 60)}")
    return "".join(_text_of_part(part) or "" for part in parts)


def with_tools(messages: Sequence[Message], cell: Any) -> list[Message]:
    """Put the tools that a cell lists on the first message."""
    tools = parsed(cell)
    if not (messages and tools) or as_text(tools).strip() in ("", "null"):
        return list(messages)
    listed = [parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) and (tool.get("function") or tool.get("name")) for tool in listed):
        raise Unusable("unreadable_tools", f"the tools are not a JSON list of named functions: {excerpt(cell, 80)}")
    wrapped = [tool if tool.get("function") else {"type": "function", "function": tool} for tool in listed]
    return [messages[0] | {TOOLS: _clean(wrapped)}, *messages[1:]]


def without(messages: Sequence[Message], *keys: str) -> list[Message]:
    return [{key: value for key, value in turn.items() if key not in keys} for turn in messages]


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning that a text starts with in <think> tags, and the rest."""
    found = _THOUGHT.match(text) if END_OF_REASONING in text else None
    return (found[1].strip(), text[found.end() :]) if found else ("", text)


def is_plain(messages: Sequence[Message]) -> bool:
    """Tell whether a conversation is without tools, calls and reasoning."""
    return not any(
        turn.keys() & {TOOLS, CALLS, REASONING} or (turn["role"] == "assistant" and END_OF_REASONING in turn["content"])
        for turn in messages
    )


def as_cell(messages: Sequence[Message]) -> str:
    return json.dumps(messages, ensure_ascii=False)


def answer_cell(answer: Message) -> str:
    """Return an answer's text, or its JSON if it is more than a text."""
    (answer,) = without([answer], "name")
    is_text = len(answer) == 2 and not answer["content"].startswith(WHOLE_ANSWER)
    return answer["content"] if is_text else json.dumps(answer, ensure_ascii=False)


def answer_of(cell: str) -> Message:
    """Undo `answer_cell`."""
    whole = parsed(cell) if cell.startswith(WHOLE_ANSWER) else None
    return whole if isinstance(whole, dict) else message("assistant", cell)


def map_texts(value: Any, change: Any) -> Any:
    """Apply a function to every text in nested lists and objects."""
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _clean(value: Any) -> Any:
    """Return plain JSON values, which a typed file's dates and Python's sets are not, without halves of characters."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def clean_text(cell: Any) -> str:
    text = as_text(cell).replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode()  # JSON can spell half a character
