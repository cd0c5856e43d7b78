"""The check that what goes into a chat template comes out of it, and the other forms that a strict template may take.

Templates trim and quote texts, so the check is made on a conversation of the same shape whose texts are single words.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from runner.data.answers.jinja import Refused
from runner.data.answers.messages import CALLS, END_OF_REASONING, REASONING, TOOLS, Message, message

Arrangement = Callable[[Sequence[Message]], list[Message]]


class TurnShape(NamedTuple):
    role: str
    has_text: bool
    has_reasoning: bool
    calls: int
    has_tools: bool
    is_trained: bool


class Word(NamedTuple):
    text: str
    stands_for: str
    is_trained: bool


def shape_of(messages: Sequence[Message]) -> tuple[TurnShape, ...]:
    return tuple(
        TurnShape(
            turn["role"],
            bool(turn["content"].strip()),
            REASONING in turn or (turn["role"] == "assistant" and END_OF_REASONING in turn["content"]),
            len(turn.get(CALLS, ())),
            TOOLS in turn,
            turn["role"] == "assistant" and "weight" not in turn,
        )
        for turn in messages
    )


def example_of(shape: Sequence[TurnShape]) -> tuple[list[Message], list[Word]]:
    """Return a conversation of this shape, and the words in it that have to come out."""
    messages, words = [], list[Word]()

    def word(stands_for: str, is_trained: bool) -> str:
        words.append(Word(f"Word{len(words)}x", stands_for, is_trained))
        return words[-1].text

    for role, has_text, has_reasoning, calls, has_tools, is_trained in shape:
        what = {"tool": "a tool's result", "assistant": "the text beside a tool call" if calls else "an answer"}
        turn = message(role, word(what.get(role, f"a {role} message"), is_trained) if has_text else "")
        if has_reasoning:
            turn[REASONING] = word("the reasoning", is_trained)
        for _ in range(calls):
            name, value = word("a tool call", is_trained), word("a tool call's arguments", is_trained)
            call = {
                "id": f"id{len(words)}",
                "type": "function",
                "function": {"name": name, "arguments": {"key": value}},
            }
            turn.setdefault(CALLS, []).append(call)
        if has_tools:
            parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Text"}}}
            function = {"name": word("the list of tools", False), "description": "Text", "parameters": parameters}
            turn[TOOLS] = [{"type": "function", "function": function}]
        messages.append(turn if is_trained or role != "assistant" else turn | {"weight": 0})
    return messages, words


def _linked(messages: Sequence[Message], renumber: bool = False) -> list[Message]:
    """Give each call an id, and each result the id and the name of its call, as templates look for either."""
    linked, waiting, count = [], list[tuple[str | None, Message]](), 0
    for turn in messages:
        if CALLS in turn:
            waiting = []
            for count, call in enumerate(turn[CALLS], count + 1):  # noqa: B020
                own = {"id": f"call{count:05}"}  # Mistral's templates take nine letters and digits
                waiting.append((call.get("id"), call | own if renumber else own | call))
            turn = turn | {CALLS: [call for _, call in waiting]}
        elif turn["role"] == "tool" and waiting:
            place = next((n for n, (given, _) in enumerate(waiting) if given == turn.get("tool_call_id")), 0)
            _, call = waiting.pop(place)
            turn = {"name": call["function"]["name"]} | turn | {"tool_call_id": call["id"]}
        linked.append(turn)
    return linked


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join the turns that follow one another on one side, with the system's on the user's, as strict templates ask."""
    own_sides = ("assistant", "tool") if any(CALLS in turn for turn in messages) else ("assistant",)
    joined = []
    for role, group in groupby(_linked(messages), lambda turn: turn["role"] if turn["role"] in own_sides else "user"):
        first, *rest = turns = list(group)
        if role == "tool":
            joined += turns
        elif role == "assistant" and any(turn.keys() != first.keys() or len(turn) > 2 for turn in rest):
            raise Refused("it takes no two answers in a row")
        else:
            joined.append(first | message(role, "\n\n".join(turn["content"] for turn in turns)))
    return joined


ARRANGEMENTS: tuple[Arrangement, ...] = (_linked, lambda messages: _linked(messages, renumber=True), _alternating)
