"""Folds, threads, colleagues and stock jobs in one folder, and the rules of network file systems."""

import errno
import fcntl
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers.trainer_utils import get_last_checkpoint

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.store import abilities, disk
from accel_ckpt.store.journal import JOURNAL
from tests.support import files
from tests.support.command import command
from tests.support.jobs import Job, assert_same_tensors
from tests.support.permissions import obey_permissions
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.tagged import Tagged, alone, states
from tests.support.trainers import On, new_trainer


def folds(root, is_installed, die_in=None):
    if is_installed:
        accel_ckpt.install(resume=True)
    results = []
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    for fold in range(3):
        die = On(on_step_end=lambda state, _, fold=fold: (fold, state.global_step) == die_in and os._exit(9))
        options = {"max_steps": 6, "save_steps": 2, "save_total_limit": 2, "load_best_model_at_end": True, **best}
        trainer = new_trainer("single", root if is_installed else root / str(fold), seed=fold, callback=None, **options)
        trainer.add_callback(die)
        trainer.train()
        results.append((len(trainer.losses), trainer.model.state_dict()))
    return results


def test_folds_that_share_a_folder_each_resume_their_own(tmp_path):
    expected = alone(folds, tmp_path / "stock", False)
    with pytest.raises(RanksFailed, match=r"exit codes \[9"):
        alone(folds, tmp_path / "run", True, (1, 5))
    for steps in ([0, 2, 6], [0, 0, 0]):
        results = alone(folds, tmp_path / "run", True)
        assert [count for count, _ in results] == steps
        for (_, weights), (_, unbroken) in zip(results, expected, strict=True):
            assert_same_tensors(weights, unbroken)
        assert len(states(tmp_path / "run")) <= 3 * 2


def plain_trainer(root, resume=None, **options):
    new_trainer("single", root, callback=None, **{"max_steps": 8, "save_steps": 2} | options).train(resume)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_rollback_tells_a_stock_job_how_to_follow_and_hides_none_of_its_later_saves(tmp_path, is_copied):
    alone(plain_trainer, root := tmp_path / "run")
    assert f"resume_from_checkpoint='{root}/checkpoint-2'" in command("rollback", root, "--to", "2").err
    if is_copied:  # Without its times, an hour later.
        root = shutil.copytree(root, tmp_path / "copy")
        for file in root.rglob("*"):
            os.utime(file, (time.time() + 3600 + (file.parent != root),) * 2)
    assert list(states(root).values()) == ["stock", "abandoned", "abandoned", "abandoned"]
    run_ranks(plain_trainer, 1, root, f"{root}/checkpoint-2", max_steps=6 if is_copied else 8, deadline=40)
    last = "checkpoint-6" if is_copied else Path(get_last_checkpoint(root)).name
    assert Path(accel_ckpt.convert(root, tmp_path / "model").source).parent.name == last


