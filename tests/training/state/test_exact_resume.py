"""After a resume, losses equal those of a plain loop that never heard of us."""

import random
import shutil

import pytest
import torch

from accel_ckpt import CheckpointManager
from tests.support import data, files
from tests.support.data import job_with_loader
from tests.support.marks import needs_zero2_accumulation
from tests.support.ranks import logged, run_ranks

EPOCHS = 3


def plain_loop(backend, kind, accumulate):
    job, loader = job_with_loader(backend, kind, accumulate=accumulate)
    losses = []
    for epoch in range(EPOCHS):
        if kind == "unprepared":
            loader.sampler.set_epoch(epoch)
        losses += [job.step(batch) for batch in loader]
    return losses


def unbroken(root, backend, kind, accumulate):
    job, loader = job_with_loader(backend, kind, accumulate=accumulate)
    losses, saved = [], {}
    with CheckpointManager(job.accelerator, root, every_steps=1, unsharded=False) as manager:
        assert manager.resume() is None
        for batch in manager.batches(loader, epochs=EPOCHS):
            losses.append(job.step(batch))
            if folder := manager.save_if_due():
                saved[len(losses)] = folder
    return losses, saved


def resumed_twice(root, backend, kind, accumulate, folders):
    """From each folder: loads it, saves again at once, then goes on from that for a batch, and again to the end."""
    job, loader = job_with_loader(backend, kind, seed=1, accumulate=accumulate)
    manager = CheckpointManager(job.accelerator, unsharded=False)
    results = []
    for folder in folders:
        manager.load_state(folder)
        manager.load_state(manager.save_state(root / "again"))
        torch.rand(3)
        losses = []
        for batch in manager.batches(loader, epochs=EPOCHS):
            losses.append(job.step(batch))
            if job.accelerator.sync_gradients:
                manager.save_state(root / "again")
                break
        manager.load_state(root / "again")
        results.append(losses + [job.step(batch) for batch in manager.batches(loader, epochs=EPOCHS)])
    assert not [line for line in logged if line.startswith("WARNING")]
    return results


@pytest.mark.parametrize(
    ("backend", "kind", "accumulate"),
    [
        ("zero3", "shuffled", 1),
        pytest.param("zero2", "seedable", 3, marks=[pytest.mark.wider, needs_zero2_accumulation]),
        pytest.param("single", "shuffled", 2, marks=pytest.mark.wider),
        pytest.param("single", "persistent workers", 1, marks=pytest.mark.wider),
        pytest.param("single", "stateful", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "augmented", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "workers", 2, marks=pytest.mark.wider),
        pytest.param("ddp", "own generator", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "dispatched", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "split", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "unprepared", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "stream", 2, marks=pytest.mark.wider),
        pytest.param("ddp", "sharded stream", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "stateful", 1, marks=pytest.mark.wider),
        pytest.param("ddp", "stateful workers", 1, marks=pytest.mark.wider),
        ("ddp", "stateful stream", 1),
    ],
)
def test_losses_equal_an_unbroken_runs(tmp_path, backend, kind, accumulate):
    world, job = 1 if backend == "single" else 2, (backend, kind, accumulate)
    runs = run_ranks(unbroken, world, tmp_path, *job)
    if "stateful" not in kind:  # That loader draws an order when it is prepared, which batches() does not use.
        assert [losses for losses, _ in runs] == run_ranks(plain_loop, world, *job)
    saved, length = runs[0][1], len(runs[0][0]) // EPOCHS
    wanted = (1, length - 1, length, length + 2, 2 * length, EPOCHS * length)
    stops = sorted({min(saved, key=lambda done: abs(done - stop)) for stop in wanted}, reverse=True)
    stops.insert(0, stops.pop(2))  # The first load, into a new process, is from the middle of the second epoch.
    for (losses, _), results in zip(
        runs, run_ranks(resumed_twice, world, tmp_path, *job, [saved[n] for n in stops]), strict=True
    ):
        assert dict(zip(stops, results, strict=True)) == {stop: losses[stop:] for stop in stops}


