"""Which ranks get different batches, and how many share a machine."""

import os
import re
from dataclasses import dataclass

_LOCAL_RANK_COUNTS = (  # The innermost launcher comes first, because srun and mpirun often start torchrun.
    "LOCAL_WORLD_SIZE",  # torchrun and `accelerate launch`
    "LOCAL_SIZE",  # the `deepspeed` launcher
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
)


@dataclass(frozen=True)
class Topology:
    """This rank among all ranks, and among the groups of ranks that get different batches."""

    rank: int
    world: int
    data_rank: int
    data_world: int
    """Less than `world` under tensor or context parallelism, where neighbouring ranks share a batch."""
    pieces: int = 1
    """Under Ulysses, the steps that the batches of a group of ranks take, one after the other."""

    @property
    def shares_batches(self) -> bool:
        return self.data_world < self.world


def local_ranks() -> int:
    """How many ranks the launcher has started on this machine, or 1 if no launcher says."""
    for name in _LOCAL_RANK_COUNTS:
        if count := os.environ.get(name):
            return int(count)
    # Only srun sets this, one entry for each node: "4(x2),3" stands for 4, 4 and 3 tasks.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return per_node[int(os.environ.get("SLURM_NODEID", 0))] if per_node else 1
