"""All that a run must remember beside its weights, its optimizer and its callbacks.

Random generators and the learning rate are not here: both follow from the position.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from runner.data.epoch import Position


@dataclass
class RunState:
    position: Position = field(default_factory=Position)
    step: int = 0
    progress: float = 0.0
    epoch: int = 0  # of the last step
    open_epoch: int | None = None  # the epoch whose start hooks have run, until its end hooks have
    validated_step: int = -1
    validation_due: bool = False
    done: bool = False  # no more steps will be trained
    best: dict[str, Any] = field(default_factory=dict)  # the val/* and best/* keys of the best checkpoint
    peak: float = -math.inf  # the highest merit since there was no `best`, which may be a little short of it
    start: dict[str, Any] = field(default_factory=dict)  # the start/val/* keys of a pretrained model
    checks_without_gain: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # of items, tokens and positions, over the run
    step_seconds: float = 0.0
    train_seconds: float = 0.0  # validation and checkpoints too
    since_logged: dict[str, float] = field(default_factory=dict)  # sums since the last point
    refresh: dict[str, Any] = field(default_factory=dict)  # sums over the windows of a refresh so far
    val_refresh: int = -1  # the epoch of the last refresh of the validation rows that was logged
    source_report: dict[str, float] = field(default_factory=dict)
    point: dict[str, Any] = field(default_factory=dict)  # the last step's, while it waits for its validation
    skipped: list[str] = field(default_factory=list)  # the task's
    objective_reads_logits: bool = False  # those of a language model, which is quicker without them
    metrics_bytes: int = 0  # of metrics.jsonl; what lies beyond was logged after this state


def own_shard(value: Any) -> Any:
    """Return the part of a sharded tensor that this rank holds, and any other value as it is."""
    return value.to_local() if hasattr(value, "to_local") else value  # importing DTensor would slow every launch


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest_of_weights(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()[:16]


def weights_digest(model: nn.Module) -> str:
    return digest_of_weights(model.state_dict())


def state_of(checkpoint: dict[str, Any]) -> RunState:
    return RunState(**{**checkpoint["run"], "position": Position(**checkpoint["run"]["position"])})
