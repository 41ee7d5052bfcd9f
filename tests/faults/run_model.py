"""What a run must keep and resume, from the documented rules alone. It imports nothing of the library."""

from dataclasses import dataclass, field
from pathlib import Path

REFUSAL = "a CheckpointError"


@dataclass(eq=False)
class Save:
    tag: int
    step: int
    health: str
    score: float
    parent: "Save | None" = field(repr=False)
    sample: int
    """The last that its job had seen."""
    skips: list[int] = field(default_factory=list, repr=False)
    """Of each rollback to it."""

    @property
    def is_finite(self):
        return self.health == "finite"


@dataclass(frozen=True)
class Copy:
    """A save, as it lies on the disk or on the mirror."""

    save: Save
    path: Path
    is_intact: bool

    @property
    def is_local(self):
        return self.path.parent.name != "mirror"


def line_to(head):
    """Oldest first."""
    return [*line_to(head.parent), head] if head else []


def on_line(head, copies):
    return [save for save in line_to(head) if any(copy.save is save for copy in copies)]


def state_of(save, head):
    return "abandoned" if save not in line_to(head) else "complete" if save.is_finite else "not finite"


def resumable(head, copies):
    """The outcomes that a resume may have: a save, None for a start from zero, or a refusal."""
    if not (line := on_line(head, copies)):
        return [REFUSAL] if any(copy.is_local for copy in copies) else [None]
    intact = on_line(head, [copy for copy in copies if copy.is_intact])
    if finite := [save for save in intact if save.is_finite]:
        return finite[-1:]
    overflowed = [save for save in intact if save.health == "Inf"]
    return overflowed[-1:] if overflowed == line else [REFUSAL, *overflowed[-1:]]


def best_of(saves, policy):
    return sorted([save for save in saves if save.is_finite] or saves, key=lambda save: save.score)[: policy.best or 0]


def retained(line, policy, is_trainer):
    """Under Trainer only `save_total_limit` deletes; under the manager any rule does."""
    if not (policy.keep_last or (not is_trainer and (policy.keep_every or policy.best))):
        return set(line)
    periodic = [save for save in line if policy.keep_every and save.step % policy.keep_every == 0]
    finite = [save for save in line if save.is_finite]
    return {*line[-(policy.keep_last or 1) :], *periodic, *best_of(line, policy), *finite[-1:]}


def spared_by_a_divergence(line, replaced):
    """The line's last healthy save; or, if it has none, what its newest save replaces, if that is healthier."""
    level = {"finite": 0, "Inf": 1, "NaN": 2}
    healthy = min(reversed(line), key=lambda save: level[save.health])
    if healthy is not line[-1]:
        return {healthy}
    return {old for old in replaced if level[old.health] < level[healthy.health]}
