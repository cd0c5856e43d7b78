"""The folder that an export goes to. It may replace an earlier export, but no file that someone else wrote."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from runner.data.cache import checksum
from runner.errors import require
from runner.runs.atomic import replacing

_MANIFEST = "runner_export.json"


def check_free(folder: Path) -> None:
    """Refuse a folder unless it is new, empty, or an earlier export as it was written."""
    require(folder != Path.cwd(), "--out is the folder that you run from. Name a new folder in it.")
    for path in (folder, *folder.parents):
        require(path.is_dir() or not path.exists(), f"--out: {path} is a file. Name a new folder.")
    try:
        written = dict(json.loads((folder / _MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        written = {}
    others = [name for name in _files(folder) if name not in written or written[name] != checksum(folder / name)]
    if (folder / _MANIFEST).exists() and not written:
        others.append(_MANIFEST)
    require(
        not others,
        f"--out {folder} holds files that export did not write, or that were changed since: {', '.join(others[:3])}. "
        "Name a new folder.",
    )


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` only if the block succeeds."""
    with replacing(folder) as draft:
        draft.mkdir()
        yield draft
        files = {name: checksum(draft / name) for name in _files(draft)}
        (draft / _MANIFEST).write_text(json.dumps({"files": files}, indent=1))
        check_free(folder)  # again, since a file may have been put there meanwhile


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    paths = (path for path in paths if not path.match("__pycache__/*.pyc"))  # left by running a predict.py
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {_MANIFEST})
