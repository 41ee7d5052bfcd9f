"""Which ranks get different batches."""

from dataclasses import dataclass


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
