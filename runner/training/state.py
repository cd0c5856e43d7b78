"""All that a run must remember beside its weights and optimizer, and the checkpoints that hold it.

Random generators and the learning rate are not here: both follow from the position.
"""

import dataclasses
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.console import notice
from runner.data.epoch import Position
from runner.errors import UsageError
from runner.runs.atomic import replacing
from runner.runs.folder import FORMAT, RunFolder


@dataclass
class RunState:
    position: Position = field(default_factory=Position)
    step: int = 0
    progress: float = 0.0
    epoch: int = 0  # of the last step
    validated_step: int = -1
    validation_due: bool = False
    done: bool = False  # no more steps will be trained
    best: dict[str, Any] = field(default_factory=dict)  # the val/* and best/* keys of the best checkpoint
    checks_without_gain: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # of items, tokens and positions, over the run
    step_seconds: float = 0.0
    train_seconds: float = 0.0  # validation and checkpoints too
    since_logged: dict[str, float] = field(default_factory=dict)  # sums since the last point
    refresh: dict[str, Any] = field(default_factory=dict)  # sums over the windows of a refresh so far
    source_report: dict[str, float] = field(default_factory=dict)
    point: dict[str, Any] = field(default_factory=dict)  # the last step's, while it waits for its validation
    loss_scaling: dict[str, Any] = field(default_factory=dict)  # under 16-mixed
    skipped: list[str] = field(default_factory=list)  # the task's
    metrics_bytes: int = 0  # of metrics.jsonl; what lies beyond was logged after this state


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def save_checkpoint(
    path: Path, model: nn.Module, state: RunState, settings: str, optimizer: Any = None, previous: Path | None = None
) -> None:
    checkpoint = {
        "format": FORMAT,
        "epoch": state.epoch,
        "global_step": state.step,
        "state_dict": model.state_dict(),
        "optimizer_states": optimizer,
        "run": dataclasses.asdict(state),
        "settings": settings,
        "weights_digest": weights_digest(model),
    }
    with replacing(path) as draft:
        with draft.open("wb") as file:  # given a path, torch reports a full disk as a vague RuntimeError
            torch.save(checkpoint, file)
        if previous is not None and path.exists():
            os.replace(path, previous)


def load_checkpoint(path: Path, model: nn.Module) -> dict[str, Any] | None:
    """Puts the weights in the model. None if the file is missing or damaged."""
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        number, weights = checkpoint["format"], checkpoint["state_dict"]
    except Exception:  # a damaged zip or pickle raises nearly anything
        return None
    if number > FORMAT:
        raise UsageError(f"{path} has format {number}, and this runner reads up to {FORMAT}. Upgrade runner.")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"{path} does not fit the model. Has the model's code or config changed?\n{error}") from None
    return checkpoint if weights_digest(model) == checkpoint["weights_digest"] else None


def load_latest(folder: RunFolder, model: nn.Module) -> dict[str, Any] | None:
    """None for a run that had not saved yet."""
    present = [path for path in (folder.last_checkpoint, folder.previous_checkpoint) if path.exists()]
    for path in present:
        if checkpoint := load_checkpoint(path, model):
            return checkpoint
        notice(f"{path} is damaged; trying the checkpoint before it.")
    if present:
        raise UsageError(f"No checkpoint in {present[0].parent} can be read. Remove the .ckpt files to start again.")
    return None


def state_of(checkpoint: dict[str, Any]) -> RunState:
    return RunState(**{**checkpoint["run"], "position": Position(**checkpoint["run"]["position"])})
