"""Whatever one rank does or fails to do, the others get an error that names it, and later saves work."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from accel_ckpt import CheckpointError, CheckpointManager, meter
from accel_ckpt.threads import Pool, Task
from accel_ckpt.training.cluster import rounds, watchdog
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.store import JobStore
from accel_ckpt.training.staging.snapshot import Snapshots
from tests.support import jobs
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import new_trainer


def failure(call, *arguments):
    with pytest.raises(CheckpointError) as caught:
        call(*arguments)
    return str(caught.value)


def raise_on(rank):
    if dist.get_rank() == rank:
        raise MemoryError("boom")


def meetings():
    jobs.new_accelerator("ddp")
    cluster, rank = Cluster.of_job(1), dist.get_rank()
    store = JobStore(dist.distributed_c10d._get_default_store()).connect()
    assert cluster.world == 3

    # What an earlier start of the job left in a launcher's store.
    store.set("training", "a" * 32 + "an old reason")
    store.set("terminating", "1")
    dist.barrier()
    time.sleep(0.2 * (rank == 0))
    assert cluster.agree("sum", lambda: rank, sum) == 3
    assert not cluster.is_terminating()

    large = bytes([rank]) * (9 << 20)
    assert cluster.scatter("swap", lambda: large, lambda all_: all_[::-1]) == bytes([2 - rank]) * (9 << 20)

    def votes():
        assert [cluster.any("vote", step % 4 == rank) for step in range(40)] == [True, True, True, False] * 10

    votes()
    keys = store.num_keys()
    votes()
    assert store.num_keys() < keys + 10

    def slow_work():
        for _ in range(15 * (rank == 2)):
            meter.sleep(0.1)

    cluster.agree("slow", slow_work)

    if rank != 1:
        with mock.patch.object(rounds, "PATIENCE_SECONDS", 0.6):
            assert "waited 1 s for rank 1," in failure(cluster.any, "vote", False)
    dist.barrier()
    votes()

    with cluster.heartbeat():
        assert "waited 1 s for rank 2," in failure(cluster.agree, "late", lambda: time.sleep(2 * (rank == 2)))
        assert "late waited" in failure(cluster.agree, "clearing up")
    dist.barrier()
    assert cluster.agree("sum", lambda: rank, sum) == 3

    def waits():
        dist.barrier()

    def fails_before_the_barrier():
        raise_on(1)
        dist.barrier()

    nested = failure(cluster.agree, "outer", lambda: (raise_on(2), cluster.run_foreign("inner", waits)))
    assert nested == "Rank 2 failed in outer: MemoryError: boom"
    assert "Rank 1 failed in hook" in failure(cluster.run_foreign, "hook", fails_before_the_barrier)
    votes()
    return logged


def test_meetings_and_votes_name_the_absent_and_go_on_afterwards():
    lines = [line for lines in run_ranks(meetings, 3, deadline=40) for line in lines]
    assert sum("has waited 0.6 s for rank 1" in line for line in lines) == 1


def stalled(folder, how, background):
    job = Job("ddp")
    CheckpointManager(job.accelerator).save_state(folder / "first")
    manager = CheckpointManager(job.accelerator, timeout=1, background=background)

    def stall(_):
        while how == "spinning":  # As a thread does that waits for its GPU.
            pass
        os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else threading.Event().wait()

    if job.rank == (0 if how == "stopped" else 1):
        os.fsync = os.fdatasync = stall
    message = failure(lambda: (manager.save_state(folder / "second"), manager.wait()))
    (folder / f"error {job.rank}").write_text(message)
    if how == "stopped":
        sys.exit(3)
    return message


@pytest.mark.parametrize("how", [pytest.param("asleep", marks=pytest.mark.wider), "spinning"])
def test_a_stuck_rank_is_named_and_ends(tmp_path, how):
    with pytest.raises(RanksFailed, match=r"Rank 1 has made no progress for 1 s\. It is stuck in .*stall") as caught:
        run_ranks(stalled, 2, tmp_path, how, False, deadline=40)
    assert caught.value.exit_codes[1] == 1
    message = (tmp_path / "error 0").read_text()
    assert "waited 1 s for rank 1" in message
    assert "stall (test_hangs.py" in message
    assert f"at {tmp_path}/.second." in message


@pytest.mark.parametrize("how", ["asleep", pytest.param("spinning", marks=pytest.mark.wider)])
def test_a_stuck_background_save_raises_on_all_ranks(tmp_path, how):
    first, second = run_ranks(stalled, 2, tmp_path, how, True, deadline=40)
    assert "waited 1 s for rank 1" in first
    assert "has made no progress for 1 s" in second


def test_a_stopped_rank_0_is_named(tmp_path):
    with pytest.raises(RanksFailed):
        run_ranks(stalled, 2, tmp_path, "stopped", False, deadline=40)
    assert "(rank 0, or its launcher), which does not answer" in (tmp_path / "error 1").read_text()


def busy(seconds):
    """It uses the CPU, and moves bytes too."""
    end = time.monotonic() + seconds
    with open(os.devnull, "wb", buffering=0) as sink:
        while time.monotonic() < end:
            sink.write(bytes(1 << 20))


def with_busy_hooks(folder, seconds):
    job = Job("ddp")
    for _ in range(2):
        job.accelerator.register_save_state_pre_hook(lambda *_: busy(seconds * job.rank))
    try:
        CheckpointManager(job.accelerator, timeout=2).save_state(folder / "step")
    except CheckpointError as error:
        (folder / "error").write_text(str(error))
        raise


@pytest.mark.wider
def test_each_call_of_a_hook_has_the_timeout_whatever_it_does(tmp_path):
    run_ranks(with_busy_hooks, 2, tmp_path, 1.3, deadline=40)
    with pytest.raises(RanksFailed):
        run_ranks(with_busy_hooks, 2, tmp_path, 1000, deadline=40)
    assert "waited 2 s for rank 1" in (tmp_path / "error").read_text()
    assert "is stuck in busy (test_hangs.py" in (tmp_path / "error").read_text()


def trainer_with_a_stuck_rank(folder, event):
    import transformers

    def stick(self, args, state, *_, **__):
        if args.process_index == 1 and state.global_step == 2:
            busy(1000)

    trainer = new_trainer("ddp", folder, max_steps=4, save_steps=2, logging_steps=100, callback={"timeout": 1.5})
    trainer.add_callback(type("Sticks", (transformers.TrainerCallback,), {event: stick})())
    (folder / "error").write_text(failure(trainer.train))
    sys.exit(3)


@pytest.mark.wider
def test_the_message_under_trainer_speaks_of_no_call_that_the_script_lacks(tmp_path):
    with pytest.raises(RanksFailed):
        run_ranks(trainer_with_a_stuck_rank, 2, tmp_path, "on_step_end", deadline=60)
    message = (tmp_path / "error").read_text()
    assert message.startswith("Trainer's save waited 1.5 s for rank 1")
    assert not any(word in message for word in ("save_if_due", "save_state", "`if"))


def failing_once(backend, background, folder):
    job = Job(backend, config={"zero": {"stage3_param_persistence_threshold": 20}} if backend == "zero3" else None)
    accelerator = job.accelerator
    manager = CheckpointManager(accelerator, background=background)

    def save(name):
        manager.save_state(folder / name)
        manager.wait()

    def fails(call, *arguments):
        message = failure(call, *arguments)
        assert message.startswith("Rank 1"), message
        assert "boom" in message
        job.train(1)

    def hook(*_):
        accelerator.wait_for_everyone()
        raise_on(1)
        accelerator.wait_for_everyone()

    job.train(1)
    if backend == "zero3":
        with job.module.register_state_dict_pre_hook(lambda *_: raise_on(1)):
            fails(save, "state")
    if backend == "fsdp":
        target, name = (Snapshots, "take") if background else (job.module, "state_dict")
        real = getattr(target, name)
        with mock.patch.object(target, name, lambda *given, **named: raise_on(1) or real(*given, **named)):
            fails(save, "state")
    with accelerator.register_save_state_pre_hook(hook):
        fails(save, "hook")
    if job.rank == 0:
        accelerator.register_save_state_pre_hook(lambda *_: None)
    save("good")
    saved = job.weights()
    with accelerator.register_load_state_pre_hook(hook):
        fails(manager.load_state, folder / "good")
    manager.load_state(folder / "good")
    assert_same_tensors(job.weights(), saved)
    return logged


@pytest.mark.parametrize(
    ("backend", "background"), [("zero3", False), pytest.param("fsdp", False, marks=pytest.mark.wider), ("fsdp", True)]
)
def test_an_error_on_one_rank_is_raised_on_all_and_later_saves_work(tmp_path, backend, background):
    _, lines = run_ranks(failing_once, 2, backend, background, tmp_path, deadline=40)
    assert any(line.startswith("ERROR: Rank 1") and "boom" in line for line in lines)
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


ENDS_WITH_A_STUCK_SAVE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from accel_ckpt.hooks.exit import before_exit
from accel_ckpt.training.save.background import Background

before_exit(lambda: ThreadPoolExecutor().submit(print, "pools still work").result())
Background(0.3).start("out", threading.Event().wait, print)
"""


