"""A job's peak memory, apart from that of the jobs before it, and what the user is told when memory runs out."""

import contextlib
import gc
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.console import excerpt
from runner.data.padding import Padding
from runner.errors import UsageError

_PHRASES = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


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


@dataclass(frozen=True)
class LastBatch:
    """The batch that the model was given last."""

    shapes: dict[str, list[int]]  # by field
    padding: Padding
    stage_epoch: int | None  # None in evaluation


@contextlib.contextmanager
def explaining_lack_of_memory(last_batch: Callable[[], LastBatch | None] = lambda: None) -> Iterator[None]:
    """Turn torch's error into one that names the batch's shape and the key to lower."""
    import torch

    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in _PHRASES):
            raise _explained(error, last_batch()) from None
        raise


def _explained(error: Exception, last_batch: LastBatch | None) -> UsageError:
    said = f"\ntorch said: {excerpt(error, 300)}"
    if last_batch is None:
        return UsageError(f"Out of memory before the first batch. Use a smaller model, or free the device.{said}")
    limit = "batch_size" if last_batch.padding.batch_tokens is None else "batch_tokens"
    shapes = ", ".join(f"{name} {shape}" for name, shape in last_batch.shapes.items())
    now = f"{limit} (now {getattr(last_batch.padding, limit)})"
    if last_batch.stage_epoch is None:
        return UsageError(f"Out of memory on an evaluation batch of shape {shapes}. Lower padding.eval.{now}.{said}")
    where = (
        f", in the stage of refresh.stages that starts at epoch {last_batch.stage_epoch}"
        if last_batch.stage_epoch
        else ""
    )
    return UsageError(
        f"Out of memory on a training batch of shape {shapes}{where}. Lower padding.{now} or padding.max_length; "
        f"raising trainer.accumulate_grad_batches keeps the size of a step.{said}"
    )
