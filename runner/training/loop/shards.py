"""A sharded checkpoint: a folder that `torch.distributed.checkpoint` writes, and any number of ranks can read.

The sharded tensors are torch's to store. All else is in rest.pt, which has an empty tensor in the place of each. torch
keeps no checksums, so checksums.json has one for every file.
"""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, empty

from runner.data.cache import checksum
from runner.runs import migrate
from runner.training.ranks.group import Ranks

_REST, _CHECKSUMS = "rest.pt", "checksums.json"


def write_shards(stored: dict[str, Any], folder: Path, ranks: Ranks, write_file: Callable[[Any, Path], None]) -> None:
    """Every rank calls this, and writes what it holds."""
    shards: dict[str, Tensor] = {}

    def set_aside(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        shards[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest = _map_tensors(stored, set_aside)
    with _raising_the_cause():
        dcp.save(shards, storage_writer=dcp.FileSystemWriter(folder))
    ranks.from_first(lambda: write_file(rest, folder / _REST))
    checksums = _checksums(folder, ranks)
    if ranks.first:
        (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def read_shards(folder: Path, model: nn.Module, ranks: Ranks) -> dict[str, Any] | None:
    """Read this rank's shards if the model is sharded, and else whole tensors. Return None if a file is damaged."""
    try:
        expected = json.loads((folder / _CHECKSUMS).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    found = _checksums(folder, ranks)
    if any(found.get(name) != digest for name, digest in expected.items()):
        return None
    rest = torch.load(folder / _REST, map_location="cpu", weights_only=True)
    migrate.refuse_newer(rest, folder)
    mesh = next((weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)), None)
    shards: dict[str, Tensor] = {}

    def make_room(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta and mesh is None:
            shards[name] = torch.empty_like(tensor, device="cpu")
        elif tensor.is_meta:
            shards[name] = empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=[Shard(0)])
        return shards.get(name, tensor)

    stored: dict[str, Any] = _map_tensors(rest, make_room)
    with warnings.catch_warnings(), _raising_the_cause():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads alone on purpose
        dcp.load(shards, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    return stored


def _checksums(folder: Path, ranks: Ranks) -> dict[str, str]:
    """The ranks share out the files."""
    names = ranks.from_first(lambda: sorted(file.name for file in folder.iterdir() if file.is_file()))
    own = {name: checksum(folder / name) for name in names[ranks.rank :: ranks.count]}
    return {name: digest for of_rank in ranks.gather(own) for name, digest in of_rank.items()}


def _map_tensors(value: Any, function: Callable[[str, Tensor], Tensor], *names: Any) -> Any:
    """Replace each tensor in dicts and lists. It is named by its place, as in `state_dict.head.weight`."""
    if isinstance(value, dict):
        return {key: _map_tensors(inner, function, *names, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_tensors(inner, function, *names, place) for place, inner in enumerate(value)]
    return function(".".join(map(str, names)), value) if isinstance(value, Tensor) else value


@contextmanager
def _raising_the_cause() -> Iterator[None]:
    """torch wraps an error, such as a full disk, in one that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
