"""Where named data comes from: a path, $RUNNER_DATA, the hub, or the built-in sample, in that order."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from runner.errors import UsageError, require

Origin = Literal["path", "hub", "sample", "python"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(csv|tsv|txt|jsonl?|parquet|arrow|feather|xlsx?|gz|zip|smi)$", re.IGNORECASE)
_HUB_TIMEOUT_S = 10


class Refusal(NamedTuple):
    reason: str
    rate_limited: bool = False


def from_python(rows: object, path: str | None, origin: str | None) -> bool:
    """Tell whether the data is `rows`, which were passed as `data=`. Settings that contradict this are refused."""
    if rows is None:
        require(
            origin != "python",
            "This run's rows were passed from Python, and are not stored with it. To resume it, call runner.train "
            "again with the same data=. To predict, give a FILE. For a new run on files, set data.origin=null.",
        )
        return False
    require(path is None, f"data.path={path} does not go with data=. Remove one of them.")
    require(origin in (None, "python"), f"data.origin={origin} does not go with data=. Remove one of them.")
    return True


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
    is_cached: Callable[[], bool] = lambda: False,
) -> tuple[Origin, str]:
    """Decide where the data comes from, and give its path or hub id. An `origin` that was decided earlier stands.

    `is_cached` tells whether the hub's copy is on this machine already.
    """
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
    refusal = why_not_served(hub) if hub else Refusal("it has no copy on the hub")
    # A rate limit passes, and the download waits for that.
    if hub and origin is None and (refusal is None or refusal.rate_limited or is_cached()):
        return "hub", hub
    if origin is None and fallback == "sample":
        return "sample", ""
    why = f"there is no $RUNNER_DATA/{name}" + (f", and {refusal.reason}" if refusal and origin is None else "")
    raise UsageError(f"data={name} needs data.path: {why}. {how_to_get}".rstrip())


def why_not_served(hub_id: str) -> Refusal | None:
    """Say why the hub does not serve this data set to this user now, or give None if it does."""
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(hub_id, timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # offline mode, DNS, TLS, proxies and HTTP statuses share no base class
        if getattr(getattr(error, "response", None), "status_code", None) == 429:
            return Refusal("the hub's rate limit is reached", rate_limited=True)
        return Refusal(f"the hub did not serve {hub_id} ({type(error).__name__})")
    return None
