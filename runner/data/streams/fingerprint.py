"""A hash of a stream's local files, by which a resume notices an edit in the part that the survey does not read."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash

from runner.console import progress
from runner.data.cache import Cache
from runner.data.files import DataFile

MOST_BYTES_HASHED = 4 << 30  # of a source; a larger one is hashed in evenly spaced blocks that add up to this
_BLOCK_BYTES = 1 << 20


def fingerprint(shards: Sequence[DataFile], cache: Cache) -> bytes:
    """Hash the files' bytes. The hash is cached until a file is touched or moved, so most launches read nothing."""
    paths = list(dict.fromkeys(shard.location for shard in shards if os.path.isfile(shard.location)))
    if not paths:
        return b""
    states = [(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) for found in map(os.stat, paths)]
    sizes = [state[1] for state in states]
    stride = _BLOCK_BYTES * max(1, -(-sum(sizes) // MOST_BYTES_HASHED))

    def build(folder: Path) -> None:
        digest, done = xxhash.xxh3_128(), 0
        with progress("Hashing the files", sum(sizes)) as update:
            for path, size in zip(paths, sizes, strict=True):
                with open(path, "rb") as file:
                    for start in range(0, size, stride):
                        file.seek(start)
                        digest.update(file.read(_BLOCK_BYTES))
                        update(done + start)
                done += size
        (folder / "digest").write_bytes(digest.digest())

    return (cache.entry("streams", [paths, states, stride], build) / "digest").read_bytes()
