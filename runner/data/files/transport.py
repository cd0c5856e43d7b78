"""A file's bytes as they are stored, on a disk or behind a URL.

A read that fails goes on from the byte where it broke off. It never ends early: the end is where the file's stated
size says, not where a connection closed. fsspec opens every kind of URL but HTTP, for which it neither notices a file
that was replaced between two connections nor tells us how long the server asks us to wait.
"""

import io
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from runner.console import notice
from runner.errors import RunError, UsageError

_TIMEOUT_S = 30
_LONGEST_WAIT_S = 120.0
_LONGEST_RATE_LIMIT_S = 600.0  # the hub counts requests in windows of 300 s
_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::.*://)", re.I)
PINNED_HUB_FILE = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")


class ReadFailure(Exception):
    """Its arguments are the file, as it is shown to the user, and the reason."""

    def __str__(self) -> str:
        return f"{self.args[0]} cannot be read: {self.args[1]}."


class Unreadable(ReadFailure, UsageError):
    """The file is missing, forbidden or no longer the same, so trying again is of no use."""


class Unreachable(ReadFailure, RunError):
    """Every retry failed."""


class _TransientFault(Exception):
    def __init__(self, what: str, wait_s: float = 0.0) -> None:
        super().__init__(what)
        self.wait_s = wait_s  # how long the server asks us to wait


@dataclass(frozen=True)
class RetryPolicy:
    retries: int = 8
    wait_s: float = 1.0  # before the first retry; doubled for each further one


def is_remote(location: str) -> bool:
    return bool(_URL.match(location))


def without_query(location: str) -> str:
    """Give the location as messages show it: the query of a URL can hold a key."""
    return location.partition("?")[0] if is_remote(location) else location


