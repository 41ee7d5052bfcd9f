"""Saves beside training, frozen weights written once, and frozen parameters left out."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.passes import sources
from accel_ckpt.training.staging.snapshot import Snapshots
from tests.support import files, jobs, servers
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fsdp2_full_state
from tests.support.ranks import logged, run_ranks
from tests.support.teachers import Distillation


def hold_up_writing():
    """Returns an event, until which nothing is written beside the training thread."""
    go, pwrite = threading.Event(), os.pwrite

    def held(*arguments):
        assert threading.current_thread() is threading.main_thread() or go.wait(30)
        return pwrite(*arguments)

    mock.patch("os.pwrite", held).start()
    return go


def train_during_the_save(backend, root):
    job = Job(backend, model={"dropout": 0.1})
    manager = CheckpointManager(job.accelerator, root, background=True, keep_last=1)
    job.train(1)
    manager.save_state()
    manager.wait()
    job.train(1)
    buffers = list(manager._core.saver._snapshots.buffers.blocks)
    weights, go = job.weights(), hold_up_writing()
    folder = manager.save_state()
    (folder / f"notes-{job.rank}.txt").write_text("The folder exists, and is the user's to write into.")
    losses = job.train(3)
    assert not (folder / "accel_ckpt.json").exists()
    assert list(manager._core.saver._snapshots.buffers.blocks) == buffers
    dist.barrier()
    go.set()
    job.accelerator.end_training()
    return weights, losses


def resume(backend, root):
    job = Job(backend, seed=1, model={"dropout": 0.1})
    assert CheckpointManager(job.accelerator, root).resume().step == 2
    return job.weights(), job.train(3)


@pytest.mark.parametrize(
    "backend",
    [
        "zero3",
        pytest.param("zero2", marks=pytest.mark.wider),
        pytest.param("ddp", marks=pytest.mark.wider),
        "fsdp",
        pytest.param("fsdp-full", marks=[pytest.mark.wider, needs_fsdp2_full_state]),
    ],
)
def test_the_checkpoint_holds_the_state_at_the_call(tmp_path, backend):
    saved = run_ranks(train_during_the_save, 2, backend, tmp_path)
    assert_same_tensors(load_file(tmp_path / "checkpoint-2/unsharded/model/model.safetensors"), saved[0][0])
    assert [entry.name for entry in accel_ckpt.ls(tmp_path)] == ["checkpoint-2"]
    assert (tmp_path / "checkpoint-2/notes-1.txt").exists()
    for (weights, losses), (expected_weights, expected_losses) in zip(
        run_ranks(resume, 2, backend, tmp_path), saved, strict=True
    ):
        assert_same_tensors(weights, expected_weights)
        assert losses == expected_losses


def fail_beside_training(root, call):
    job = Job("zero2")
    manager = CheckpointManager(job.accelerator, root, background=True)
    if job.rank == 1:
        mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space left on device")).start()
    manager.save_state()
    with pytest.raises(CheckpointError, match=r"Rank 1: Could not write .*No space left") as caught:
        for _ in range(500):
            job.train(1)
            getattr(manager, call)()
    mock.patch.stopall()
    job.train(1)
    manager.save_state(root / "next")
    manager.wait()
    return str(caught.value)


@pytest.mark.parametrize("call", ["wait", pytest.param("save_state", marks=pytest.mark.wider), "save_if_due"])
def test_a_failure_is_raised_on_all_ranks_at_the_next_call(tmp_path, call):
    assert len(set(run_ranks(fail_beside_training, 2, tmp_path, call))) == 1
    assert [entry.name for entry in accel_ckpt.ls(tmp_path)] == ["next"]


SCRIPT = """
import os, sys, threading, time, torch
from accelerate import Accelerator
from accel_ckpt import CheckpointManager

def slow(*arguments, pwrite=os.pwrite):
    if threading.current_thread() is not threading.main_thread():
        while not threading._SHUTTING_DOWN:
            time.sleep(0.01)
        if sys.argv[2] == "fail":
            raise OSError(28, "No space left on device")
    return pwrite(*arguments)

