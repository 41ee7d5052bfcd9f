"""Which ranks get different batches."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Topology:
    """This rank among all ranks, and among the groups of ranks that get different batches."""

    rank: int
    world: int
    data_rank: int
    data_world: int
    """Less than `world` under tensor or context parallelism, where neighbouring ranks share a batch."""

    @classmethod
    def of(cls, accelerator: Any) -> "Topology":
        """Counts as Accelerate's `prepare_data_loader` does. It goes by the configuration, so call it at any time."""
        rank, world, sharing = accelerator.process_index, accelerator.num_processes, 1
        if accelerator.distributed_type == "DEEPSPEED":
            config = accelerator.state.deepspeed_plugin.deepspeed_config
            sharing = config.get("tensor_parallel", {}).get("autotp_size") or 1
        elif parallelism := getattr(accelerator, "parallelism_config", None):
            sharing = parallelism.tp_size * parallelism.cp_size
        return cls(rank, world, rank // sharing, world // sharing)
