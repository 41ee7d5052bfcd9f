"""Keeps a learning-rate schedule where it was when the number of ranks changes.

Accelerate steps a prepared scheduler once for each rank. Some scripts stretch their curve to match and some do not,
so a few points of the saved curve tell which this is. Either way, step n gets the rate that it would have had.
"""

import math
from collections.abc import Callable
from typing import Any

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.log import logger
from accel_ckpt.training.state.schedule_position import can_be_placed, place, position_in

Points = list[tuple[int, float]]
"""The factor of the first group's rate at some optimizer steps; for joined schedulers, the sum of their factors."""


def ticks_per_step(prepared: Any, world: int) -> int:
    natural = world if prepared.step_with_optimizer and not prepared.split_batches else 1
    return int(getattr(prepared.step, "ticks", natural))


def points_of(prepared: Any, world: int) -> Points:
    curve, points = _curve(prepared), []
    for step in sorted({round(1.5**power) for power in range(40)}) if curve else ():
        if (factor := _factor(curve, step * ticks_per_step(prepared, world))) is not None:
            points.append((step, factor))
    return points


def rescale_schedule(prepared: Any, saved_ticks: int, points: Points, world: int, is_first_rank: bool) -> None:
    """Call after its state was loaded."""
    return_to_own_pace(prepared)
    natural, inner = ticks_per_step(prepared, world), prepared.scheduler
    if saved_ticks == natural or not prepared.step_with_optimizer:
        return
    if curve := _curve(prepared):
        is_joined = not hasattr(inner, "lr_lambdas")
        if not (points or is_joined):
            points = [(inner.last_epoch // saved_ticks, inner.get_last_lr()[0] / (inner.base_lrs[0] or 1))]

        def misses(ticks: int) -> int:
            found = ((_factor(curve, at * ticks), factor) for at, factor in points)
            return sum(now is None or not math.isclose(now, then, rel_tol=1e-9, abs_tol=1e-15) for now, then in found)

        if is_first_rank and not points:
            logger.warning(
                "The learning-rate schedule was not rescaled. Check it, if its length depends on the number of ranks."
            )
        elif is_first_rank and min(misses(saved_ticks), misses(natural)):
            logger.warning("This job's learning-rate schedule is not the saved one. It goes on from the same step.")
        if misses(natural) < misses(saved_ticks):
            if not is_joined:
                inner.last_epoch = inner.last_epoch // saved_ticks * natural
                return
            for part in _with_functions(inner):  # Its milestones were loaded, and count the saved ticks.
                part.lr_lambdas = [_at_saved_pace(function, natural / saved_ticks) for function in part.lr_lambdas]
    prepared.step = _FixedPace(prepared, saved_ticks)


def return_to_own_pace(prepared: Any) -> None:
    vars(prepared).pop("step", None)
    for part in _with_functions(prepared.scheduler):
        part.lr_lambdas = [getattr(function, "at_own_pace", function) for function in part.lr_lambdas]


def fast_forward(scheduler: Any, steps: int) -> None:
    """For a schedule that the saved job kept elsewhere, inside or outside its engine, in a form of its own."""
    if can_be_placed(scheduler):
        for group, rate in zip(scheduler.optimizer.param_groups, getattr(scheduler, "base_lrs", ()), strict=False):
            group["initial_lr"] = rate
        place(scheduler, steps)
    elif steps < getattr(scheduler, "last_epoch", 0):
        raise CheckpointError("The checkpoint has no state for this job's scheduler, which is already past its step.")
    else:
        for _ in range(steps - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()
            meter.advance()


def load_or_place(scheduler: Any, saved: dict[str, Any] | None, steps: int | None = None) -> None:
    """Loads the state if it fits. That of another kind of scheduler, or of other groups, gives only the position."""
    live = scheduler.state_dict()
    is_other_kind = saved is None or ("last_batch_iteration" in saved) != ("last_batch_iteration" in live)
    if saved is None or is_other_kind or len(saved.get("base_lrs", ())) != len(live.get("base_lrs", ())):
        fast_forward(scheduler, position_in(saved) if saved and steps is None else steps or 0)
    else:
        scheduler.load_state_dict(saved)


class _FixedPace:
    def __init__(self, prepared: Any, ticks: int) -> None:
        self._prepared, self.ticks = prepared, ticks

    def __call__(self, *arguments: Any, **options: Any) -> None:
        prepared = self._prepared
        splits, prepared.split_batches = prepared.split_batches, True  # With this, Accelerate steps it once.
        try:
            for _ in range(self.ticks if prepared.gradient_state.sync_gradients else 1):
                if prepared.scheduler.last_epoch < getattr(prepared.scheduler, "total_steps", math.inf):
                    type(prepared).step(prepared, *arguments, **options)
        finally:
            prepared.split_batches = splits


def _curve(prepared: Any) -> Callable[[int], float] | None:
    """Only a function is left out of a scheduler's state. Any other curve is loaded with it."""
    parts = _with_functions(prepared.scheduler)
    return (lambda tick: sum(part.lr_lambdas[0](tick) for part in parts)) if parts else None


def _with_functions(scheduler: Any) -> list[Any]:
    if getattr(scheduler, "lr_lambdas", None):
        return [scheduler]
    return [part for joined in getattr(scheduler, "_schedulers", ()) for part in _with_functions(joined)]


def _at_saved_pace(function: Callable[[int], float], ratio: float) -> Callable[[int], float]:
    def paced(tick: int) -> float:
        return function(round(tick * ratio))

    vars(paced)["at_own_pace"] = function
    return paced


def _factor(curve: Any, tick: int) -> float | None:
    try:
        factor = float(curve(tick))
    except Exception:  # We ask beyond the run's end, where a user's function owes no answer.
        return None
    return factor if math.isfinite(factor) else None
