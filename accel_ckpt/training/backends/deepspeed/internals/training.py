"""How an engine is fed: its ranks, its accumulation, and the loader that `deepspeed.initialize` returns."""

import sys
from typing import Any

from torch.utils.data import DataLoader

from accel_ckpt.training.backends.deepspeed.internals.parameters import ENGINE_MODULE
from accel_ckpt.training.cluster.ranks import own_rank, world_size
from accel_ckpt.training.cluster.topology import Topology


def topology_of(engine: Any) -> Topology:
    data_rank = sys.modules[ENGINE_MODULE].groups._get_data_parallel_rank()
    return Topology(own_rank(), world_size(), data_rank, engine.dp_world_size)


def is_between_steps(engine: Any) -> bool:
    """After `engine.step()`. The engine's own method tells of the next batch, and not of the last."""
    if engine._is_gradient_accumulation_boundary is not None:  # The script has set it.
        return bool(engine._is_gradient_accumulation_boundary)
    counts_batches = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    if not counts_batches or getattr(engine, "zenflow", False):
        return True
    return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)


def wraps_a_loader(loader: object) -> bool:
    """One for curriculum learning has a sampler that the engine saves."""
    kind = sys.modules[ENGINE_MODULE].DeepSpeedDataLoader
    return type(loader) is kind and not vars(loader)["curriculum_learning_enabled"]


def loader_in(loader: Any) -> DataLoader[Any]:
    """As DeepSpeed's loader makes it anew for each epoch."""
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=loader.data_sampler,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_local_io_workers,
        pin_memory=loader.pin_memory,
        drop_last=loader.dataloader_drop_last,
    )
