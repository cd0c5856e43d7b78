"""The bytes of a table file, through any zip, gzip, bzip2 or xz around it. Nothing is unpacked by name."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from runner.data.files import limits
from runner.errors import UsageError

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_WRAPPER_SUFFIXES = {".gz", ".gzip", ".zip", ".bz2", ".xz"}
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile)


@dataclass(frozen=True)
class TableFile:
    path: Path
    members: tuple[str, ...] = ()  # the way through zips, outermost first

    @property
    def name(self) -> str:
        """The base name without its wrappers: train.csv for train.csv.gz."""
        name = PurePosixPath(self.members[-1].replace("\\", "/") if self.members else self.path.name)
        while name.suffix.lower() in _WRAPPER_SUFFIXES:
            name = name.with_suffix("")
        return name.name

    @property
    def base_name(self) -> str:
        return self.name

    def __str__(self) -> str:
        return "/".join((str(self.path), *self.members))

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """The unpacked bytes. Seeking in a packed file costs a temporary copy."""
        try:
            with ExitStack() as stack:
                plain: IO[bytes] = stack.enter_context(self.path.open("rb"))
                stream = self._decompressed(plain)
                for member in self.members:
                    archive = zipfile.ZipFile(stream if stream is plain else _copy(stream, stack))
                    stream = self._decompressed(self._member(stack.enter_context(archive), member))
                yield _copy(stream, stack) if seekable and stream is not plain else stream
        except _DAMAGE as error:
            raise UsageError(f"{self} is damaged or cut short ({error}). Download or save it again.") from None
        except OSError as error:
            raise UsageError(f"{self} cannot be read: {error.strerror or error}.") from None

    def _member(self, archive: zipfile.ZipFile, member: str) -> IO[bytes]:
        info = archive.getinfo(member)
        if info.flag_bits & 1:
            raise UsageError(f"{self} is protected by a password. Unpack it first.")
        self.check_unpacked(info.file_size)
        try:
            return io.BufferedReader(_Metered(archive.open(info), self))
        except NotImplementedError:
            raise UsageError(f"{self} is packed by a method that Python cannot read. Unpack it first.") from None

    def _decompressed(self, stream: Any) -> IO[bytes]:
        for _ in range(limits.WRAPPERS + 1):
            start = stream.peek(16)
            opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
            if opener is None:
                return stream
            stream = io.BufferedReader(_Metered(opener(stream), self))
        raise UsageError(f"{self} is packed more than {limits.WRAPPERS} times over. Unpack it first.")

    def check_unpacked(self, size: int) -> None:
        if size > limits.UNPACKED_BYTES and size > limits.UNPACKED_RATIO * self.path.stat().st_size:
            raise UsageError(
                f"{self} unpacks to more than {limits.UNPACKED_RATIO} times its size, which is the limit. "
                "If it really is a table, unpack it first."
            )


class _Metered(io.RawIOBase):
    """Counts what comes out of a decompressor, since a file can misstate its unpacked size."""

    def __init__(self, stream: IO[bytes], file: TableFile) -> None:
        self._stream, self._file, self._size = stream, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._size += len(data)
        self._file.check_unpacked(self._size)
        buffer[: len(data)] = data
        return len(data)


def _copy(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy, limits.MB)
    copy.seek(0)
    return copy
