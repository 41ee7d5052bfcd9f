"""Which of the names that scripts and people give are the run's, and what a removal or a copy leaves them as."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import accel_ckpt
from accel_ckpt.catalog.entry import is_the_only_tag
from tests.support import files
from tests.support.ranks import logged
from tests.support.tagged import Tagged, alone, states
from tests.support.trainers import new_trainer


def resumed_in(root):
    return next(entry.name for entry in accel_ckpt.ls(root) if entry.is_resumed)


def save_and_rename(root, temporary, final):
    job = Tagged(root)
    job.save(9, root / "best")
    for tag in (1, 2):
        job.save(tag, root / temporary.format(tag)).rename(root / final.format(tag))
    job.manager.close()
    shutil.copytree(root / final.format(1), root / f"{final.format(1)}.bak")
    return Tagged(root).resumed()


@pytest.mark.parametrize(
    ("temporary", "final"), [("step_{}.tmp", "step_{}"), ("tmp", "epoch-{}"), (".run_{}", "run_{}")]
)
def test_a_save_that_is_renamed_from_a_temporary_name_is_the_runs(tmp_path, temporary, final):
    assert alone(save_and_rename, tmp_path, temporary, final) == 2
    assert states(tmp_path)[f"{final.format(1)}.bak"] == "not in run"


def save_as_stock(root, names):
    job = Tagged().job
    for name in names:
        job.train(1)
        job.accelerator.save_state(root / name)


@pytest.mark.parametrize(
    ("names", "newest"),
    [
        (["keep_1", "keep_2", "step_3"], "step_3"),
        (["epoch_1", "epoch_2", "step_3"], "step_3"),
        (["last.bak1", "best_epoch_2", "last"], "last"),
        (["checkpoint-1", "step_2", "step_3"], "step_3"),
        (["run_1", "run_2", "run_2.bak", "run_3.bak"], "run_2"),
    ],
)
def test_copies_do_not_outvote_a_stock_runs_own_names(tmp_path, names, newest):
    alone(save_as_stock, tmp_path, names)
    assert resumed_in(tmp_path) == newest
    accel_ckpt.prune(tmp_path, keep_last=1, yes=True)
    assert {name for name in names if "keep" in name or "bak" in name} | {newest} <= set(os.listdir(tmp_path))


def test_copies_of_lightnings_files_are_not_pruned(tmp_path):
    own = {"epoch=1-step=10.ckpt": 10, "epoch=2-step=20.ckpt": 20, "epoch=3-step=30-v1.ckpt": 30}
    others = {"paper-epoch=1-step=10.ckpt": 10, "epoch=2-step=20 (copy).ckpt": 20, "b-epoch=9-step=90.ckpt": 90}
    for name, step in (own | others).items():
        torch.save({"global_step": step, "state_dict": {"w": torch.ones(1)}}, tmp_path / name)
    accel_ckpt.prune(tmp_path, keep_last=1, yes=True)
    assert set(os.listdir(tmp_path)) == {*others, "epoch=3-step=30-v1.ckpt"}


@pytest.mark.parametrize(
    ("directory", "tag", "expected"),
    [
        ("last.ckpt", "checkpoint", True),
        ("step-40", "checkpoint", True),
        ("run", "checkpoint", False),
        ("step-0040", "global_step40", True),
        ("step-40", "global_step50", False),
        ("epoch-1", "global_step1", False),
    ],
)
def test_a_directory_is_its_tags_checkpoint_only_if_it_is_named_as_one(directory, tag, expected):
    assert is_the_only_tag(directory, tag) == expected


def start_beside_a_pretrained_model(root):
    torch.save({"state_dict": {"w": torch.ones(1)}}, root / "sd-v1-5.ckpt")
    return Tagged(root).resumed()


def test_a_job_does_not_take_a_ckpt_file_for_its_checkpoint(tmp_path):
    assert not alone(start_beside_a_pretrained_model, tmp_path)


def restore_over_a_record(top):
    for name, tags in (("out", (1, 2)), ("other", (11, 12))):
        job = Tagged(top / name)
        job.save(tags[0]), job.save(tags[1]), job.manager.close()
    accel_ckpt.rollback(top / "out", to=1)
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.rmtree(top / "out" / name)
        shutil.copytree(top / "other" / name, top / "out" / name)
    assert Tagged(top / "out").resumed() == 12

    shutil.copytree(top / "other/checkpoint-2", top / "new/start")
    assert not Tagged(top / "new").resumed()
    assert any("To go on from start" in line for line in logged)


def test_a_record_does_not_outlive_its_run_and_a_start_from_zero_beside_a_copy_says_so(tmp_path):
    alone(restore_over_a_record, tmp_path)


def leave_the_users_files(root):
    new_trainer("single", root, max_steps=8).train()
    (left := root / "checkpoint-8").joinpath("trainer_state.json").write_text('{"global_step": 8}')
    save_file({"mine": torch.ones(1)}, left / "model.safetensors")
    accel_ckpt.rollback(root, to=4)
    trees = []
    for _ in range(2):
        accel_ckpt.prune(root, keep_last=1, abandoned=True, incomplete=True, yes=True)
        trees.append(files.tree(left))
    assert trees[0] == trees[1] and (left / "model.safetensors").exists()
    assert states(root) == {"4": "complete"}

    new_trainer("single", root, callback=None, max_steps=8).train(resume_from_checkpoint=f"{root}/checkpoint-4")
    assert resumed_in(root) == "checkpoint-8"


def test_what_a_removal_leaves_is_no_checkpoint_until_a_job_saves_there(tmp_path):
    alone(leave_the_users_files, tmp_path)


def test_a_copy_of_a_stock_run_keeps_its_rollback(tmp_path):
    alone(save_as_stock, tmp_path / "run", ["checkpoint-1", "checkpoint-2"])
    accel_ckpt.rollback(tmp_path / "run", to=1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copy)
    assert resumed_in(tmp_path / "copy") == "checkpoint-1"


def test_an_edit_does_not_make_a_later_export_part_of_a_stock_save(tmp_path):
    alone(train_as_stock, tmp_path)
    for file in (old := tmp_path / "checkpoint-4").iterdir():
        os.utime(file, (10**9, 10**9))
    (old / "trainer_state.json").touch()
    (old / "pytorch_model.bin").write_bytes(b"an export")
    accel_ckpt.prune(tmp_path, keep_last=1, yes=True)
    assert os.listdir(old) == ["pytorch_model.bin"]


def train_as_stock(root):
    new_trainer("single", root, callback=None, max_steps=8).train()


def test_half_an_upload_never_becomes_a_stock_checkpoint(tmp_path):
    alone(save_as_stock, tmp_path, ["checkpoint-1", "checkpoint-2"])
    (tmp_path / "checkpoint-2/.accel_ckpt.incomplete").write_text('{"delete": []}')
    assert alone(resume_in, tmp_path)
    assert states(tmp_path) == {"1": "stock", "2": "incomplete"}


def resume_in(root):
    with Tagged(root).manager as manager:
        return bool(manager.resume())
