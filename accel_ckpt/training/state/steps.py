"""Counts optimizer steps. Only DeepSpeed keeps that number itself."""

from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_counts: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
_loaded: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
_in_this_process: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


def _count(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _in_this_process[optimizer] = _in_this_process.get(optimizer, 0) + 1
    _counts[optimizer] = _counts.get(optimizer, 0) + 1


# For all optimizers, because a manager may be made before the one that matters is prepared.
register_optimizer_step_post_hook(_count)


def kept_by(optimizer: torch.optim.Optimizer) -> int:
    """The count that Adam and its kin keep in their state."""
    return int(next((state["step"] for state in optimizer.state.values() if "step" in state), 0))


def taken_by(optimizer: torch.optim.Optimizer, recount: bool) -> int:
    if recount:
        _counts[optimizer] = max(kept_by(optimizer), _counts.get(optimizer, 0))
    return _counts.get(optimizer, 0)


def taken_in_this_process(optimizer: torch.optim.Optimizer) -> int:
    """No save or load changes it, so it is the same on ranks that took no part in one."""
    return _in_this_process.get(optimizer, 0)


def note_loaded(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Under FSDP1, a rank that holds no part of any trained parameter has no state to tell the count from."""
    _counts[optimizer] = _loaded[optimizer] = count


def restart(optimizer: torch.optim.Optimizer, recorded: int | None) -> None:
    """After a load, the steps that this process had taken count no longer."""
    _counts[optimizer] = _loaded.pop(optimizer, kept_by(optimizer)) if recorded is None else recorded
