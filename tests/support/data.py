"""Loaders of each kind, over samples whose first two tokens spell their index."""

import random

import torch
from accelerate import DataLoaderConfiguration
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.jobs import VOCABULARY, Job

COUNT = 26


def sample(index):
    return torch.tensor([index // VOCABULARY, index % VOCABULARY, *((index * n) % VOCABULARY for n in range(3, 8))])


def indices_of(batch):
    return (batch[:, 0] * VOCABULARY + batch[:, 1]).tolist()


class Indexed(data.Dataset):
    def __init__(self, count=COUNT, augment=False):
        self.count, self.augment, self.loaded = count, augment, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded += 1
        tokens = sample(index)
        if self.augment:
            tokens[-1] = torch.randint(VOCABULARY, ())
        return tokens


class Stream(data.IterableDataset):
    def __init__(self, count=COUNT):
        self.count = count

    def __iter__(self):
        return map(sample, random.sample(range(self.count), self.count))


class StatefulStream(data.IterableDataset):
    """Each rank's goes its own way, so only that rank's state can continue it."""

    def __init__(self, rank):
        self.rank, self.drawn, self.end = rank, 0, 14

    def __iter__(self):
        while self.drawn < self.end:
            self.drawn += 1
            yield sample(self.drawn * (self.rank + 1) % 500)
        self.end += 14

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


SETTINGS = {
    "seedable": {"use_seedable_sampler": True},
    "dispatched": {"dispatch_batches": True},
    "split": {"split_batches": True},
    "sharded stream": {"dispatch_batches": False},
    "stateful": {"use_stateful_dataloader": True},
    "stateful workers": {"use_stateful_dataloader": True},
}


def job_with_loader(backend, kind, seed=0, batch_size=2, count=COUNT, dropout=0.2, **options):
    config = DataLoaderConfiguration(**SETTINGS.get(kind, {}))
    job = Job(backend, seed=seed, model={"dropout": dropout}, dataloader_config=config, **options)
    if kind == "stateful stream":
        return job, StatefulDataLoader(StatefulStream(job.rank + seed), batch_size=batch_size)
    if "stream" in kind:
        random.seed(seed)  # A stream that every rank reads must be the same for all.
        return job, job.accelerator.prepare(data.DataLoader(Stream(count), batch_size=batch_size))
    dataset = Indexed(count, augment=kind == "augmented")
    if kind == "unprepared":
        sampler = data.DistributedSampler(dataset, job.world, job.rank)
        return job, data.DataLoader(dataset, batch_size=batch_size, sampler=sampler)
    workers = {"num_workers": 1, "persistent_workers": "persistent" in kind} if "workers" in kind else {}
    generator = torch.Generator().manual_seed(seed) if kind == "own generator" else None
    loader = data.DataLoader(dataset, batch_size=batch_size, shuffle=True, generator=generator, **workers)
    return job, job.accelerator.prepare(loader)
