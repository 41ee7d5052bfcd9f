"""DeepSpeed's options that change who writes a file, or which optimizer holds a moment."""

import os

import pytest
import torch
from torch import nn

from accel_ckpt import CheckpointManager
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import read_manifest
from tests.support import jobs
from tests.support.ranks import logged, run_ranks

pytestmark = pytest.mark.needs("deepspeed", "0.20", "it has no such writers, and does not save those moments")


def with_parallel_writers(backend, folder, is_resuming):
    os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")  # As DeepSpeed's launcher sets them.
    config = {"checkpoint": {"writer": {"type": "python", "data_parallel": "replica"}}}
    job = jobs.Job(backend, seed=int(is_resuming), config=config)
    manager = CheckpointManager(job.accelerator)
    if is_resuming:
        manager.load_state(folder)
    else:
        job.train(2)
        manager.save_state(folder)
    return job.train(2)


@pytest.mark.parametrize(
    "backend", [pytest.param("zero0", marks=pytest.mark.wider), "zero2", pytest.param("zero3", marks=pytest.mark.wider)]
)
def test_parallel_writers_write_each_file_once(tmp_path, backend):
    expected = run_ranks(with_parallel_writers, 2, backend, tmp_path, False, deadline=60)
    assert run_ranks(with_parallel_writers, 2, backend, tmp_path, True, deadline=60) == expected
    files = read_manifest(LocalPath(tmp_path)).files
    assert {record.rank for name, record in files.items() if "/mp_rank_00_model" in name} <= {0}


class NoKernel:
    """DeepSpeedCPUAdam keeps its state. Only its compiled update is left out."""

    def load(self):
        return self

    def __getattr__(self, _):
        return lambda *_: None


def partly_offloaded(ratio, folder, action):
    from deepspeed.ops.adam import cpu_adam

    cpu_adam.CPUAdamBuilder = NoKernel
    zero = {"sub_group_size": 20, "offload_optimizer": {"device": "cpu", "ratio": ratio}}
    accelerator = jobs.new_accelerator("zero3", {"bf16": False, "zero": zero})
    jobs.seed_everything(len(action))
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    engine, _ = accelerator.prepare(model, cpu_adam.DeepSpeedCPUAdam(model.parameters()))
    places = engine.optimizer.subgroup_to_device
    for index in range(int((1 - ratio) * len(places))):
        places[index] = "cpu:0"  # DeepSpeed takes any other name than "cpu" for the accelerator.
    if action == "save":
        accelerator.backward(engine(torch.ones(2, 4)).sum())
        CheckpointManager(accelerator).save_state(folder)
    else:
        CheckpointManager(accelerator).load_state(folder)
    state = engine.optimizer.state_dict()["optimizer_state_dict"]["state"]
    return {key: slots["exp_avg"].tolist() for key, slots in state.items()}, logged


@pytest.mark.parametrize(
    ("ratio", "world"),
    [pytest.param(0.5, 1, marks=pytest.mark.wider), pytest.param(1.0, 1, marks=pytest.mark.wider), (0.5, 2)],
)
def test_moments_that_stay_on_the_device_are_saved_and_proved(tmp_path, ratio, world):
    ((expected, _),) = run_ranks(partly_offloaded, 1, 0.5, tmp_path, "save", deadline=60)
    moments, log = run_ranks(partly_offloaded, world, ratio, tmp_path, "load it", deadline=60)[0]
    assert any(map(any, expected.values()))
    assert world > 1 or moments == expected
    assert any("Proved 32 tensors" in line for line in log), log


def counts_after(backend, kind, folder, is_resuming):
    from deepspeed.ops.adam import fused_adam

    fused_adam.FusedAdamBuilder = NoKernel
    accelerator = jobs.new_accelerator(backend, {"bf16": False} if backend.startswith("zero") else None)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    adam = (fused_adam.FusedAdam if kind == "fused" else torch.optim.AdamW)(model.parameters())
    model, _ = accelerator.prepare(model, adam)
    if is_resuming:
        CheckpointManager(accelerator).load_state(folder)
    else:
        for _ in range(5):
            accelerator.backward(model(torch.ones(2, 4)).sum())
        CheckpointManager(accelerator).save_state(folder)
    return [int(state["step"]) for state in adam.state.values()]


def test_fused_adams_count_of_a_group_moves_to_any_layout(tmp_path):
    assert run_ranks(counts_after, 1, "zero0", "fused", tmp_path, False) == [[0, 0, 0, 5]]
    for backend, kind, expected in [("zero2", "fused", [5]), ("zero3", "torch", [5]), ("single", "torch", [5] * 4)]:
        assert run_ranks(counts_after, 1, backend, kind, tmp_path, True) == [expected]
