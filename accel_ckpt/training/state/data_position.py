"""Where a run stands in its data, and going on from there as if it had never stopped.

An epoch's order is drawn again from the random states that it began with, and the seen part is passed over. The
states are then put back as they were, twice over: Accelerate had already fetched the next batch when the save came.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate.state import GradientState

from accel_ckpt import versions
from accel_ckpt.errors import UsageError
from accel_ckpt.training.cluster.ranks import nothing
from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng, shuffle_buffer
from accel_ckpt.training.state.feed import Feed, Trail
from accel_ckpt.training.state.loaders import Loader, read_and_drop
from accel_ckpt.training.state.values import of_value

States = dict[str, Any]
RANK_FILE = "run_state/position_{}.pt"
TRAINER_FILE = "run_state/trainer_position.pt"
_LOADED_INSIDE = (
    "A checkpoint was loaded inside the loop over batches() or epochs(). Start that loop anew after a load."
)

_ENDED_AFTER_SAVE = (
    "This run draws random numbers between a save and the next batch, and the job that saved this checkpoint ended "
    "before that batch. So the numbers from here on may differ from an unbroken run's. Evaluate before saving."
)


@dataclass
class DataPosition:
    """One rank's. It is saved as a plain dict, so its fields are part of the checkpoint's format."""

    epoch: int = 0
    samples: int = 0
    """Seen by all ranks in all epochs."""
    offset: int = 0
    """Samples of this epoch that were seen with another number of ranks or another batch size."""
    batches: int = 0
    """Taken in this epoch since then."""
    pieces: int = 0
    """Taken of the next batch, which Ulysses hands out in several."""
    world: int = 0
    data_world: int = 0
    stride: int = 0
    shuffle: States | None = None
    """The loader's generators: at the epoch's start if it has begun, else at the save."""
    start: States | None = None
    """The global generators at the epoch's start; None if it has not begun."""
    fetch: States | None = None
    """The global generators when the next batch was fetched ahead."""
    private: States | None = None
    """The collator's and the dataset's own generators at the save. `start` and `fetch` hold theirs under this name."""
    first: str | None = None
    """A digest of the epoch's first indices, to notice an order that does not come again."""
    loader_state: States | None = None
    uncounted: int = 0
    """Batches that we passed over behind a stateful loader's back."""
    steps_to_skip: int = 0
    """Optimizer steps whose batches are still to be drawn and dropped."""
    has_end_to_run: bool = False
    """Whether the script had yet to run its code for the end of the epoch before this."""
    trail: Trail | None = None
    device_index: int | None = None
    """Of this rank's GPU, which Trainer's file of random states does not name."""
    steps_per_batch: int = 0
    """The most that `save_if_due` has followed on one batch; 0 until a batch has ended."""
    draws_after_saves: bool = False
    """Whether this rank has drawn between a save and the next batch. It then adds its generators to each save."""

    @property
    def seen(self) -> int:
        """Samples of this epoch."""
        return self.offset + self.batches * self.stride

    @property
    def has_begun(self) -> bool:
        return bool(self.seen or self.pieces)

    def next_epoch(self) -> "DataPosition":
        fresh = DataPosition(self.epoch + 1, self.samples, 0, 0, 0, self.world, self.data_world, self.stride)
        trail = self.trail.next_epoch() if self.trail else None
        fresh.steps_per_batch, fresh.draws_after_saves = self.steps_per_batch, self.draws_after_saves
        return replace(fresh, steps_to_skip=self.steps_to_skip, trail=trail)

    def for_another_rank(self) -> "DataPosition":
        """What holds for the whole job, without what only the rank that saved it could use."""
        shared = replace(self, fetch=None, private=None, first=None, loader_state=None)
        return replace(shared, trail=None, device_index=None, draws_after_saves=False)


def read_position(folder: Path, saved_world: int, topology: Topology) -> DataPosition | None:
    """From this rank's file, or else from what holds for the whole job: another rank's file, or Trainer's."""
    own = RANK_FILE.format(topology.rank) if saved_world == topology.world else None
    for name in (own, *map(RANK_FILE.format, range(saved_world)), TRAINER_FILE):
        if name and (folder / name).is_file():
            saved = torch.load(folder / name, weights_only=False)
            position = DataPosition(**{key: saved[key] for key in saved.keys() & DataPosition.__annotations__})
            position.trail = Trail(**saved["trail"]) if saved.get("trail") else None
            return position if name == own else position.for_another_rank()
    return None


