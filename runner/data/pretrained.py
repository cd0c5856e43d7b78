"""The one door to `transformers`: quiet, with no remote code, and with its errors made short."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import UsageError, import_extra, require
from runner.runs.hub_commits import commit_of


def transformers() -> Any:
    return import_extra("transformers", "pretrained")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the library for one call only, since the user's own code may use it in the same process."""
    logging = transformers().logging
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def load_pretrained(auto_class: str, name: str, **arguments: Any) -> Any:
    require(
        arguments.get("revision") is None or not Path(name).is_dir(),
        f"A revision cannot apply to the folder {name}. Remove model.revision and tokenizer.revision.",
    )
    if commit := commit_of(name, arguments.get("revision")):
        arguments["revision"] = commit
    loader = getattr(transformers(), auto_class)
    try:
        with quiet():
            return loader.from_pretrained(name, trust_remote_code=False, **arguments)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"model.name: {auto_class} cannot load '{name}': {reason}\n"
            "Give a hub id or a folder; a private model needs HF_TOKEN."
        ) from None
