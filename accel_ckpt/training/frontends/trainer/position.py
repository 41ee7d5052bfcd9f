"""Trainer's place in its data. It goes by the step count, which misleads once the global batch has changed."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader

from accel_ckpt import versions
from accel_ckpt.training.frontends.trainer.internals import patched
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.loaders import Loader

FILE = "run_state/trainer_position.pt"


@dataclass(frozen=True)
class Place:
    """Saved as a plain dict, so its fields are part of the checkpoint's format."""

    epoch: int
    offset: int
    """Samples seen in that epoch."""
    curve_epoch: int
    """The steps of the learning-rate schedule that make an epoch. They are those of the run's first batch size."""
    curve_position: float
    start: dict[str, Any] | None = None
    """The global generators as the sampler began the epoch, unless its number decides the order."""
    shuffle: dict[str, Any] | None = None
    """The loader's own generators: at that time, or between epochs at the save."""


class TrainerPosition:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, saved: Place | None, step: int, stack: ExitStack) -> None:
        self._trainer, self._saved, self._step, self._stack = trainer, saved, step, stack
        self._loader: Loader | None = None
        self._skipped = 0
        """The batches that Trainer is told to pass over, if we have taken over."""
        self._has_taken_over = False
        self._has_begun = False
        self._drawn_from: tuple[dict[str, Any] | None, dict[str, Any] | None] = None, None
        self._curve_epoch = 0
        self._on_curve: Callable[[int], float] = float
        stock_values = trainer.set_initial_training_values
        stack.enter_context(
            patched(trainer, set_initial_training_values=lambda *a: self._begin(a[1], stock_values(*a)))
        )

    def place(self) -> Place | None:
        trainer, loader, saved = self._trainer, self._loader, self._saved
        if loader is None or not trainer.state.epoch:
            return None
        epoch, batches = divmod(round(trainer.state.epoch * len(loader.outer)), len(loader.outer))
        offset = batches * loader.stride
        if self._has_taken_over and saved and epoch == saved.epoch:
            offset += saved.offset - self._skipped * loader.stride
            if offset >= loader.samples:
                epoch, offset = epoch + 1, 0
        place = Place(epoch, offset, self._curve_epoch, self._on_curve(trainer.state.global_step))
        if loader.is_ordered_by_epoch:
            return place
        start, shuffle = self._drawn_from if offset else (None, loader.shuffle_state())
        return replace(place, start=start, shuffle=shuffle)

    def _indices(self, loader: Loader) -> Iterator[Any]:
        """One epoch's. Trainer would draw the order of a resumed one from whatever state the generators are in."""
        saved = None if self._has_begun or self._trainer.args.ignore_data_skip else self._saved
        self._has_begun = True
        if saved and saved.start:
            loader.return_to_epochs_start(saved.start, saved.shuffle or {})
        elif saved and saved.shuffle is not None:
            loader.restore_shuffle(saved.shuffle, mid_epoch=False)
        self._drawn_from = rng.capture_host(), loader.shuffle_state()
        offset = saved.offset if saved and self._has_taken_over else 0
        # Trainer drops the batches that it was told to pass over, so they are blanks.
        yield from chain(repeat([], self._skipped * loader.fetches if offset else 0), loader.indices(offset))

    def _begin(self, dataloader: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        values = self._plan(dataloader, values)
        if (loader := self._loader) and (self._has_taken_over or not loader.is_ordered_by_epoch):
            self._stack.enter_context(loader.indices_from(partial(self._indices, loader)))
        return values

    def _plan(self, dataloader: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """`values` are the number of epochs, the steps in one, and at the end the number of steps."""
        trainer, saved = self._trainer, self._saved
        loader = Loader(dataloader, trainer.args.world_size) if isinstance(dataloader, DataLoader) else None
        self._loader = loader if loader and loader.is_indexed and loader.samples else None
        self._curve_epoch = values[1]
        if self._loader is None or saved is None or trainer.args.ignore_data_skip:
            return values
        (epochs, per_epoch, *rest, steps), accumulation = values, trainer.args.gradient_accumulation_steps
        per_step = self._loader.stride * accumulation
        by_steps = self._step // per_epoch, self._step % per_epoch * per_step, self._step
        if (saved.epoch, saved.offset, saved.curve_position) == by_steps:
            return values
        if not versions.can_place_trainer(trainer):
            logger.warning(
                "With this transformers, Trainer finds its place by steps: samples may be repeated or skipped."
            )
            return values
        self._has_taken_over, self._skipped = True, saved.offset // per_step * accumulation
        left_in_epoch = math.ceil((self._loader.samples - saved.offset) / per_step)
        if trainer.args.max_steps < 0:
            steps = self._step + left_in_epoch + steps - (saved.epoch + 1) * per_epoch
        else:
            epochs = saved.epoch + 1 + math.ceil(max(steps - self._step - left_in_epoch, 0) / per_epoch)
        self._take_over(saved, steps)
        return (epochs, per_epoch, *rest, steps)

    def _take_over(self, saved: Place, steps: int) -> None:
        trainer, stock_state, stock_scheduler = (
            self._trainer,
            self._trainer._init_training_state,
            self._trainer.create_scheduler,
        )
        curve_steps = math.ceil(trainer.args.num_train_epochs * saved.curve_epoch)  # The run may have been extended.

        def init_state(*arguments: Any) -> tuple[int, int]:
            stock_state(*arguments)
            return saved.epoch, self._skipped

        def create_scheduler(num_training_steps: int, *arguments: Any, **options: Any) -> Any:
            """The saved curve, with what is left of it spread over the steps that are left."""
            scheduler = stock_scheduler(curve_steps, *arguments, **options)
            if hasattr(scheduler, "lr_lambdas") and not getattr(scheduler.lr_lambdas[0], "is_spread", False):
                scheduler.lr_lambdas = [_spread(curve, self._on_curve) for curve in scheduler.lr_lambdas]
            return scheduler

        hooks: dict[str, Any] = {"_init_training_state": init_state}
        if trainer.args.max_steps < 0:
            pace = (curve_steps - saved.curve_position) / max(steps - self._step, 1)
            self._curve_epoch = saved.curve_epoch
            self._on_curve = lambda step: saved.curve_position + (step - self._step) * pace
            hooks["create_scheduler"] = create_scheduler
        self._stack.enter_context(patched(trainer, **hooks))


def _spread(curve: Callable[[float], float], on_curve: Callable[[int], float]) -> Callable[[int], float]:
    def spread(step: int) -> float:
        return curve(max(on_curve(step), 0))

    vars(spread)["is_spread"] = True
    return spread


def load_random_states(trainer: Any, verified: Any, stock: Callable[[str], None]) -> None:
    """Trainer names these files by the number of ranks, and leaves a new rank with the seed that all share."""
    rank, world = trainer.args.process_index, trainer.args.world_size
    first = "rng_state_0.pth" if verified.world > 1 else "rng_state.pth"
    if verified.world == world or (min(verified.world, world) > 1 and rank < verified.world):
        stock(str(verified.folder))
    elif first in verified.names:
        saved = _read(verified.folder / first)
        states = {
            "random_state": saved["python"],
            "numpy_random_seed": saved["numpy"],
            "torch_manual_seed": saved["cpu"],
        }
        rng.branch_off(states, rank)
        if rank == 0:
            rng.restore_host(states)


def _read(file: Any) -> dict[str, Any]:
    states: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False)
    return states
