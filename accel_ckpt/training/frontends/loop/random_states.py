"""Each rank's random states, in the files that Accelerate keeps them in, and its position in the data."""

from typing import Any

import torch
from accelerate.utils import load

from accel_ckpt.store.folder import RUN_STATE
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.log import logger
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import rng


def file_of(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def write(frontend: LoopFrontend, writer: Writer, **further: Any) -> None:
    writer.save(file_of(writer.rank), further | rng.capture(frontend.runtime.device))
    for name, state in frontend.data.files().items():
        writer.save(name, state)


def read(frontend: LoopFrontend, plan: LoadPlan, skip: int) -> dict[str, Any] | None:
    """Returns the file's content. `skip` is what the data tracker is to pass over, after a rollback."""
    checkpoint = plan.checkpoint
    states = _restore_generators(frontend, plan)
    frontend.data.restore(checkpoint.folder if RUN_STATE in checkpoint.names else None, checkpoint.world)
    frontend.data.skip(skip)
    return states


def _restore_generators(frontend: LoopFrontend, plan: LoadPlan) -> dict[str, Any] | None:
    checkpoint, topology, rank = plan.checkpoint, frontend.runtime.topology, frontend.cluster.rank
    if file_of(0) not in checkpoint.names:
        logger.warning(f"{checkpoint.folder} holds no random states.")
        return None
    # Ranks that share a batch must draw alike, which those of another layout had no reason to do.
    is_moved = checkpoint.world != plan.world or any(map(plan.is_resharded, plan.sources))
    is_own = file_of(rank) in checkpoint.names and not (topology.shares_batches and is_moved)
    with torch.serialization.safe_globals(rng.ARRAY_MAKERS):
        states: dict[str, Any] = load(checkpoint.folder / file_of(rank if is_own else 0))
    if is_own:
        rng.restore(states, frontend.runtime.device)
    else:
        rng.branch_off(states, topology.data_rank)
    if rank == 0 and checkpoint.world > 1 and file_of(1) not in checkpoint.names:
        logger.warning(f"{checkpoint.folder} holds only rank 0's random state. The other ranks get new streams.")
    return states
