"""`status`, on real jobs, and on journals whose times are chosen."""

import errno
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.store import journal
from tests.support import files, mounts
from tests.support.command import command
from tests.support.jobs import Job
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, new_trainer


def seen_at(root, step):
    """The status, once the journal's thread has come that far."""
    while not (journal.JOURNAL in os.listdir(root) and (found := accel_ckpt.status(root)).step == step):
        time.sleep(0.02)
    return found


def train(root, fault=None, at=None):
    def strike(state, _):
        if state.global_step == at:
            found = seen_at(root, at)
            assert (found.state, found.saved_step, found.unsaved_steps) == ("running", at - 2, 2)
            (root.parent / f"looked at {at}, {os.environ['RANK']}").touch()
            while len(list(root.parent.glob(f"looked at {at},*"))) < 2:  # Or the slower rank would see the crash.
                time.sleep(0.01)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "exception" and os.environ["RANK"] == "1":
                raise ValueError("a bad batch\nand more")

    trainer = new_trainer("ddp", root, others=[On(on_step_begin=strike)], count=32, logging_steps=1)
    trainer.train(resume_from_checkpoint=True)
    return {log["step"]: log["loss"] for log in trainer.state.log_history if "loss" in log}


@needs_trainer_on_cpu_ranks
def test_a_run_with_a_kill_an_exception_and_a_rollback(tmp_path):
    root = tmp_path / "run"
    for fault, at, cause in [("kill", 6, "was killed"), ("exception", 14, "rank 1: ValueError: a bad batch")]:
        with pytest.raises(RanksFailed):
            run_ranks(train, 2, root, fault, at, grace=20)
        shown = command("status", root)
        assert shown.status == 1 and f"crashed at step {at} of 16" in shown.out and cause in shown.out
        assert f"goes on from checkpoint-{at - 2}, and repeats 2 steps" in shown.out
    accel_ckpt.rollback(root, to=8)
    assert ((found := accel_ckpt.status(root)).state, found.step, found.unsaved_steps) == ("stopped", 8, 0)
    losses = run_ranks(train, 2, root)[0]

    shown = command("status", root, "--json", "--plot", tmp_path / "loss.svg")
    found = json.loads(shown.out)
    assert (shown.status, found["state"], found["step"], found["loss"]) == (0, "finished", 16, losses[16])
    attempts = [(a["first_step"], a["last_step"], a["state"], a["ranks"]) for a in found["attempts"]]
    assert attempts == [(0, 6, "crashed", 2), (4, 14, "crashed", 2), (8, 16, "finished", 2)]
    assert min(found["seconds"][name] for name in ("training", "saving", "starting", "redone")) > 0
    picture = (tmp_path / "loss.svg").read_text()
    assert all(f"<!-- {label} -->" in picture for label in ("checkpoint", "restart", "rollback", "loss"))
    assert [each.loss for each in accel_ckpt.ls(root) if each.state == "complete"] == [
        losses[n] for n in (4, 8, 12, 16)
    ]
    assert f"loss={losses[16]:.4g}" in command("ls", root).out.splitlines()[-1]
    assert command("status", root, "--plot", tmp_path / "loss.txt").status == 2
    assert "Could not write" in command("status", root, "--plot", tmp_path / "absent/loss.png").err


class OnADevice:
    is_cpu = False

    def __float__(self):
        raise AssertionError("A step has waited for the device.")


def loop(root, trouble):
    disk_is_back, writers, os_open = threading.Event(), set(), os.open

    def troubled_open(path, *rest, **options):
        if journal.JOURNAL in str(path):
            writers.add(threading.current_thread().name)
            if trouble == "full":
                raise OSError(errno.ENOSPC, "No space left on device")
            if trouble == "stalled":
                disk_is_back.wait()
        return os_open(path, *rest, **options)

    mock.patch("os.open", troubled_open).start()
    if trouble == "mountpoint-s3":
        mounts.imitate(trouble, lambda path: path.startswith(f"{root}/"))
    job = Job("single")
    with CheckpointManager(job.accelerator, root, every_steps=2) as manager:
        for step in range(1, 6):
            job.train(1)
            manager.save_if_due({"loss": OnADevice() if step == 5 else step / 8})
        disk_is_back.set()
    assert writers == {"accel_ckpt journal"}
    return [line for line in logged if line.startswith("WARNING")]


@pytest.mark.parametrize("trouble", ["full", "stalled", "mountpoint-s3"])
def test_the_journal_never_holds_up_or_ends_a_job(tmp_path, trouble):
    [warnings] = run_ranks(loop, 1, tmp_path, trouble, deadline=40)
    assert [(entry.step, entry.loss) for entry in accel_ckpt.ls(tmp_path)] == [(2, 0.25), (4, 0.5)]
    if trouble == "full":
        assert len(warnings) == 1 and "No space left" in warnings[0]
    else:
        found = accel_ckpt.status(tmp_path)
        assert (warnings, found.state, found.step, found.loss, found.unsaved_steps) == ([], "finished", 5, 0.5, 1)