def test_a_stuck_save_does_not_keep_the_process_alive():
    ended = subprocess.run([sys.executable, "-c", ENDS_WITH_A_STUCK_SAVE], capture_output=True, text=True, timeout=40)
    assert (ended.returncode, ended.stdout) == (1, "pools still work\n")
    assert "The last save failed: The thread `accel_ckpt save` has made no progress" in ended.stderr


ENDS_WITH_A_REQUEST_UNDER_WAY = """
import datetime, gc, sys, time
import torch.distributed as dist
from accel_ckpt.training.cluster.link import link_of_job

class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(1)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
link_of_job().submit(lambda store: store.wait(["absent"], datetime.timedelta(seconds=float(sys.argv[1]))))
dist.destroy_process_group()
gc.disable()
garbage = SlowShutdown()
garbage.cycle = garbage
del garbage
"""


@pytest.mark.parametrize("answered_after", ["0.8", pytest.param("1000", marks=pytest.mark.wider)])
def test_a_request_to_the_store_neither_aborts_nor_holds_up_the_exit(answered_after):
    command = [sys.executable, "-c", ENDS_WITH_A_REQUEST_UNDER_WAY, answered_after]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert ended.returncode == 0, ended.stderr


def look_at_a_running_thread():
    def descend(depth):
        return descend(depth - 1) if depth else sum(range(50))

    def let_others_run(phase, _):
        if phase == "start" and threading.current_thread() is not threading.main_thread():
            time.sleep(1e-4)  # As a finalizer that closes a file does.

    def look():
        while time.monotonic() < end:
            places.add(watchdog.whereabouts(threading.main_thread()).partition(" (")[0])

    places, end = set(), time.monotonic() + 2
    gc.callbacks.append(let_others_run)
    gc.set_threshold(1)
    (looking := threading.Thread(target=look)).start()
    while looking.is_alive():
        descend(300), descend(3)
    return places


@pytest.mark.wider
def test_asking_where_a_spinning_thread_is_does_not_crash_the_process():
    assert "in descend" in run_ranks(look_at_a_running_thread, 1)[0]


def slow_work_under_watch():
    def reports():
        for _ in range(12):
            meter.sleep(0.1)

    watchdog.GRACE_SECONDS = 0
    with watchdog.watching(0.7, 0) as watch:
        busy(1.2)  # As a library's own save does, which reports nothing.
        Pool(1).start(task := Task(reports))
        time.sleep(0.05)
        task.result()
        return watch.has_stalled


def test_bytes_that_move_and_the_work_of_helpers_are_no_stall():
    assert run_ranks(slow_work_under_watch, 1) == [False]
