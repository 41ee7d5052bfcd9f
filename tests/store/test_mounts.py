"""Bucket mounts and NFS: no rename, no lock, stale listings, and a lock that a dead machine has left."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store import disk, lease
from accel_ckpt.store.locks import lock_run
from accel_ckpt.store.transaction import InPlace
from tests.support import files, mounts
from tests.support.jobs import Job, assert_same_tensors, new_model
from tests.support.ranks import logged, run_ranks


def live_on(kind, top, backend, background, seed, steps):
    if kind:
        mounts.imitate(kind, lambda path: path.startswith(f"{top}/"))
    job = Job(backend, seed=seed, kind="tied")
    options = {"keep_last": 2, "background": background, "mirror": top / "mirror"}
    with CheckpointManager(job.accelerator, top / "run", **options) as manager:
        progress = manager.resume()
        for _ in range(steps):
            job.train(1)
            manager.save_state()
        manager.save_state()
    if job.rank == 0:
        accel_ckpt.convert(top / "run", top / f"model-{seed}")
        accel_ckpt.convert(top / "run", top / f"model-{seed}", force=True)
        accel_ckpt.rollback(top / "run", to=3)
    assert not [line for line in logged if "unsharded copy" in line or "could not" in line]
    return progress and progress.step, job.weights(), job.train(2)


def assert_a_run_works_on(kind, top, backend, background):
    _, weights, losses = run_ranks(live_on, 2, kind, top, backend, background, 0, 3, deadline=90)[1]
    assert [entry.name for entry in accel_ckpt.ls(top / "run")] == ["checkpoint-2", "checkpoint-3"]
    exported = {name: tensor for name, tensor in weights.items() if name != "lm_head.weight"}
    for folder in ("model-0", "run/checkpoint-3/unsharded/model"):
        assert_same_tensors(load_file(top / folder / "model.safetensors"), exported)
    (top / "run/checkpoint-3/scheduler.bin").unlink()
    step, _, after = run_ranks(live_on, 2, kind, top, backend, background, 1, 0, deadline=90)[1]
    assert (step, after) == (3, losses)
    assert (top / "run/damaged/checkpoint-3/accel_ckpt.json").is_file()
    assert [accel_ckpt.verify(top / name).ok for name in ("run", "mirror")] == [True, True]
    assert [name for name in os.listdir(top / "run/checkpoint-3") if name.startswith(".")] == []


@pytest.mark.parametrize(
    ("kind", "backend", "background"),
    [
        ("gcsfuse", "zero2", False),
        pytest.param("mountpoint-s3", "fsdp", False, marks=pytest.mark.wider),
        ("mountpoint-s3", "zero3", True),
    ],
)
def test_a_run_saves_prunes_mirrors_converts_and_resumes_on_a_mount(tmp_path, kind, backend, background):
    assert_a_run_works_on(kind, tmp_path, backend, background)


@pytest.mark.skipif("ACCEL_CKPT_TEST_MOUNT" not in os.environ, reason="ACCEL_CKPT_TEST_MOUNT names no real mount")
@pytest.mark.parametrize(("backend", "background"), [("zero3", False), ("fsdp", True)])
def test_the_same_on_a_real_mount(backend, background):
    (top := Path(os.environ["ACCEL_CKPT_TEST_MOUNT"], f"test-{os.getpid()}-{backend}")).mkdir()
    try:
        assert_a_run_works_on(None, top, backend, background)
    finally:
        shutil.rmtree(top, ignore_errors=True)


def convert_on_a_mount(top):
    """Returns what the output held before each file was copied into place."""
    new_model("llama").save_pretrained(top / "model")
    (top / "model/tokenizer_config.json").write_text("{}")
    mounts.imitate("mountpoint-s3", lambda path: path.startswith(f"{top}/"))
    seen, copy_file = [], disk.copy_file

    def copy(*arguments):
        seen.append({name for name in os.listdir(top / "out") if not name.startswith(".")})
        copy_file(*arguments)

    with mock.patch.object(disk, "copy_file", copy):
        accel_ckpt.convert(top / "model", top / "out")
    return seen


def test_a_killed_conversion_has_no_config_until_all_else_is_there(tmp_path):
    (seen,) = run_ranks(convert_on_a_mount, 1, tmp_path, deadline=40)
    assert seen[-1] == set(os.listdir(tmp_path / "model")) - {"config.json"}


def with_stale_listings(folder):
    job, listdir = Job("zero2"), os.listdir
    manager = CheckpointManager(job.accelerator)
    for _ in range(2):
        job.train(1)
        with mock.patch("os.listdir", lambda path: [n for n in listdir(path) if job.rank or "_1" not in n]):
            manager.save_state(folder)


def test_files_that_a_cached_listing_lacks_are_committed_all_the_same(tmp_path):
    run_ranks(with_stale_listings, 2, tmp_path / "latest", deadline=40)
    assert accel_ckpt.verify(tmp_path / "latest").ok
    assert files.manifest_of(tmp_path / "latest")["optimizer_steps"] == 2


HOLDER = """
import fcntl, socket, sys
from pathlib import Path
from accel_ckpt.store import lease, locks
socket.gethostname, lease.BEAT_SECONDS = lambda: "another-node", 0.05
fcntl.flock = lambda *_: None  # Another machine's locks of a folder are not seen.
lock = locks.lock_run(Path(sys.argv[1]), Path(sys.argv[1]))
print(flush=True)
sys.stdin.readline()
lock.require_held()
"""


@contextmanager
def held_from_another_node(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder], **pipes) as holder:
        holder.stdout.readline()
        try:
            with mock.patch.multiple(lease, STALE_SECONDS=1.0, BEAT_SECONDS=0.1):
                yield holder
        finally:
            holder.kill()


def test_a_silent_nodes_lock_is_taken_over_and_a_live_ones_is_not(tmp_path):
    with held_from_another_node(tmp_path) as holder:
        with pytest.raises(CheckpointError, match=rf"Another job \(process {holder.pid} on another-node\) is saving"):
            lock_run(tmp_path, tmp_path)
        holder.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        lock = lock_run(tmp_path, tmp_path)
        holder.send_signal(signal.SIGCONT)
        assert b"has taken" in holder.communicate(b"\n", timeout=20)[1]
        lock.require_held()
        assert (tmp_path / lease.LEASE).exists()


def after_a_kill_on_a_mount(top):
    mounts.imitate("gcsfuse", lambda path: path.startswith(f"{top}/"))
    job = Job("single")
    manager = CheckpointManager(job.accelerator)
    with mock.patch.object(InPlace, "commit", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        manager.save_state(top / "out")
    (top / "out/accel_ckpt.json").write_text("{")
    assert [entry.state for entry in accel_ckpt.ls(top)] == ["incomplete"]
    (top / "out/notes.txt").write_text("mine")
    manager.save_state(top / "out/final")
    (top / "precious").mkdir(), (top / "precious/file").touch()
    (top / ".step-1.accel_ckpt.new").symlink_to(top / "precious")
    for name in ("out", "step-9"):
        manager.save_state(top / name)


def test_clearing_up_after_a_kill_takes_nothing_of_the_users(tmp_path):
    run_ranks(after_a_kill_on_a_mount, 1, tmp_path, deadline=40)
    assert [(tmp_path / name).is_file() for name in ("out/notes.txt", "precious/file")] == [True, True]
    assert accel_ckpt.verify(tmp_path / "out/final").ok
