"""The Jinja text of a chat template: the plain one, what goes in front of one that falls short, and its rendering.

A template is mended in Jinja, and not in Python, so that an export renders a conversation as training did.
"""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import Any

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runner.data.answers.messages import CALLS, REASONING, TOOLS, Message, message, without
from runner.data.tokenizers.base import SPECIAL_TOKENS, Tokenizer
from runner.data.tokenizers.subwords import Pretrained

PLACEHOLDER = "Placeholder5f1c9e"
END_OF_FITTED = SPECIAL_TOKENS[-1]
PLAIN = (
    "{% if tools %}{{ '### Tools:\\n' }}{% for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor %}{{ '\\n' }}"
    "{% endif %}{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + (message['content'] or '') }}"
    "{% for call in message['tool_calls'] or [] %}{{ '\\n' if message['content'] or not loop.first else '' }}"
    "{{ '<tool_call>\\n' + call['function'] | tojson + '\\n</tool_call>' }}{% endfor %}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2025, 1, 1)  # in place of today's, so that a run has the same tokens on any day


def _each_turn(changed: str, first: str = "") -> str:
    return (
        "{% set mended = namespace(messages=[], calls=[]) %}{% for turn in messages %}"
        f"{first}{{% set mended.messages = mended.messages + [{changed}] %}}"
        "{% endfor %}{% set messages = mended.messages %}"
    )


# Without an end token after an answer, the model could not learn to stop.
END_EACH_ANSWER = _each_turn(
    "dict(turn, content=turn['content'] + eos_token) if turn['role'] == 'assistant' and not turn['tool_calls'] "
    "else turn"
)
_CONTENT_IN_PARTS = _each_turn(
    "dict(turn, content=[{'type': 'text', 'text': turn['content']}]) if turn['content'] is string else turn"
)
_ARGUMENTS_AS_TEXT = _each_turn(
    "dict(turn, tool_calls=mended.calls) if mended.calls else turn",
    "{% set mended.calls = [] %}{% for call in turn['tool_calls'] or [] %}{% set own = call['function']['arguments'] %}"
    "{% set function = dict(call['function'], arguments=own if own is string else own | tojson) %}"
    "{% set mended.calls = mended.calls + [dict(call, function=function)] %}{% endfor %}",
)
_SYSTEM_AS_USER = (
    "{% if messages | length > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}"
    "{% set joined = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}"
    "{% set messages = [dict(messages[1], content=joined)] + messages[2:] %}{% endif %}"
)
_THINKING_ON = (
    "{% set enable_thinking = enable_thinking | default(true) %}{% set thinking = thinking | default(true) %}"
)


class Refused(Exception):
    """The template does not take this conversation."""


class Lost(Refused):
    """The template leaves out a part of this conversation, so the run cannot go on."""


def render(source: str, tokenizer: Tokenizer, messages: Sequence[Message], ask: bool = False) -> str:
    """With `ask`, the text ends in the template's generation prompt."""
    turns = without(messages, TOOLS, "weight")
    options: dict[str, Any] = {"add_generation_prompt": ask, "tools": messages[0].get(TOOLS) if messages else None}
    try:
        if isinstance(tokenizer, Pretrained):
            return str(tokenizer.loaded.apply_chat_template(turns, chat_template=source, tokenize=False, **options))
        return _compiled(source).render(messages=turns, eos_token=END_OF_FITTED, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise Refused(str(error).rstrip(".")) from None


def own_source(tokenizer: Pretrained, tools: bool, reasoning: bool) -> str:
    """Return a tokenizer's template with a fixed date, and mended where it would lose a part of a conversation."""
    source = tokenizer.loaded.get_chat_template(tools=[] if tools else None)
    source = _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), source)
    asked, answer = message("user", "Asked"), message("assistant", "Answered")

    def text(source: str, *messages: Message, ask: bool = False) -> str:
        try:
            return render(source, tokenizer, messages, ask)
        except Refused:
            return ""

    def mended(mend: str, *messages: Message) -> str:
        """Keep a mend only if the placeholder needs it to come out, as it was given and not as Python prints it."""
        texts = (text(own, *messages) for own in (source, mend + source))
        before, after = (PLACEHOLDER in own and f"{{'{PLACEHOLDER}" not in own for own in texts)
        return mend + source if after and not before else source

    source = mended(_CONTENT_IN_PARTS, message("user", PLACEHOLDER), answer)
    source = mended(_SYSTEM_AS_USER, message("system", PLACEHOLDER), asked, answer, asked, answer)
    source = mended(_ARGUMENTS_AS_TEXT, asked, calling("name"))
    if reasoning and text(_THINKING_ON + source, asked, ask=True) != text(source, asked, ask=True):
        return _THINKING_ON + source
    return str(source)


def asking_as_trained(source: str, trim: str) -> str:
    """Return a template whose generation prompt is all that `source` writes before an answer, less a final `trim`."""
    return (
        "{% set is_asking = add_generation_prompt %}{% set add_generation_prompt = false %}"
        f"{{% set messages = messages + [{message('assistant', PLACEHOLDER)}] if is_asking else messages %}}"
        f"{{% set whole_text %}}{source.removesuffix(chr(10))}{{% endset %}}"
        f"{{{{ whole_text.rpartition('{PLACEHOLDER}')[0].removesuffix('{trim}') if is_asking else whole_text }}}}"
    )


def calling(*names: str) -> Message:
    """Return a turn that calls these functions with the placeholder."""
    functions = [{"name": name, "arguments": {PLACEHOLDER: PLACEHOLDER}} for name in names]
    calls = [{"id": f"call{n:05}", "type": "function", "function": own} for n, own in enumerate(functions)]
    return message("assistant", "") | {CALLS: calls}


def plain_text(turn: Message) -> str:
    """Return what the plain template makes of one turn, without its end token."""
    if REASONING in turn:
        turn = turn | {"content": think_block(turn[REASONING]) + turn["content"]}
    return _compiled(PLAIN).render(messages=[turn], tools=turn.get(TOOLS), eos_token="")


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


@cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment()  # a saved model's template may be a stranger's
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)  # Jinja's own escapes HTML
    return environment.from_string(source)
