"""A loop over epochs, with code at their edges, and signals without `with`."""

import os
import signal
import time
from itertools import islice

import pytest
import torch

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.training import preemption
from tests.support.data import job_with_loader
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, run_ranks


def loop(job, epochs, events, save=lambda: None, most=None):
    for epoch, batches in epochs:
        for batch in islice(batches, most):
            events.append(job.step(batch))
            save()
        events.append(("evaluated", epoch, torch.rand(1).item()))
        if most is None:
            save()
    return events


def plain(backend, kind, most):
    job, loader = job_with_loader(backend, kind)
    return loop(job, ((epoch, loader.set_epoch(epoch) or loader) for epoch in range(3)), [], most=most)


def unbroken(backend, kind, root, most):
    job, loader = job_with_loader(backend, kind)
    manager, events = CheckpointManager(job.accelerator, unsharded=False), []
    return loop(job, manager.epochs(loader, 3), events, lambda: manager.save_state(root / str(len(events))), most)


def resumed(backend, kind, root, counts):
    job, loader = job_with_loader(backend, kind, seed=1)
    manager, rests = CheckpointManager(job.accelerator), []
    for count in counts:
        manager.load_state(root / str(count))
        rests.append(loop(job, manager.epochs(loader, 3), []))
    return rests


@pytest.mark.parametrize(
    ("backend", "kind"), [("ddp", "shuffled"), pytest.param("zero2", "workers", marks=pytest.mark.wider)]
)
def test_every_save_resumes_as_a_plain_loop_goes_on(tmp_path, backend, kind):
    events = run_ranks(plain, 2, backend, kind, None)
    assert run_ranks(unbroken, 2, backend, kind, tmp_path, None) == events
    counts = range(1, len(events[0]) + 1)
    assert run_ranks(resumed, 2, backend, kind, tmp_path, counts) == [[own[n:] for n in counts] for own in events]


def test_leaving_the_inner_loop_ends_the_epoch(tmp_path):
    assert run_ranks(unbroken, 2, "ddp", "shuffled", tmp_path, 2) == run_ranks(plain, 2, "ddp", "shuffled", 2)


def without_with(root, number, has_handler=False, goes_on=True):
    preemption._LEAST_PATIENCE_SECONDS = 0.1 if not goes_on else 30
    job, handled = Job("zero2"), []
    if has_handler:
        signal.signal(number, lambda *_: handled.append(1))
    manager = CheckpointManager(job.accelerator, root)
    for step in range(1, 5):
        job.train(1)
        if step == 2 and job.rank == 1:
            os.kill(os.getpid(), number)
            time.sleep(0 if goes_on else 30)
        manager.save_if_due()
    return handled


def test_signals_save_without_with(tmp_path):
    run_ranks(without_with, 2, tmp_path / "usr1", signal.SIGUSR1)
    with pytest.raises(RanksFailed, match=r"exit codes \[143, 143\]"):
        run_ranks(without_with, 2, tmp_path / "term", signal.SIGTERM, grace=20)
    assert [[each.step for each in accel_ckpt.ls(tmp_path / name)] for name in ("usr1", "term")] == [[3], [3]]


def test_the_scripts_own_handler_keeps_its_signal(tmp_path):
    assert run_ranks(without_with, 2, tmp_path, signal.SIGTERM, has_handler=True) == [[], [1]]


def test_sigterm_ends_a_job_that_has_left_its_loop(tmp_path):
    with pytest.raises(RanksFailed, match=r"exit codes \[-9, 143\]"):
        run_ranks(without_with, 2, tmp_path, signal.SIGTERM, goes_on=False, deadline=20)
