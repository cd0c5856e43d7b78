"""Writes that a kill or a full disk cannot leave half done."""

import ctypes
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.errors import RunError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES, errno.EPERM)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's constants


class WriteError(RunError, OSError):
    """The disk is full, or may not be written to."""


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn what a full or read-only disk raises into a message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give the number in their text alone.
        spelled = re.search(r"\(os error (\d+)\)", str(error))
        number = int(spelled[1]) if spelled else getattr(error, "errno", None)
        if number is None:  # torch.save fails once more as it closes the file, which hides the first error
            number = getattr(error.__context__, "errno", None)
        if number not in _DISK_ERRORS:
            raise
        raise WriteError(
            f"Cannot write {target}: {os.strerror(number)}. Mend that, and run the same command or `resume`."
        ) from None


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path for a file or a folder, which becomes `target` only if the block succeeds."""
    # Beside the target, because a rename is atomic only within one file system.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            for file in draft.rglob("*") if draft.is_dir() else [draft]:
                if file.is_file():
                    with file.open("rb+") as written:
                        os.fsync(written.fileno())
                    if file != draft:
                        # safetensors makes its files private. The folder's mode shows what the umask allows.
                        with suppress(OSError):  # some network file systems have no modes
                            file.chmod(draft.stat().st_mode & 0o666)
            if target.is_dir():
                _exchange(draft, target)
            else:
                os.replace(draft, target)
        finally:
            remove(draft)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders, since a rename cannot replace one that holds files. Linux does that in one step."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and not rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        return
    aside = draft.with_suffix(".earlier")  # no draft's name, so that nothing clears it after a kill
    os.replace(target, aside)
    try:
        os.replace(draft, target)
    finally:
        os.replace(aside, draft if target.exists() else target)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Clear what a killed writer left. The caller holds the lock that writers of `name` take."""
    for draft in folder.glob(f".{name}.*.draft"):
        remove(draft)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