def test_a_rollback_of_deepspeeds_own_tags_holds_for_convert_and_names_the_file_latest(tmp_path):
    for step in (1, 2, 3):
        shutil.copytree(files.DATA / "ds0.16.4-zero3-w8/checkpoint/global_step3", tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step3")
    (note,) = accel_ckpt.rollback(tmp_path, to=2).notes
    assert note.endswith(f"printf %s global_step2 > {tmp_path}/latest")
    assert accel_ckpt.convert(tmp_path, tmp_path / "model").source == str(tmp_path / "global_step2")


def test_lightnings_files_are_a_run(tmp_path):
    names = {"epoch=9-step=90.ckpt": 90, "epoch=10-step=100.ckpt": 100, "epoch=11-val_loss=0.25.ckpt": 110}
    for name, step in (names | {"last.ckpt": 115, "pretrained.ckpt": 9000}).items():
        torch.save({"state_dict": {"weight": torch.full([1], step)}, "global_step": step}, tmp_path / name)
    listed = [(entry.name, entry.step) for entry in accel_ckpt.ls(tmp_path) if entry.state == "stock"]
    assert listed == [*names.items(), ("last.ckpt", 115)]
    assert [accel_ckpt.open_checkpoint(f"{tmp_path}{at}").read("weight")[0] for at in ("", "@100")] == [115, 100]
    assert accel_ckpt.prune(tmp_path, keep_last=1, yes=True).ok and accel_ckpt.verify(tmp_path, all=True).ok
    assert sorted(os.listdir(tmp_path)) == [
        "epoch=10-step=100.ckpt",
        "epoch=11-val_loss=0.25.ckpt",
        "last.ckpt",
        "pretrained.ckpt",
    ]


def test_lightnings_folders_are_a_run(tmp_path):
    for name in ("epoch=9-step=90.ckpt", "epoch=10-step=100.ckpt"):
        shutil.copytree(files.DATA / "ds0.16.4-zero3-w8/checkpoint/global_step3", tmp_path / name / "checkpoint")
        (tmp_path / name / "latest").write_text("checkpoint")
    assert [(entry.step, entry.is_resumed) for entry in accel_ckpt.ls(tmp_path)] == [(90, False), (100, True)]
    assert "step=100" in accel_ckpt.inspect(tmp_path).path


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_one_that_lightning_has_recorded_as_its_best_stays(tmp_path, is_sharded):
    names = [f"epoch={epoch}-step={epoch}0.ckpt" for epoch in (1, 2, 3, 4)]
    for name, best in zip(names, (names[0], names[1], names[1], names[1]), strict=True):
        file, state = tmp_path / name, {"state_dict": {"weight": torch.ones(1)}}
        if is_sharded:
            tag = next(files.DATA.glob("ds0.20.3-zero2-w3-frozen/checkpoint/global_step*"))
            file = shutil.copytree(tag, tmp_path / name / "checkpoint") / "mp_rank_00_model_states.pt"
            (tmp_path / name / "latest").write_text("checkpoint")
            state = torch.load(file, weights_only=False)
        by_loss = {"monitor": "val_loss", "best_model_path": f"/before/the/move/{best}"}
        periodic = {"monitor": None, "best_model_path": f"/before/the/move/{name}"}
        torch.save(state | {"callbacks": {"ModelCheckpoint{1}": by_loss, "ModelCheckpoint{2}": periodic}}, file)
    done = accel_ckpt.prune(tmp_path, keep_last=1, yes=True)
    assert sorted(os.listdir(tmp_path)) == [names[1], names[3]] and done.checkpoints[1].reason == "Lightning's best"


def save_in_threads(top, names):
    jobs, overlap = [Tagged(), Tagged()], threading.Barrier(2)
    if names[0] != names[1]:  # Saves to one folder take turns.
        for job in jobs:
            job.job.accelerator.register_save_state_pre_hook(lambda *_: overlap.wait(20) and None)

    def save(number):
        for _ in range(3):
            jobs[number].save(number, top / names[number])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))


@pytest.mark.parametrize("names", [("trial_0", "trial_1"), ("shared", "shared")])
def test_two_threads_save_side_by_side(tmp_path, names):
    alone(save_in_threads, tmp_path, names)
    assert sorted(os.listdir(tmp_path)) == sorted(set(names)) and accel_ckpt.verify(tmp_path, all=True).ok


def among_colleagues(top):
    obey_permissions()
    first = Tagged(root := top / "run")
    for tag in (1, 2, 3):
        first.save(tag)
    first.manager.close()
    # What a colleague's killed job has left, and what its owner has closed.
    (root / ".accel_ckpt.lock").touch(0o444)
    (hidden := root / ".checkpoint-4.accel_ckpt.new").mkdir(), (hidden / "optimizer.bin").touch(), hidden.chmod(0o555)
    (root / "checkpoint-1").chmod(0), (root / "checkpoint-2").chmod(0o555), (root / "private").mkdir(0)
    second = Tagged(root, keep_last=1)
    assert second.resumed() == 3
    second.save(4), second.save(5)
    assert states(root) == {"1": "unreadable", "2": "complete", "5": "complete"}

    (top / "mine").mkdir(), top.chmod(0o111)
    second.save(6, top / "mine"), second.manager.load_state(top / "mine"), second.save(7, top / "mine")
    top.chmod(0o755), (root / "checkpoint-1").chmod(0o755), (root / "private").chmod(0o755)


