"""Fitted tokenizers and encoded text on disk: <cache>/<kind>/<key>/, where the key hashes all that went in.

An entry appears whole or not at all, is built by one process while others wait, and is rebuilt if it is damaged.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock

from runner.console import notice
from runner.errors import UsageError
from runner.runs.atomic import WriteError, remove_drafts, replacing

KINDS = ("tokenizers", "tokens")
CLIPS = "unpacked_clips"  # audio that came inside a table: plain files, and not entries
_CHECKSUMS = "checksums.json"


def digest_texts(columns: Iterable[pa.Array | pa.ChunkedArray]) -> str:
    """Of the exact strings, however they are chunked."""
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

    def entry(self, kind: str, ingredients: object, build: Callable[[Path], None]) -> Path:
        """The folder for these ingredients (JSON values). `build` fills an empty one if there is none yet."""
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
        except OSError as error:
            problem = error if isinstance(error, WriteError) else f"Cannot write {self.root}: {error.strerror}."
            raise UsageError(f"{problem} Or put the cache elsewhere, with cache_dir.") from None
        return folder


def checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in folder.iterdir():
        if path.name != _CHECKSUMS:
            with path.open("rb") as file:
                checksums[path.name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return checksums


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_text()) == checksums(folder))
    except (OSError, ValueError):
        return False
