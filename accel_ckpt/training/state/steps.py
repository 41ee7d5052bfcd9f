"""Counts optimizer steps: by hooks, and by the optimizer's own count for steps that ran none, as in a CUDA graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import torch

from accel_ckpt.hooks.lifetime import Hook, shared
from accel_ckpt.hooks.optimizers import around_steps


@dataclass
class _Count:
    """An optimizer's steps when its state was last read, with what the hooks had seen and what it had counted then."""

    steps: int = 0
    seen: int = 0
    kept: int = 0
    seen_when_asked: int = 0


_is_stepping: WeakKeyDictionary[torch.optim.Optimizer, bool] = WeakKeyDictionary()
_seen: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
_counts: WeakKeyDictionary[torch.optim.Optimizer, _Count] = WeakKeyDictionary()
_loaded: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()

_used: WeakKeyDictionary[torch.optim.Optimizer, tuple[ref[torch.Tensor], int]] = WeakKeyDictionary()
"""One of the gradients that each optimizer's last step has used, and how often that had been written to."""


def _begin(optimizer: torch.optim.Optimizer) -> None:
    _is_stepping[optimizer] = True


def _end(optimizer: torch.optim.Optimizer) -> None:
    """A subclass that calls `super().step()` runs the hooks twice."""
    _seen[optimizer] = _seen.get(optimizer, 0) + _is_stepping.get(optimizer, False)
    _is_stepping[optimizer] = False
    gradient = next(_gradients_of(optimizer), None)
    if gradient is not None:
        _used[optimizer] = ref(gradient), gradient._version


def _gradients_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def still_has_used_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Whether they have not been both cleared and filled again since its last step. In place, that takes two writes."""
    if optimizer not in _used:
        return False
    used, writes = _used[optimizer]
    return any(each is used() and each._version < writes + 2 for each in _gradients_of(optimizer))


def counting() -> Hook:
    """For all optimizers, because a manager may be made before the one that matters is prepared."""
    return shared(around_steps, _begin, _end)


def kept_by(optimizer: torch.optim.Optimizer) -> int:
    """The count that Adam and its kin keep in their state. A parameter that began later has a lower one."""
    counts = [state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state]
    if counts and all(map(_is_on_a_device, counts)):  # One wait for the device, not one for each parameter.
        return int(torch.stack([count.to(counts[0].device).max() for count in counts]).max())
    return int(max(counts, default=0))


def _is_on_a_device(count: object) -> bool:
    return isinstance(count, torch.Tensor) and not count.is_cpu


def _is_worth_reading(optimizer: torch.optim.Optimizer) -> bool:
    """Reading a count on a device waits for that. Only a capturable optimizer can have stepped in a graph."""
    first = next(iter(optimizer.state.values()), None)
    is_free = not (isinstance(first, dict) and _is_on_a_device(first.get("step")))
    return is_free or any(group.get("capturable") for group in optimizer.param_groups)


def seen_in_this_process() -> dict[torch.optim.Optimizer, int]:
    """The steps of each optimizer that is still alive."""
    return dict(_seen)


def steps_begun() -> int:
    """Of all optimizers, with one that has failed halfway."""
    return sum(_seen.values()) + sum(_is_stepping.values())


def most_seen() -> int:
    """The steps of the optimizer that has taken the most. Safe in any thread, where iterating over `_seen` is not."""
    return max(list(_seen.data.values()), default=0)  # type: ignore[attr-defined]


def taken_in_this_process(optimizer: torch.optim.Optimizer) -> int:
    """No save or load changes it. A wrapper such as SAM or Lookahead runs no hook, but the optimizer in it does."""
    inner = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    return _seen.get(optimizer) or max((_seen.get(each, 0) for each in inner), default=0)


def taken_by(optimizer: torch.optim.Optimizer, recount: bool) -> int:
    """Without `recount`, its state is read only if the hooks have seen no step since the last call."""
    count, seen = _counts.setdefault(optimizer, _Count()), taken_in_this_process(optimizer)
    if recount or (seen == count.seen_when_asked and _is_worth_reading(optimizer)):
        kept = max(kept_by(optimizer), count.kept)
        count.steps += max(seen - count.seen, kept - count.kept)
        count.seen, count.kept = seen, kept
    count.seen_when_asked = seen
    return count.steps + seen - count.seen


def at_least(optimizer: torch.optim.Optimizer, shown: int) -> None:
    """For steps that were taken while nobody counted. `shown` is how many the rest of the job's state proves."""
    if isinstance(optimizer, torch.optim.SGD):
        # Its first step makes the buffer, and each later one writes to it twice.
        buffers = (state.get("momentum_buffer") for state in optimizer.state.values())
        shown = max([shown, *(1 + buffer._version // 2 for buffer in buffers if buffer is not None)])
    elif kept_by(optimizer) or not optimizer.state:  # It has a count of its own, or has never stepped.
        return
    if shown > taken_by(optimizer, recount=True):
        restart(optimizer, shown)


def note_loaded(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Under FSDP1, a rank that holds no part of any trained parameter has no state to tell the count from."""
    restart(optimizer, count)
    _loaded[optimizer] = count


def restart(optimizer: torch.optim.Optimizer, recorded: int | None) -> None:
    """After a load, the steps that this process had taken count no longer."""
    kept, seen = kept_by(optimizer), taken_in_this_process(optimizer)
    _counts[optimizer] = _Count(_loaded.pop(optimizer, kept) if recorded is None else recorded, seen, kept, seen)
