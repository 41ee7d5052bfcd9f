"""After a resume, the batches are those of a plain loop, and a dataset that has a state is not read from its start."""

import functools
import io
import multiprocessing
import random
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import DataLoaderConfiguration
from torch.utils import data

from accel_ckpt import CheckpointManager
from accel_ckpt.training.state.loaders import read_and_drop
from tests.support.jobs import Job, seed_everything
from tests.support.marks import wider_cases
from tests.support.ranks import logged, run_ranks

COUNT, EPOCHS = 901, 2
reads = None


def note(row):
    with reads.get_lock():
        reads.value += 1
    return row


def own_part():
    worker = data.get_worker_info()
    return range(COUNT) if worker is None else np.array_split(range(COUNT), [COUNT // 5])[worker.id].tolist()


class Rewinding(data.IterableDataset):
    """Its position goes back to 0 at the end of a pass. Its first worker ends early."""

    position = 0

    def __iter__(self):
        for number in own_part()[self.position :]:
            self.position += 1
            yield note({"n": number})
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class KeepsItsStart(Rewinding):
    start = 0

    def __init__(self):
        self.start = self.position = 0

    def __iter__(self):
        self.position = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["position"]


class ForgetsItsBuffer(KeepsItsStart):
    def __iter__(self):
        rows = super().__iter__()
        while buffer := list(islice(rows, 50)):
            yield from reversed(buffer)


class ForgetsItsCount(KeepsItsStart):
    """What its state lacks shows only in the last samples of a pass."""

    def __iter__(self):
        self.count = 0
        for row in super().__iter__():
            self.count += 1
            yield {"n": -1} if self.count > COUNT - 6 else row


class CannotSay(Rewinding):
    def state_dict(self):
        raise NotImplementedError


class Augmented(data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(3)

    def __len__(self):
        return 301

    def __getitem__(self, index):
        worker = data.get_worker_info()
        drawn = random.random() + np.random.rand() + self.own.random()
        return note({"n": index + drawn + (worker.id + worker.seed % 1000 if worker else 0)})


class Noise:
    def __init__(self, seed):
        self.own = random.Random(seed)

    def __call__(self, number):
        return number + self.own.random()


class Transformed(data.Dataset):
    def __init__(self, seed):
        self.transforms = [Noise(seed), functools.partial(Noise(seed + 1).__call__)]

    def __len__(self):
        return 60

    def __getitem__(self, number):
        for transform in self.transforms:
            number = transform(number)
        return note({"n": number})


class Picture:
    """As an image's, its text holds its address, and not its content."""

    def __init__(self, pixels):
        self.pixels = pixels

    def tolist(self):
        return self.pixels.tolist()


def masked(rows):
    return torch.tensor([[float(row["n"]), torch.rand(()).item()] for row in rows])


def table(first=0):
    import datasets

    return datasets.Dataset.from_dict({"n": range(first, first + COUNT)}).to_iterable_dataset(num_shards=6)


def interleaved():
    import datasets

    parts = [table().shuffle(seed=1, buffer_size=12), table(1000).map(dict).shuffle(seed=2, buffer_size=7)]
    return datasets.interleave_datasets(parts, probabilities=[0.9, 0.1], seed=3).map(note)


def packed():
    rows = table().filter(lambda row: row["n"] % 13).shuffle(seed=1, buffer_size=9)
    return rows.map(lambda some: {"n": some["n"][1:]}, batched=True, batch_size=17).map(note)


DATASETS = {
    "rewinding": Rewinding,
    "keeps its start": KeepsItsStart,
    "forgets its buffer": ForgetsItsBuffer,
    "forgets its count": ForgetsItsCount,
    "cannot say": CannotSay,
    "augmented": Augmented,
    "transformed": lambda: data.Subset(data.ConcatDataset([Transformed(0), Transformed(2)]), range(120)),
    "table": lambda: table().map(note),
    "shuffled table": lambda: table().shuffle(seed=1, buffer_size=30).map(note),
    "shuffled rows": lambda: table().map(note).shuffle(seed=1, buffer_size=9),
    "packed": packed,
    "interleaved": interleaved,
}
READ_ANEW = ("forgets its buffer", "forgets its count", "cannot say")


def build(name, seed, workers=0, persistent=False, prepared=True, in_objects=False, **configuration):
    global reads
    reads = multiprocessing.Value("i")
    job = Job("ddp" if configuration else "single", dataloader_config=DataLoaderConfiguration(**configuration))
    dataset = DATASETS[name]()
    seed_everything(seed)
    options = {"num_workers": workers, "persistent_workers": persistent, "shuffle": name == "augmented"}
    collator = (lambda rows: Picture(masked(rows))) if in_objects else masked
    loader = data.DataLoader(dataset, 2, collate_fn=collator, **options)
    return job, job.accelerator.prepare(loader) if prepared else loader


def step(batch):
    """It draws as dropout does."""
    return batch.tolist(), torch.rand(()).item()


def plain(name, options):
    _, loader = build(name, 0, **options)
    return [[step(batch) for batch in loader] for _ in range(EPOCHS)]


def go_on(name, options, source, saves):
    """Returns the steps, and the samples that were read up to the first. `saves` has folders by number of steps."""
    job, loader = build(name, int(source is not None), **options)
    manager, steps, read = CheckpointManager(job.accelerator, unsharded=False), [], None
    if source:
        manager.load_state(source)
    for batch in manager.batches(loader, EPOCHS):
        read = reads.value if read is None else read
        steps.append(step(batch))
        if len(steps) in saves:
            manager.save_state(saves[len(steps)])
    assert not [line for line in logged if "the batch that the run had next" in line]
    return steps, read


WORKERS, PERSISTENT = {"workers": 2}, {"workers": 2, "persistent": True}
DISPATCHED, SHARDED = {"dispatch_batches": True}, {"dispatch_batches": False}
CASES = {
    "own": ("rewinding", {}),
    "own, unprepared": ("keeps its start", {"prepared": False}),
    "incomplete": ("forgets its buffer", {}),
    "incomplete, showing late": ("forgets its count", {}),
    "own, in objects": ("keeps its start", {"in_objects": True, "prepared": False}),
    "shuffled, workers": ("shuffled table", WORKERS),
    "augmented, persistent": ("augmented", {"workers": 3, "persistent": True}),
}
WIDER_CASES = {
    "incomplete, in objects": ("forgets its buffer", {"in_objects": True, "prepared": False}),
    "transformed, workers": ("transformed", WORKERS),
    "own, persistent": ("keeps its start", PERSISTENT),
    "own, dispatched": ("rewinding", DISPATCHED),
    "packed": ("packed", {}),
    "transformed": ("transformed", {}),
    "own, sharded": ("keeps its start", SHARDED),
    "own, sharded, workers": ("rewinding", SHARDED | WORKERS),
    "incomplete, dispatched, persistent": ("forgets its buffer", DISPATCHED | PERSISTENT),
    "no state, persistent": ("cannot say", PERSISTENT),
    "table": ("table", {}),
    "shuffled": ("shuffled table", {}),
    "shuffled rows, persistent": ("shuffled rows", PERSISTENT),
    "shuffled, dispatched, workers": ("shuffled table", DISPATCHED | WORKERS),
    "shuffled, sharded": ("shuffled table", SHARDED),
    "interleaved": ("interleaved", {}),
    "augmented, workers": ("augmented", WORKERS),
    "augmented, sharded": ("augmented", SHARDED | WORKERS),
    "augmented, dispatched": ("augmented", DISPATCHED | PERSISTENT),
}


@pytest.mark.parametrize("case", [*CASES, *wider_cases(WIDER_CASES)])
def test_a_chain_of_resumes_gives_a_plain_loops_batches(tmp_path, case):
    name, options = (CASES | WIDER_CASES)[case]
    if not isinstance(DATASETS[name], type):
        pytest.importorskip("datasets", "5.2")
    world = 2 if "dispatch_batches" in options else 1
    ranks = run_ranks(plain, world, name, options, deadline=60)
    length, expected = len(ranks[0][0]), [first + second for first, second in ranks]
    late = length - 12
    stops = [0, late, length, length + 1, length + late - 30, length + late]
    for done, stop in zip(stops, [*stops[1:], 0], strict=True):
        source = tmp_path / str(done) if done else None
        results = run_ranks(go_on, world, name, options, source, {stop - done: tmp_path / str(stop)}, deadline=60)
        assert [steps for steps, _ in results] == [steps[done:] for steps in expected], done
        if done in (late, length + late):
            read = max(read for _, read in results)
            assert read > COUNT * 0.9 if name in READ_ANEW else read < (40 if name == "augmented" else 450), done


def test_skipping_shows_a_bar_on_a_terminal(monkeypatch):
    terminal, source = io.StringIO(), iter(range(100))
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    read_and_drop(source, 70, "batches")
    assert next(source) == 70
    assert "Skipping batches" in terminal.getvalue()
    assert "70/70" in terminal.getvalue()
