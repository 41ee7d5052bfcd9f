"""Where a run stands in its data, and going on from there as if it had never stopped.

An epoch's order is drawn again from the random states that it began with, and the seen part is passed over. The
states are then put back as they were, twice over: Accelerate had already fetched the next batch when the save came.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import torch
import xxhash

from accel_ckpt import versions
from accel_ckpt.errors import UsageError
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.loaders import Loader

States = dict[str, Any]
T = TypeVar("T")


@dataclass
class Position:
    """One rank's. It is saved as a plain dict, so its fields are part of the checkpoint's format."""

    epoch: int = 0
    samples: int = 0
    """Seen by all ranks in all epochs."""
    offset: int = 0
    """Samples of this epoch that were seen with another number of ranks or another batch size."""
    batches: int = 0
    """Taken in this epoch since then."""
    world: int = 0
    stride: int = 0
    shuffle: States | None = None
    """The loader's generators: at the epoch's start if it has begun, else at the save."""
    start: States | None = None
    """The global generators at the epoch's start; None if it has not begun."""
    fetch: States | None = None
    """The global generators when the next batch was fetched ahead."""
    first: str | None = None
    """A digest of the epoch's first indices, to notice an order that does not come again."""
    loader_state: States | None = None
    uncounted: int = 0
    """Batches that we passed over behind a stateful loader's back."""

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, self.samples)

    def for_another_rank(self) -> "Position":
        """What holds for the whole job, without what only the rank that saved it could use."""
        return replace(self, fetch=None, first=None, loader_state=None)


def from_saved(kind: type[T], saved: dict[str, Any]) -> T:
    """Without the fields that a later release has added."""
    return kind(**{name: value for name, value in saved.items() if name in kind.__annotations__})


def position_file(rank: int) -> str:
    return f"run_state/position_{rank}.pt"


def read_position(verified: VerifiedCheckpoint, rank: int, world: int) -> Position | None:
    if not (verified.folder / position_file(0)).is_file() or "run_state" not in verified.names:
        return None
    is_own = verified.world == world and (verified.folder / position_file(rank)).is_file()
    position = from_saved(
        Position, torch.load(verified.folder / position_file(rank if is_own else 0), weights_only=False)
    )
    return position if is_own else position.for_another_rank()


class DataPosition:
    def __init__(self, world: int, device: torch.device) -> None:
        self._world, self._device = world, device
        self._position: Position | None = None
        self._loader: Loader | None = None
        self._random_states: States | None = None

    def snapshot(self) -> Position | None:
        """None if `batches` is not in use."""
        position, loader = self._position, self._loader
        if position is None or loader is None:
            return position
        if position.start is None or loader.has_ended:
            position = position.next_epoch() if position.start else position
            position = replace(position, shuffle=loader.shuffle_state())
        return replace(
            position, loader_state=loader.outer.state_dict() if loader.is_stateful and position.samples else None
        )

    def restore(self, position: Position | None) -> None:
        """Call when the checkpoint's random states have been loaded."""
        self._position, self._loader = position, None
        self._random_states = rng.capture(self._device) if position else None

    def batches(self, loader: Loader, epochs: int | None) -> Iterator[Any]:
        if self._loader and self._position:
            if self._position.start and self._loader.outer is not loader.outer:
                raise UsageError(
                    "batches() keeps one position, the training loader's. Loop over other loaders directly."
                )
            if epochs is not None and self._position.epoch >= epochs:
                raise UsageError(f"The run has had its {epochs} epochs: `epochs` counts the whole run, not this call.")
        versions.mend_stateful_loader(loader.outer)
        position, is_fresh = self.snapshot() or Position(), self._position is None
        now, self._random_states = self._random_states or rng.capture(self._device), None
        if (position.world, position.stride) != (self._world, loader.stride):
            offset = position.offset + position.batches * position.stride
            position = replace(position.for_another_rank(), offset=offset, batches=0)
        self._position, self._loader = position, loader
        epoch = _Epoch(loader, position, None, self._device)
        loader.forget_iteration(and_loaded_state=not is_fresh)
        with loader.indices_from(lambda: epoch.indices()):
            if position.start is None and not is_fresh:
                _return_to_epochs_edge(loader, position, now, self._device)
            while epochs is None or position.epoch < epochs:
                epoch = _Epoch(loader, position, now if position.start else None, self._device)
                for batch in epoch.batches():
                    yield batch
                    if self._position is not position:
                        raise UsageError("A checkpoint was loaded inside the loop over batches(). Call it again.")
                if not (position.batches or position.offset):
                    raise UsageError(f"The loader gave no batch in epoch {position.epoch}.")
                position = self._position = position.next_epoch()


