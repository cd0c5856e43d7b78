"""A server on loopback that can misbehave, and that also stands in for the hub."""

import re
import threading
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from source_support import run_context
from stream_support import lines

from runner.data.files import transport
from runner.data.parsers.text import Text

ROWS = lines("a", 1500)
PLAIN = "".join(f"{row}\n" for row in ROWS).encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.logins[path] = self.headers.get("Authorization")
        fault, body = next(server.faults, None), server.files.get(path)
        self.close_connection = True
        if isinstance(fault, int) or body is None:
            return self.answer(fault or 404, {"Content-Length": 0, "Retry-After": 7, "X-Error-Code": "EntryNotFound"})
        if fault == "hang up":
            return None
        ranged = server.style == "ranges" and "Range" in self.headers
        start = int(self.headers["Range"][6:].partition("-")[0]) if ranged else 0
        commit = re.search("[0-9a-f]{40}", path)
        headers = {"ETag": f'"{zlib.crc32(body)}"', "X-Repo-Commit": commit[0] if commit else server.head}
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        body = body[start:]
        if server.style == "chunked":
            headers["Transfer-Encoding"], body = "chunked", b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        elif server.style != "unsized":
            headers["Content-Length"] = len(body)
        return self.answer(206 if ranged else 200, headers, body[: len(body) // 3] if fault == "drop" else body)

    do_HEAD = do_POST = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent[unquote(urlsplit(self.path).path)] += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.style, server.logins = {"/a.txt": PLAIN}, iter(()), "ranges", {}
        server.head = "c" * 40  # the commit of the hub's main branch
        server.sent = Counter()  # by path: the bytes of every answer, even one that the client cuts short
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(transport, "time", type("Clock", (), {"sleep": waits.append}))
    return waits


def remote(url, **settings):
    return Text(context=run_context(), name="text", path=url, val_size=0, test_size=0, on_end="stop", **settings).open()
