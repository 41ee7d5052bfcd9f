"""Several optimizer steps on one batch, as in PPO, with `save_if_due` after each."""

import os
import signal
from itertools import cycle

import pytest

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support.data import job_with_loader
from tests.support.ranks import RanksFailed, run_ranks


def loop(root, counts, every_steps=None, source=None, sigterm_at=None, last_step=None):
    """Takes `counts` steps on the six batches in turn. Returns the losses, and the steps that were given a folder."""
    job, loader = job_with_loader("ddp", "shuffled", seed=int(source is not None), count=24)
    losses, returned = [], []
    with CheckpointManager(job.accelerator, root, every_steps=every_steps, unsharded=False) as manager:
        if source:
            manager.load_state(source)
        for batch, count in zip(manager.batches(loader), cycle(counts)):
            for _ in range(count):
                losses.append(job.step(batch))
                if len(losses) == sigterm_at and job.rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                if manager.save_if_due():
                    returned.append(len(losses))
            if len(losses) == last_step:
                break
    return losses, returned


def steps_in(root):
    return sorted(each.step for each in accel_ckpt.ls(root))


def test_a_due_save_waits_for_the_batchs_end_and_resumes_exactly(tmp_path):
    unbroken = run_ranks(loop, 2, tmp_path / "run", [4], 5)
    assert steps_in(tmp_path / "run") == [8, 12, 16, 20]
    resumed = run_ranks(loop, 2, tmp_path / "again", [4], 1, tmp_path / "run/checkpoint-8")
    assert resumed == [(losses[8:], [4, 8, 12, 16]) for losses, _ in unbroken]
    assert steps_in(tmp_path / "again") == [12, 16, 20, 24]


@pytest.mark.parametrize(
    ("counts", "options", "returned", "saved"),
    [
        pytest.param([1], {"every_steps": 1}, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], marks=pytest.mark.wider),
        ([1, 1, 3], {"every_steps": 3}, [3, 10], [3, 5, 6, 10]),
        ([3, 2], {"every_steps": 4}, [8, 13], [5, 8, 13]),
        pytest.param([2], {"every_steps": 2, "last_step": 2}, [], [2], marks=pytest.mark.wider),
        pytest.param([70], {"every_steps": 60, "last_step": 70}, [65], [65], marks=pytest.mark.wider),
    ],
    ids=["usual", "more than expected", "fewer than expected", "left early", "never asks again"],
)
def test_no_due_save_is_lost(tmp_path, counts, options, returned, saved):
    assert [steps for _, steps in run_ranks(loop, 2, tmp_path, counts, **options)] == [returned] * 2
    assert steps_in(tmp_path) == saved


@pytest.mark.parametrize(
    ("count", "sigterm_at", "saved"),
    [(3, 1, 3), pytest.param(3, 5, 6, marks=pytest.mark.wider), pytest.param(1, 1, 2, marks=pytest.mark.wider)],
)
def test_sigterm_saves_at_the_batchs_end(tmp_path, count, sigterm_at, saved):
    """Only one rank gets the signal, so the others hear of it at the next step."""
    with pytest.raises(RanksFailed, match=r"exit codes \[143, 143\]"):
        run_ranks(loop, 2, tmp_path, [count], sigterm_at=sigterm_at, grace=20)
    assert steps_in(tmp_path) == [saved]
