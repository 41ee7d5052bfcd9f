"""Puts a learning-rate scheduler at any point of its own curve."""

import inspect
import warnings
from typing import Any

from torch.optim import lr_scheduler

from accel_ckpt import meter


def can_be_placed(scheduler: Any) -> bool:
    """Torch's and DeepSpeed's, unless they follow a metric."""
    is_known = isinstance(scheduler, lr_scheduler.LRScheduler) or hasattr(scheduler, "last_batch_iteration")
    return is_known and "metrics" not in inspect.signature(scheduler.step).parameters


def position_in(state: dict[str, Any]) -> int:
    """How often the scheduler with this state dict was stepped."""
    if "last_batch_iteration" in state:
        return int(state["last_batch_iteration"]) + 1
    return int(state["last_epoch"]) if "last_epoch" in state else position_in(state["_schedulers"][0])


def note_position(scheduler: Any, ticks: int) -> None:
    """Sets its count alone. `place` makes the rates follow."""
    if hasattr(scheduler, "last_batch_iteration"):
        scheduler.last_batch_iteration = ticks - 1
    elif hasattr(scheduler, "last_epoch"):
        scheduler.last_epoch = ticks
    else:
        note_position(scheduler._schedulers[0], ticks)


def place(scheduler: Any, ticks: int) -> None:
    """Leaves it, and its optimizer's rates, as if it had been stepped `ticks` times since it was made."""
    if hasattr(scheduler, "last_batch_iteration"):
        scheduler.step(ticks - 1)
        return
    for group in scheduler.optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`(lr_scheduler|optimizer).step")
        _unwind(scheduler)
        _begin(scheduler)
        if ticks and isinstance(scheduler, lr_scheduler.LambdaLR):
            scheduler.last_epoch, scheduler._step_count, ticks = ticks - 1, ticks, 1
        for _ in range(min(ticks, getattr(scheduler, "total_steps", ticks))):
            scheduler.step()
            meter.advance()


def _unwind(scheduler: Any) -> None:
    if not isinstance(scheduler, lr_scheduler.ChainedScheduler):
        scheduler.last_epoch = -1
    if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
        scheduler.T_cur, scheduler.T_i = -1, scheduler.T_0
    for part in getattr(scheduler, "_schedulers", ()):
        _unwind(part)


def _begin(scheduler: Any) -> None:
    """The step that a scheduler's constructor takes."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        scheduler.last_epoch = 0
    elif not isinstance(scheduler, lr_scheduler.ChainedScheduler):
        scheduler._initial_step()
        return
    for part in scheduler._schedulers[: 1 if isinstance(scheduler, lr_scheduler.SequentialLR) else None]:
        _begin(part)
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
