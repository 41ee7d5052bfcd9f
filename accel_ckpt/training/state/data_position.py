"""Hands out a loader's batches, and keeps count of where the run stands in its data."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.state import GradientState

from accel_ckpt import versions
from accel_ckpt.errors import UsageError
from accel_ckpt.training.cluster.ranks import nothing
from accel_ckpt.training.cluster.topology import Topology
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng, shuffle_buffer
from accel_ckpt.training.state.epoch_reader import EpochReader
from accel_ckpt.training.state.loaders import Loader
from accel_ckpt.training.state.position_file import RANK_FILE, DataPosition, States, read_position
from accel_ckpt.training.state.values import of_value

_LOADED_INSIDE = (
    "A checkpoint was loaded inside the loop over batches() or epochs(). Start that loop anew after a load."
)

_ENDED_AFTER_SAVE = (
    "This run draws random numbers between a save and the next batch, and the job that saved this checkpoint ended "
    "before that batch. So the numbers from here on may differ from an unbroken run's. Evaluate before saving."
)


class DataTracker:
    """For the manager and for Trainer."""

    _position: DataPosition
    _loader: Loader
    _reader: EpochReader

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
        self._has_loader = self._has_ended = False
        self._now = rng.capture(self._device) if position else None
        """The random states to go on with, until a reader has taken them over."""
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
            self._position.ahead = self._reader.digest_ahead() or self._position.ahead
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
        now = None if is_fresh else (self._now or rng.capture(self._device)) | {"private": position.private}
        self._reader = reader = EpochReader(loader, self._topology.rank, self._device, now)
        self._has_position, self._has_loader, self._has_ended, self._now = True, True, False, None
        loader.forget_iteration(and_loaded_state=not is_fresh)
        if position.trail and (position.trail.workers, position.trail.is_persistent) != loader.workers:
            position.trail = None
        with loader.indices_from(reader.indices):
            self._shuffle_hook = shuffle_buffer.completing() if loader.has_dataset_state else None
            if not (position.has_begun or is_fresh):
                reader.return_to_epochs_edge(position)
            try:
                yield
            finally:
                self._shuffle_hook = None
                if self._has_loader and self._reader is reader:  # Else a load has come between.
                    self._now = reader.now

    def rest_of_epoch(self) -> Iterator[Any]:
        loader, position = self._loader, self._position
        fetch = position.fetch
        with closing(self._reader.batches(position)) as batches:
            for batch in batches:
                samples = loader.samples_in(batch, position.seen)
                *pieces, last = loader.pieces_of(batch)
                ahead, position.fetch = position.fetch, fetch  # Until its last piece, a resume fetches it again.
                for piece in pieces[position.pieces :]:
                    position.pieces += 1
                    yield piece
                position.fetch = fetch = ahead
                position.samples += samples
                position.batches += 1
                position.pieces = 0
                self._has_ended = loader.has_ended
                yield last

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
