"""A sampler's own generators go on as in an unbroken run, from each place in an epoch."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

from accel_ckpt import CheckpointManager
from tests.support.data import Indexed, indices_of
from tests.support.jobs import Job
from tests.support.ranks import logged, run_ranks

COUNT, EPOCHS = 8, 3


class Own(data.Sampler):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return COUNT

    def __iter__(self):
        for _ in range(COUNT):
            if isinstance(self.source, torch.Generator):
                yield int(torch.randint(COUNT, (), generator=self.source))
            else:
                yield int(self.source.random() * COUNT)


class Mixed(Own):
    def __init__(self, samplers):
        self.samplers = samplers

    def __iter__(self):
        return (sum(drawn) % COUNT for drawn in zip(*self.samplers, strict=True))


class Batches:
    batch_size, drop_last = 2, False

    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return COUNT // 2

    def __iter__(self):
        return (self.rng.sample(range(COUNT), 2) for _ in range(len(self)))


def seeded():
    return torch.Generator().manual_seed(3)


def weighted():
    return data.WeightedRandomSampler([1] * COUNT, COUNT, generator=seeded())


ORDERS = {
    "shuffled": lambda: {"shuffle": True, "generator": seeded()},
    "random": lambda: {"sampler": data.RandomSampler(range(COUNT), generator=seeded())},
    "weighted": lambda: {"sampler": weighted()},
    "torch": lambda: {"sampler": Own(seeded())},
    "numpy": lambda: {"sampler": Own(np.random.default_rng(3))},
    "nested": lambda: {"sampler": Mixed([weighted(), Own(np.random.RandomState(3))])},
    "batches": lambda: {"batch_sampler": Batches(), "batch_size": 1},
}


def wrong_resumes(root, backend, is_prepared):
    job, wrong = Job(backend), []

    def batches(order, resume=None):
        loader = data.DataLoader(Indexed(COUNT), **{"batch_size": 2} | ORDERS[order]())
        loader = job.accelerator.prepare(loader) if is_prepared else loader
        with CheckpointManager(job.accelerator, unsharded=False) as manager:
            if resume:
                manager.load_state(root / f"{order}-{resume}")
            for count, batch in enumerate(manager.batches(loader, epochs=EPOCHS), 1):
                yield indices_of(batch)
                if not resume and count in stops:
                    manager.save_state(root / f"{order}-{count}")

    length = COUNT // 2 // job.world
    stops = (length, length + 1)
    for order in ORDERS:
        unbroken = list(batches(order))
        assert unbroken[:length] != unbroken[length : 2 * length]
        wrong += [(order, stop) for stop in stops if list(batches(order, stop)) != unbroken[stop:]]
    return wrong, [line for line in logged if line.startswith("WARNING")]


@pytest.mark.parametrize(
    ("backend", "is_prepared"),
    [
        ("single", True),
        pytest.param("single", False, marks=pytest.mark.wider),
        pytest.param("ddp", True, marks=pytest.mark.wider),
    ],
)
def test_the_order_is_that_of_an_unbroken_run(tmp_path, backend, is_prepared):
    world = 1 if backend == "single" else 2
    assert run_ranks(wrong_resumes, world, tmp_path, backend, is_prepared) == [([], [])] * world


def by_a_ranks_own_generator(root, backend):
    job = Job(backend)
    loader = data.DataLoader(Indexed(COUNT), batch_size=2, sampler=Own(random.Random(job.rank)))
    with CheckpointManager(job.accelerator, root, unsharded=False) as manager:
        epochs = 2 if manager.resume() else 1
        seen = [indices_of(batch) for batch in manager.batches(loader, epochs=epochs)]
        if epochs == 1:
            manager.save_state()
    return seen


def test_more_ranks_do_not_all_get_one_ranks_generator(tmp_path):
    run_ranks(by_a_ranks_own_generator, 1, tmp_path, "single")
    first, second = run_ranks(by_a_ranks_own_generator, 2, tmp_path, "ddp")
    assert first != second and len(first) == len(second) == COUNT // 2


class ShufflesBlocks(data.IterableDataset):
    def __init__(self, has_its_own):
        self.has_its_own = has_its_own

    def __iter__(self):
        generator = seeded() if self.has_its_own else None
        for first in range(0, 48, 16):
            yield from (first + torch.randperm(16, generator=generator)).tolist()


def stream_resumed(root, has_its_own):
    job = Job("single")

    def batches(is_resuming):
        loader = job.accelerator.prepare(data.DataLoader(ShufflesBlocks(has_its_own), batch_size=4))
        with CheckpointManager(job.accelerator, unsharded=False) as manager:
            if is_resuming:
                manager.load_state(root / "step")
            for count, batch in enumerate(manager.batches(loader, epochs=1), 1):
                yield batch.tolist(), torch.rand(()).item()
                if count == 5 and not is_resuming:
                    manager.save_state(root / "step")

    return list(batches(False))[5:] == list(batches(True)), sum("may not be exact" in line for line in logged)


@pytest.mark.parametrize(("has_its_own", "outcome"), [(True, (True, 0)), (False, (False, 1))])
def test_a_stream_that_does_not_come_again_is_named(tmp_path, has_its_own, outcome):
    assert run_ranks(stream_resumed, 1, tmp_path, has_its_own) == [outcome]
