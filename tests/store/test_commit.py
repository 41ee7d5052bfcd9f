"""Whole or absent: replacing a checkpoint, the user's files, damage, and ranks that fail or stay away."""

import errno
import os
import shutil
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from accel_ckpt import CheckpointError, CheckpointManager, meter
from accel_ckpt.store.abilities import abilities_of
from tests.support import files
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import RanksFailed, logged, run_ranks


def save(folder, steps=1, backend="zero3", stock=False):
    job = Job(backend)
    job.train(steps)
    (job.accelerator if stock else CheckpointManager(job.accelerator)).save_state(folder)
    return job.weights()


def load(folder, backend="zero3"):
    job = Job(backend, seed=1)
    CheckpointManager(job.accelerator).load_state(folder)
    return job.weights()


@pytest.mark.parametrize("first_by_stock", [pytest.param(False, marks=pytest.mark.wider), True])
def test_a_second_save_replaces_the_first_and_keeps_the_users_files(tmp_path, first_by_stock):
    (tmp_path / "notes.txt").write_text("before")
    run_ranks(save, 3, tmp_path, stock=first_by_stock)
    (tmp_path / "unsharded/model").mkdir(parents=True, exist_ok=True)
    theirs = ["notes.txt", "pytorch_model/eval.json", "unsharded/model/README.md", "model.safetensors"]
    for name in theirs[1:]:
        (tmp_path / name).write_text("after")
    saved = run_ranks(save, 2, tmp_path, steps=2)[0]
    assert_same_tensors(run_ranks(load, 2, tmp_path)[0], saved)
    ours = {*files.manifest_of(tmp_path)["files"], "accel_ckpt.json", "accel_ckpt.unsharded.json"}
    assert set(files.tree(tmp_path)) - ours == {*theirs, "unsharded/model/model.safetensors"}


def die_while_replacing(folder, renames):
    job = Job("zero3")
    job.train(2)
    abilities_of(folder)  # Its trial renames must not count.
    real, count = os.replace, iter(range(1000))
    with mock.patch("os.replace", lambda *paths: os._exit(9) if next(count) == renames else real(*paths)):
        CheckpointManager(job.accelerator).save_state(folder)


@pytest.mark.parametrize(
    ("renames", "surviving_steps"),
    [pytest.param(0, 1, marks=pytest.mark.wider), (1, 2), pytest.param(4, 2, marks=pytest.mark.wider)],
)
def test_a_crash_while_replacing_leaves_one_whole_version(tmp_path, renames, surviving_steps):
    expected = run_ranks(save, 2, tmp_path / "expected", surviving_steps)[0]
    run_ranks(save, 2, tmp_path / "same", stock=renames == 0)
    with pytest.raises(RanksFailed, match=r"exit codes \[9"):
        run_ranks(die_while_replacing, 2, tmp_path / "same", renames)
    assert_same_tensors(run_ranks(load, 2, tmp_path / "same")[0], expected)


def load_each(folders):
    job = Job("zero3", seed=1)
    before, messages = job.weights(), []
    for folder in folders:
        with pytest.raises(CheckpointError) as caught:
            CheckpointManager(job.accelerator).load_state(folder)
        messages.append(str(caught.value))
        assert_same_tensors(job.weights(), before)
    return messages


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.wider)])
def test_damage_is_named_on_every_rank_before_live_state_changes(tmp_path, stock):
    good, later = tmp_path / "good", tmp_path / "later"
    run_ranks(save, 2, good, stock=stock)
    run_ranks(save, 2, later, steps=2, stock=stock)
    harms = {
        "rank_1_mp_rank_00_optim_states.pt is cut short": lambda f: files.cut_short(files.shard(f, 1)),
        "rank_0_mp_rank_00_optim_states.pt fails its checksum": lambda f: files.flip_bit(files.shard(f, 0)),
        "rank_1_mp_rank_00_model_states.pt is missing": lambda f: files.shard(f, 1, "model").unlink(),
        "swapped": lambda f: files.swap(files.shard(f, 0), files.shard(f, 1)),
        " step ": lambda f: shutil.copy(files.shard(later, 1), files.shard(f, 1)),
        "random_states_1.pkl is empty": lambda f: (f / "random_states_1.pkl").write_bytes(b""),
        "random_states_1.pkl is missing": lambda f: (f / "random_states_1.pkl").unlink(),
        "scheduler.bin is missing": lambda f: (f / "scheduler.bin").unlink(),
    }
    folders = [shutil.copytree(good, tmp_path / f"bad-{index}") for index in range(len(harms))]
    for folder, harm in zip(folders, harms.values(), strict=True):
        harm(folder)
    first, second = run_ranks(load_each, 2, [*folders, tmp_path / "nowhere", tmp_path])
    assert first == second
    for message, expected in zip(first, [*harms, "does not exist", "It holds the checkpoints bad-0"], strict=True):
        assert expected in message


