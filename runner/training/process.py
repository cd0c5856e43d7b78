"""Settings of the whole process that make it start and train faster. None of them changes a result."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def importing_lightning() -> Iterator[None]:
    """The import makes objects that all stay, and looking for garbage among them takes a sixth of its time."""
    if "pytorch_lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.collect()  # or what is garbage now would be frozen too
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc would hand each step's tensors back to the system, and take a page fault for every 4 KB in the next."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # what glibc raises it to by itself, until the other is set
            mallopt(_M_TRIM_THRESHOLD, 256 << 20)
