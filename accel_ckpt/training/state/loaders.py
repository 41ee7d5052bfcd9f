"""The insides of torch's, Accelerate's and torchdata's loaders, as far as going on in mid-epoch needs them."""

import copy
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, get_worker_info

from accel_ckpt.errors import UsageError
from accel_ckpt.progress import progress
from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.makers import parts_with_generators, samplers_in

_STATE_METHODS = ("state_dict", "load_state_dict")
RANKS_OWN = "own "
"""How the name of a sampler's generator begins if no Accelerator shards its order, so that ranks may differ."""


class Loader:
    def __init__(self, loader: Any, topology: Topology) -> None:
        is_adapter = type(loader).__name__ == "UlyssesSPDataLoaderAdapter"
        self.adapter: Any = loader if is_adapter else None
        """Under Ulysses. It hands out each batch of a group of ranks in turn, cut along the sequence."""
        self.outer = loader = loader.dl if is_adapter else loader
        self.base: Any = getattr(loader, "base_dataloader", loader)
        if not isinstance(self.base, DataLoader):
            raise UsageError(f"batches() takes a DataLoader, prepared or not, and not a {type(loader).__name__}.")
        self.is_prepared = self.base is not loader
        self.is_indexed = not isinstance(self.base.dataset, IterableDataset)
        self.is_stateful = hasattr(self.base, "load_state_dict")
        self.dispatches = type(loader).__name__ == "DataLoaderDispatcher"
        # A dispatcher gives each rank its own batch, or under tensor parallelism all ranks the same.
        dispatched = 1 if getattr(loader, "submesh_tp", None) else topology.world
        self.world = world = dispatched if self.dispatches else topology.data_world
        """The ranks that get different batches."""
        self._slot = "sampler" if self.base.batch_sampler is None else "batch_sampler"
        self._indices = getattr(self.base, self._slot)
        if isinstance(self._indices, _StandIn):  # A loop over it is under way.
            self._indices = self._indices._original
        self._is_sharded = type(self._indices).__name__ == "BatchSamplerShard"
        self._batcher = self._indices.batch_sampler if self._is_sharded else self._indices
        self._is_regular = isinstance(self._batcher, BatchSampler) and hasattr(self._batcher, "sampler")
        self._sampler = getattr(self._batcher, "sampler", self._batcher)
        splits = getattr(self._indices, "split_batches", False) or getattr(loader, "split_batches", False)
        self.stride: int = (self._batcher.batch_size if self._is_regular else 1) * (1 if splits else world)
        """Samples that all ranks take in one batch. Under a custom batch sampler, its batches instead."""
        self.fetches = world if self.dispatches and not splits else 1
        """Batches that the underlying loader makes for each one that it hands out."""
        self.generators = Generators(self.base.dataset, self.base.collate_fn)
        kind = type(self.base)
        is_torchs = (kind.__iter__, kind._get_iterator) == (DataLoader.__iter__, DataLoader._get_iterator)
        is_wrapped_anew = self.is_prepared and type(loader).__iter__.__module__ != "accelerate.data_loader"
        self.is_plain: bool = is_torchs and not is_wrapped_anew and getattr(self.base, "in_order", True)
        """Whether torch's own iterator makes its batches, in a fixed order."""
        self.padding_batches = 0
        """The first batches of the underlying loader, whose samples a dispatcher may add to the last."""
        if self.dispatches and world > 1 and not loader._drop_last:
            self.padding_batches = min(math.ceil(world / (self.base.batch_size or 1)), self.fetches)
        dataset = unsharded(self.base.dataset)
        self.has_dataset_state = not self.is_indexed and all(hasattr(dataset, name) for name in _STATE_METHODS)

    @property
    def samples(self) -> int:
        """In one epoch of a prepared loader with an ordinary batch sampler; else 0."""
        is_known = self._is_regular and self.is_indexed and self.is_prepared and hasattr(self._sampler, "__len__")
        return len(self._sampler) if is_known else 0

    @property
    def workers(self) -> tuple[int, bool]:
        """Their number, and whether they outlast an epoch."""
        return self.base.num_workers, bool(self.base.persistent_workers and self.base.num_workers)

    @property
    def has_ended(self) -> bool:
        """Accelerate reads one batch ahead, and so knows when it has handed out the last."""
        return bool(getattr(self.outer, "end_of_dataloader", False))

    def samples_in(self, batch: Any, taken: int) -> int:
        """Over all ranks, without the padding of an epoch's last batch. `taken` is what came before it."""
        if self.samples:
            return max(min(self.stride, self.samples - taken), 0)
        leaves = torch.utils._pytree.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        rows = next((len(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()), None)
        return rows * self.world if rows is not None and (self.has_ended or not self._is_regular) else self.stride

    def pieces_of(self, batch: Any) -> list[Any]:
        """What the script is given in place of one batch. A collective under Ulysses."""
        if self.adapter is None:
            return [batch]
        own, self.adapter.iter = self.adapter.iter, iter([batch])
        try:
            return [next(self.adapter) for _ in range(self.adapter.sp_world_size)]
        finally:
            self.adapter.iter = own

    def set_epoch(self, epoch: int) -> None:
        for part in (self.outer,) if self.is_prepared else (self._batcher, self._sampler, self.base.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _generators(self) -> dict[str, Any]:
        """Those that the order may be drawn from."""
        dataset = self.base.dataset
        owners = {"loader": self.base, "sampler": self._sampler, "dataset": getattr(dataset, "dataset", dataset)}
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        found = {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}
        prefix = "" if self.is_prepared else RANKS_OWN
        for place, sampler in samplers_in(self._batcher).items():
            for name, generator in rng.generators_of(sampler).items():
                if not (rng.is_global(generator) or generator in found.values()):
                    found[f"{prefix}{place}.{name}"] = generator
        return found

    def shuffle_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: rng.state_of(generator) for name, generator in self._generators().items()}
        return state | ({"seed": self._sampler.initial_seed} if hasattr(self._sampler, "initial_seed") else {})

    def restore_shuffle(self, state: dict[str, Any], mid_epoch: bool) -> None:
        """Call with the global generator as it was then. Accelerate gives a sampler its own only on several ranks."""
        if "seed" in state and hasattr(self._sampler, "initial_seed"):
            self._sampler.initial_seed = state["seed"]
        elif type(self._sampler) is RandomSampler:
            if "sampler" in state and self._sampler.generator is None:
                self._sampler.generator = torch.Generator()
            elif "sampler" not in state and self._sampler.generator is not None and mid_epoch:
                self._sampler.generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_().item()))
        for name, generator in self._generators().items():
            if name in state:
                rng.set_state(generator, state[name])

    def forget_iteration(self, and_loaded_state: bool) -> None:
        """Drops an iterator made earlier, which has its own sampler and has perhaps drawn its order."""
        self.base._iterator = None
        if self.is_stateful:
            self.base._initial_iter_for_state_dict = False
            if and_loaded_state:
                self.base.next_iter_state = None

    @contextmanager
    def indices_from(self, source: Callable[[], Iterator[Any]]) -> Iterator[None]:
        """While the block lasts, an indexed loader fetches what `source()` yields."""
        if not self.is_indexed:
            yield
            return
        vars(self.base)[self._slot] = _StandIn(self._indices, source)  # DataLoader forbids setting it.
        try:
            yield
        finally:
            vars(self.base)[self._slot] = self._indices
            if not self.is_stateful:
                self.base._iterator = None  # Persistent workers would go on asking the stand-in.

    def indices(self, offset: int) -> Iterable[Any]:
        """This rank's batches of indices, in an epoch that lacks its first `offset` samples."""
        if not offset:
            return self._indices  # type: ignore[no-any-return]
        own = offset if self.is_prepared else offset // self.world
        if self._is_regular:
            batcher = copy.copy(self._batcher)
            batcher.sampler = _indices_after(self._sampler, own)
        else:
            batcher = _indices_after(self._batcher, own)
        if not self._is_sharded:
            return batcher  # type: ignore[no-any-return]
        shard = copy.copy(self._indices)
        shard.batch_sampler = batcher
        return shard  # type: ignore[no-any-return]

    @property
    def reads_one_stream(self) -> bool:
        """Whether an iterable dataset is read in one order and only then divided, so that a prefix can be dropped."""
        divided_here = self.dispatches or self.world == 1 or is_shard(self.base.dataset)
        return divided_here and self.base.num_workers <= 1

    @contextmanager
    def stream_without_first(self, count: int) -> Iterator[None]:
        holder = self.base.dataset if is_shard(self.base.dataset) else self.base
        dataset = holder.dataset
        if count:
            vars(holder)["dataset"] = (_StatefulTail if self.has_dataset_state else _Tail)(dataset, count)
        try:
            yield
        finally:
            vars(holder)["dataset"] = dataset
            if count and not self.is_stateful:
                self.base._iterator = None  # A persistent worker would drop as many in each epoch.


