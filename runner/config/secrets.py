"""Tokens and keys belong in the environment. Settings are saved and uploaded, so one that holds a secret is refused."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runner.config.overrides import override_key
from runner.console import redacted
from runner.errors import UsageError

# Not a bare `token`, which here is a word of a text.
_NAME = r"(?:api_?key|access_key|secret_key|secret|password|(?:hf|hub|auth|access|api)_token)"
_SECRET_KEY = re.compile(rf"(?:^|[._]){_NAME}$", re.IGNORECASE)
# In a shell line, such as a launcher's set-up. NAME=$(cat file) holds nothing, nor does {password: 20}, of a column.
_ASSIGNED = re.compile(rf"(?:^|[\W_]){_NAME}['\"]?[=:]\s*['\"]?(?!(null|true|false|\d{{1,4}})\b)[\w/+-]", re.IGNORECASE)


def refuse_secret_arguments(overrides: Iterable[str]) -> None:
    for line in overrides:
        if redacted(line) != line or _ASSIGNED.search(line):
            raise _refusal(override_key(line))


def refuse_secrets(config: Any, key: str = "") -> None:
    for name, text in _texts(config, key):
        if _SECRET_KEY.search(name) or redacted(text) != text or _ASSIGNED.search(text):
            raise _refusal(name)


def _texts(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping | list):
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _texts(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, str) and node:
        yield key, node


def _refusal(key: str) -> UsageError:
    return UsageError(
        f"{redacted(key)} holds a token, key or password, which would be saved with the run and sent to W&B. Export it "
        "(HF_TOKEN, WANDB_API_KEY) or put it in ~/.netrc; code of your own can read os.environ."
    )
