"""Ranks that share a batch count as one."""

import accelerate
import pytest
import torch

from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.frontends.accelerators import runtime_of
from accel_ckpt.training.state.data_position import DataTracker
from tests.support.ranks import run_ranks


def three_batches(folder, sharing, resumes):
    state = accelerate.PartialState(cpu=True)
    state.distributed_type, state.device = accelerate.DistributedType.MULTI_GPU, torch.device("cpu")
    accelerator = accelerate.Accelerator(
        fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2),
        parallelism_config=accelerate.ParallelismConfig(cp_size=sharing, dp_shard_size=2 // sharing),
    )
    topology = runtime_of(accelerator).topology
    tracker = DataTracker(topology, accelerator.device)
    tracker.restore(folder if resumes else None, 2)
    accelerator.wait_for_everyone()
    batches = tracker.batches(accelerator.prepare(torch.utils.data.DataLoader(range(24), batch_size=2)), 1)
    seen = [sample for _ in range(3) for sample in next(batches).tolist()]
    (folder / "run_state").mkdir(exist_ok=True)
    for name, saved in tracker.files().items():
        torch.save(saved, folder / name)
    return topology, seen


@pytest.mark.skipif(not hasattr(accelerate, "ParallelismConfig"), reason="this Accelerate has no context parallelism")
def test_another_mesh_goes_on_at_the_next_sample(tmp_path):
    assert run_ranks(three_batches, 2, tmp_path, 2, False) == [
        (Topology(rank, 2, 0, 1), [0, 1, 2, 3, 4, 5]) for rank in range(2)
    ]
    assert run_ranks(three_batches, 2, tmp_path, 1, True) == [
        (Topology(0, 2, 0, 2), [6, 7, 10, 11, 14, 15]),
        (Topology(1, 2, 1, 2), [8, 9, 12, 13, 16, 17]),
    ]