class Generators:
    """All that making a batch may draw from: the global generators, and the collator's and the dataset's own."""

    def __init__(self, dataset: Any, collator: Any) -> None:
        self._makers: dict[str, Any] = {
            "collator": getattr(collator, "data_collator", collator),  # Trainer wraps it to remove columns.
            "dataset": dataset,
            "inner dataset": getattr(dataset, "dataset", None),
        }
        self._makers |= parts_with_generators(self._makers)

    def private_states(self) -> dict[str, dict[str, Any]]:
        return {
            role: {name: rng.state_of(generator) for name, generator in rng.generators_of(maker).items()}
            for role, maker in self._makers.items()
        }

    def capture(self) -> dict[str, Any]:
        return rng.capture_host() | {"private": self.private_states()}

    def restore(self, states: dict[str, Any]) -> None:
        rng.restore_host(states)
        for role, saved in (states.get("private") or {}).items():
            maker: Any = self._makers.get(role)
            if "generator" in saved and hasattr(maker, "create_rng") and _lacks_its_generator(maker):
                maker.create_rng()  # transformers' collators make theirs with a process's first batch.
            for name, generator in rng.generators_of(maker).items():
                if name in saved:
                    rng.set_state(generator, saved[name])


def _lacks_its_generator(collator: Any) -> bool:
    return collator.generator is None or getattr(collator, "_generator_pid", os.getpid()) != os.getpid()


