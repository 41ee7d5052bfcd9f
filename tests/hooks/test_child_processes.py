"""Catching SIGTERM for a save must not keep a script from ending its own children, or from exiting."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training import preemption
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, run_ranks


def busy_in_c():
    sum(range(10**13))


def terminate_forked_children(root):
    def exit_code(after):
        (child := multiprocessing.get_context("fork").Process(target=busy_in_c)).start()
        time.sleep(after)
        child.terminate()
        child.join(5)
        return child.exitcode

    accelerator = Job("single").accelerator
    with CheckpointManager(accelerator, root / "a"), CheckpointManager(accelerator, root / "b"):
        codes = {exit_code(after) for after in (0.3, 0, 0, 0, 0)}
        return codes, signal.pthread_sigmask(signal.SIG_BLOCK, []), callable(signal.getsignal(signal.SIGTERM))


def test_a_forked_child_ends_on_terminate(tmp_path):
    assert run_ranks(terminate_forked_children, 1, tmp_path) == [({-signal.SIGTERM}, set(), True)]


class Decoded(torch.utils.data.Dataset):
    """Each sample is the exit code of a subprocess that the worker has terminated."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        (decoder := subprocess.Popen(["sleep", "60"])).terminate()
        return decoder.wait(5)


def terminate_in_and_of_a_worker(root, stateful):
    from torchdata.stateful_dataloader import StatefulDataLoader

    kind = StatefulDataLoader if stateful else torch.utils.data.DataLoader
    loader = kind(Decoded(), num_workers=1)
    with CheckpointManager(Job("single").accelerator, root) as manager:
        batches = manager.batches(loader)
        code = int(next(batches))
        (worker,) = multiprocessing.active_children()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.kill(worker.pid, signal.SIGTERM)
        worker.join(0.3)
        has_survived = worker.is_alive()
        worker.terminate()
        worker.join(5)
        return code, has_survived, worker.is_alive()


@pytest.mark.parametrize("stateful", [False, True])
def test_a_worker_survives_sigterm_but_terminate_works_in_it_and_on_it(tmp_path, stateful):
    assert run_ranks(terminate_in_and_of_a_worker, 1, tmp_path, stateful) == [(-signal.SIGTERM, True, False)]


CRASH = """
import sys, torch
from accelerate import Accelerator
from accel_ckpt import CheckpointManager

accelerator = Accelerator(cpu=True)
loaders = [
    accelerator.prepare(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=method))
    for method in ("fork", "spawn", "forkserver")
]
with CheckpointManager(accelerator, sys.argv[1]):
    iterators = list(map(iter, loaders))
    raise RuntimeError(f"crashed at {[int(next(each)) for each in iterators]}")
"""


@pytest.mark.wider
def test_a_crashed_job_exits_with_workers_of_each_start_method_alive(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CRASH, tmp_path], stderr=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            output = job.communicate(timeout=120)[1].decode()
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert (job.returncode, output.splitlines()[-1]) == (1, "RuntimeError: crashed at [0, 0, 0]")


def terminate_the_job():
    """As a scheduler does. torch lets a worker go quietly if the signal is from its own rank."""
    children = [str(child.pid) for child in psutil.Process().children(recursive=True)]
    subprocess.run(["sh", "-c", 'kill "$@"', "-", str(os.getpid()), *children], check=False)
    time.sleep(0.3)


def terminated_beside(root, children):
    preemption._SLOW_CALL_SECONDS, preemption._LEAST_PATIENCE_SECONDS = 1, 1
    job, fork = Job("single"), multiprocessing.get_context("fork")
    if children == "workers that had started":
        idle = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
        list(idle)
    with fork.Pool(1) as pool, CheckpointManager(job.accelerator, root) as manager:
        job.train(1)
        if children == "a fork server":
            batches = manager.batches(
                torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="forkserver")
            )
            next(batches)
        if children == "a slow pool":
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGTERM)
            pool.apply(time.sleep, [3])
        else:
            result = pool.apply_async(time.sleep, [60 if children == "a busy pool" else 0])
            time.sleep(0.3)
            terminate_the_job()
            result.get()
        if children == "a fork server":
            assert list(map(int, batches)) == list(range(1, 9))
        manager.save_if_due()


@pytest.mark.parametrize(
    "children",
    [
        pytest.param("an idle pool", marks=pytest.mark.wider),
        "a busy pool",
        pytest.param("a slow pool", marks=pytest.mark.wider),
        pytest.param("workers that had started", marks=pytest.mark.wider),
        pytest.param("a fork server", marks=pytest.mark.wider),
    ],
)
def test_sigterm_ends_a_job_with_children_and_saves_if_the_step_can_end(tmp_path, children):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(terminated_beside, 1, tmp_path, children, deadline=60)
    assert failure.value.exit_codes == [143]
    assert [entry.state for entry in accel_ckpt.ls(tmp_path)] == ([] if children == "a busy pool" else ["complete"])
