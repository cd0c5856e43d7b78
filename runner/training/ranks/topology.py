"""Which node and rank torchrun or SLURM has made this process, and the number of ranks that follows from that."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from runner.errors import require
from runner.training.settings import TrainerSettings


@dataclass(frozen=True)
class Topology:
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