def endings(top):
    job, states = Job("single"), {}
    with pytest.raises(MemoryError), CheckpointManager(job.accelerator, top / "no step"):
        raise MemoryError
    assert not os.listdir(top / "no step")  # So a script that refuses any other can try again.

    try:
        raise MemoryError
    except MemoryError:
        manager = CheckpointManager(job.accelerator, top / "second try")
        manager.save_state()
        manager.close()

    manager = CheckpointManager(job.accelerator, top / "only saves, and is dropped")
    manager.save_state()
    job.train(3)
    assert seen_at(top / "only saves, and is dropped", 3).unsaved_steps == 3
    del manager
    gc.collect()

    with pytest.raises(SystemExit), CheckpointManager(job.accelerator, top / "preempted") as manager:
        job.train(1)
        signal.raise_signal(signal.SIGTERM)
        manager.save_if_due()
    for name in set(files.names(top)) - {"no step"}:
        states[name] = (found := accel_ckpt.status(top / name)).state, found.cause
    return states


def test_how_a_managers_job_ends(tmp_path):
    assert run_ranks(endings, 1, tmp_path, deadline=40)[0] == {
        "second try": ("finished", None),
        "only saves, and is dropped": ("finished", None),
        "preempted": ("stopped", "SIGTERM"),
    }


def record(run, job, since, first, last, starting, training, saving, who=None, gap=1, heard=None):
    active = since + starting + training + saving
    who = who or {"host": "another", "place": "", "pid": 1, "born": 0}
    sums = {"starting": starting, "training": training, "saving": saving, "active": active, "longest_gap": gap}
    events = [
        {"time": since + 1, "event": "start", "step": 0, "since": since, **who},
        {"time": since + starting, "event": "resume", "step": first},
        {"time": heard or active, "event": "progress", "step": last, **sums},
    ]
    journal.write(run, [event | {"job": job} for event in events])


def test_the_causes_add_up_to_the_runs_time(tmp_path):
    record(tmp_path, "a", 1000, 0, 100, starting=20, training=200, saving=10)
    record(tmp_path, "b", 1300, 80, 150, starting=30, training=140, saving=5)
    journal.write(tmp_path, [{"time": 1480, "event": "rollback", "step": 40}, {"time": 1481, "event": "progress"}])
    record(tmp_path, "c", 1500, 40, 200, starting=25, training=320, saving=15)
    journal.write(tmp_path, [{"time": 1860, "event": "end", "job": "c", "state": "finished"}])
    seconds = accel_ckpt.status(tmp_path).seconds
    assert seconds == {"training": 400, "saving": 30, "starting": 75, "redone": 260, "down": 95}
    assert sum(seconds.values()) == 1860 - 1000


@pytest.mark.parametrize(
    ("idle", "silent", "gap", "state"),
    [(20, 10, 1, "running"), (900, 10, 1, "stalled"), (900, 10, 400, "running"), (900, 890, 1, "crashed")],
)
def test_a_job_on_another_machine_is_judged_by_its_lines(tmp_path, idle, silent, gap, state):
    now = time.time()
    record(tmp_path, "a", now - idle - 110, 0, 50, 10, 100, 0, gap=gap, heard=now - silent)
    journal.append(tmp_path, "autosave", step=40)
    shown = command("status", tmp_path, "--json")
    found = json.loads(shown.out)
    assert (found["state"], shown.status) == (state, int(state != "running"))
    assert (found["saved_step"], found["unsaved_steps"], found["unsaved_seconds"]) == (40, 10, 20)


def test_a_job_on_this_machine_is_judged_by_its_process(tmp_path):
    def state_once(status):
        while psutil.Process(process.pid).status() != status:
            time.sleep(0.01)
        return accel_ckpt.status(tmp_path).state

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        record(tmp_path, "a", time.time() - 200, 0, 50, 10, 100, 0, who=journal.identity_of(process.pid))
        states = [accel_ckpt.status(tmp_path).state]
        process.send_signal(signal.SIGSTOP)
        states.append(state_once(psutil.STATUS_STOPPED))
        process.kill()
        states.append(state_once(psutil.STATUS_ZOMBIE))
    assert [*states, accel_ckpt.status(tmp_path).state] == ["running", "stalled", "crashed", "crashed"]


def test_a_folder_without_a_journal(tmp_path):
    shown = command("status", tmp_path)
    assert shown.status == 2 and "has no journal" in shown.err
