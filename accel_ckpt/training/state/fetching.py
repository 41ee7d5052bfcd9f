"""The part of a loader's position that lies where its batches are made: in each worker, or else in the rank."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, _DatasetKind, get_worker_info

from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng, shuffle_buffer
from accel_ckpt.training.state.leaves import leaves
from accel_ckpt.training.state.loaders import Generators, is_shard, unsharded
from accel_ckpt.training.state.values import of_value

_DIGESTED_ELEMENTS = 4096
_MOST_DATASETS = 10_000
"""A container with more items holds the data itself."""


@dataclass
class Start:
    """Where one worker goes on."""

    generators: bytes | None = None
    state: bytes | None = None
    has_ended: bool = False


class Report(NamedTuple):
    """What comes with each batch, as it was after that batch."""

    worker: int
    generators: bytes
    state: bytes | None
    """The dataset's, at intervals."""
    counts: dict[str, int]
    """The whole numbers in the attributes of a dataset that has a state."""


class Fetcher:
    """Stands in for torch's, and sends a `Report` with each batch."""

    def __init__(self, stock: Any, generators: Generators, start: Start, interval: int, is_reused: bool) -> None:
        """An `interval` of 0 asks for no state. A dataset that `is_reused` will be read again in the next epoch."""
        self._stock, self._generators, self._start = stock, generators, start
        self._interval, self._is_reused = interval, is_reused
        self._dataset = unsharded(stock.dataset)
        self._parts = _datasets_in(self._dataset) if interval else []
        self._count = 0
        self._unloaded: _Unloaded | None = None
        self._keeps_start = False

    def fetch(self, indices: Any) -> tuple[Any, Report]:
        if not self._count:
            self._go_to_start(indices)
        batch = self._stock.fetch(indices)
        self._count += 1
        state = self._state() if self._interval and self._count % self._interval == 0 else None
        worker = get_worker_info()
        counts = _counts_in(self._parts)
        return batch, Report(worker.id if worker else 0, rng.packed(self._generators.capture()), state, counts)

    def end_epoch(self) -> None:
        if self._keeps_start:
            self.undo()

    def undo(self) -> None:
        """Takes the dataset back to where it stood before its state was loaded."""
        if self._unloaded:
            self._unloaded.restore()
            self._unloaded = None

    def _state(self) -> bytes | None:
        try:
            return pickle.dumps(self._dataset.state_dict())
        except Exception as error:
            logger.warning(f"The dataset's state_dict() cannot be saved, so a resume will read it anew: {error!r}")
            self._interval = 0
            return None

    def _go_to_start(self, indices: Any) -> None:
        start, stock = self._start, self._stock
        if start.state:
            if self._is_reused:
                self._unloaded = _Unloaded(self._dataset)
            self._load(start.state, indices)
        if start.has_ended:
            stock.ended = True

    def _load(self, state: bytes, indices: Any) -> None:
        stock, dataset = self._stock, self._dataset
        if is_shard(stock.dataset):  # It pads its last batch with samples of its first, so it must have had that.
            shard = stock.dataset
            first = list(islice(dataset, shard.batch_size * (1 if shard.split_batches else shard.num_processes)))
            with patched(shard, dataset=_one_after_another(first, dataset)):
                stock.dataset_iter = iter(shard)
                stock.fetch(indices)
        if self._is_reused:
            self._keeps_start = self._starts_there_again(state, indices)
        dataset.load_state_dict(pickle.loads(state))
        if not is_shard(stock.dataset):
            stock.dataset_iter = iter(dataset)
        self._restore_generators()

    def _starts_there_again(self, state: bytes, indices: Any) -> bool:
        """Some datasets begin every later pass at the place that was loaded, and not only the next."""
        if "_starting_state_dict" in vars(self._dataset):  # Those of `datasets` do, and each trial costs a seek.
            return True
        self._dataset.load_state_dict(pickle.loads(state))
        stock, digests = self._stock, []
        with suppress(StopIteration):
            for _ in range(2):
                self._restore_generators()
                trial = type(stock)(self._dataset, stock.auto_collation, stock.collate_fn, False)
                digests.append(digest(trial.fetch(indices)))
        return len(digests) == 2 and digests[0] == digests[1]

    def _restore_generators(self) -> None:
        if self._start.generators:
            self._generators.restore(pickle.loads(self._start.generators))


