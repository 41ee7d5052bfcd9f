"""What a check is given: the folders to work in, and the means to join the other ranks."""

import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from accel_ckpt.checkup.ranks import Ranks
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.log import logger

TIMEOUT = 60.0
"""Less than a check may take, so that the library's own message about a stall comes first."""
_CHOICE_OF_BACK_END = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")
"""What `accelerate launch` sets."""


@dataclass(frozen=True)
class Site:
    """Its methods change the process for good, so only a check's own process calls them."""

    ranks: Ranks
    folder: Path
    """Temporary, like `mirror`."""
    mirror: str | None

    def device(self) -> torch.device:
        torch.set_num_threads(1)  # A pool of threads does not survive the fork.
        if not torch.cuda.is_available():
            return torch.device("cpu")
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
        return torch.device("cuda", index)

    def keep_alone(self) -> None:
        """Makes Accelerate see a single process, for a check that must not depend on the network."""
        _unset(*_CHOICE_OF_BACK_END, "LOCAL_RANK", "WORLD_SIZE", "PMI_", "OMPI_", "MV2_")

    def start_ranks(self, uses_deepspeed: bool = False) -> Any:
        """Makes the process group, and returns Accelerate's `PartialState`."""
        from accelerate import PartialState

        logger.setLevel(logging.ERROR)  # What a tiny job is warned of would only mislead.
        warnings.simplefilter("ignore", FutureWarning)
        _unset(*_CHOICE_OF_BACK_END)
        rank, world = self.ranks.rank, self.ranks.world
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), ACCELERATE_USE_DEEPSPEED=str(uses_deepspeed).lower())
        os.environ.update({"LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", **os.environ})
        if world == 1:
            os.environ["LOCAL_WORLD_SIZE"] = "1"
        on_cpu = self.device().type == "cpu"
        store = self.ranks.store_of_check()
        dist.init_process_group("gloo" if on_cpu else "nccl", store=store, rank=rank, world_size=world)
        return PartialState(cpu=on_cpu)

    def cluster(self) -> Cluster:
        self.start_ranks()
        return Cluster.of_job(TIMEOUT)


def _unset(*prefixes: str) -> None:
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
