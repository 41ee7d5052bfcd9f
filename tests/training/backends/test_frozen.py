"""Engines without an optimizer, of each kind that DeepSpeed makes."""

import errno
import os
import random
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.support.files import flip_bit, manifest_of, shard, splice
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.teachers import Distillation

KINDS = ["stage 3", "stage 3, small parameters whole", "stage 0 bf16", "stage 0 fp32", "evaluation mode", "outside"]


def save(folder, kind, teacher_first=False, named=True, **options):
    job = Distillation(kind, teacher_first=teacher_first)
    losses = job.train(2)
    held = list(job.accelerator._models)
    CheckpointManager(job.accelerator, models=job.models if named else None, **options).save_state(folder)
    assert all(now is before for now, before in zip(job.accelerator._models, held, strict=True))
    assert losses[0] != losses[1]
    return job.teacher_weights(), job.train(2)


def load(folder, kind, teacher_first=False, named=True, **options):
    job = Distillation(kind, seed=1, teacher_first=teacher_first)
    job.train(1)  # Leaves gathered copies of parameters behind, which a load must not keep using.
    CheckpointManager(job.accelerator, models=job.models if named else None, **options).load_state(folder)
    return job.teacher_weights(), job.train(2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_engine_is_restored_exactly_in_any_order(tmp_path, kind):
    world = 3 if kind == "stage 3" else 2
    unbroken = run_ranks(save, world, tmp_path, kind, teacher_first=True, unsharded={"teacher": True})
    resumed = run_ranks(load, world, tmp_path, kind)
    for (weights, losses), (expected_weights, expected_losses) in zip(resumed, unbroken, strict=True):
        assert_same_tensors(weights, expected_weights)
        assert losses == expected_losses
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "unsharded/teacher/model.safetensors"), unbroken[0][0])
    assert (tmp_path / "latest").read_text() == ("pytorch_model" if kind == "outside" else "pytorch_model_1")


def stock_save(folder, kind, hide_teacher=False):
    job = Distillation(kind)
    job.train(2)
    if hide_teacher:
        job.accelerator._models.pop()
    job.accelerator.save_state(folder)
    return job.weights()


def test_stock_save_state_fails_where_ours_does_not(tmp_path):
    with pytest.raises(RanksFailed, match="'NoneType' object has no attribute"):
        run_ranks(stock_save, 2, tmp_path, "stage 3")


def stock_load(folder):
    job = Distillation("stage 0 fp32", seed=1)
    job.accelerator.load_state(folder)
    return job.teacher_weights(), job.train(2)


def test_stock_loads_the_one_kind_that_it_can_save(tmp_path):
    (weights, losses), _ = run_ranks(save, 2, tmp_path, "stage 0 fp32", named=False)
    (loaded, resumed), _ = run_ranks(stock_load, 2, tmp_path)
    assert_same_tensors(loaded, weights)
    assert resumed == losses
    assert [path.name for path in (tmp_path / "unsharded").iterdir()] == ["model"]


def test_skip_leaves_the_engine_out_and_the_manifest_says_so(tmp_path):
    run_ranks(save, 2, tmp_path, "stage 3", frozen="skip")
    teacher = manifest_of(tmp_path)["models"][1]
    assert (teacher["name"], teacher["skipped"], teacher["path"]) == ("teacher", True, None)
    assert not (tmp_path / "pytorch_model_1").exists()


def load_what_the_workaround_saved(folder):
    job = Distillation("stage 3", seed=1)
    with pytest.raises(CheckpointError, match=r'no weights for model_1.*frozen="skip"'):
        CheckpointManager(job.accelerator).load_state(folder)
    CheckpointManager(job.accelerator, frozen="skip").load_state(folder)
    return job.weights()


def test_a_stock_checkpoint_without_the_teacher_loads_only_when_told_so(tmp_path):
    saved = run_ranks(stock_save, 2, tmp_path, "stage 3", hide_teacher=True)[0]
    assert_same_tensors(run_ranks(load_what_the_workaround_saved, 2, tmp_path)[0], saved)


def refused(folder, names, **options):
    job = Distillation("stage 3", seed=1, **options)
    before, held = (job.weights(), job.teacher_weights()), list(job.accelerator._models)
    with pytest.raises(CheckpointError) as caught:
        CheckpointManager(job.accelerator, models=dict(zip(names, job.models.values(), strict=False))).load_state(
            folder
        )
    assert_same_tensors(job.weights(), before[0])
    assert_same_tensors(job.teacher_weights(), before[1])
    assert all(now is then for now, then in zip(job.accelerator._models, held, strict=True))
    return str(caught.value)


