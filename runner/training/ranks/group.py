"""The processes that train one model together, and the little that they tell each other beside gradients.

torch is imported on use, so that a mistake in a single process's config is told without it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from runner.data.distributed import RankFailed
from runner.errors import UsageError
from runner.training.ranks.topology import Topology
from runner.training.settings import TrainerSettings

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
# Read when torch is imported. DDP warns, on every rank, of a search for unused parameters that we need.
QUIET_TORCH = {"TORCH_CPP_LOG_LEVEL": "ERROR"}
SAME_ON_ALL_RANKS = (
    "A transform in refresh.transforms must draw from its `rng` alone, and depend on neither hash() nor a set's order."
)
LOST = "Another rank has ended or cannot be reached, so this one stops too. That rank's output has the cause."


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        import torch.distributed as distributed

        values = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def from_first(self, function: Callable[[], T]) -> T:
        """Call the function on the first rank only. All ranks get its value, or its UsageError."""
        if self.count == 1:
            return function()
        import torch.distributed as distributed

        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome[0] = function()
            except UsageError as error:
                outcome[0] = error
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], UsageError):
            raise outcome[0]
        value: T = outcome[0]
        return value

    def greatest(self, *numbers: int) -> list[int]:
        """Return the greatest of the ranks' values. It goes between the hosts, so it does not wait for a GPU."""
        if self.count == 1:
            return list(numbers)
        import torch

        tensor = torch.tensor(numbers, dtype=torch.int64)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        self.greatest(0)

    def sum(self, tensor: "Tensor") -> "Tensor":
        if self.count > 1:
            import torch.distributed as distributed

            distributed.all_reduce(tensor := tensor.clone())
        return tensor


def is_lost_rank(error: BaseException) -> bool:
    """Recognise a closed connection, which gloo reports as a plain RuntimeError that names its own source file."""
    if isinstance(error, RankFailed):
        return True
    from_torch = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    return from_torch or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def set_rank_environment() -> None:
    """Call this in a rank that torchrun or srun started, before torch is imported and the workers are counted."""
    # Without a limit, every rank would take every core.
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    os.environ.update(QUIET_TORCH | dict(os.environ))


@contextmanager
def joined(topology: Topology, settings: TrainerSettings, meeting_file: str | None = None) -> Iterator[Ranks]:
    """Meet the other ranks: in a file on one machine, else at MASTER_ADDR or SLURM's first node."""
    import torch

    from runner.training.devices import choose_accelerator

    on_gpus = choose_accelerator(settings) == "cuda"
    if on_gpus:
        torch.cuda.set_device(topology.local_rank)
    if meeting_file is None and "SLURM_STEP_NODELIST" in os.environ:
        from pytorch_lightning.plugins.environments import SLURMEnvironment

        os.environ.setdefault(
            "MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        )
        os.environ.setdefault("MASTER_PORT", str(15_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000))
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
        store=torch.distributed.FileStore(meeting_file, topology.world_size) if meeting_file else None,
        rank=topology.rank,
        world_size=topology.world_size,
    )
    sound = False
    try:
        yield Ranks(topology.rank, topology.world_size)
        sound = True
    finally:
        if sound or not on_gpus:  # NCCL would wait for work that a dead rank never finishes
            torch.distributed.destroy_process_group()
