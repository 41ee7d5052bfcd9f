"""The script waits for a background save where it could tell, and nowhere else."""

import _imp
import atexit
import cProfile
import errno
import inspect
import logging.handlers
import multiprocessing.util
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager
from accel_ckpt.training.config import OPTIONS, Config
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import RecordingTrainer, new_trainer
from tests.training.save.test_background import hold_up_writing


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.path.getsize(__file__)


def ordinary_work(root):
    (root / "data").mkdir()
    (root / "data/shard").write_text("")
    (root / "late_import.py").write_text("")
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True  # It would rename a file in a folder beside the checkpoint, which waits.
    logging.getLogger().addHandler(logging.handlers.RotatingFileHandler(root / "log", maxBytes=10, backupCount=1))
    job = Job("single")
    compiled = torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)
    compiled(torch.ones(1))
    manager = CheckpointManager(job.accelerator, background=True)
    batches = manager.batches(torch.utils.data.DataLoader(Files()))
    next(batches)
    job.train(1)
    go, frames = hold_up_writing(), counters["frames"]["total"]
    folder = manager.save_state(root / "checkpoint-1")
    logging.warning("It looks at its file with the handler's lock held.")
    compiled(torch.ones(1))
    (folder / "notes.txt").write_text("mine")
    torch.save({}, folder / "mine.pt")
    (root / "data/shard").read_text()
    __import__("late_import")
    next(batches)
    list(torch.utils.data.DataLoader(Files(), num_workers=1))
    job.train(2)
    assert counters["frames"]["total"] == frames
    assert not (folder / "accel_ckpt.json").exists()
    go.set()
    assert "accel_ckpt.json" in os.listdir(folder)
    job.train(1)
    return sys.getprofile()


def test_ordinary_work_does_not_wait(tmp_path):
    assert run_ranks(ordinary_work, 1, tmp_path) == [None]


def failing_unnoticed(root, ending):
    def full(*arguments, pwrite=os.pwrite):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = Job("single")
    accel_ckpt.install(background=True)
    mock.patch("os.pwrite", full).start()
    job.accelerator.save_state(root / "last")
    time.sleep(0.3)
    job.train(1)
    if ending == "_exit":
        os._exit(0)
    with pytest.raises(CheckpointError, match="No space left"):
        subprocess.run(["true"])
    subprocess.run(["true"])  # As to report it.
    if ending == "_exit after catching it":
        os._exit(0)
    atexit._clear()
    threading._shutdown()  # The script has caught that, and ends.


@pytest.mark.parametrize("ending", ["_exit", "_exit after catching it", "return"])
def test_a_failed_save_never_ends_in_status_0(tmp_path, ending):
    with pytest.raises(RanksFailed, match="No space left") as failure:
        run_ranks(failing_unnoticed, 1, tmp_path, ending)
    assert failure.value.exit_codes == [1]


def beside_the_scripts_locks(root):
    job = Job("single")
    manager = CheckpointManager(job.accelerator, background=True)
    mock.patch("os.fsync", lambda _: time.sleep(0.02)).start()
    folder = manager.save_state(root / "logged")
    logging.basicConfig(filename=folder / "eval.log", force=True)
    folder = manager.save_state(root / "imported")
    (importing := threading.Thread(target=lambda: (_imp.acquire_lock(), time.sleep(0.2), _imp.release_lock()))).start()
    time.sleep(0.05)
    assert "accel_ckpt.json" in os.listdir(folder)
    importing.join()
    folder = manager.save_state(root / "spawned")
    job.train(1)
    multiprocessing.util.spawnv_passfds(b"/bin/true", [b"true"], [])
    return (folder / "accel_ckpt.json").is_file()


def test_it_neither_deadlocks_on_a_lock_nor_lets_a_reader_pass_for_one(tmp_path):
    assert run_ranks(beside_the_scripts_locks, 1, tmp_path, deadline=30) == [True]


def exiting_with_0(root):
    (root / "file").touch()
    with CheckpointManager(Job("single").accelerator, root / "run", mirror=root / "file") as manager:
        manager.save_state()
        sys.exit(0)


def test_a_clean_exit_from_the_block_reports_a_failed_upload(tmp_path):
    with pytest.raises(RanksFailed, match="did not reach the mirror"):
        run_ranks(exiting_with_0, 1, tmp_path)


def where_it_cannot_be_sure(root):
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, background=True)
    job.train(1)
    mock.patch("os.fsync", lambda _: time.sleep(0.01)).start()
    with cProfile.Profile():
        assert (manager.save_state(root / "profiled") / "accel_ckpt.json").is_file()
    manager.save_state(root / "destroyed")
    dist.destroy_process_group()
    assert not any(thread.name == "accel_ckpt save" for thread in threading.enumerate())
    return logged


def test_it_waits_under_a_profiler_and_before_the_ranks_part(tmp_path):
    assert "since a profiler is running" in "".join(run_ranks(where_it_cannot_be_sure, 2, tmp_path)[0])
    assert accel_ckpt.verify(tmp_path / "destroyed").ok


def pushing(root):
    pushed = {}

    def upload_folder(folder_path, ignore_patterns, **_):
        pushed[os.path.basename(folder_path)] = set(os.listdir(folder_path))
        return mock.Mock()

    RecordingTrainer.init_hf_repo = lambda self, **_: vars(self).update(hub_model_id="me/it", push_in_progress=None)
    hub = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "hub_always_push": True}
    trainer = new_trainer("single", root, callback={"background": True}, max_steps=6, **hub)
    module = sys.modules["transformers.trainer"]
    with mock.patch.object(module.hf_api() if hasattr(module, "hf_api") else module, "upload_folder", upload_folder):
        trainer._finish_current_push = list
        trainer.train()
    return pushed


def test_push_to_hub_finds_a_background_save_whole(tmp_path):
    [pushed] = run_ranks(pushing, 1, tmp_path)
    assert {"model.safetensors", "optimizer.pt", "accel_ckpt.json"} <= pushed["checkpoint-4"]


@pytest.mark.parametrize("kind", [CheckpointManager, CheckpointCallback])
def test_a_constructors_keywords_are_the_options_with_their_defaults(kind):
    keywords = list(inspect.signature(kind).parameters.values())[1:]
    assert {each.name: each.default for each in keywords} == {
        each.name: getattr(Config, each.name) for each in keywords
    }
    assert all(each.name in OPTIONS and f"{each.name}: " in kind.__doc__ for each in keywords)
