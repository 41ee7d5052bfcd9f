"""Commands and jobs in a folder that also holds private folders, links, half-done uploads and another's work."""

import os
import shutil
from unittest import mock

import pytest

import accel_ckpt
from accel_ckpt import CheckpointError
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.commands import rollback
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MANIFEST, MARK
from tests.support import files
from tests.support.permissions import obey_permissions
from tests.support.tagged import Tagged, alone, states


def save(root, tags, is_stock=False, **options):
    job = Tagged(None if is_stock else root, **options)
    with job.manager:
        for tag in tags:
            if is_stock:
                job.job.train(1)
                job.job.module.seen.fill_(tag)
                job.job.accelerator.save_state(root / f"checkpoint-{tag}")
            else:
                job.save(tag)


def test_rollback_refuses_a_stock_checkpoint_that_a_resume_would_pass_over(tmp_path):
    alone(save, tmp_path, (1, 2, 3), True)
    (tmp_path / "checkpoint-2/optimizer.bin").unlink()
    with pytest.raises(CheckpointError, match="has lost its optimizer"):
        accel_ckpt.rollback(tmp_path, to=2)
    assert states(tmp_path) == {"1": "stock", "2": "weights only", "3": "stock"}


def test_rollback_abandons_a_save_that_came_just_before_its_lock(tmp_path):
    alone(save, root := tmp_path / "run", (1, 2, 3))
    (root / "checkpoint-3").rename(tmp_path / "late")
    lock_run = rollback.lock_run

    def lock_after_a_commit(*folders):
        (tmp_path / "late").rename(root / "checkpoint-3")
        return lock_run(*folders)

    with mock.patch.object(rollback, "lock_run", lock_after_a_commit):
        assert accel_ckpt.rollback(root, to=1).abandoned == ("checkpoint-2", "checkpoint-3")


def download_onto_a_taken_name(top, is_checkpoint):
    save(root := top / "run", (1, 2), mirror=top / "mirror")
    taken = root / "checkpoint-2.mirror"
    if is_checkpoint:
        save(top / "other", (7,))
        shutil.copytree(top / "other/checkpoint-1", taken)
    else:
        (taken / "model_info/model").mkdir(parents=True)
        (taken / "model_info/model/parameters.json").write_text("mine")
    (taken / "notes.txt").write_text("mine")
    before = files.tree(taken)
    (root / "checkpoint-2/optimizer.bin").write_bytes(b"cut")
    assert Tagged(root, mirror=top / "mirror").resumed() == 2
    assert files.tree(root / "damaged" / taken.name) == before


@pytest.mark.parametrize("is_checkpoint", [True, False])
def test_a_download_from_the_mirror_deletes_nothing_that_has_its_name(tmp_path, is_checkpoint):
    alone(download_onto_a_taken_name, tmp_path, is_checkpoint)


def test_score_leaves_a_half_uploaded_folder_incomplete(tmp_path):
    alone(save, tmp_path, (1,))
    folder = tmp_path / "checkpoint-1"
    (folder / MANIFEST).unlink()
    (folder / MARK).write_text('{"delete": []}')
    with pytest.raises(CheckpointError, match="cannot be scored"):
        accel_ckpt.score(folder, accuracy=1)
    assert states(tmp_path) == {"1": "incomplete"}


def verify_while_the_copy_arrives(root):
    move_entries, verdicts = disk.move_entries, []

    def verify_then_move(source, target, *rest, **options):
        if (target / "accel_ckpt.unsharded.json").exists():
            verdicts.append(accel_ckpt.verify(root).problems)
        move_entries(source, target, *rest, **options)

    with mock.patch.object(disk, "move_entries", verify_then_move):
        save(root, (1,), unsharded=True, background=False)
    return verdicts


def test_an_unsharded_copy_that_is_arriving_is_no_damage(tmp_path):
    assert alone(verify_while_the_copy_arrives, tmp_path) == [()]
    (tmp_path / "checkpoint-1/unsharded/model/model.safetensors").unlink()
    assert not accel_ckpt.verify(tmp_path).ok


def test_ls_does_not_call_damaged_what_a_job_removes_meanwhile(tmp_path):
    alone(save, tmp_path, (1, 2))
    read = Catalog.read

    def read_then_remove(run):
        catalog = read(run)
        if (tmp_path / "checkpoint-1/optimizer.bin").exists():
            (tmp_path / "checkpoint-1/optimizer.bin").unlink()
            assert catalog.entries[0].problems
            shutil.rmtree(tmp_path / "checkpoint-1")
        return catalog

    with mock.patch.object(Catalog, "read", read_then_remove):
        assert states(tmp_path) == {"2": "complete"}


def among_private_folders(top, is_stock):
    obey_permissions()
    save(root := top / "run", (1, 2), is_stock)
    shutil.copytree(files.DATA / "ds0.16.4-zero3-w8/checkpoint", engine := top / "engine")
    private = [root / "checkpoint-2/evals", root / "damaged", engine / "evals", engine / "global_step3/evals"]
    for folder in private:
        folder.mkdir(0)
    assert set(states(root).values()) == {"stock" if is_stock else "complete"}
    assert accel_ckpt.verify(root).ok and accel_ckpt.verify(engine).ok
    assert "checkpoint-2" in accel_ckpt.convert(root, top / "model").source
    accel_ckpt.convert(engine, top / "engine's model")
    assert Tagged(root).resumed() == 2
    assert accel_ckpt.prune(root, keep_last=1, damaged=True, yes=True).ok and list(states(root)) == ["2"]
    for folder in private:
        folder.chmod(0o755)


@pytest.mark.parametrize("is_stock", [False, True])
def test_private_folders_stop_no_command_and_no_resume(tmp_path, is_stock):
    alone(among_private_folders, tmp_path, is_stock)


def save_onto_obstacles(top):
    os.symlink(top / "unmounted", top / "link")
    (top / "file").touch()
    for root, folder in ((top, [top / "link"]), (top / "link", [])):
        with pytest.raises(CheckpointError, match=r"is a link to .*unmounted, which does not exist.*remove the link"):
            Tagged(root).save(1, *folder)
    with pytest.raises(CheckpointError, match="is a file, where a folder is needed"):
        Tagged(top).save(1, top / "file")


def test_a_dangling_link_where_a_save_goes_is_named(tmp_path):
    alone(save_onto_obstacles, tmp_path)