def test_a_mismatch_is_refused_before_anything_changes(tmp_path):
    run_ranks(save, 2, tmp_path, "stage 3", named=False)
    swapped = run_ranks(refused, 2, tmp_path, [], teacher_first=True)
    assert swapped[0] == swapped[1]
    assert "in this job. Nothing was loaded. Prepare the models in the same order" in swapped[0]
    assert "holds the models model, model_1, but this job has a, b" in run_ranks(refused, 2, tmp_path, ["a", "b"])[1]
    assert "embed.weight is [37, 13], not [37, 11]" in run_ranks(refused, 2, tmp_path, [], teacher_width=11)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "drop"}, "`frozen` is"),
        ({"unsharded": "int4"}, "Unknown dtype"),
        ({"models": {"../up": torch.nn.Linear(1, 1)}}, "cannot name a folder"),
        ({"models": {"a": 3}}, "not a module"),
        ({"timeout": 0}, "`timeout` must be a positive number"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(CheckpointError, match=message):
        CheckpointManager(Accelerator(cpu=True), **options)


def mend_every_kind_of_bad_block(root):
    accelerator, teacher = Accelerator(cpu=True), torch.nn.Linear(900, 901)
    student = torch.nn.Linear(2, 2)
    accelerator.prepare(student, torch.optim.AdamW(student.parameters()), teacher)
    manager, weight = CheckpointManager(accelerator, unsharded=False), teacher.weight.detach().clone()
    first, second, third = (root / name for name in "abc")
    manager.save_state(first)
    shutil.rmtree(first / "run_state/parity")
    manager.save_state(second)
    manager.save_state(third)
    (parity,) = (third / "run_state/parity").iterdir()
    file = third / "model_1.safetensors"
    assert (file.stat().st_nlink, parity.stat().st_nlink, parity.stat().st_size) == (3, 2, 2**20 + 50 * 8)
    content = file.read_bytes()

    def assert_mended():
        assert "a load repairs it" in accel_ckpt.verify(third).problems[0].advice
        teacher.weight.data.zero_()
        logged.clear()
        manager.load_state(third)
        assert "It was repaired" in logged[0]
        assert torch.equal(teacher.weight, weight)
        assert (first / file.name).read_bytes() == content

    for start, stop, new in [(3, 4, b"x"), (10**6, 1_900_000, bytes(900_000)), (3 * 10**6, None, b""), (0, 0, None)]:
        file.write_bytes(content + b"more") if new is None else splice(file, start, stop, new)
        assert_mended()

    def unreadable(descriptor, buffers, offset, preadv=os.preadv):
        is_bad = os.fstat(descriptor).st_ino == file.stat().st_ino and file.stat().st_mtime_ns == 0
        if is_bad and offset <= 2 * 10**6 < offset + len(buffers[0]):
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset)

    os.utime(file, ns=(0, 0))  # A disk replaces a bad sector when that is written.
    with mock.patch("os.preadv", unreadable):
        assert_mended()

    teacher.weight.data.zero_()
    flip_bit(file)
    read_only = mock.patch("accel_ckpt.store.parity.mend", side_effect=OSError(errno.EROFS, "Read-only file system"))
    with read_only, pytest.raises(CheckpointError, match=r"cannot be written \(Read-only"):
        manager.load_state(third)
    splice(parity, 400, None, random.randbytes(2**20))  # It would rebuild wrong bytes.
    harmed = file.read_bytes()
    with pytest.raises(CheckpointError, match="fails its checksum"):
        manager.load_state(third)
    assert file.read_bytes() == harmed


def test_one_bad_block_of_a_linked_file_is_mended_for_every_checkpoint(tmp_path):
    run_ranks(mend_every_kind_of_bad_block, 1, tmp_path, deadline=40)


def test_each_rank_mends_its_own_frozen_shard(tmp_path):
    unbroken = run_ranks(save, 2, tmp_path, "stage 3", deadline=40)
    for rank in range(2):
        flip_bit(shard(tmp_path / "pytorch_model_1", rank, "model"))
    assert_same_tensors(run_ranks(load, 2, tmp_path, "stage 3", deadline=40)[1][0], unbroken[1][0])
    assert accel_ckpt.verify(tmp_path).ok
