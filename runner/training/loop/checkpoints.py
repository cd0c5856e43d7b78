"""Checkpoint files: Lightning's layout, written atomically, with checksums, and readable with `weights_only=True`.

The weights are stored under the model's own names, as in model/. `_to_stored` and `_to_lightning` are the only places
that know how a file differs from the dictionary that Lightning works with. A sharded model's checkpoint holds the same
in a folder (shards.py). Either kind loads into a model that is whole or sharded.
"""

import errno
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import nn

from runner.console import notice
from runner.errors import RunError, UsageError, require
from runner.models.pretrained.base import pretrained_parts
from runner.runs import migrate
from runner.runs.atomic import remove, replacing, writing
from runner.runs.folder import RunFolder
from runner.training.loop.state import digest_of_weights, tensor_bytes
from runner.training.ranks.group import Ranks

Checkpoint = dict[str, Any]

_ALONE = Ranks()
_MODEL = "model."
# Under weight averaging, the first holds the average and the second the weights that are being trained.
_WEIGHTS = ("state_dict", "current_model_state")
_ONLY_FOR_RESUMING = ("optimizer_states", "current_model_state", "averaging_state", "feedback")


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


def _hash(tensor: torch.Tensor, parts: int = 1) -> str:
    """Hash a weight however it is sharded now, or each of the shards that it would have on `parts` ranks."""
    whole = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[attr-defined]
    rows = math.ceil(len(whole) / parts) if parts > 1 else 0
    pieces = whole.tensor_split([rows * part for part in range(1, parts)]) if rows else [whole]
    return ",".join(xxhash.xxh3_64_hexdigest(tensor_bytes(piece)) for piece in pieces)


class CheckpointFiles(TorchCheckpointIO):
    """The plugin through which Lightning's strategy writes and reads every checkpoint."""

    def __init__(self, resumed: Checkpoint | None = None) -> None:
        super().__init__()
        self._resumed = resumed  # read and checked already

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        options = storage_options or SaveOptions({})
        stored = _to_stored(checkpoint, options)
        if "://" in str(path):  # a ModelCheckpoint's remote folder
            super().save_checkpoint(stored | _checksums(stored), path)
            return
        with _in_place_of(Path(path), options.previous) as draft:
            _write_file(stored | _checksums(stored), draft)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        stored, self._resumed = self._resumed, None
        return _to_lightning(stored or super().load_checkpoint(path, weights_only=True))


def save_sharded(checkpoint: Checkpoint, path: Path, options: SaveOptions, ranks: Ranks) -> None:
    """All ranks fill a draft, and the first puts it in place."""
    from runner.training.loop.shards import write_shards

    with ExitStack() as stack, writing(path):
        draft = ranks.from_first(lambda: stack.enter_context(_in_place_of(path, options.previous)))
        write_shards(_to_stored(checkpoint, options), draft, ranks, _write_file)


def _write_file(stored: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch reports a full disk as a vague RuntimeError
        torch.save(stored, file)
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    require(
        not unsafe,
        f"A checkpoint would hold {', '.join(sorted(unsafe))}, which torch.load(weights_only=True) refuses, so "
        "the run could not resume. Keep the state_dict of your callback or optimizer to tensors, numbers, "
        "strings, lists and dicts.",
    )


@contextmanager
def _in_place_of(path: Path, previous: Path | None) -> Iterator[Path]:
    """Yield a draft. The checkpoint that it replaces goes to `previous`, or is removed.

    A network's file system cannot replace a folder in one step, so that one is first moved to where a resume finds it.
    """
    with replacing(path) as draft:
        yield draft
        if path.exists() and (previous or path.is_dir() or draft.is_dir()):
            remove(aside := previous or _aside(path))
            os.replace(path, aside)
    remove(_aside(path))


def settle_interrupted_save(path: Path) -> None:
    """Put the old checkpoint back if a kill came between the two renamings, or remove it if the new one is in place."""
    if _aside(path).exists() and not path.exists():
        os.replace(_aside(path), path)
    remove(_aside(path))


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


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
    return migrate.stamped(stored | options.entries)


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


def _checksums(stored: Checkpoint) -> dict[str, str]:
    digest = xxhash.xxh3_64()
    for tensor in _tensors_in([stored.get(key) for key in _ONLY_FOR_RESUMING]):
        digest.update(tensor_bytes(tensor))
    return {"weights_digest": digest_of_weights(stored["state_dict"]), "resume_digest": digest.hexdigest()}


def load_checkpoint(path: Path, model: nn.Module, ranks: Ranks = _ALONE) -> Checkpoint | None:
    """Read a checkpoint and put its weights in the model. Return None if it is missing or damaged.

    If the model is sharded, all its `ranks` call this together.
    """
    stored = _read_folder(path, model, ranks) if path.is_dir() else _read_file(path)
    if stored is None:
        return None
    stored = migrate.checkpoint(stored)
    _add_frozen_weights(stored, model, path)
    try:
        load_weights(model, stored["state_dict"])
    except RuntimeError as error:
        raise UsageError(f"{path} does not fit the model. Has the model's code or config changed?\n{error}") from None
    return stored


def load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    own = module.state_dict()
    module.load_state_dict({name: shaped_like(own.get(name), value) for name, value in weights.items()})


def shaped_like(weight: Any, value: Any) -> Any:
    """Keep this rank's part of a whole tensor, if `weight` is sharded. All else, a scalar too, stays as it is."""
    if not hasattr(weight, "to_local") or type(value) is not torch.Tensor or not value.dim():
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def _read_folder(path: Path, model: nn.Module, ranks: Ranks) -> Checkpoint | None:
    if files := migrate.files_of_ranks(path):
        parameters = dict(model.named_parameters(remove_duplicate=False))
        return migrate.joined_ranks([_read_file(file) for file in files], parameters, torch.cat)
    from runner.training.loop.shards import read_shards  # the import would slow every launch

    return read_shards(path, model, ranks)


def _read_file(path: Path) -> Checkpoint | None:
    try:
        stored: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        checksums = _checksums(stored)
    except Exception as error:  # damage raises nearly anything, and so does a lack of memory
        if not isinstance(error, MemoryError) and _is_damaged(path):
            return None
        raise RunError(
            f"{path} could not be loaded, but shows no damage, so keep it. {type(error).__name__}: {error}\n"
            "Mend that, and run the same command or `resume`."
        ) from None
    migrate.refuse_newer(stored, path)
    is_whole = "weights_digest" in stored and all(stored.get(key, own) == own for key, own in checksums.items())
    return stored if is_whole else None


def _is_damaged(path: Path) -> bool:
    """Tell whether the file is missing, or fails the checksums of the zip archive that torch wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except OSError as error:  # a damaged offset gives EINVAL, and other numbers are the disk's or the system's
        return error.errno in (None, errno.ENOENT, errno.EINVAL)
    except Exception as error:
        return not isinstance(error, MemoryError)


def _add_frozen_weights(stored: Checkpoint, model: nn.Module, path: Path) -> None:
    """Fill in the weights that the checkpoint left out, from the model, which has just loaded them."""
    own = model.state_dict()
    for key in _WEIGHTS:
        for name, digest in stored.get(f"frozen_{key}", {}).items():
            require(
                name in own and _hash(own[name], digest.count(",") + 1) == digest,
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