def full_disk_on_one_rank(backend, folder, victim):
    job = Job(backend)
    manager = CheckpointManager(job.accelerator)
    job.train(1)
    manager.save_state(folder / "first")
    full = mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    if job.rank == victim:
        full.start()
    with pytest.raises(CheckpointError) as caught:
        manager.save_state(folder / "second")
    mock.patch.stopall()
    job.train(1)
    manager.save_state(folder / "third")
    return str(caught.value)


@pytest.mark.parametrize(
    ("backend", "victim", "file"),
    [
        ("zero3", 1, "rank_1_mp_rank_00_model_states.pt"),
        pytest.param("ddp", 1, "random_states_1.pkl", marks=pytest.mark.wider),
        pytest.param("fsdp", 0, "__0_0.distcp", marks=pytest.mark.wider),
    ],
)
def test_a_full_disk_raises_one_error_everywhere_and_training_goes_on(tmp_path, backend, victim, file):
    first, second = run_ranks(full_disk_on_one_rank, 2, backend, tmp_path, victim)
    assert first == second
    assert first.startswith(f"Rank {victim}: Could not write")
    assert f"{file}: No space left on device" in first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "third"]


def slow_conversion(folder):
    from accel_ckpt.training.save import unsharded

    dist.init_process_group("gloo", timeout=timedelta(seconds=4))
    job = Job("zero3")
    real = unsharded.write_share

    def slowly(*arguments):
        for _ in range(12):
            meter.sleep(0.5)
        return real(*arguments)

    with mock.patch.object(unsharded, "write_share", slowly):
        CheckpointManager(job.accelerator, timeout=2).save_state(folder)
    return job.train(1)


def test_a_conversion_may_outlast_both_timeouts(tmp_path):
    run_ranks(slow_conversion, 2, tmp_path)
    assert (tmp_path / "unsharded/model/model.safetensors").is_file()


def rank_0_alone(backend, folder):
    job = Job(backend)
    manager = CheckpointManager(job.accelerator, timeout=1)
    if job.rank == 0:
        with pytest.raises(CheckpointError, match=r"waited 1 s for rank 1.*not on rank 0 alone"):
            manager.save_state(folder / "alone")
        with pytest.raises(CheckpointError, match="`alone=True` cannot work"):
            manager.save_state(folder / "alone", alone=True)
    job.accelerator.wait_for_everyone()
    CheckpointManager(job.accelerator).save_state(folder / "together")


@pytest.mark.parametrize("backend", ["zero2", pytest.param("fsdp", marks=pytest.mark.wider)])
def test_a_save_on_rank_0_alone_ends_in_an_error_that_says_so(tmp_path, backend):
    run_ranks(rank_0_alone, 2, backend, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["together"]


def ddp_main_process_only(folder):
    job = Job("ddp")
    job.train(2)
    manager = CheckpointManager(job.accelerator)
    if job.accelerator.is_main_process:
        manager.save_state(folder, alone=True)
    saved = job.weights()
    job.train(1)
    manager.load_state(folder)
    assert_same_tensors(job.weights(), saved)
    return logged


def test_under_ddp_rank_0_may_save_alone(tmp_path):
    assert "holds only rank 0's random state" in run_ranks(ddp_main_process_only, 2, tmp_path)[0][-2]
