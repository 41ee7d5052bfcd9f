"""A job that fails during a background save waits for a slow rank, and not for a dead one."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training.cluster import rounds, watchdog
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.trainers import On, new_trainer

PATIENCE = 1.0


class Failure(Exception):
    pass


def troubling_the_last_save(victim, dies):
    """Returns a function that raises in training, once the victim has stopped in the middle of writing."""
    rounds.PATIENCE_SECONDS, watchdog._MOST_UNSHARED_SECONDS = PATIENCE, PATIENCE / 10
    has_stopped, has_failed, fsync = threading.Event(), threading.Event(), os.fsync

    def stop_once(descriptor):
        is_of_last_save = "checkpoint-8" in os.readlink(f"/proc/self/fd/{descriptor}")
        if is_of_last_save and threading.current_thread() is not threading.main_thread() and not has_stopped.is_set():
            has_stopped.set()
            assert has_failed.wait(20)
            if dies:
                signal.raise_signal(signal.SIGKILL)
            time.sleep(3 * PATIENCE)
        fsync(descriptor)

    def fail():
        assert dist.get_world_size() == 2
        if dist.get_rank() == victim:
            assert has_stopped.wait(20)
        dist.barrier()
        has_failed.set()
        raise Failure

    if int(os.environ["RANK"]) == victim:
        os.fsync = stop_once
    return fail


def by_manager(root, victim, dies):
    fail, job = troubling_the_last_save(victim, dies), Job("zero3")
    with CheckpointManager(job.accelerator, root, every_steps=4, background=True) as manager:
        for _ in range(8):
            job.train(1)
            manager.save_if_due()
        fail()


def by_trainer(root, victim, dies):
    fail = troubling_the_last_save(victim, dies)
    events = On(on_step_begin=lambda state, _: state.global_step == 8 and fail())
    new_trainer("zero3", root, callback={"background": True}, others=[events]).train()


@pytest.mark.parametrize("dies", [True, False], ids=["dead", "slow"])
@pytest.mark.parametrize("job", [by_manager, pytest.param(by_trainer, marks=pytest.mark.wider)])
def test_a_failing_job_waits_only_for_ranks_that_are_alive(tmp_path, job, dies):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(job, 2, tmp_path / "run", 1, dies, deadline=40, grace=20)
    assert failure.value.exit_codes == [1, -signal.SIGKILL if dies else 1]
    assert ("rank 1 has shown no sign of life" in str(failure.value)) == dies
    complete = [entry.name for entry in accel_ckpt.ls(tmp_path / "run") if entry.state == "complete"]
    assert complete == ["checkpoint-4", "checkpoint-8"][: 1 if dies else 2]