def where_it_stands(root, **changes):
    job, loader = job_with_loader("ddp", "shuffled", seed=1, **changes)
    manager = CheckpointManager(job.accelerator, root)
    progress = manager.resume()
    next(manager.batches(loader, epochs=EPOCHS))
    return (progress.step, progress.epoch, progress.samples, progress.path.name), loader.dataset.loaded, logged


def test_skipping_loads_no_samples_and_notices_another_order(tmp_path):
    _, saved = run_ranks(unbroken, 2, tmp_path / "all", "ddp", "shuffled", 1)[0]
    shutil.copytree(saved[11], tmp_path / "run/checkpoint-11")
    progress, loaded, _ = run_ranks(where_it_stands, 2, tmp_path / "run")[1]
    assert progress == (11, 1, data.COUNT + 4 * 4, "checkpoint-11")
    assert loaded == 4  # The batch asked for, and the one that Accelerate fetches ahead.
    assert (
        "does not give epoch 1 the order that it had"
        in run_ranks(where_it_stands, 2, tmp_path / "run", count=40)[0][2][-1]
    )


def misuse():
    job, loader = job_with_loader("single", "shuffled")
    manager = CheckpointManager(job.accelerator)
    next(manager.batches(loader))
    with pytest.raises(ValueError, match="keeps one position"):
        next(manager.batches(torch.utils.data.DataLoader([1])))
    assert len(list(manager.batches(loader))) == len(loader) - 1
    with pytest.raises(ValueError, match="counts the whole run"):
        next(manager.batches(loader))


def test_a_loop_that_would_silently_train_less_is_refused():
    run_ranks(misuse, 1)


def evaluating_after_saves(root, backend, kind, resumes=False, **options):
    """Without a root, it is the same script with no manager."""
    job, loader = job_with_loader(backend, kind, seed=int(resumes))
    manager, losses = root and CheckpointManager(job.accelerator, root, unsharded=False, **options), []
    start = manager.resume().step if resumes else 0
    plain = (batch for epoch in range(EPOCHS) for batch in loader.set_epoch(epoch) or loader)
    for batch in manager.batches(loader, epochs=EPOCHS) if manager else plain:
        losses.append(job.step(batch))
        if start + len(losses) in (5, 7):
            if manager:
                manager.save_state()
            if job.rank == 0 or start + len(losses) == 7:
                list(torch.utils.data.DataLoader(data.Indexed(2, augment=True)))
                random.random()
    if manager:
        manager.close()
    return losses


@pytest.mark.parametrize(
    ("backend", "kind", "background"),
    [pytest.param("ddp", "augmented", True, marks=pytest.mark.wider), ("single", "stream", False)],
)
def test_what_is_drawn_after_a_save_stays_drawn_and_a_resume_is_exact(tmp_path, backend, kind, background):
    world, run, mirror = 2 if backend == "ddp" else 1, tmp_path / "run", tmp_path / "mirror"
    plain = run_ranks(evaluating_after_saves, world, None, backend, kind)
    assert run_ranks(evaluating_after_saves, world, run, backend, kind, background=background, mirror=mirror) == plain
    resumed = run_ranks(evaluating_after_saves, world, tmp_path / "new", backend, kind, True, mirror=mirror)
    assert resumed == [losses[7:] for losses in plain]
    shutil.rmtree(run / "checkpoint-7")
    assert run_ranks(evaluating_after_saves, world, run, backend, kind, True, keep_last=1) == [x[5:] for x in plain]
    assert files.names(run) == ["checkpoint-7"]


def warnings_of_a_resume(root):
    evaluating_after_saves(root, "single", "shuffled", True)
    return [line for line in logged if line.startswith("WARNING")]


def test_a_resume_says_that_draws_after_its_save_are_lost(tmp_path):
    run_ranks(evaluating_after_saves, 1, tmp_path, "single", "shuffled")
    assert run_ranks(warnings_of_a_resume, 1, tmp_path) == [[]]
    (draws,) = tmp_path.glob("checkpoint-7/run_state/*.after_*")
    draws.unlink()
    (warning,) = run_ranks(warnings_of_a_resume, 1, tmp_path)[0]
    assert "ended before that batch" in warning
