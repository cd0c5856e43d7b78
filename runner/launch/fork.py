"""`fork_from=DIR`: a new run that goes on from another one's last checkpoint, with other training settings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from runner.config.experiment import build_optim
from runner.console import notice
from runner.errors import require
from runner.runs.atomic import write_text
from runner.runs.folder import SNAPSHOT_FILE, SWEEP_FILE, RunFolder
from runner.runs.same_run import changed_keys, ranks_of

if TYPE_CHECKING:
    from runner.training.loop.fork import Fork

_FIXED = ("data", "tokenizer", "model", "init_from", "init_weights")
_OF_TRAINING = ("model.dropout", "model.adversarial", "model.gradient_checkpointing", "model.lora.dropout")
_MAKE_THE_BATCHES = ("seed", "padding.", "refresh.", "trainer.overfit_batches")
_SET_THE_LENGTH = ("trainer.max_epochs", "trainer.auto_steps")
_LEAVE_THE_SCORES = ("fork_from", "seed", "trainer.", "optim.", "choice.", "monitor.patience", *_OF_TRAINING)


def check_parent(parent: RunFolder) -> None:
    require(
        not (parent.path / SWEEP_FILE).is_file(),
        f"{parent.path} holds a sweep. Fork one of its jobs, such as {parent.path / '0'}.",
    )
    require(
        parent.exists() and "choice" in parent.config() and parent.results(),
        f"{parent.path} holds no run to fork. Give fork, or fork_from, the folder that the run printed.",
    )
    way_out = "start from its model with init_from" if parent.model_dir.is_dir() else "resume it first"
    require(
        parent.last_checkpoint.exists() or parent.previous_checkpoint.exists(),
        f"The run in {parent.path} has no checkpoints/last.ckpt to go on from, which a finished run keeps with "
        f"checkpoint.keep=2 or more. You can {way_out}.",
    )


def check_fork(config: Mapping[str, Any], parent: RunFolder) -> None:
    """Refuse the changes that the parent's checkpoint and vocabulary cannot follow."""
    check_parent(parent)
    changed = changed_keys(parent.config(), config)
    fixed = [key for key in changed if key.partition(".")[0] in _FIXED and key not in _OF_TRAINING]
    require(
        not fixed,
        f"A fork keeps the data, tokenizer and model of {parent.path}, so {', '.join(fixed[:5])} cannot change. To "
        "start from a finished run's weights with others, use init_from.",
    )


def plan_fork(config: Mapping[str, Any], parent: RunFolder) -> "Fork":
    from runner.training.loop.fork import Fork

    earlier = parent.config()
    changed = changed_keys(earlier, config)
    then, now = (ranks_of(side) * side["trainer"]["accumulate_grad_batches"] for side in (earlier, config))
    if then != now:
        notice(f"A step has {now} batch(es) here, and had {then}. trainer.accumulate_grad_batches sets each rank's.")
    counts_from_end = any((stage.get("epoch") or 0) < 0 for stage in config["refresh"].get("stages") or [])
    of_batches = (*_MAKE_THE_BATCHES, *(_SET_THE_LENGTH if counts_from_end else ()))
    return Fork(
        parent,
        build_optim(earlier, ()),
        changed,
        same_batches=then == now and not any(key.startswith(of_batches) for key in changed),
        same_scores=all(key.startswith(_LEAVE_THE_SCORES) for key in changed),
    )


def inherit_data_files(config: Mapping[str, Any], parent: RunFolder, folder: RunFolder) -> None:
    """Give a fork its parent's encoding as it is stored, and all else by which it reads the same rows on its own."""
    from runner.training.loop.fork import copy_from

    copy_from(parent, [parent.encoding_dir], folder)
    if parent.as_begun(config) != config and (snapshot := parent.snapshot()):
        write_text(folder.path / SNAPSHOT_FILE, snapshot.read_text(encoding="utf-8"))
