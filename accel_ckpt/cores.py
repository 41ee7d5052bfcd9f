"""How many ranks share this machine, and how many cores that leaves to each."""

import os
import re

_LOCAL_RANK_COUNTS = (  # The innermost launcher comes first, because srun and mpirun often start torchrun.
    "LOCAL_WORLD_SIZE",  # torchrun and `accelerate launch`
    "LOCAL_SIZE",  # the `deepspeed` launcher
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
)
_MOST_THREADS = 8
"""A file takes one write at a time, so more threads would only queue for it."""


def local_ranks() -> int:
    """How many ranks the launcher has started on this machine, or 1 if no launcher says."""
    for name in _LOCAL_RANK_COUNTS:
        if count := os.environ.get(name):
            return int(count)
    # Only srun sets this, one entry for each node: "4(x2),3" stands for 4, 4 and 3 tasks.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return per_node[int(os.environ.get("SLURM_NODEID", 0))] if per_node else 1


def own_cores() -> int:
    """This rank's share of the machine, or fewer if a scheduler has bound it to fewer."""
    cores = (os.cpu_count() or 1) // local_ranks()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(min(cores, _MOST_THREADS), 1)
