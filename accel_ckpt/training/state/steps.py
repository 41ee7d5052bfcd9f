"""Counts optimizer steps. Only DeepSpeed keeps that number itself."""

from weakref import WeakKeyDictionary

import torch

from accel_ckpt.hooks.lifetime import Hook, shared
from accel_ckpt.hooks.optimizers import around_steps

_is_stepping: WeakKeyDictionary[torch.optim.Optimizer, bool] = WeakKeyDictionary()
_seen: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
_offsets: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
"""What to add to the steps that this process has seen."""
_loaded: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


def _begin(optimizer: torch.optim.Optimizer) -> None:
    _is_stepping[optimizer] = True


def _end(optimizer: torch.optim.Optimizer) -> None:
    """A subclass that calls `super().step()` runs the hooks twice."""
    _seen[optimizer] = _seen.get(optimizer, 0) + _is_stepping.get(optimizer, False)
    _is_stepping[optimizer] = False


def counting() -> Hook:
    """For all optimizers, because a manager may be made before the one that matters is prepared."""
    return shared(around_steps, _begin, _end)


def kept_by(optimizer: torch.optim.Optimizer) -> int:
    """The count that Adam and its kin keep in their state. A parameter that began later, or afresh, has a lower one."""
    return int(max((state["step"] for state in optimizer.state.values() if "step" in state), default=0))


def taken_in_this_process(optimizer: torch.optim.Optimizer) -> int:
    """No save or load changes it. A wrapper such as SAM or Lookahead runs no hook, but the optimizer in it does."""
    inner = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    return _seen.get(optimizer) or max((_seen.get(each, 0) for each in inner), default=0)


def taken_by(optimizer: torch.optim.Optimizer, recount: bool) -> int:
    seen = taken_in_this_process(optimizer)
    if recount:
        _offsets[optimizer] = max(kept_by(optimizer) - seen, _offsets.get(optimizer, 0))
    return seen + _offsets.get(optimizer, 0)


def note_loaded(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Under FSDP1, a rank that holds no part of any trained parameter has no state to tell the count from."""
    restart(optimizer, count)
    _loaded[optimizer] = count


def restart(optimizer: torch.optim.Optimizer, recorded: int | None) -> None:
    """After a load, the steps that this process had taken count no longer."""
    count = _loaded.pop(optimizer, kept_by(optimizer)) if recorded is None else recorded
    _offsets[optimizer] = count - taken_in_this_process(optimizer)
