"""A shard's bytes, local or over HTTP. A failed read goes on from the byte where it broke off, or raises.

It never ends early: the end is where the file's stated size says, not where a connection closed.
"""

import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.console import notice
from runner.data.streams.shards import Shard

_TIMEOUT_S = 30
_LONGEST_WAIT_S = 120.0


class Unreadable(Exception):
    """The file is missing, forbidden or no longer the same, so trying again is of no use."""


class Unreachable(Exception):
    """Every retry failed."""


class _Fault(Exception):
    def __init__(self, what: str, wait_s: float = 0.0) -> None:
        super().__init__(what)
        self.wait_s = wait_s


@dataclass(frozen=True)
class Patience:
    retries: int
    wait_s: float  # before the first retry; doubled for each further one


class ShardFile(io.RawIOBase):
    def __init__(self, shard: Shard, patience: Patience) -> None:
        self._shard, self._patience = shard, patience
        self._size = shard.size
        self._version: str | None = None
        self._position = 0
        self._handle: Any = None
        self._read: Callable[[int], bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size is None:
            raise Unreadable("the server does not state its size, which Parquet needs")
        position = offset + (0, self._position, self._size or 0)[whence]
        if position != self._position:
            self._disconnect()
            self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer unless the file ends, so that what a peek sees does not depend on the network."""
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and (data := self._read_patiently(len(view) - filled)):
            view[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read_patiently(self, count: int) -> bytes:
        failures = 0
        while self._size is None or self._position < self._size:
            try:
                if self._read is None:
                    self._read = self._request() if self._shard.remote else self._open()
                data = self._read(count)
                if not data and self._size is not None and self._position < self._size:
                    raise _Fault(f"it broke off at byte {self._position:,} of {self._size:,}")
                if not data:
                    self._size = self._position
                return data
            except (FileNotFoundError, PermissionError) as error:
                raise Unreadable(str(error.strerror).lower()) from None
            except self._passing_faults() as error:
                self._disconnect()
                # The HTTP library's own messages quote URLs, and those that a hub redirects to hold a key.
                fault = error if isinstance(error, _Fault) else _Fault(type(error).__name__)
            if failures == self._patience.retries:
                raise Unreachable(f"{fault}, after {failures} retries")
            wait_s = min(max(self._patience.wait_s * 2**failures, fault.wait_s), _LONGEST_WAIT_S)
            if failures:  # one failure is routine: servers close a connection that idles while a window trains
                notice(f"Reading {self._shard.shown} failed ({fault}). Trying again in {wait_s:.2g} s.")
            failures += 1
            time.sleep(wait_s)
        return b""

    def _passing_faults(self) -> tuple[type[Exception], ...]:
        if not self._shard.remote:
            return _Fault, OSError
        from urllib3.exceptions import HTTPError

        return _Fault, OSError, HTTPError

    def _open(self) -> Callable[[int], bytes]:
        self._handle = open(self._shard.location, "rb", buffering=0)  # noqa: SIM115
        self._check_unchanged(os.fstat(self._handle.fileno()).st_size, None)
        self._handle.seek(self._position)
        return self._handle.read

    def _request(self) -> Callable[[int], bytes]:
        import requests

        url, headers = self._shard.address()
        headers |= {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        response = self._handle = requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S)
        status, stated = response.status_code, response.headers
        if status in (408, 425, 429) or status >= 500:
            asked = stated.get("Retry-After", "")
            raise _Fault(f"HTTP {status}", float(asked) if asked.isdecimal() else 0.0)
        if status == 416 and self._size is None:  # asked for what follows the last byte
            return lambda count: b""
        if status not in (200, 206):
            raise Unreadable(f"HTTP {status}" + (self._shard.login_hint if status in (401, 403) else ""))
        if stated.get("Content-Type", "").startswith("text/html"):
            raise Unreadable("it is a web page; give the address of the file itself")
        size = stated.get("Content-Range", "").rpartition("/")[2] if status == 206 else stated.get("Content-Length", "")
        if not size.isdecimal() and not response.raw.chunked:
            raise Unreadable("the server does not state its size, so a dropped connection would look like its end")
        self._check_unchanged(int(size) if size.isdecimal() else None, stated.get("ETag"))

        def read(count: int) -> bytes:
            return response.raw.read1(count, decode_content=False) or b""

        unwanted = self._position if status == 200 else 0  # a server without ranges starts over
        while unwanted:
            if not (data := read(min(unwanted, 1 << 20))):
                raise _Fault("the connection closed")
            unwanted -= len(data)
        return read

    def _check_unchanged(self, size: int | None, version: str | None) -> None:
        for old, new in (self._size, size), (self._version, version):
            if None not in (old, new) and old != new:
                raise Unreadable("it has changed since the run began")
        self._size = self._size if size is None else size
        self._version = version or self._version

    def _disconnect(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle = self._read = None
