"""What a rank brings to a meeting, how two ranks' letters become one, and what rank 0 answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel_ckpt.errors import CheckpointError, DamageError


@dataclass
class Letter:
    """From one rank, or from a range of them."""

    ranks: dict[str, list[int]]
    """By the action that they are in, which should be one."""
    depth: int
    """How many meetings are open: the work of one may hold another."""
    content: Any
    """The first error takes the place of any result."""
    is_terminating: bool

    def merge(self, later: "Letter", combine: Callable[[Any, Any], Any]) -> "Letter":
        for action, ranks in later.ranks.items():
            self.ranks.setdefault(action, []).extend(ranks)
        self.depth = min(self.depth, later.depth)
        self.is_terminating |= later.is_terminating
        errors = [each.content for each in (self, later) if isinstance(each.content, CheckpointError)]
        if errors:
            self.content = _one_of(errors)
        elif len(self.ranks) == 1:
            self.content = combine(self.content, later.content)
        return self


class Answer(NamedTuple):
    depth: int
    outcome: Any
    is_terminating: bool


def _one_of(errors: list[CheckpointError]) -> CheckpointError:
    """Damage adds up, since each rank checks other files. Any other error matters more."""
    damage = [error for error in errors if isinstance(error, DamageError)]
    if len(damage) > 1:
        return DamageError(*dict.fromkeys(problem for error in damage for problem in error.problems))
    return next((error for error in errors if not isinstance(error, DamageError)), errors[0])
