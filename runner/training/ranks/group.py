"""The processes that train one model together: how many they are, how they meet, and what they tell each other.

torch is imported on use, so that a mistake in a single process's config is told without it.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from runner.data.distributed import RankFailed
from runner.errors import UsageError, require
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
# A rank may work alone for hours, as when the first one reads the data. One that dies is noticed at once all the same,
# by its closed connection. Gradients go through torch's default group, which keeps its own short limit.
_PATIENCE = timedelta(days=7)
_between_hosts: Any = None  # the process group with that limit, while the ranks are `joined`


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
        distributed.all_gather_object(values, value, group=_between_hosts)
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
        distributed.broadcast_object_list(outcome, src=0, group=_between_hosts)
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
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group=_between_hosts)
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


@dataclass(frozen=True)
class Topology:
    """Which node and rank torchrun or SLURM has made this process."""

    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    per_node: int | None = None  # None: this is the node's only process, and starts the node's ranks itself

    @property
    def is_rank(self) -> bool:
        return self.per_node is not None

    @property
    def rank(self) -> int:
        return self.node * (self.per_node or 1) + self.local_rank

    @property
    def world_size(self) -> int:
        return self.nodes * (self.per_node or 1)


def find_topology() -> Topology:
    def number(name: str) -> int:
        return int(os.environ[name])

    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")):
        rank, count, local_rank = number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK")
        per_node = number("LOCAL_WORLD_SIZE")
        if count == 1:
            return Topology()
    # The STEP variables are srun's: an sbatch script has SLURM_NTASKS too, but is one process. So is `srun --pty bash`.
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ:
        rank, count, local_rank = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS"), number("SLURM_LOCALID")
        per_node = count // number("SLURM_STEP_NUM_NODES")
        if count == number("SLURM_STEP_NUM_NODES"):
            return Topology(rank, count)
    else:
        return Topology()
    require(
        count % per_node == 0 and rank % per_node == local_rank,
        "Every node needs the same number of ranks, numbered node by node. Set --nproc-per-node or --ntasks-per-node.",
    )
    return Topology(rank // per_node, count // per_node, local_rank, per_node)


def settle_ranks(settings: TrainerSettings, given: Collection[str], topology: Topology) -> dict[str, int]:
    """Return the values that the launch decides for trainer.devices and trainer.num_nodes, if left at 1 or auto."""
    require(
        topology.world_size > 1 or settings.num_nodes == 1,
        f"trainer.num_nodes={settings.num_nodes}, but nothing has started the other nodes. "
        "Launch with torchrun or srun, or with -m cluster=slurm.",
    )
    settled = {}
    for key, started in (("devices", topology.per_node), ("num_nodes", topology.nodes)):
        value = getattr(settings, key)
        if started is not None and value != started:
            require(
                value == "auto" or (value == 1 and f"trainer.{key}" not in given),
                f"trainer.{key}={value}, but this job was started with {topology.world_size} processes on "
                f"{topology.nodes} node(s). Set trainer.{key}={started}, or start it another way.",
            )
            settled[key] = started
    if settings.devices == "auto" and not topology.is_rank:
        settled["devices"] = settings.gpus_seen()
        require(
            settled["devices"],
            "trainer.devices=auto takes every GPU, and there is none to take. For ranks on the CPU, give their number: "
            "trainer.devices=2.",
        )
    return settled


def set_rank_environment() -> None:
    """Call this in a rank that torchrun or srun started, before torch is imported and the workers are counted."""
    # Without a limit, every rank would take every core.
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    os.environ.update(QUIET_TORCH | dict(os.environ))


@contextmanager
def joined(topology: Topology, settings: TrainerSettings, meeting_file: str | None = None) -> Iterator[Ranks]:
    """Meet the other ranks: in a file on one machine, else at MASTER_ADDR or SLURM's first node."""
    global _between_hosts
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
    _between_hosts = torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)
    sound = False
    try:
        yield Ranks(topology.rank, topology.world_size)
        sound = True
    finally:
        _between_hosts = None
        if sound or not on_gpus:  # NCCL would wait for work that a dead rank never finishes
            torch.distributed.destroy_process_group()