class ResumingFile(io.RawIOBase):
    """A seekable file that connects when it is first read, and again after each seek or failure."""

    def __init__(self, location: str, size: int | None, retry: RetryPolicy) -> None:
        self._retry, self._shown = retry, without_query(location)
        self._location = location = _in_hub_cache(location) or location
        self._over_http = bool(re.match("https?://", location, re.I) or PINNED_HUB_FILE.fullmatch(location))
        self.size = size
        self.position = 0
        self._version: str | None = None
        self._handle: Any = None
        self._read: Callable[[int], bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self.size is None:
            raise Unreadable(self._shown, "the server does not state its size, which Parquet and zip files need")
        position = offset + (0, self.position, self.size or 0)[whence]
        if position < 0:  # zipfile probes a short file in this way
            raise OSError("cannot seek before the start of the file")
        if position != self.position:
            self._disconnect()
            self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer unless the file ends, so that what a peek sees does not depend on the network."""
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and (data := self._read_with_retries(len(view) - filled)):
            view[filled : filled + len(data)] = data
            filled += len(data)
            self.position += len(data)
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read_with_retries(self, count: int) -> bytes:
        failures = 0
        while self.size is None or self.position < self.size:
            try:
                if self._read is None:
                    self._read = self._request() if self._over_http else self._open()
                data = self._read(count)
                if not data and self.size is not None and self.position < self.size:
                    raise _TransientFault(f"it broke off at byte {self.position:,} of {self.size:,}")
                if not data:
                    self.size = self.position
                return data
            except FileNotFoundError:
                raise Unreadable(self._shown, "no such file or directory") from None
            except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
                raise Unreadable(self._shown, (error.strerror or "permission denied").lower()) from None
            except self._transient_errors() as error:
                self._disconnect()
                # The HTTP library's own messages quote URLs, and those that a hub redirects to hold a key.
                fault = error if isinstance(error, _TransientFault) else _TransientFault(type(error).__name__)
            if failures == self._retry.retries:
                raise Unreachable(self._shown, f"{fault}, after {failures} retries")
            wait_s = max(min(self._retry.wait_s * 2**failures, _LONGEST_WAIT_S), fault.wait_s)
            if failures or wait_s > _TIMEOUT_S:  # one failure is routine: servers close a connection that idles
                notice(f"Reading {self._shown} failed ({fault}). Trying again in {wait_s:.2g} s.")
            failures += 1
            time.sleep(wait_s)
        return b""

    def _transient_errors(self) -> tuple[type[Exception], ...]:
        if not self._over_http:
            return _TransientFault, OSError
        from urllib3.exceptions import HTTPError

        return _TransientFault, OSError, HTTPError

    def _open(self) -> Callable[[int], bytes]:
        if is_remote(self._location):
            import fsspec

            try:
                filesystem, path = fsspec.url_to_fs(self._location)
            except (ImportError, ValueError) as error:  # fsspec's message names the plugin to install
                raise Unreadable(self._shown, str(error).rstrip(".")) from None
            self._handle, size = filesystem.open(path, "rb"), filesystem.size(path)
        else:
            self._handle = open(self._location, "rb", buffering=0)  # noqa: SIM115
            size = os.fstat(self._handle.fileno()).st_size
        self._check_unchanged(size, None)
        self._handle.seek(self.position)
        return self._handle.read

    def _request(self) -> Callable[[int], bytes]:
        import requests

        url, headers = _http_address(self._location)
        headers |= {"Range": f"bytes={self.position}-", "Accept-Encoding": "identity"}
        response = self._handle = requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S)
        status, stated = response.status_code, response.headers
        if status in (408, 425, 429) or status >= 500:
            raise _TransientFault(f"HTTP {status}", _asked_wait_s(status, stated))
        if status == 416 and self.size is None:  # asked for what follows the last byte
            return lambda count: b""
        if status not in (200, 206):
            login = "; set HF_TOKEN" if self._location.startswith("hf://") else "; a login is taken from ~/.netrc"
            raise Unreadable(self._shown, f"HTTP {status}" + (login if status in (401, 403) else ""))
        if stated.get("Content-Type", "").startswith("text/html"):
            raise Unreadable(self._shown, "it is a web page; give the address of the file itself")
        size = stated.get("Content-Range", "").rpartition("/")[2] if status == 206 else stated.get("Content-Length", "")
        if not size.isdecimal() and not response.raw.chunked:
            reason = "the server does not state its size, so a dropped connection would look like its end"
            raise Unreadable(self._shown, reason)
        self._check_unchanged(int(size) if size.isdecimal() else None, stated.get("ETag"))

        def read(count: int) -> bytes:
            return response.raw.read1(count, decode_content=False) or b""

        unwanted = self.position if status == 200 else 0  # a server without ranges starts over
        while unwanted:
            if not (data := read(min(unwanted, 1 << 20))):
                raise _TransientFault("the connection closed")
            unwanted -= len(data)
        return read

    def _check_unchanged(self, size: int | None, version: str | None) -> None:
        for old, new in (self.size, size), (self._version, version):
            if None not in (old, new) and old != new:
                raise Unreadable(self._shown, "it has changed since the run began")
        self.size = self.size if size is None else size
        self._version = version or self._version

    def _disconnect(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle = self._read = None


def _asked_wait_s(status: int, headers: Mapping[str, str]) -> float:
    """Return how long the server asks us to wait. The hub always sends `RateLimit`, which counts only with a 429."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if status == 429 and (limit := parse_ratelimit_headers(headers)):
        return min(limit.reset_in_seconds + 1, _LONGEST_RATE_LIMIT_S)
    asked = headers.get("Retry-After", "")
    return min(float(asked), _LONGEST_WAIT_S) if asked.isdecimal() else 0.0


def _in_hub_cache(location: str) -> str | None:
    """Return the path of an earlier download of a hub file, if there is one. A file at a commit never changes."""
    if not (found := PINNED_HUB_FILE.fullmatch(location)):
        return None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(found[1], found[3], repo_type="dataset", revision=found[2])
    return path if isinstance(path, str) else None


def _http_address(location: str) -> tuple[str, dict[str, str]]:
    """Give the URL to ask for, and its headers. The hub's token goes to the hub alone."""
    found = PINNED_HUB_FILE.fullmatch(location)
    if not found:
        return location, {}
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    return hf_hub_url(found[1], found[3], repo_type="dataset", revision=found[2]), build_hf_headers()