def test_leftovers_and_closed_neighbours_stop_neither_a_job_nor_its_retention(tmp_path):
    alone(among_colleagues, tmp_path)


def open_below(path):
    """This process's open files there, each with its descriptor."""
    found = ((int(name), os.path.realpath(f"/proc/self/fd/{name}")) for name in os.listdir("/proc/self/fd"))
    return [(number, file) for number, file in found if f"{file}/".startswith(f"{path}/") and os.path.isfile(file)]


def under_strict_rules(top, background):
    """BeeGFS moves no open file, SMB renames no folder that holds one, and SMB's locks fail others' reads."""
    replace, flock, os_open, held = os.replace, fcntl.flock, os.open, {}

    def refuse_open_files(source, target):
        assert not open_below(source), f"{source} is open"
        replace(source, target)

    def note_lock(descriptor, kind):
        flock(descriptor, kind)
        held[os.path.realpath(f"/proc/self/fd/{descriptor}")] = kind & fcntl.LOCK_EX

    def refuse_locked_files(path, *rest, **options):
        if os.path.isfile(path) and held.get(os.path.realpath(path)):
            raise OSError(errno.EACCES, "Permission denied", path)
        return os_open(path, *rest, **options)

    mock.patch.object(abilities, "kind_of_mount", lambda _: "cifs").start()
    mock.patch.multiple(os, replace=refuse_open_files, open=refuse_locked_files).start()
    mock.patch.object(fcntl, "flock", note_lock).start()
    job = Tagged(top, unsharded=True, background=background, keep_last=2, keep_resumable=1)
    for tag in (1, 2, 3):
        job.save(tag), job.save(tag, top / "last")
    job.manager.close()
    accel_ckpt.score(top / "last", accuracy=1)
    assert job.resumed() == 3 and accel_ckpt.prune(top, keep_last=1, yes=True).ok
    assert states(top) == {"5": "complete", "last": "complete"}
    assert list(top.rglob(".accel_ckpt*")) == [top / JOURNAL]


@pytest.mark.parametrize("background", [False, True])
def test_no_file_is_moved_while_it_is_open_or_read_while_it_is_locked(tmp_path, background):
    alone(under_strict_rules, tmp_path, background)


def with_absence_remembered(top):
    """As on NFS: another machine takes a name that it has once missed for absent, until it lists the folder."""
    job, stat, listdir, absent = Job("ddp"), os.stat, os.listdir, set()

    def remembering_stat(path, **options):
        own = Path(os.fsdecode(path)) if not isinstance(path, int) else top
        for each in (each for each in (*reversed(own.parents), own) if each.is_relative_to(top)):
            if each in absent or not os.access(each, os.F_OK):
                absent.add(each)
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return stat(path, **options)

    def refreshing_listdir(path):
        absent.difference_update([each for each in absent if each.parent == Path(path)])
        return listdir(path)

    if job.rank:
        mock.patch.multiple(os, stat=remembering_stat, listdir=refreshing_listdir).start()
    job.train(1)
    with CheckpointManager(job.accelerator, storage="shared", background=True) as manager:
        manager.load_state(manager.save_state(top / "step-1"))
    return disk.reveal(top / "step-1")


def test_a_machine_that_has_missed_a_folder_comes_to_see_it(tmp_path):
    assert run_ranks(with_absence_remembered, 2, tmp_path, deadline=40) == [True, True]
