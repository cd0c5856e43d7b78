"""Opens a data file, wherever it is and however it is packed. The content tells the packing, never the name."""

import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from runner.data.files import limits
from runner.data.files.transport import ResumingFile, RetryPolicy, is_remote, without_query
from runner.errors import UsageError

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
BUFFER_BYTES = 64 << 10
_PACKING_SUFFIXES = re.compile(r"(?<=.)(\.(gz|gzip|zip|bz2|xz|zst|zstd))+$", re.I)
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\x00)|(?P<zstd>\x28\xb5\x2f\xfd)"
)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class DataFile:
    """One file of a data set: a local file, a file behind a URL, or a member of a zip that is one of those."""

    location: str  # a local path, or a URL: https://, hf://, s3:// or any other that fsspec knows
    name: str = ""  # stands in ids and digests, so it must not change when the folder moves; by default the base name
    size: int | None = None  # stored bytes at `location`, if known; a file that no longer has this size is refused
    members: tuple[str, ...] = ()  # the way through zips, outermost first
    retry: RetryPolicy = field(default=RetryPolicy(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "location", os.fspath(self.location))
        object.__setattr__(self, "name", self.name or self._last_part)

    def __str__(self) -> str:
        return "/".join((without_query(self.location), *self.members))

    @property
    def remote(self) -> bool:
        return is_remote(self.location)

    @property
    def path(self) -> Path:
        """The location of a local file, or of the local zip that holds it."""
        return Path(self.location)

    @cached_property
    def base_name(self) -> str:
        """The name without folders and packing: train.csv for data/train.csv.gz."""
        return _PACKING_SUFFIXES.sub("", self._last_part)

    @property
    def _last_part(self) -> str:
        return str(self).replace("\\", "/").rpartition("/")[2]

    def stored(self) -> ResumingFile:
        """Give the bytes as they are stored, still packed."""
        return ResumingFile(self.location, self.size, self.retry)

    @contextmanager
    def open(self, seekable: bool = False, stored: ResumingFile | None = None) -> Iterator[IO[bytes]]:
        """Give the unpacked bytes. Seeking in a packed file costs a temporary copy.

        A caller that wants to watch how far the reading has come passes its own `stored()`.
        """
        with self.reporting_damage(ExitStack()) as stack:
            stored = stored or self.stored()
            plain: IO[bytes] = stack.enter_context(io.BufferedReader(stored, BUFFER_BYTES))
            stream = self._decompressed(plain, stored)
            for member in self.members:
                archive = stack.enter_context(zipfile.ZipFile(stream if stream is plain else _copy(stream, stack)))
                stream = self._decompressed(self._member(archive, member, stored), stored)
            yield _copy(stream, stack) if seekable and stream is not plain else stream

    @contextmanager
    def reporting_damage(self, resource: Any) -> Iterator[Any]:
        """Enter `resource`, and turn the errors that damaged bytes cause into a message that names this file."""
        try:
            with resource:
                yield resource
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.strerror:  # the system's own, such as a full disk
                raise UsageError(f"{self} cannot be read: {error.strerror}.") from None
            raise UsageError(f"{self} is damaged or cut short ({error}). Download or save it again.") from None

    def _member(self, archive: zipfile.ZipFile, member: str, stored: ResumingFile) -> IO[bytes]:
        info = archive.getinfo(member)
        if info.flag_bits & 1:
            raise UsageError(f"{self} is protected by a password. Unpack it first.")
        self.check_unpacked(info.file_size, stored)
        try:
            return io.BufferedReader(_Metered(archive.open(info), self, stored), BUFFER_BYTES)
        except NotImplementedError:
            raise UsageError(f"{self} is packed by a method that Python cannot read. Unpack it first.") from None

    def _decompressed(self, stream: Any, stored: ResumingFile) -> IO[bytes]:
        for _ in range(limits.WRAPPERS + 1):
            found = _COMPRESSION.match(stream.peek(16))
            if not found:
                return stream
            stream = io.BufferedReader(_Metered(_decompress(stream, found.lastgroup), self, stored), BUFFER_BYTES)
        raise UsageError(f"{self} is packed more than {limits.WRAPPERS} times over. Unpack it first.")

    def check_unpacked(self, size: int, stored: ResumingFile | None = None) -> None:
        """Refuse a small file that unpacks to `size` bytes, before it fills the memory or the disk."""
        if size <= limits.UNPACKED_BYTES:
            return
        if stored is None:
            with self.stored() as stored:
                stored.read(1)  # the first read learns the size
        if size > limits.UNPACKED_RATIO * (stored.size or stored.position):
            raise UsageError(
                f"{self} unpacks to more than {limits.UNPACKED_RATIO} times its size, which is the limit past "
                f"{limits.UNPACKED_BYTES // limits.MB} MB. If it really is a table, save it unpacked, as CSV."
            )


def _decompress(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    if compression == "zstd":  # before Python 3.14 fsspec needs one more package for it, and Arrow has it built in
        return pa.CompressedInputStream(stream, "zstd")
    from fsspec.compression import compr

    return compr[compression](stream, mode="rb")


class _Metered(io.RawIOBase):
    """Counts what comes out of a decompressor, since a file can misstate its unpacked size."""

    def __init__(self, stream: IO[bytes], file: DataFile, stored: ResumingFile) -> None:
        self._stream, self._file, self._stored, self._size = stream, file, stored, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._size += len(data)
        self._file.check_unpacked(self._size, self._stored)
        buffer[: len(data)] = data
        return len(data)


def _copy(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy, limits.MB)
    copy.seek(0)
    return copy
