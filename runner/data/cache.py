"""Parsed tables, fitted tokenizers and encoded text in <cache>/<kind>/<key>/, where the key hashes all that went in.

An entry appears whole or not at all, is built by one process while others wait, and is rebuilt if it is damaged.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock

from runner.console import notice
from runner.data.scratch import Scratch
from runner.errors import UsageError
from runner.runs.atomic import WriteError, remove_drafts, replacing

KINDS = ("tables", "tokenizers", "tokens", "streams", "baselines")
CLIPS = "unpacked_clips"  # audio that came inside a table: plain files, and not entries
HUB = "hub"  # notes of where the hub's own cache keeps a data set
_KEY = "[0-9a-f]{32}"
_NAMES = {CLIPS: r"[0-9a-f]{2}/[0-9a-f]{14}_[\w.-]*", HUB: r"[0-9a-f]{16}\.json"}
_CHECKSUMS = "checksums.json"
MOST_BYTES_ALWAYS_READ = 64 << 20  # a larger file of an entry is read for its checksum only if it was touched


def digest_texts(columns: Iterable[pa.Array | pa.ChunkedArray]) -> str:
    """Hash the exact strings, however they are chunked."""
    lengths, contents = xxhash.xxh3_128(), xxhash.xxh3_128()
    for column in columns:
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            if len(chunk):
                chunk = chunk.cast(pa.large_string())
                lengths.update(pc.binary_length(chunk).to_numpy().tobytes())
                offsets = memoryview(chunk.buffers()[1]).cast("B").cast("q")
                contents.update(
                    memoryview(chunk.buffers()[2])[offsets[chunk.offset] : offsets[chunk.offset + len(chunk)]]
                )
    return xxhash.xxh3_128_hexdigest(lengths.digest() + contents.digest())


class Cache:
    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).expanduser()
        self.scratch = Scratch(self.root)

    def entry(self, kind: str, ingredients: object, build: Callable[[Path], None]) -> Path:
        """Return the folder for these ingredients (JSON values). `build` fills an empty one if there is none yet."""
        key = hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()[:32]
        folder = self.root / kind / key
        if _is_whole(folder):
            return folder
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if _is_whole(folder):
                    return folder
                if folder.exists():
                    notice(f"The cache entry {folder} is damaged, and is built again.")
                remove_drafts(folder.parent, key)
                with replacing(folder) as draft:
                    draft.mkdir()
                    build(draft)
                    (draft / _CHECKSUMS).write_text(json.dumps(checksums(draft)))
                os.utime(folder / _CHECKSUMS)  # setting the files' permissions made them look touched since
        except OSError as error:
            problem = error if isinstance(error, WriteError) else f"Cannot write {self.root}: {error.strerror}."
            raise UsageError(f"{problem} Or put the cache elsewhere, with cache_dir.") from None
        return folder

    def arrays(
        self, ingredients: object, types: Mapping[str, type], chunks: Iterable[Sequence[np.ndarray]]
    ) -> list[np.ndarray]:
        """Map arrays of tokens from the cache. If they are not there yet, `chunks` gives a part of each at a time."""

        def build(folder: Path) -> None:
            for arrays in chunks:
                for name, values in zip(types, arrays, strict=True):
                    with (folder / name).open("ab") as file:
                        file.write(values.tobytes())

        def mapped(path: Path, dtype: type) -> np.ndarray:
            if not path.stat().st_size:  # an empty file cannot be mapped
                return np.zeros(0, dtype)
            return np.memmap(path, dtype, mode="r").view(np.ndarray)

        folder = self.entry("tokens", ingredients, build)
        return [mapped(folder / name, dtype) for name, dtype in types.items()]

    def stored(self, kind: str) -> list[list[Path]]:
        """List the files of each entry, clip or hub record. Whatever else a user keeps in the folder is left out."""
        folder = self.root / kind
        paths = [*folder.glob("*"), *folder.glob("??/*")]
        ours = [path for path in paths if re.fullmatch(_NAMES.get(kind, _KEY), str(path.relative_to(folder)))]
        return (
            [[path] for path in ours if path.is_file()] if kind in _NAMES else list(filter(None, map(_files_of, ours)))
        )

    def clear(self, kind: str) -> None:
        for files in self.stored(kind):
            for file in files:
                file.unlink(missing_ok=True)
            with suppress(OSError):  # it holds something else too
                files[0].parent.rmdir()


def _files_of(entry: Path) -> list[Path]:
    try:
        listed = json.loads((entry / _CHECKSUMS).read_text())
        return [*(file for file in entry.iterdir() if file.name in listed), entry / _CHECKSUMS]
    except (OSError, ValueError, TypeError):
        return []


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    return {path.name: checksum(path) for path in folder.iterdir() if path.name != _CHECKSUMS}


def _is_whole(folder: Path) -> bool:
    """Compare an entry with its checksums. A large file that has not changed since they were checked is not read."""
    record = folder / _CHECKSUMS
    try:
        expected, checked_at = json.loads(record.read_text()), record.stat().st_mtime_ns
        files = {path: path.stat() for path in folder.iterdir() if path != record}
        if {path.name for path in files} != set(expected):
            return False
        large = [path for path, status in files.items() if status.st_size > MOST_BYTES_ALWAYS_READ]
        untouched = [path for path in large if files[path].st_ctime_ns <= checked_at]
        if any(checksum(path) != expected[path.name] for path in files if path not in untouched):
            return False
    except (OSError, ValueError, TypeError):
        return False
    if untouched != large:
        with suppress(OSError):  # a read-only cache still serves
            os.utime(record)
    return True
