"""One sound file: its length without decoding it, and its samples."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from runner.console import progress
from runner.data.background import in_order
from runner.data.cache import Cache, checksum
from runner.errors import import_extra

MISSING, EMPTY, CORRUPT = "missing_clip", "empty_clip", "corrupt_clip"
ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")

_SLACK_S = 0.1  # a file may hold this much less than its header promises
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV file written to a pipe states a size from here up
_BLOCK = 1 << 20
_MP3_HEADER = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")  # of a frame with a stated bit rate
_MP3_TAIL, _MP3_FRAMES = 6000, 3  # bytes that hold four of the largest frames, and how many in a row are no accident
_MPEG_1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_READERS, _FILES_A_JOB = 8, 256  # threads, since on a network disk the time goes into waiting


class BadClip(Exception):
    """Its one argument is MISSING, EMPTY or CORRUPT."""


def measure_clips(
    paths: Sequence[str], stated: np.ndarray | None = None, lenient: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each clip's seconds and its fault, or "". A header is read only where `stated` has no duration.

    `lenient` is that of `ReadOptions`, and accepts an MP3 file whose last frame is cut.
    """
    seconds = np.full(len(paths), np.nan) if stated is None else stated.astype(np.float64)
    faults = np.full(len(paths), "", dtype=object)

    def look(start: int) -> int:
        for place in range(start, min(start + _FILES_A_JOB, len(paths))):
            try:
                _check_size(paths[place])
                if not lenient and paths[place].lower().endswith(".mp3") and _stops_inside_a_frame(paths[place]):
                    raise BadClip(CORRUPT)
                if not 0 < seconds[place] < np.inf:
                    seconds[place] = _duration(paths[place])
            except BadClip as fault:
                seconds[place], faults[place] = 0, fault.args[0]
        return start

    starts = ((start,) for start in range(0, len(paths), _FILES_A_JOB))
    with ThreadPoolExecutor(_READERS) as threads, progress("Checking clips", len(paths)) as update:
        for done in in_order(threads, look, starts, 2 * _READERS):
            update(done)
    return seconds, faults


def hash_clips(paths: Sequence[str], cache: Cache) -> np.ndarray:
    """Return uint64 [clips], a hash of each file's bytes. They are read again only if one was touched or moved."""
    states = xxhash.xxh3_128()
    for path, found in zip(paths, map(os.stat, paths), strict=True):
        states.update(repr((path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode())

    def read(start: int) -> list[int]:
        return [int(checksum(Path(path)), 16) for path in paths[start : start + _FILES_A_JOB]]

    def chunks() -> Iterator[list[np.ndarray]]:
        starts = ((start,) for start in range(0, len(paths) + 1, _FILES_A_JOB))
        with ThreadPoolExecutor(_READERS) as threads, progress("Hashing clips", len(paths)) as update:
            for jobs, hashes in enumerate(in_order(threads, read, starts, 2 * _READERS)):
                update(jobs * _FILES_A_JOB)
                yield [np.array(hashes, np.uint64)]

    return cache.arrays(states.hexdigest(), {"clips": np.uint64}, chunks())[0]


def decode(path: str) -> tuple[np.ndarray, int]:
    """Return float32 samples, with the channels averaged, and their rate."""
    _check_size(path)
    with _opened(path) as file:
        blocks = [file.read(min(file.frames, _BLOCK), "float32", always_2d=True)]
        while len(blocks[-1]) == _BLOCK:  # and not at once, since a damaged header can promise terabytes
            blocks.append(file.read(_BLOCK, "float32", always_2d=True))
        samples = np.concatenate(blocks).mean(axis=1)
        if not len(samples):
            raise BadClip(EMPTY)
        cut_short = len(samples) < file.frames - _SLACK_S * file.samplerate and _states_its_length(file, path)
        if cut_short or not np.isfinite(samples).all():
            raise BadClip(CORRUPT)
        return samples, file.samplerate


def resample(samples: np.ndarray, rate: float, new_rate: int) -> np.ndarray:
    return samples if rate == new_rate else import_extra("soxr", "audio").resample(samples, rate, new_rate)


def _check_size(path: str) -> None:
    if not os.path.isfile(path):
        raise BadClip(MISSING)
    if not os.path.getsize(path):
        raise BadClip(EMPTY)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio")
    try:
        with soundfile.SoundFile(path) as file:
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) * 1.01 < int(sizes[1]) < _UNKNOWN_SIZE:  # libsndfile would read what is left
                raise BadClip(CORRUPT)
            yield file
    except (soundfile.SoundFileError, TypeError):  # TypeError: a file called .raw, which has no header
        raise BadClip(CORRUPT) from None


def _duration(path: str) -> float:
    with _opened(path) as file:
        if not file.frames:
            raise BadClip(EMPTY)
        if _states_its_length(file, path):  # a download that broke off keeps its header, so see that the end is there
            file.seek(max(0, file.frames - round(_SLACK_S * file.samplerate)))
            if not len(file.read(1)):
                raise BadClip(CORRUPT)
        return float(file.frames / file.samplerate)


def _states_its_length(file: Any, path: str) -> bool:
    """Tell whether the header gives the exact length.

    Without a Xing or Info frame, the length of an MP3 file is an estimate from its size.
    """
    if file.format != "MP3":
        return bool(file.format == "FLAC")
    with open(path, "rb") as raw:
        head = raw.read(10)
        tag_size = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
        raw.seek(10 + tag_size if head.startswith(b"ID3") else 0)
        return bool(re.search(b"Xing|Info", raw.read(48)))


def _stops_inside_a_frame(path: str) -> bool:
    """Tell whether an MP3 file broke off. Even if it does not state its length, each frame states its own size."""
    try:
        with open(path, "rb") as raw:
            raw.seek(max(0, os.path.getsize(path) - _MP3_TAIL))
            tail = raw.read()
    except OSError:
        raise BadClip(CORRUPT) from None
    if tail[-128:].startswith(b"TAG"):  # the file's end is there, though some programs write it over the last frame
        return False
    for first in _MP3_HEADER.finditer(tail):
        end, frames = first.start(), 0
        while (header := _MP3_HEADER.match(tail, end)) and header[0][1] == first[0][1] and header[0][2] & 12 < 12:
            end, frames = end + _frame_size(header[0]), frames + 1
        if frames >= _MP3_FRAMES:
            return end > len(tail) or tail[end:] in (first[0][:1], first[0][:2])
    return False


def _frame_size(header: bytes) -> int:
    version = header[1] >> 3 & 3  # 3 is MPEG 1, 2 is MPEG 2, and 0 is MPEG 2.5
    rate = (44_100, 48_000, 32_000)[header[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    samples, kbps = (1152, _MPEG_1_KBPS) if version == 3 else (576, _MPEG_2_KBPS)
    return samples * 125 * kbps[header[2] >> 4] // rate + (header[2] >> 1 & 1)
