"""Running out of memory, told with the batch's shape and the key to lower."""

from dataclasses import dataclass

import torch

from runner.console import excerpt
from runner.data.padding import Padding
from runner.errors import UsageError

_PHRASES = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class LastBatch:
    """The batch that the model was given last."""

    shapes: dict[str, list[int]]  # by field
    padding: Padding
    stage_epoch: int | None  # None in evaluation


def is_out_of_memory(error: Exception) -> bool:
    said_so = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)
    return said_so or isinstance(error, torch.OutOfMemoryError)


def explained(error: Exception, last_batch: LastBatch | None) -> UsageError:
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