class DataTracker:
    """Hands out a loader's batches and keeps their position, for the manager and for Trainer."""

    _position: DataPosition
    _loader: Loader
    _feed: Feed

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._topology, self._device = topology, device
        self.on_draws: Callable[[States, int], None] | None = None
        """Is given the generators at the next batch, if they have moved since so many saves."""
        self.on_batch: Callable[[], None] | None = None
        self.fetches = 0
        """Rises when `batches` or `epochs` goes to the loader for a batch, and when it hands one out."""
        self.go_on_from(None)

    def restore(self, folder: Path | None, saved_world: int) -> None:
        """Call when the checkpoint's random states have been loaded. Without a folder, forgets the position."""
        self.go_on_from(read_position(folder, saved_world, self._topology) if folder else None)

    def go_on_from(self, position: DataPosition | None) -> None:
        """As `restore`, for a position that has been read."""
        self._position, self._has_position = position or DataPosition(), position is not None
        self._has_loader = self._has_ended = self._is_starting = False
        self._now = rng.capture(self._device) if position else None
        """The random states to go on with, once the seen batches have been passed over."""
        self._at_saves: list[States] = []
        """The generators at each save since the last batch."""
        self._loops_by_epoch = False
        self._lacks_later_draws = self._position.draws_after_saves
        self._holder: int | None = None
        """The thread that has been given a batch, and has not yet asked for the next."""
        self._steps_on_batch = 0
        self._dropped = 0
        """Batches of the step that is being skipped."""

    def take_later_draws(self, states: States) -> None:
        """After `restore`: the generators as the saved run had them at its next batch."""
        if self._has_position:
            self._now, self._position.private = states, states["private"]
            self._lacks_later_draws = False

    def skip(self, steps: int) -> None:
        """After `restore`: has `batches` pass over the data of this many optimizer steps."""
        if self._has_position:
            self._position.steps_to_skip += steps
        elif steps and self._topology.rank == 0:
            logger.warning(
                f"The data of {steps} steps is not skipped: the checkpoint has no data position. "
                "Loop over batches(), or skip that data in the script."
            )

    def snapshot(self) -> DataPosition | None:
        """None if no loader has been followed and no position restored."""
        position = self._position
        if self._has_ended:
            position = replace(position.next_epoch(), has_end_to_run=self._loops_by_epoch)
        if not self._has_loader:
            return replace(position) if self._has_position else None
        state = self._loader.outer.state_dict() if self._loader.is_stateful and position.samples else None
        shuffle = position.shuffle if position.has_begun else self._loader.shuffle_state()
        private, trail = self._loader.generators.private_states(), position.trail.copy() if position.trail else None
        return replace(position, shuffle=shuffle, private=private, loader_state=state, trail=trail)

    def files(self) -> dict[str, States]:
        """What this rank must `torch.save`, by name. Call it as the random states are saved."""
        if self._has_loader:
            self._at_saves.append(self._generators())
        position = self.snapshot()
        if position is None:
            return {}
        position.draws_after_saves &= self._has_loader  # Else nothing will add them.
        if self._device.type != "cpu":
            position.device_index = rng.index_of(self._device)
        trail = vars(position.trail) if position.trail else None
        return {RANK_FILE.format(self._topology.rank): vars(position) | {"trail": trail}}

    def note_step(self) -> int:
        """Returns how many have been noted on the batch that this thread holds; 0 if it holds none."""
        if self._holder != threading.get_ident():
            return 0
        self._steps_on_batch += 1
        return self._steps_on_batch

    @property
    def steps_per_batch(self) -> int:
        return self._position.steps_per_batch

    @property
    def has_had_its_steps(self) -> bool:
        """Whether the batch that this thread holds has had as many as the earlier ones."""
        return self._holder == threading.get_ident() and 0 < self._position.steps_per_batch == self._steps_on_batch

    def note_draws(self) -> None:
        """Before the first batch after a save. A resumed run does not run the code that has followed the save."""
        at_saves, self._at_saves = self._at_saves, []
        if at_saves and self.on_draws:
            now = self._generators()
            self._position.draws_after_saves |= of_value(at_saves[0]) != of_value(now)
            if self._position.draws_after_saves:
                self.on_draws(now, len(at_saves))
        if self.on_batch:
            self.on_batch()

    def _generators(self) -> States:
        return rng.capture(self._device) | {"private": self._loader.generators.private_states()}

    def batches(self, raw_loader: Any, epochs: int | None, after_batch: Callable[[], None] = nothing) -> Iterator[Any]:
        """From the next unseen batch, until the whole run has had `epochs`. `after_batch` may save."""
        with closing(self.epochs(raw_loader, epochs, after_batch, is_by_epoch=False)) as loop:
            for _, batches in loop:
                yield from batches

    def epochs(
        self, raw_loader: Any, epochs: int | None, after_batch: Callable[[], None] = nothing, is_by_epoch: bool = True
    ) -> Generator[tuple[int, Iterator[Any]], None, None]:
        """The same, with each epoch's number."""
        loader = Loader(raw_loader, self._topology)
        if self._has_loader and self._position.seen and self._loader.outer is not loader.outer:
            raise UsageError("batches() keeps one position, the training loader's. Loop over other loaders directly.")
        if self._has_loader and epochs is not None and self._position.epoch >= epochs:
            raise UsageError(f"The run has had its {epochs} epochs: `epochs` counts the whole run, not this call.")
        if self._lacks_later_draws and not self._position.has_end_to_run and self._topology.rank == 0:
            logger.warning(_ENDED_AFTER_SAVE)
        self._lacks_later_draws = False
        with self.following(loader):
            self._loops_by_epoch = is_by_epoch
            if self._position.has_end_to_run and is_by_epoch:
                yield self._position.epoch - 1, self._no_batches(rng.capture(self._device))
                self.note_draws()
            self._position.has_end_to_run = False
            while epochs is None or self._position.epoch < epochs:
                position = self._position
                with closing(self._unseen_batches(after_batch)) as batches:
                    yield position.epoch, batches
                if not self._has_loader:
                    raise UsageError(_LOADED_INSIDE)
                if self._position is position:  # The script has left its inner loop early.
                    self._at_saves = []
                    self.end_epoch()
                self.note_draws()

    def _no_batches(self, states: States) -> Iterator[Any]:
        """The unbroken run did not run the code for the epoch's start again."""
        rng.restore(states, self._device)
        self._position.has_end_to_run = False
        yield from ()

    def _unseen_batches(self, after_batch: Callable[[], None]) -> Generator[Any, None, None]:
        position, gradient_state = self._position, GradientState()
        self.fetches += 1
        for batch in self.rest_of_epoch():
            self._at_saves = []
            if self._skips_batch(gradient_state.num_steps, gradient_state.sync_with_dataloader):
                continue
            self._holder, self._steps_on_batch = threading.get_ident(), 0
            self.fetches += 1
            try:
                yield batch
            finally:
                self._holder = None
                position.steps_per_batch = max(position.steps_per_batch, self._steps_on_batch)
            if self._position is not position:
                raise UsageError(_LOADED_INSIDE)
            after_batch()
            self.note_draws()
            self.fetches += not self._has_ended
        if not position.seen:
            raise UsageError(f"The loader gave no batch in epoch {position.epoch}.")
        self.end_epoch()

    def _skips_batch(self, accumulation: int, epoch_ends_step: bool) -> bool:
        """Whether the batch just taken belongs to `steps_to_skip`, which it then counts down."""
        if not self._position.steps_to_skip:
            return False
        self._dropped += 1
        if self._dropped == accumulation or (epoch_ends_step and self._loader.has_ended):
            self._position.steps_to_skip -= 1
            self._dropped = 0
        return True

    @contextmanager
    def following(self, loader: Loader) -> Iterator[None]:
        """Takes `loader` to the position. Inside the block, call `rest_of_epoch` and `end_epoch` in turn."""
        versions.mend_stateful_loader(loader.outer)
        position, is_fresh, world = self.snapshot() or DataPosition(), not self._has_position, self._topology.world
        # A position without `data_world` counted ranks that share a batch as if each had its own.
        stride = loader.stride if position.data_world else loader.stride * world // loader.world
        if (position.world, position.stride) != (world, stride):
            position = replace(position.for_another_rank(), offset=position.seen, batches=0, pieces=0)
        position.world, position.data_world, position.stride = world, loader.world, loader.stride
        self._position, self._loader = position, loader
        self._now = None if is_fresh else (self._now or rng.capture(self._device)) | {"private": position.private}
        self._has_position, self._has_loader, self._has_ended = True, True, False
        loader.forget_iteration(and_loaded_state=not is_fresh)
        if position.trail and (position.trail.workers, position.trail.is_persistent) != loader.workers:
            position.trail = None
        with loader.indices_from(self._indices):
            self._shuffle_hook = shuffle_buffer.completing() if loader.has_dataset_state else None
            if not (position.has_begun or is_fresh):
                self._return_to_epochs_edge()
            try:
                yield
            finally:
                self._shuffle_hook = None

    def rest_of_epoch(self) -> Iterator[Any]:
        loader, position = self._loader, self._position
        loader.set_epoch(position.epoch)
        if self._now and position.loader_state is not None and loader.is_stateful:
            loader.outer.load_state_dict(position.loader_state)
        else:
            position.uncounted = position.batches
        dropped, passed = (0, position.uncounted) if loader.is_indexed else self._begin_stream()
        workers, is_persistent = loader.workers
        position.trail = position.trail or Trail(workers, is_persistent=is_persistent)
        self._feed = feed = Feed(loader, position.trail, position.epoch)
        self._is_starting, fetch = True, position.fetch
        with loader.stream_without_first(dropped), closing(feed):
            left = feed.pass_over(passed)
            for batch in islice(feed.batches(), left, None) if loader.is_indexed else self._stream(left):
                self._restore_now()
                self._is_starting, samples = False, loader.samples_in(batch, position.seen)
                *pieces, last = loader.pieces_of(batch)
                ahead, position.fetch = position.fetch, fetch  # Until its last piece, a resume fetches it again.
                for piece in pieces[position.pieces :]:
                    position.pieces += 1
                    yield piece
                position.fetch = fetch = ahead
                position.samples, position.batches, position.pieces = (
                    position.samples + samples,
                    position.batches + 1,
                    0,
                )
                self._has_ended = loader.has_ended
                yield last
        self._restore_now()

    def after_skipping(self, accumulation: int) -> Iterator[Any]:
        """As `rest_of_epoch`, of the first epoch that has a batch left once `steps_to_skip` have been dropped."""
        while True:
            has_skipped = has_given = False
            for batch in self.rest_of_epoch():
                if self._skips_batch(accumulation, epoch_ends_step=True):
                    has_skipped = True
                else:
                    has_given = True
                    yield batch
            if has_given or not has_skipped:
                return
            self.end_epoch()

    def note_last_batch(self) -> None:
        """The loop will leave the epoch early, before it takes another."""
        self._has_ended = True

    def end_epoch(self) -> None:
        self._position, self._has_ended = self._position.next_epoch(), False

    def _return_to_epochs_edge(self) -> None:
        loader, position = self._loader, self._position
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
        if self._now and position.start:
            (rng.restore_host if loader.is_indexed else loader.generators.restore)(position.start)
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
                if self._topology.rank == 0:
                    logger.info(f"The stream is read again from its start, to skip the batches seen: {passed:,}.")
            read_and_drop(source, passed - 1, "batches")
            if position.fetch:
                loader.generators.restore(position.fetch)
            next(source, None)
            self._restore_now()
        position.fetch = loader.generators.capture()
        for batch in source:
            yield batch
            position.fetch = loader.generators.capture()

    def _restore_now(self) -> None:
        if self._now:
            rng.restore(self._now, self._device)
            self._loader.generators.restore(self._now)
            self._now = None

    def _indices(self) -> Iterator[Any]:
        """The loader asks for each batch of indices just before it fetches it, unless it has workers."""
        loader, position = self._loader, self._position
        if not self._is_starting:  # Someone else loops over the loader, such as a callback.
            yield from loader.indices(0)
            return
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
        digest = xxhash.xxh3_64_hexdigest(repr(indices).encode())
        if self._position.first not in (None, digest):
            logger.warning(
                f"The sampler does not give epoch {self._position.epoch} the order that it had, so some samples "
                "will be repeated and others skipped. Check that the dataset is the same, and that the sampler "
                "draws from the global generators, from its `generator`, or from the epoch given to `set_epoch`."
            )
        self._position.first = digest