def _one_after_another(first: list[Any], dataset: Any) -> Iterator[Any]:
    yield from first
    yield from dataset


def _datasets_in(dataset: Any) -> list[Any]:
    """Itself, and the datasets and the objects with a state that it holds, each once."""
    found, seen = [dataset], {id(dataset)}
    for holder in found:
        for value in getattr(holder, "__dict__", {}).values():
            for part in _first_items(value):
                if id(part) not in seen and (isinstance(part, Dataset) or hasattr(type(part), "load_state_dict")):
                    found.append(part)
                    seen.add(id(part))
    return [each for each in found if hasattr(each, "__dict__")]


def _first_items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return islice(value.values() if isinstance(value, dict) else value, _MOST_DATASETS)
    return [value]


def _counts_in(parts: list[Any]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for number, part in enumerate(parts):
        place = f"{type(part).__name__}{f' {number}' if number else ''}"
        counts |= {f"{place}.{name}": value for name, value in vars(part).items() if type(value) is int}
    return counts


class _Unloaded:
    """A dataset's state, and its attributes too: a state need not say where the next pass begins."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._state = dataset, pickle.dumps(dataset.state_dict())
        self._attributes = [(part, dict(vars(part))) for part in _datasets_in(dataset)]

    def restore(self) -> None:
        self._dataset.load_state_dict(pickle.loads(self._state))
        for owner, attributes in self._attributes:
            vars(owner).update(attributes)


class WorkerSetup:
    """A `worker_init_fn` that gives its worker our fetcher. torch makes a new one for each epoch of a worker."""

    def __init__(self, initialize: Callable[[int], None] | None, starts: dict[int, Start], interval: int, reused: bool):
        self._initialize, self._starts, self._interval, self._is_reused = initialize, starts, interval, reused
        self._fetcher: Fetcher | None = None

    def __call__(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        self._hook = shuffle_buffer.completing() if self._interval else None
        self._create: Callable[..., Any] = _DatasetKind.create_fetcher
        _DatasetKind.create_fetcher = self._create_fetcher  # type: ignore[method-assign]

    def _create_fetcher(self, kind: int, dataset: Any, auto_collation: bool, collator: Any, drop_last: bool) -> Any:
        worker = get_worker_info()
        if worker is None or dataset is not worker.dataset:  # The dataset has a loader inside it.
            return self._create(kind, dataset, auto_collation, collator, drop_last)
        if self._fetcher:
            self._fetcher.end_epoch()
        generators, start = Generators(dataset, collator), self._starts.pop(worker.id, Start())
        if start.generators and not start.state:  # A dataset's `__iter__` may draw at once.
            generators.restore(pickle.loads(start.generators))
            start.generators = None
        stock = self._create(kind, dataset, auto_collation, collator, drop_last)
        self._fetcher = Fetcher(stock, generators, start, self._interval, self._is_reused)
        return self._fetcher


def digest(batch: Any) -> int:
    """Of a large tensor, it takes elements at even distances."""
    found = xxhash.xxh3_64()
    for leaf in leaves(batch):
        found.update(_content_of(leaf))
    return found.intdigest()


def _content_of(leaf: Any) -> bytes:
    if leaf is None or isinstance(leaf, str | int | float):
        return ascii(leaf).encode()
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
        some = leaf.detach().flatten()[:: leaf.numel() // _DIGESTED_ELEMENTS | 1]
        return some.to("cpu", copy=True, memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.flat[:: leaf.size // _DIGESTED_ELEMENTS | 1].tobytes()
    try:
        return ascii(of_value(leaf)).encode()
    except Exception:  # It cannot be pickled. If its text holds an address, a resume reads the stream anew.
        return ascii(leaf).encode()
