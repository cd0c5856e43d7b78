"""Checkpoint files: Lightning's layout, written atomically, with checksums, and readable with `weights_only=True`.

The weights are stored under the model's own names, as in model/. `_to_stored` and `_to_lightning` are the only places
that know how a file differs from the dictionary that Lightning works with.
"""

import errno
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import nn

from runner.console import notice
from runner.errors import RunError, UsageError, require
from runner.models.pretrained.base import pretrained_parts
from runner.runs import migrate
from runner.runs.atomic import replacing
from runner.runs.folder import RunFolder
from runner.training.loop.state import digest_of_weights, own_shard, tensor_bytes

Checkpoint = dict[str, Any]

_MODEL = "model."
# Under weight averaging, the first holds the average and the second the weights that are being trained.
_WEIGHTS = ("state_dict", "current_model_state")
_ONLY_FOR_RESUMING = ("optimizer_states", "current_model_state", "averaging_state", "feedback")


class Weights(Protocol):
    """A model, or one rank's shards of it."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


@dataclass
class SaveOptions:
    """The `storage_options` of the run's own checkpoints. A user's ModelCheckpoint passes none."""

    entries: dict[str, Any]
    resumable: bool = True
    previous: Path | None = None  # where the file that is replaced goes
    frozen: Mapping[str, str] = field(default_factory=dict)  # from `frozen_weights`


def frozen_weights(model: nn.Module) -> dict[str, str]:
    """Return a hash of each frozen weight that came from a pretrained checkpoint, which a resume loads again."""
    frozen = {
        parameter
        for part in pretrained_parts(model)
        for name, parameter in part.network.named_parameters()
        if not parameter.requires_grad and not name.replace(".original_module", "").endswith(tuple(part.new_weights))
    }
    return {name: _hash(weight) for name, weight in model.named_parameters(remove_duplicate=False) if weight in frozen}


def _hash(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor_bytes(own_shard(tensor)))


class CheckpointFiles(TorchCheckpointIO):
    """The plugin through which Lightning's strategy writes and reads every checkpoint."""

    def __init__(self, resumed: Checkpoint | None = None) -> None:
        super().__init__()
        self._resumed = resumed  # read and checked already

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        options = storage_options or SaveOptions({})
        if "://" in str(path):  # a ModelCheckpoint's remote folder
            super().save_checkpoint(_to_stored(checkpoint, options), path)
            return
        with replacing(Path(path)) as draft:
            with draft.open("wb") as file:  # given a path, torch reports a full disk as a vague RuntimeError
                torch.save(_to_stored(checkpoint, options), file)
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(draft)
            require(
                not unsafe,
                f"A checkpoint would hold {', '.join(sorted(unsafe))}, which torch.load(weights_only=True) refuses, so "
                "the run could not resume. Keep the state_dict of your callback or optimizer to tensors, numbers, "
                "strings, lists and dicts.",
            )
            if options.previous is not None and os.path.exists(path):
                os.replace(path, options.previous)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        stored, self._resumed = self._resumed, None
        return _to_lightning(stored or super().load_checkpoint(path, weights_only=True))


def _to_stored(checkpoint: Checkpoint, options: SaveOptions) -> Checkpoint:
    stored = {key: value for key, value in checkpoint.items() if options.resumable or key not in _ONLY_FOR_RESUMING}
    for key in stored.keys() & _WEIGHTS:
        weights = stored[key]
        stored[key] = {name.removeprefix(_MODEL): value for name, value in weights.items() if name.startswith(_MODEL)}
        # By the hash, since a callback may have unfrozen a weight.
        if same := {name: digest for name, digest in options.frozen.items() if _hash(stored[key][name]) == digest}:
            stored[key] = {name: value for name, value in stored[key].items() if name not in same}
            stored[f"frozen_{key}"] = same
        if attached := {name: value for name, value in weights.items() if not name.startswith(_MODEL)}:
            stored[f"attached_{key}"] = attached  # layers that a callback has put on the LightningModule
    checksums = {"weights_digest": digest_of_weights(stored["state_dict"]), "resume_digest": _resume_digest(stored)}
    return migrate.stamped(stored | options.entries | checksums)


def _to_lightning(stored: Checkpoint) -> Checkpoint:
    # The loops count from the run's own state.
    checkpoint = {key: value for key, value in stored.items() if key != "loops"}
    for key in stored.keys() & _WEIGHTS:
        checkpoint[key] = {_MODEL + name: value for name, value in stored[key].items()}
        checkpoint[key] |= stored.get(f"attached_{key}", {})
    return checkpoint


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value.to_dense()
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(inner)


def _resume_digest(stored: Checkpoint) -> str:
    digest = xxhash.xxh3_64()
    for tensor in _tensors_in([stored.get(key) for key in _ONLY_FOR_RESUMING]):
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()


def load_checkpoint(path: Path, model: Weights) -> Checkpoint | None:
    """Read a checkpoint and put its weights in the model. Return None if the file is missing or damaged."""
    try:
        stored: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        weights = stored["state_dict"]
    except Exception as error:  # damage raises nearly anything, and so does a lack of memory
        if not isinstance(error, MemoryError) and _is_damaged(path):
            return None
        raise RunError(
            f"{path} could not be loaded, but shows no damage, so keep it. {type(error).__name__}: {error}\n"
            "Mend that, and run the same command or `resume`."
        ) from None
    migrate.refuse_newer(stored, path)
    checksums = {"weights_digest": digest_of_weights(weights), "resume_digest": _resume_digest(stored)}
    if "weights_digest" not in stored or any(stored.get(key, own) != own for key, own in checksums.items()):
        return None
    stored = migrate.checkpoint(stored)
    _add_frozen_weights(stored, model, path)
    try:
        model.load_state_dict(stored["state_dict"])
    except RuntimeError as error:
        raise UsageError(f"{path} does not fit the model. Has the model's code or config changed?\n{error}") from None
    return stored


def _is_damaged(path: Path) -> bool:
    """Tell whether the file is missing, or fails the checksums of the zip archive that torch wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except OSError as error:  # a damaged offset gives EINVAL, and other numbers are the disk's or the system's
        return error.errno in (None, errno.ENOENT, errno.EINVAL)
    except Exception as error:
        return not isinstance(error, MemoryError)


def _add_frozen_weights(stored: Checkpoint, model: Weights, path: Path) -> None:
    """Fill in the weights that the checkpoint left out, from the model, which has just loaded them."""
    own = model.state_dict()
    for key in _WEIGHTS:
        for name, digest in stored.get(f"frozen_{key}", {}).items():
            require(
                name in own and _hash(own[name]) == digest,
                f"{path} leaves out the frozen weights, and {name} is no longer what the run began with. Put back the "
                "model that model.name or init_from named, or start again in another hydra.run.dir.",
            )
            stored[key][name] = own[name]


def load_latest(folder: RunFolder, load: Callable[[Path], Checkpoint | None]) -> Checkpoint | None:
    """Return the newest checkpoint that is whole, or None for a run that had not saved yet."""
    present = [path for path in (folder.last_checkpoint, folder.previous_checkpoint) if path.exists()]
    for path in present:
        if checkpoint := load(path):
            return checkpoint
        notice(f"{path} is damaged; trying the checkpoint before it.")
    if present:
        raise UsageError(f"No checkpoint in {present[0].parent} can be read. Remove the .ckpt files to start again.")
    return None
