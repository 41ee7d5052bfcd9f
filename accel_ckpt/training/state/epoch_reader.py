"""Reads the rest of an epoch from a position, as if the run had never stopped.

An epoch's order is drawn again from the random states that it began with, and the seen part is passed over. The
states are then put back as they were, twice over: Accelerate had already fetched the next batch when the save came.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
import xxhash

from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.feed import Feed, Trail
from accel_ckpt.training.state.fetching import digest
from accel_ckpt.training.state.loaders import Loader, read_and_drop
from accel_ckpt.training.state.position_file import DataPosition, States


class EpochReader:
    """For one loop over a loader. It notes in the position what a later resume needs, but does not count batches."""

    _position: DataPosition
    _feed: Feed

    def __init__(self, loader: Loader, rank: int, device: torch.device, now: States | None) -> None:
        self._loader, self._rank, self._device = loader, rank, device
        self.now = now
        """The random states to go on with, once the seen batches have been passed over."""
        self._is_starting = self._has_feed = False

    def batches(self, position: DataPosition) -> Generator[Any, None, None]:
        loader, self._position = self._loader, position
        loader.set_epoch(position.epoch)
        if self.now and position.loader_state is not None and loader.is_stateful:
            loader.outer.load_state_dict(position.loader_state)
        else:
            position.uncounted = position.batches
        dropped, passed = (0, position.uncounted) if loader.is_indexed else self._begin_stream()
        workers, is_persistent = loader.workers
        position.trail = position.trail or Trail(workers, is_persistent=is_persistent)
        self._feed = feed = Feed(loader, position.trail, position.epoch)
        self._is_starting = self._has_feed = True
        with loader.stream_without_first(dropped), closing(feed):
            for batch in self._unseen(feed.pass_over(passed)):
                self._restore_now()
                self._is_starting = False
                yield batch
        self._restore_now()

    def _unseen(self, seen: int) -> Iterator[Any]:
        if self._loader.is_indexed:
            return islice(self._feed.batches(), seen, None)
        return self._stream(seen)

    def return_to_epochs_edge(self, position: DataPosition) -> None:
        """For a position at which no batch of the epoch has been taken."""
        loader = self._loader
        has_state = position.loader_state is not None and loader.is_stateful
        if has_state:
            loader.outer.load_state_dict(position.loader_state)
        if has_state or (loader.base.persistent_workers and position.epoch and not loader.is_plain):
            iter(loader.base)  # The unbroken run made this iterator in an earlier epoch, with a seed drawn then.
        loader.restore_shuffle(position.shuffle or {}, mid_epoch=False)
        self._restore_now()

    def _begin_order(self) -> None:
        """Records what the epoch's order is drawn from, or returns to that if the epoch had begun."""
        loader, position = self._loader, self._position
        if self.now and position.start:
            if loader.is_indexed:
                rng.restore_host(position.start)
            else:
                loader.generators.restore(position.start)
            loader.restore_shuffle(position.shuffle or {}, mid_epoch=True)
            if loader.is_indexed:  # If the sampler has a generator now, that took one draw.
                rng.restore_host(position.start)
        else:
            position.start, position.shuffle = loader.generators.capture(), loader.shuffle_state()

    def _begin_stream(self) -> tuple[int, int]:
        """Returns the samples to drop from an iterable dataset, and then the batches to read and discard."""
        loader, position = self._loader, self._position
        self._begin_order()
        if loader.reads_one_stream or not position.offset:
            return position.offset, position.uncounted
        logger.warning(
            "This iterable dataset is divided among ranks or workers, and they have changed. "
            "As many samples are passed over as were seen, but they may not be the same ones."
        )
        return 0, position.offset // loader.stride + position.uncounted

    def _stream(self, passed: int) -> Iterator[Any]:
        """Taking the last seen batch makes a prepared loader fetch the first unseen one, which must be as it was."""
        loader, position = self._loader, self._position
        source = self._feed.batches()
        if passed:
            if not self._feed.first:
                self._begin_order()  # A trial of the dataset's state may have drawn.
                if self._rank == 0:
                    logger.info(f"The stream is read again from its start, to skip the batches seen: {passed:,}.")
            read_and_drop(source, passed - 1, "batches")
            if position.fetch:
                loader.generators.restore(position.fetch)
            next(source, None)
            self._check_stream()
            self._restore_now()
        position.fetch = loader.generators.capture()
        for batch in source:
            yield batch
            position.fetch = loader.generators.capture()

    def digest_ahead(self) -> tuple[int, int] | None:
        if not (self._has_feed and self._feed.ahead):
            return None
        number, batch = self._feed.ahead
        return number, digest(batch)

    def _check_stream(self) -> None:
        saved, found = self._position.ahead, self.digest_ahead()
        if self._position.fetch and saved and found and saved[0] == found[0] and saved != found:
            logger.warning(
                "The resume may not be exact: reading the stream again does not give the batch that the run had next. "
                "Check that the data is the same, and that the stream shuffles with a generator of its own."
            )

    def _restore_now(self) -> None:
        if self.now:
            rng.restore(self.now, self._device)
            self._loader.generators.restore(self.now)
            self.now = None

    def indices(self) -> Iterator[Any]:
        """The loader asks for each batch of indices just before it fetches it, unless it has workers."""
        if not self._is_starting:  # Someone else loops over the loader, such as a callback.
            yield from self._loader.indices(0)
            return
        loader, position = self._loader, self._position
        self._begin_order()
        unseen, fetch = position.batches * loader.fetches, position.fetch
        for number, indices in enumerate(loader.indices(position.offset)):
            if number == 0:
                self._check_order(indices)
            if number >= unseen and number % loader.fetches == 0 and not loader.base.num_workers:
                if number == unseen and fetch and loader.is_prepared:
                    loader.generators.restore(fetch)
                else:
                    self._restore_now()
                position.fetch = loader.generators.capture()
            if number >= self._feed.first:
                yield indices

    def _check_order(self, indices: Any) -> None:
        first = xxhash.xxh3_64_hexdigest(repr(indices).encode())
        if self._position.first not in (None, first):
            logger.warning(
                f"The sampler does not give epoch {self._position.epoch} the order that it had, so some samples "
                "will be repeated and others skipped. Check that the dataset is the same, and that the sampler "
                "draws from the global generators, from its `generator`, or from the epoch given to `set_epoch`."
            )
        self._position.first = first
