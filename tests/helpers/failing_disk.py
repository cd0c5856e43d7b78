"""Makes the write of one named file or folder fail. As a script: be killed in the middle of that write.

The limit on file size is the kernel's own, so every library meets a real error half-way through a real write.
"""

import errno
import os
import resource
import signal
import sys
from contextlib import contextmanager

_armed = {}


def _watch(event, arguments):
    if not _armed or event != "open" or not isinstance(arguments[0], str) or not arguments[2] & os.O_CREAT:
        return
    if _armed["name"] in arguments[0] and not arguments[0].endswith(".lock"):
        _armed["skip"] -= 1
        if _armed["skip"] < 0 and _armed["room"] is None:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), arguments[0])
        if _armed["skip"] < 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (_armed["room"], resource.RLIM_INFINITY))


sys.addaudithook(_watch)


@contextmanager
def failing_at(name, skip, room):
    """After `skip` good writes to paths that hold `name`, files may grow to `room` bytes. None: read-only."""
    _armed.update(name=name, skip=skip, room=room)
    # A module that is first imported under the limit would leave half a .pyc file, which breaks every later import.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        _armed.clear()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


if __name__ == "__main__":
    from runner.__main__ import main

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with failing_at(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
        sys.exit(main(sys.argv[4:]))
