"""Engines without an optimizer, of each kind that DeepSpeed makes."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.support.files import flip_bit, manifest_of
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import RanksFailed, run_ranks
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


def manager_with_a_teacher(root, **options):
    accelerator, teacher, student = Accelerator(cpu=True), torch.nn.Linear(90, 91), torch.nn.Linear(2, 2)
    accelerator.prepare(student, torch.optim.AdamW(student.parameters()), teacher)
    return CheckpointManager(accelerator, root, unsharded=False, **options), teacher


def inode_of_teacher(folder):
    return (folder / "model_1.safetensors").stat().st_ino


def lose_a_block_of_the_newest(root):
    manager, teacher = manager_with_a_teacher(root, keep_last=2)
    weight = teacher.weight.detach().clone()
    inodes = [inode_of_teacher(manager.save_state(step=step)) for step in range(1, 6)]
    assert inodes[0] != inodes[1]
    assert inodes[2:] == inodes[:3]
    flip_bit(root / "checkpoint-5/model_1.safetensors")
    assert accel_ckpt.verify(root / "checkpoint-4").ok
    teacher.weight.data.zero_()
    assert manager.resume().step == 4
    assert torch.equal(teacher.weight, weight)


def test_two_copies_of_a_frozen_file_alternate_so_one_bad_block_costs_one_checkpoint(tmp_path):
    run_ranks(lose_a_block_of_the_newest, 1, tmp_path, deadline=40)


def inodes_when_one_is_kept(root):
    manager, _ = manager_with_a_teacher(root, keep_last=1)
    return [inode_of_teacher(manager.save_state(step=step)) for step in range(1, 5)]


def test_a_run_that_keeps_one_checkpoint_does_not_write_a_frozen_file_each_time(tmp_path):
    assert len(set(run_ranks(inodes_when_one_is_kept, 1, tmp_path, deadline=40)[0][1:])) == 1


def save_out_of_order(root):
    manager, _ = manager_with_a_teacher(None)
    first, second, third, fourth = (root / name for name in "abcd")
    for folder in (first, second, second, third, second, third):
        manager.save_state(folder)
        assert folder == first or inode_of_teacher(second) != inode_of_teacher(first)
    assert inode_of_teacher(third) == inode_of_teacher(first)
    manager.load_state(first)
    manager.save_state(fourth)
    assert inode_of_teacher(fourth) != inode_of_teacher(first)


def test_neighbours_share_no_file_when_a_name_is_saved_again_or_an_older_one_is_loaded(tmp_path):
    run_ranks(save_out_of_order, 1, tmp_path, deadline=40)


def test_the_parity_files_of_an_earlier_release_may_be_damaged_or_gone(tmp_path):
    sample = Path(__file__).parents[2] / "data/release-0.2/history/run/checkpoint-4"
    folder = shutil.copytree(sample, tmp_path / "checkpoint-4")
    (parity,) = folder.glob("run_state/parity/*/*.xor")
    flip_bit(parity)
    assert accel_ckpt.verify(folder).ok
    parity.unlink()
    assert accel_ckpt.verify(folder).ok
