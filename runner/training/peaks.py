"""A job's peak memory, apart from that of the jobs before it in the same process."""

import contextlib
import gc
import re
import sys
from pathlib import Path


def free_gpu_memory() -> None:
    """Free what finished jobs hold. A model and its Trainer refer to each other, so only a collection frees them."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def reset_peaks() -> None:
    with contextlib.suppress(OSError):  # Linux only
        Path("/proc/self/clear_refs").write_text("5")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        free_gpu_memory()
        torch.cuda.reset_peak_memory_stats()


def host_peak_mb() -> float:
    """Return the peak of memory. getrusage cannot be reset, and on Linux starts from the parent's peak."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def gpu_peak(accelerator: str) -> dict[str, float]:
    """Ask the allocator for the peak of tensors, without CUDA's context and cache. This does not wait for the GPU."""
    if accelerator != "cuda":
        return {}
    import torch

    return {"memory/gpu_peak_mb": torch.cuda.max_memory_allocated() / 2**20}