def is_shard(dataset: Any) -> bool:
    return type(dataset).__name__ == "IterableDatasetShard"


def unsharded(dataset: Any) -> Any:
    return dataset.dataset if is_shard(dataset) else dataset


class _StandIn:
    """Looks like `original` to Accelerate, which sets epochs and reads sizes through it."""

    def __init__(self, original: Any, source: Callable[[], Iterator[Any]]) -> None:
        self._original, self._source = original, source

    def __iter__(self) -> Iterator[Any]:
        return self._source()

    def __len__(self) -> int:
        return len(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the loader gets the original."""
        return operator.getitem, ([self._original], 0)

    def __getattr__(self, name: str) -> Any:
        if name in _STATE_METHODS:  # torchdata then counts what we yield, and skips as many.
            raise AttributeError(name)
        return getattr(self._original, name)


def _indices_after(iterable: Any, count: int) -> _StandIn:
    return _StandIn(iterable, lambda: islice(iterable, count, None))


class _Tail(IterableDataset[Any]):
    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset, self._count = dataset, count

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self.dataset)
        read_and_drop(samples, self._count, "samples")
        yield from samples


class _StatefulTail(_Tail):
    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)
        self._count = 0


def read_and_drop(source: Iterator[Any], count: int, unit: str) -> None:
    """It can take hours, so the first rank shows how far it has come."""
    is_first = get_worker_info() is None and not (distributed.is_initialized() and distributed.get_rank())
    with progress(f"Skipping {unit}", count, is_bytes=False, is_shown=is_first and count > 1) as advance:
        for _ in islice(source, count):
            advance(1)
