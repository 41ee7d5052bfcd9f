"""A loader's batches below Accelerate, with the record that lets a resume go straight to a place in an epoch.

Workers take turns, so a place to go on from is a mark between two rounds. A dataset's state may be incomplete. So a
stream goes on from a mark some batches back, and that counts only if those batches come again as they were,
and the numbers that reading changes in the dataset's attributes do too.
"""

import copy
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.fetching import Fetcher, Start, WorkerSetup, digest
from accel_ckpt.training.state.loaders import Loader

_COMPARED = 32
"""The fewest batches that must come again, and about the distance between a stream's marks."""


@dataclass
class Trail:
    """Of one epoch, by the underlying loader's count of batches. Its fields are part of the checkpoint's format."""

    workers: int
    seed: torch.Tensor | None = None
    """The state of the generator that the workers' seed was drawn from."""
    first: dict[int, bytes] = field(default_factory=dict)
    """Each persistent worker's generators at the epoch's start."""
    latest: dict[int, bytes] = field(default_factory=dict)
    """Each worker's generators after its last batch."""
    is_persistent: bool = False
    marks: dict[int, dict[int, tuple[bytes, bytes | None]]] = field(default_factory=dict)
    """The generators and the dataset's state in each worker that had not ended."""
    recent: dict[int, tuple[int, bytes | None]] = field(default_factory=dict)
    """A stream's last batches: a digest, and the rank's generators before it if it drew from them."""
    counts: dict[int, dict[str, int]] = field(default_factory=dict)
    """After each of those batches: the numbers in the dataset's attributes that have changed since its first."""
    head: list[bytes] = field(default_factory=list)
    """The first batches, from which a dispatcher pads the last."""

    def copy(self) -> "Trail":
        return Trail(**{name: copy.copy(value) for name, value in vars(self).items()})

    def next_epoch(self) -> "Trail | None":
        if not self.is_persistent:
            return None
        return Trail(self.workers, self.seed, dict(self.latest), dict(self.latest), True)


