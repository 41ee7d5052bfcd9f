"""The message that a rank brings to a meeting, how two messages are merged, and rank 0's reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel_ckpt.errors import CheckpointError, DamageError


@dataclass
class Message:
    """The result of one rank's work, or the merged results of a range of ranks."""

    ranks: dict[str, list[int]]
    """The senders, by the action that they are in. More than one action means that the ranks have made other calls."""
    depth: int
    """How deeply the meeting is nested: the work of one meeting may hold another."""
    content: Any
    """The result, or the error if any sender's work has failed."""
    is_terminating: bool

    def merge(self, later: "Message", combine: Callable[[Any, Any], Any]) -> "Message":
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


class Reply(NamedTuple):
    depth: int
    outcome: Any
    is_terminating: bool


def _one_of(errors: list[CheckpointError]) -> CheckpointError:
    """The error to report. Damage is combined, since each rank checks other files. Any other error comes first."""
    damage = [error for error in errors if isinstance(error, DamageError)]
    if len(damage) > 1:
        return DamageError(*dict.fromkeys(problem for error in damage for problem in error.problems))
    return next((error for error in errors if not isinstance(error, DamageError)), errors[0])
