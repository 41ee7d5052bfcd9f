"""Whole saves and loads: each byte passes once, and a device is asked only while training stands still."""

import gc
import os
from contextlib import nullcontext
from unittest import mock

import pytest

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.tallies import LiveContents
from tests.support.jobs import Job, Net, assert_same_tensors, seed_everything
from tests.support.ranks import run_ranks
from tests.training.passes.test_files import as_a_device
from tests.training.staging.test_overlap import Held


def wide():
    seed_everything(0)
    return Net(width=900).requires_grad_()


def count_passes(backend, background, folder):
    job = Job(backend, model=wide())
    assert job.world == 2
    job.train(1)
    manager = CheckpointManager(job.accelerator, background=background, unsharded=False)
    with (
        mock.patch.object(LiveContents, "fill", autospec=True, side_effect=LiveContents.fill) as fill,
        mock.patch.object(os, "preadv", wraps=os.preadv) as read,
    ):
        manager.save_state(folder)
        manager.wait()
    passed = sum(size for call in fill.call_args_list for _, _, size, _ in call.args[1])
    return passed, sum(len(call.args[1][0]) for call in read.call_args_list)


@pytest.mark.parametrize(
    ("backend", "background"),
    [
        ("ddp", False),
        ("zero3", False),
        pytest.param("zero2", True, marks=pytest.mark.wider),
        pytest.param("fsdp", False, marks=pytest.mark.wider),
        ("fsdp", "overlap"),
    ],
)
def test_each_byte_passes_once_and_none_is_read_back(tmp_path, backend, background):
    passed, read = map(sum, zip(*run_ranks(count_passes, 2, backend, background, tmp_path / "step"), strict=True))
    size = sum(file.stat().st_size for file in (tmp_path / "step").rglob("*") if file.is_file())
    assert size > 4 << 20
    assert 0.9 * size < passed < 1.02 * size
    assert read < 0.1 * size


def from_a_device(backend, background, folder):
    job = Job(backend, model=wide())
    assert job.world == 2
    job.train(1)
    with as_a_device(), mock.patch.object(device, "copy_out", wraps=device.copy_out) as copy_out:
        manager = CheckpointManager(job.accelerator, background=background)
        with Held() if background else nullcontext():
            manager.save_state(folder)
            in_the_stall = copy_out.call_count
            losses, weights = job.train(2), job.weights()
        manager.wait()
        assert copy_out.call_count == in_the_stall and (in_the_stall or job.rank)
        manager.load_state(folder)
    assert job.train(2) == losses
    assert_same_tensors(job.weights(), weights)


@pytest.mark.parametrize(
    ("backend", "background"),
    [
        ("zero3", "overlap"),
        pytest.param("ddp", False, marks=pytest.mark.wider),
        pytest.param("fsdp", True, marks=pytest.mark.wider),
    ],
)
def test_a_job_resumes_by_a_devices_way_and_its_writer_never_asks_the_device(tmp_path, backend, background):
    run_ranks(from_a_device, 2, backend, background, tmp_path / "step")
    assert accel_ckpt.verify(tmp_path / "step").ok


def with_the_collector(is_on, folder):
    job = Job("single")
    manager = CheckpointManager(job.accelerator)
    (gc.enable if is_on else gc.disable)()
    manager.save_state(folder)
    after_the_save = gc.isenabled()
    job.accelerator.register_load_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(accel_ckpt.CheckpointError):
        manager.load_state(folder)
    return after_the_save, gc.isenabled()


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_the_script_had_it(tmp_path, is_on):
    assert run_ranks(with_the_collector, 1, is_on, tmp_path / "step") == [(is_on, is_on)]