class Feed:
    """For one epoch. It goes on with `trail`, and adds to it."""

    def __init__(self, loader: Loader, trail: Trail, epoch: int) -> None:
        self._loader, self._base, self._trail, self._epoch = loader, loader.base, trail, epoch
        self._interval = 0
        if loader.is_plain and loader.has_dataset_state:
            self._interval = math.ceil(_COMPARED / max(trail.workers, 1))
        self._is_watched = bool(self._interval or trail.is_persistent or (trail.workers and loader.is_indexed))
        self._starts = {worker: Start(generators) for worker, generators in trail.first.items()}
        self.first = 0
        """The number of the first batch that the underlying loader is to make."""
        self.ahead: tuple[int, Any] | None = None
        """The batch of a stream that Accelerate has fetched ahead, with its number."""
        self._wanted, self._has_head = 0, False
        self._fetcher: Fetcher | None = None
        self._under_way: Iterator[Any] | None = None
        self._counts: dict[str, int] = {}
        """All the numbers in the dataset's attributes, after the last batch."""
        self._saved_counts, self._is_read_anew = dict(trail.counts), False

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.end_epoch()
        self._fetcher = self._under_way = self.ahead = None  # The dataset's iterator may hold files and threads.

    def batches(self) -> Iterator[Any]:
        """The loader's, as the script gets them. Other loops over the loader pass this feed by."""
        if not self._loader.is_plain:
            yield from self._loader.outer
            return
        if not self._loader.is_prepared:
            yield from self._open()
            return
        source = iter(self._loader.outer)
        with patched(self._base, __iter__=self._open):
            first = list(islice(source, 1))
        if first:
            yield first.pop()
            yield from source

    def pass_over(self, batches: int) -> int:
        """Goes as far as it can without Accelerate. Returns how many of `batches()` are then still to be dropped."""
        loader, trail = self._loader, self._trail
        if not batches:
            return 0
        if loader.is_indexed:
            left = 0
            self._go_to_indices(batches * loader.fetches)
        else:
            ahead = (batches + loader.is_prepared) * loader.fetches
            trail.recent = {count: entry for count, entry in trail.recent.items() if count < ahead}
            left = 1 if self._go_to_state((batches - 1) * loader.fetches) else batches
        self._has_head = bool(trail.head and self.first + self._wanted)
        if loader.dispatches and loader.is_plain:  # Only rank 0 reads.
            return int(broadcast_object_list([left + self._has_head])[0])
        return left

    def _go_to_indices(self, count: int) -> None:
        self.first = self._wanted = count
        if marks := [mark for mark in self._trail.marks if mark <= count]:
            self._start_at(max(marks))

    def _go_to_state(self, count: int) -> bool:
        trail = self._trail
        marks = [mark for mark in trail.marks if 0 < mark <= count - _COMPARED and mark in trail.recent]
        if marks and self._interval:
            starts, recorded = self._starts, dict(trail.recent)
            self._start_at(max(marks))
            if (cause := self._replay(count, recorded)) is None:
                if own_rank() == 0:
                    logger.info(
                        f"The stream goes on from its state_dict(), after which {count - self.first} batches came "
                        "again as they were. That does not prove that the state lacks nothing that shows only later."
                    )
                return True
            logger.info(f"The dataset's state_dict() is not used, since {cause}.")
            self._starts, self.first, self._under_way, self._base._iterator = starts, 0, None, None
            if self._fetcher:
                self._fetcher.undo()
        trail.marks, trail.recent, trail.counts, trail.latest = {}, {}, {}, dict(trail.first)
        self._is_read_anew = True
        return False

    def _start_at(self, mark: int) -> None:
        trail, self.first = self._trail, mark
        trail.marks = {mark: trail.marks[mark]}
        self._starts = {}
        if not self._loader.is_indexed:
            self._starts = {worker: Start(trail.latest.get(worker), has_ended=True) for worker in range(trail.workers)}
        self._starts |= {worker: Start(*saved) for worker, saved in trail.marks[mark].items()}
        trail.latest = {worker: start.generators for worker, start in self._starts.items() if start.generators}
        if not trail.workers and (before := trail.recent[mark][1]):
            self._starts[0].generators = before

    def _replay(self, end: int, recorded: dict[int, tuple[int, bytes | None]]) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            self._under_way = self._watched(self._iterator())
            for count in range(self.first, end):
                found = digest(next(self._under_way, None))
                if count in recorded and found != recorded[count][0]:
                    return "the batches that follow it are not those that the run had"
                if difference := self._difference_in_counts(count):
                    return f"it does not give back {difference}"
        except Exception as error:
            return f"going on from it raised {error!r}"
        return None

    def _difference_in_counts(self, count: int) -> str | None:
        for name, saved in self._saved_counts.get(count, {}).items():
            if self._counts.get(name) != saved:
                return f"{name}, which was {saved} and is {self._counts.get(name)} at the same batch"
        return None

    def _open(self) -> Iterator[Any]:
        batches = self._under_way or islice(self._watched(self._iterator()), max(self._wanted - self.first, 0), None)
        self._under_way = None
        if self._has_head:
            return chain(islice(cycle(map(pickle.loads, self._trail.head)), self._loader.fetches), batches)
        return batches

    def _iterator(self) -> Iterator[Any]:
        base, trail = self._base, self._trail
        if not self._is_watched or isinstance(base._iterator, _Workers):
            return type(base).__iter__(base)  # type: ignore[no-any-return]
        if not trail.workers:
            alone = _Alone(base)
            start = self._starts.get(0, Start())
            self._fetcher = Fetcher(alone._dataset_fetcher, self._loader.generators, start, self._interval, True)
            alone._dataset_fetcher = self._fetcher
            return alone
        setup = WorkerSetup(base.worker_init_fn, self._starts, self._interval, trail.is_persistent)
        with patched(base, worker_init_fn=setup, generator=self._seeder()):
            workers = _Workers(base)
        if trail.is_persistent:
            base._iterator = workers
        return workers

    def _seeder(self) -> torch.Generator | None:
        """The loader's generator, as it was when the workers were first started."""
        trail, own = self._trail, self._base.generator
        source = torch.default_generator if own is None else own
        is_again = trail.seed is not None
        if trail.seed is None:
            trail.seed = source.get_state()
        if trail.is_persistent and (is_again or self._epoch):  # The unbroken run draws no seed here.
            return torch.Generator().set_state(trail.seed)
        source.set_state(trail.seed)
        return own  # type: ignore[no-any-return]

    def _watched(self, source: Any) -> Iterator[Any]:
        loader, trail, count = self._loader, self._trail, self.first
        this_round: dict[int, tuple[bytes, bytes | None]] = {}
        first_counts: dict[int, dict[str, int]] = {}
        if loader.is_indexed and self._is_watched:
            trail.marks.setdefault(count, {worker: (generators, None) for worker, generators in trail.latest.items()})
        while True:
            before = self._generators_before(count)
            try:
                batch = next(source)
            except StopIteration:
                return
            if count == len(trail.head) < loader.padding_batches:
                trail.head.append(pickle.dumps(batch))
            if self._is_watched:
                worker, generators, state, self._counts = source.report
                if worker in this_round:
                    self._mark(count, this_round)
                    this_round = {}
                this_round[worker], trail.latest[worker] = (generators, state), generators
                if self._interval:
                    trail.recent[count] = digest(batch), None if before == generators else before
                    self._note_counts(count, first_counts.setdefault(worker, self._counts))
            if loader.is_prepared and not loader.is_indexed:
                self.ahead = count, batch
            count += 1
            yield batch

    def _note_counts(self, count: int, first: dict[str, int]) -> None:
        self._trail.counts[count] = dict(self._counts.items() - first.items())
        if self._is_read_anew and (difference := self._difference_in_counts(count)):
            logger.warning(
                f"The resume may not be exact: reading the epoch again does not give back {difference}. "
                "If the samples depend on it, add it to the dataset's state_dict()."
            )
            self._is_read_anew = False

    def _generators_before(self, count: int) -> bytes | None:
        """Without workers, the training between two batches has drawn from the same generators."""
        if self._trail.workers or not self._interval:
            return None
        if before := self._trail.recent.get(count, (0, None))[1]:
            self._loader.generators.restore(pickle.loads(before))
        return rng.packed(self._loader.generators.capture())

    def _mark(self, count: int, last_round: dict[int, tuple[bytes, bytes | None]]) -> None:
        trail, loader = self._trail, self._loader
        if not (loader.is_indexed or all(state for _, state in last_round.values())):
            return
        trail.marks[count] = last_round
        # A save may come this far behind, since Accelerate fetches ahead.
        needed = count - 3 * loader.fetches - (0 if loader.is_indexed else _COMPARED)
        oldest = max((mark for mark in trail.marks if mark <= needed), default=0)
        trail.marks = {mark: workers for mark, workers in trail.marks.items() if mark >= oldest}
        trail.recent = {number: entry for number, entry in trail.recent.items() if number >= oldest}
        trail.counts = {number: entry for number, entry in trail.counts.items() if number >= oldest}


class _Reporting:
    """Keeps what our fetcher sends with a batch from whoever loops over the loader."""

    def _next_data(self) -> Any:
        batch, self.report = super()._next_data()  # type: ignore[misc]
        return batch


class _Alone(_Reporting, _SingleProcessDataLoaderIter):
    pass


class _Workers(_Reporting, _MultiProcessingDataLoaderIter):
    pass
