"""The script's own learning rates, group options and schedules, for loads that keep them or start them anew."""

import copy
import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import schedules, steps
from accel_ckpt.training.state.schedule_position import can_be_placed, note_position, place, position_in

_OF_SCHEDULERS = {"lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
"""The group options that schedulers set."""


class ScriptSettings:
    """Remembers the script's settings, so make it before the load. `schedulers` may be in Accelerate's wrappers."""

    def __init__(self, models: list[LiveModel], optimizers: list[Any], schedulers: list[Any]) -> None:
        self._models = models
        every = [*optimizers, *(each for model in models for each in model.backend.torch_optimizers)]
        self._optimizers = list({id(each): each for each in map(innermost, every)}.values())
        self._options = [_options_of(optimizer) for optimizer in self._optimizers]
        held = [model.backend.scheduler for model in models]
        wrappers = {id(getattr(each, "scheduler", each)): each for each in (*held, *schedulers) if each is not None}
        self._schedulers = [(each, getattr(each, "scheduler", each)) for each in wrappers.values()]
        """Each as its wrapper and itself. Without a wrapper, the two are the same."""

    @property
    def schedulers(self) -> list[Any]:
        """The schedulers, and their wrappers too."""
        return [each for pair in self._schedulers for each in pair]

    @contextmanager
    def loading_only_positions(self) -> Iterator[None]:
        """In the block, a scheduler loads only the position of the saved one, which may be of any kind."""

        def take_position(scheduler: Any, state: dict[str, Any]) -> None:
            note_position(scheduler, position_in(state))

        with ExitStack() as stack:
            for _, scheduler in self._schedulers:
                if can_be_placed(scheduler):
                    stack.enter_context(patched(scheduler, load_state_dict=partial(take_position, scheduler)))
            yield

    def restore(self, world: int) -> None:
        """After such a load: puts the script's options back, and moves its schedules to the saved step."""
        for optimizer, (keys, groups) in zip(self._optimizers, self._options, strict=True):
            for group, options in zip(optimizer.param_groups, groups, strict=True):
                for key in keys & group.keys() & _OF_SCHEDULERS:
                    del group[key]
                group.update(options)
        self._place_schedules(world, is_at_start=False)

    def warn_if_overridden(self, folder: Path) -> None:
        """Warns if the load has replaced the script's learning rate with another."""
        scheduled = {id(innermost(inner)) for _, inner in self._schedulers}
        for optimizer, (_, groups) in zip(self._optimizers, self._options, strict=True):
            for group, own in zip(optimizer.param_groups, groups, strict=False):
                key = next((key for key in ("max_lr", "initial_lr") if key in own), "lr")
                if own.get(key) is None or group.get(key) is None:
                    continue
                if key == "lr" and id(optimizer) in scheduled:  # Then nothing says where the saved rate started.
                    continue
                asked, saved = float(own[key]), float(group[key])
                if not math.isclose(asked, saved, rel_tol=1e-6):
                    logger.warning(
                        f"The script sets a learning rate of {asked:g}, but {folder} replaces it with {saved:g}. "
                        'To keep the script\'s, pass hyperparameters="script" to resume() or CheckpointCallback.'
                    )
                    return

    def forget_optimizers(self) -> None:
        for optimizer in self._optimizers:
            if steps.taken_by(optimizer, recount=True):
                _forget_state(optimizer)
            steps.restart(optimizer, 0)

    def take_rates_from_schedules(self) -> None:
        """For a load without an optimizer's file. Loading a scheduler does not set the rates."""
        for _, scheduler in self._schedulers:
            if hasattr(scheduler, "last_batch_iteration"):
                place(scheduler, position_in(scheduler.state_dict()))
                continue
            for group, rate in zip(scheduler.optimizer.param_groups, getattr(scheduler, "_last_lr", ()), strict=False):
                if torch.is_tensor(group["lr"]):
                    group["lr"].fill_(rate)
                else:
                    group["lr"] = rate

    def start_afresh(self, world: int) -> None:
        """Resets the optimizers and the schedules to before the first step."""
        self.forget_optimizers()
        for model in self._models:
            model.backend.forget_progress()
        self._place_schedules(world, is_at_start=True)
        for _, scheduler in self._schedulers:
            if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler._reset()

    def _place_schedules(self, world: int, is_at_start: bool) -> None:
        for wrapper, scheduler in self._schedulers:
            if not can_be_placed(scheduler):
                continue
            ticks = position_in(scheduler.state_dict())
            if is_at_start and not ticks:
                continue
            if wrapper is not scheduler and hasattr(wrapper, "split_batches"):
                saved_pace = schedules.ticks_per_step(wrapper, world)
                schedules.return_to_own_pace(wrapper)
                ticks = ticks * schedules.ticks_per_step(wrapper, world) // saved_pace
            place(scheduler, 0 if is_at_start else ticks)


def _options_of(optimizer: Any) -> tuple[set[str], list[dict[str, Any]]]:
    """The names of its options, and a copy of each group's.

    Only what a constructor takes counts as an option, since some optimizers also keep state in their groups.
    """
    constructors = (vars(kind)["__init__"] for kind in type(optimizer).__mro__ if "__init__" in vars(kind))
    arguments = {name for each in constructors for name in inspect.signature(each).parameters}
    keys = (arguments - {"params"}) | _OF_SCHEDULERS
    return keys, [{key: copy.copy(group[key]) for key in keys & group.keys()} for group in optimizer.param_groups]


def _forget_state(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.state.clear()
        return
    for state in optimizer.state.values():  # It makes its state only in its constructor.
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
