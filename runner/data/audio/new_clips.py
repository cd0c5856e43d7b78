"""Clips to transcribe: files, folders of them, and tables of their paths."""

import glob
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from runner.data.audio.embedded import unpack_file
from runner.data.audio.paths import folders_to_search, with_full_paths
from runner.data.audio.sound import ENDINGS, measure_clips
from runner.data.corpus import ID, Columns
from runner.data.files import find_files
from runner.data.sources.new_rows import NewRows
from runner.errors import require

_UNREADABLE_ENDINGS = (".m4a", ".aac", ".mp4", ".webm", ".wma")
_CLIPS_AT_ONCE = 1000


def read_clips(
    paths: Sequence[str], reading: NewRows, columns: Columns, trained_on: Mapping[str, Any]
) -> Iterator[pa.Table]:
    """Yield tables of the clips' paths. A folder stands for the clips under it, or failing that for its tables."""
    found = [(path, _clips_at(path)) for path in paths]
    require(
        reading == NewRows() or not all(clips for _, clips in found),
        "data.* keys say how to read a table, and only clips were given. Remove them.",
    )
    for path, clips in found:
        if clips:
            for start in range(0, len(clips), _CLIPS_AT_ONCE):
                part = pa.array(clips[start : start + _CLIPS_AT_ONCE], pa.large_string())
                yield pa.table({columns.audio[0]: part, ID: part})
            continue
        for file in find_files(path):
            with tempfile.TemporaryDirectory() as scratch:
                table = unpack_file(file, Path(scratch), Path(scratch))
                folders = folders_to_search(file, reading.clips) + ([] if table == file else [Path(scratch)])
                for rows in reading.read_files([table], columns, trained_on):
                    yield with_full_paths(rows, columns, folders)


def _clips_at(path: str) -> list[str]:
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _clips_among(glob.glob(os.path.join(glob.escape(path), "**"), recursive=True))
    if glob.has_magic(path) and not os.path.exists(path):
        return _clips_among(glob.glob(path, recursive=True))
    fault = measure_clips([path])[1][0]
    require(
        not fault or not path.lower().endswith(ENDINGS + _UNREADABLE_ENDINGS),
        f"Cannot transcribe {path}: {fault.replace('_', ' ')}. Give a WAV, FLAC, MP3 or Ogg file.",
    )
    return [] if fault else [path]


def _clips_among(paths: list[str]) -> list[str]:
    """Pick the sound files. Those in formats that we cannot read stay in, so that the user is told about them."""
    endings = ENDINGS + _UNREADABLE_ENDINGS
    return sorted(path for path in paths if path.lower().endswith(endings) and not os.path.isdir(path))