os.pwrite = slow
accelerator = Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(2, 2))
checkpoints = CheckpointManager(accelerator, background=True, mirror=sys.argv[3])
checkpoints.save_state(sys.argv[1])
"""


def test_a_normal_exit_finishes_the_save_and_its_upload_or_fails(tmp_path):
    (tmp_path / "file").touch()
    mirrors = {"work": "s3://bucket/run", "fail": tmp_path / "mirror", "unmirrored": tmp_path / "file/mirror"}
    with servers.s3_server() as environment, mock.patch.dict(os.environ, environment):
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
        lines = ([sys.executable, "-c", SCRIPT, tmp_path / how, how, mirror] for how, mirror in mirrors.items())
        good, bad, unmirrored = processes = [subprocess.Popen(line, stderr=subprocess.PIPE) for line in lines]
        assert b"The last save failed" in bad.communicate(timeout=120)[1]
        assert b"did not reach the mirror" in unmirrored.communicate(timeout=120)[1]
        assert good.communicate(timeout=120)[1].splitlines()[-1][20:].startswith(b"[accel_ckpt] INFO Saved step 0")
        assert accel_ckpt.verify("s3://bucket/run/work").ok
    assert [job.returncode for job in processes] == [0, 1, 1]
    assert (tmp_path / "work/unsharded/model/model.safetensors").is_file()


def short_of_memory(root):
    job = Job("zero3")
    manager = CheckpointManager(job.accelerator, root, background=True)
    manager._core.saver._snapshots.free()  # Of what was readied beforehand.
    if job.rank == 1:
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=3000)).start()
    for _ in range(2):
        job.train(1)
        assert (manager.save_state() / "unsharded").is_dir()
    return [line for line in logged if line.startswith("WARNING")]


def test_without_room_for_a_copy_saves_block_and_say_so_once(tmp_path):
    (warning,), () = run_ranks(short_of_memory, 2, tmp_path)
    assert "Host memory cannot hold a copy" in warning


def on_an_early_python_3_12(root):
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, root, background=True)
    job.train(1)
    with mock.patch("accel_ckpt.hooks.exit.CAN_START_THREADS", False):
        assert accel_ckpt.verify(manager.save_state()).ok
    return [line for line in logged if line.startswith("WARNING")]


def test_saves_block_on_a_python_that_could_not_finish_them_at_exit(tmp_path):
    (warning,), () = run_ranks(on_an_early_python_3_12, 2, tmp_path)
    assert "Upgrade to Python 3.12.3" in warning


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_snapshot_keeps_ties_and_views_and_is_pinned_for_a_gpu(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    flat, snapshots = torch.arange(10.0, device=device), Snapshots()
    snapshots.begin(1000)
    snapshots.take([sources.of_tensor(flat.add_(1))])  # A save that an interrupt cut short.
    flat.sub_(1)
    snapshots.begin(1000)
    [whole] = snapshots.take([sources.of_tensor(flat)])
    [view] = snapshots.take([sources.of_tensor(flat[2:6].view(2, 2))])
    snapshots.end()
    flat.zero_()
    assert view.flat().tolist() == [2, 3, 4, 5]
    assert view.address == whole.address + 8
    assert whole.flat().is_pinned() == (device == "cuda")


def on_a_gpu(folder):
    from accelerate import Accelerator

    del os.environ["LOCAL_RANK"]
    job = Job("", accelerator=Accelerator())
    batch = torch.randint(jobs.VOCABULARY, (2, 7), device="cuda")
    manager = CheckpointManager(job.accelerator, background=True)
    job.step(batch)
    manager.save_state(folder)
    expected = job.step(batch), job.step(batch), torch.rand(1, device="cuda").item()
    manager.load_state(folder)
    assert (job.step(batch), job.step(batch), torch.rand(1, device="cuda").item()) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_background_save_from_a_gpu_resumes(tmp_path):
    run_ranks(on_a_gpu, 1, tmp_path)


def teacher_file(folder):
    return sorted((folder / "pytorch_model_1").iterdir())[-1]


def save_seven_times(root, kind, background):
    import deepspeed

    job = Distillation(kind)
    manager = CheckpointManager(job.accelerator, root, models=job.models, background=background)
    for step in range(1, 8):
        job.train(1)
        if step == 4:  # As an EMA is updated: through `.data`, which no version counter sees.
            with deepspeed.zero.GatheredParameters([job.teacher_module.embed.weight], modifier_rank=0):
                job.teacher_module.embed.weight.data.mul_(0.5)
        if step == 5 and job.rank == 0:
            files.flip_bit(teacher_file(root / "checkpoint-4"))
        if step == 7:
            mock.patch("os.link", side_effect=OSError(errno.EPERM, "no links here")).start()
        manager.save_state()
        manager.wait()
    return job.teacher_weights()


def resume_with_a_teacher(root, kind, teacher_seed):
    job = Distillation(kind, seed=1, teacher_seed=teacher_seed)
    progress = CheckpointManager(job.accelerator, root, models=job.models).resume()
    return progress.step, job.teacher_weights(), logged


@pytest.mark.parametrize(
    ("kind", "background"), [("stage 3", True), pytest.param("stage 0 bf16", False, marks=pytest.mark.wider)]
)
def test_an_unchanged_frozen_engine_is_linked(tmp_path, kind, background):
    teacher = run_ranks(save_seven_times, 2, tmp_path / "run", kind, background)[0]
    folders = [tmp_path / f"run/checkpoint-{step}" for step in range(1, 8)]
    inodes = [teacher_file(folder).stat().st_ino for folder in folders]
    assert (inodes[0], len(set(inodes))) == (inodes[2], 6)
    assert [accel_ckpt.verify(folder).ok for folder in folders] == [True, True, True, False, True, True, True]
    assert_same_tensors(run_ranks(resume_with_a_teacher, 2, tmp_path / "run", kind, 1)[0][1], teacher)
    for folder in (*folders[:2], *folders[3:]):
        shutil.rmtree(folder)
    assert accel_ckpt.verify(folders[2]).ok
    files.flip_bit(teacher_file(folders[2]))
    step, _, log = run_ranks(resume_with_a_teacher, 3, tmp_path / "run", kind, 0)[0]
    assert (step, "has the very weights saved" in log[0]) == (3, True)
    with pytest.raises(AssertionError, match="None of the 1 checkpoints"):
        run_ranks(resume_with_a_teacher, 2, tmp_path / "run", kind, 1)


def lora_job(backend, folder, base_seed, save):
    torch.manual_seed(base_seed)
    model = jobs.new_model("lora")
    job = Job(backend, seed=int(not save), model=model)
    manager = CheckpointManager(job.accelerator, frozen="skip")
    job.train(2 if save else 1)
    if save:
        manager.save_state(folder)
    else:
        before = job.weights()
        try:
            manager.load_state(folder)
        except CheckpointError as error:
            assert_same_tensors(job.weights(), before)
            return str(error)
    return job.weights()


@pytest.mark.parametrize(
    ("backend", "other"),
    [
        ("zero3", "zero2"),
        pytest.param("zero2", "zero3", marks=pytest.mark.wider),
        pytest.param("ddp", "ddp", marks=pytest.mark.wider),
        pytest.param("fsdp", "fsdp", marks=pytest.mark.wider),
    ],
)
def test_skip_leaves_a_base_out_and_refuses_another(tmp_path, backend, other):
    saved = run_ranks(lora_job, 2, backend, tmp_path, 0, True)[0]
    assert not [name for name in accel_ckpt.open_checkpoint(tmp_path).tensors() if "base_layer" in name]
    assert (tmp_path / "unsharded/model/adapter_model.safetensors").is_file()
    assert_same_tensors(run_ranks(lora_job, 2, backend, tmp_path, 0, False)[1], saved)
    assert_same_tensors(run_ranks(lora_job, 3, other, tmp_path, 0, False)[2], saved)
    assert (
        "and this job has others: base_model.model.model.embed" in run_ranks(lora_job, 3, other, tmp_path, 5, False)[1]
    )