def _return_to_epochs_edge(loader: Loader, position: Position, now: States, device: torch.device) -> None:
    has_state = position.loader_state is not None and loader.is_stateful
    if has_state:
        loader.outer.load_state_dict(position.loader_state)
    if has_state or (loader.base.persistent_workers and position.epoch):
        iter(loader.base)  # The unbroken run made this iterator in an earlier epoch, with a seed drawn then.
    loader.restore_shuffle(position.shuffle or {}, mid_epoch=False)
    rng.restore(now, device)


class _Epoch:
    """One pass over the loader, which keeps `position` up to date. `now` is given if it goes on in the middle."""

    def __init__(self, loader: Loader, position: Position, now: States | None, device: torch.device) -> None:
        self._loader, self._position, self._now, self._device = loader, position, now, device
        self._is_running = False

    def batches(self) -> Iterator[Any]:
        loader, position = self._loader, self._position
        position.world, position.stride = loader.world, loader.stride
        loader.set_epoch(position.epoch)
        if self._now and position.loader_state is not None and loader.is_stateful:
            loader.outer.load_state_dict(position.loader_state)
        else:
            position.uncounted = position.batches
        dropped = passed = 0
        if not loader.is_indexed:
            self._begin()
            dropped, passed = self._stream_prefix()
        elif not self._now:  # Under dispatch only rank 0's sampler ever starts.
            position.start, position.shuffle = rng.capture_host(), loader.shuffle_state()
        self._is_running = True
        with loader.stream_without_first(dropped):
            source = iter(loader.outer)
            if passed:
                next(islice(source, passed - 1, None), None)
                self._restore_now()
            for batch in source:
                self._restore_now()
                position.samples += loader.samples_in(batch, position.offset + position.batches * position.stride)
                position.batches += 1
                yield batch
        self._restore_now()

    def _stream_prefix(self) -> tuple[int, int]:
        """The samples to drop from an iterable dataset, and then the batches to read and discard."""
        loader, position = self._loader, self._position
        if loader.reads_one_stream or not position.offset:
            return position.offset, position.uncounted
        logger.warning(
            "This iterable dataset is divided among ranks or workers, and they have changed. "
            "As many samples are passed over as were seen, but they may not be the same ones."
        )
        return 0, position.offset // loader.stride + position.uncounted

    def _begin(self) -> None:
        loader, position = self._loader, self._position
        if self._now and position.start:
            loader.return_to_epochs_start(position.start, position.shuffle or {})
        else:
            position.start, position.shuffle = rng.capture_host(), loader.shuffle_state()

    def _restore_now(self) -> None:
        if self._now:
            rng.restore(self._now, self._device)
            self._now = None

    def indices(self) -> Iterator[Any]:
        """The loader asks for each batch of indices just before it fetches it, unless it has workers."""
        loader, position = self._loader, self._position
        if not self._is_running:
            return
        self._begin()
        unseen, fetch = position.batches * loader.fetches, position.fetch
        for number, indices in enumerate(loader.indices(position.offset)):
            if number == 0:
                self._check_order(indices)
            if number >= unseen and number % loader.fetches == 0 and not loader.base.num_workers:
                if number == unseen and fetch and loader.is_prepared:
                    rng.restore_host(fetch)
                else:
                    self._restore_now()
                position.fetch = rng.capture_host()
            if number >= position.uncounted * loader.fetches:
                yield indices

    def _check_order(self, indices: Any) -> None:
        digest = xxhash.xxh3_64_hexdigest(repr(indices).encode())
        if self._position.first not in (None, digest):
            logger.warning(
                f"The sampler does not give epoch {self._position.epoch} the order that it had, so some samples "
                "will be repeated and others skipped. Check that the dataset is the same, and that the sampler "
                "draws from the global generators, from its `generator`, or from the epoch given to `set_epoch`."
            )
        self._position.first = digest
