"""Where named data comes from: a path, $RUNNER_DATA, the hub, or the built-in sample, in that order."""

import os
import re
from pathlib import Path
from typing import Literal

from runner.errors import UsageError

Origin = Literal["path", "hub", "sample"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(csv|tsv|txt|jsonl?|parquet|xlsx?|gz|zip|smi)$", re.IGNORECASE)
_HUB_TIMEOUT_S = 10


def is_hub_id(path: str) -> bool:
    """Tell whether a path has the form `owner/name` and does not look like a mistyped local path."""
    return bool(_HUB_ID.fullmatch(path)) and not _FILE_ENDING.search(path) and not Path(path).parent.exists()


def settle(
    name: str,
    path: str | None,
    hub: str | None,
    fallback: Literal["sample", "error"],
    origin: str | None,
    how_to_get: str,
) -> tuple[Origin, str]:
    """Decide where the data comes from, and give its path or hub id. An `origin` that was decided earlier stands."""
    if path is not None:
        found: Origin = "hub" if is_hub_id(path) else "path"
        if origin not in (None, found):
            raise UsageError(f"data.origin={origin} does not go with data.path={path}. Remove one of them.")
        return found, path
    if origin == "sample":
        return "sample", ""
    if origin == "hub" and hub:
        return "hub", hub
    root = os.environ.get("RUNNER_DATA")
    if root and (folder := Path(root).expanduser() / name).exists():
        return "path", str(folder.absolute())
    refusal = why_not_served(hub) if hub else "it has no copy on the hub"
    if hub and origin is None and refusal is None:
        return "hub", hub
    if origin is None and fallback == "sample":
        return "sample", ""
    why = f"there is no $RUNNER_DATA/{name}" + (f", and {refusal}" if origin is None else "")
    raise UsageError(f"data={name} needs data.path: {why}. {how_to_get}".rstrip())


def why_not_served(hub_id: str) -> str | None:
    """Say why the hub does not serve this data set to this user now, or give None if it does."""
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(hub_id, timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # offline mode, DNS, TLS, proxies and HTTP statuses share no base class
        return f"the hub did not serve {hub_id} ({type(error).__name__})"
    return None
