"""The hub's commits that a run uses. A branch moves on, so each is looked up once, and stored with the run.

They are kept as results.json has them: from `hub/models/NAME` or `hub/datasets/NAME`, with `@REVISION` if one was
asked for, to the commit.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from runner.runs.folder import flatten

HUB_TIMEOUT_S = 10
_in_use: ContextVar[dict[str, str] | None] = ContextVar("hub commits", default=None)


def stored_commits(values: Mapping[str, Any]) -> dict[str, str]:
    """Pick the commits from a run's results, or from the facts of its model."""
    return {key: commit for key, commit in values.items() if key.startswith("hub/")}


@contextmanager
def pinning(commits: dict[str, str]) -> Iterator[None]:
    """Within the block, `commit_of` answers from `commits`, and adds to them what it has to look up."""
    token = _in_use.set(commits)
    try:
        yield
    finally:
        _in_use.reset(token)


def commit_of(name: str, revision: str | None, kind: Literal["model", "dataset"] = "model") -> str | None:
    """Return the commit to load, or None for a folder, outside `pinning`, or where no commit is to be found."""
    commits, key = _in_use.get(), f"hub/{kind}s/{name}" + (f"@{revision}" if revision else "")
    if commits is None or Path(name).is_absolute() or Path(name).is_dir():
        return None
    if revision in commits.values():
        return revision
    if key not in commits:
        from huggingface_hub import HfApi

        hub, answers = HfApi(), False
        # Its errors share no base class, and the download that follows explains them.
        with suppress(Exception):
            answers = bool(hub.repo_info(name, repo_type=kind, revision=revision, timeout=HUB_TIMEOUT_S))
        with suppress(Exception):  # this call has no timeout, but it notes the commit in the cache, for use offline
            found = hub.resolve_revision(name, repo_type=kind, revision=revision, local_files_only=not answers)
            commits[key] = found.resolved
    return commits.get(key)


def commits_used_by(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the commits of the repositories that this config names. A sweep's other jobs may have added more."""
    named = {value for value in flatten(config).values() if isinstance(value, str)}
    commits = _in_use.get() or {}
    return {key: commit for key, commit in commits.items() if key.split("/", 2)[2].partition("@")[0] in named}
