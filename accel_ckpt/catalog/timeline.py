"""What a run's journal adds up to: its starts, its losses, and where its time went."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.store.journal import Event


def steps_in(entry: Entry) -> int:
    """The journal counts optimizer steps, and a script may number its checkpoints otherwise."""
    return (entry.manifest and entry.manifest.optimizer_steps) or entry.known_step or 0


@dataclass
class Start:
    """One job, from its process's start on."""

    event: Event
    since: float
    first_step: int
    step: int
    heard: float
    """When it last wrote."""
    active: float
    """When it last got on with a step, an evaluation or a save."""
    total_steps: int | None = None
    longest_gap: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("starting", "training", "saving"), 0.0))
    ending: str | None = None
    cause: str | None = None
    failures: list[str] = field(default_factory=list)
    """As its ranks and its supervisor saw them. The first is the cause of the others."""
    has_trained: bool = False


class Loss(NamedTuple):
    step: int
    value: float


class _Work(NamedTuple):
    after: int
    until: int
    seconds: float

    def seconds_after(self, step: int) -> float:
        if self.until <= step:
            return 0.0
        return self.seconds * (self.until - step) / (self.until - self.after) if self.after < step else self.seconds


class Timeline:
    def __init__(self, events: Iterable[Event]) -> None:
        self.starts: list[Start] = []
        self.early_failure: str | None = None
        """Of a command that never came as far as a start."""
        self.losses: list[Loss] = []
        """Those of the steps that the run still stands on."""
        self.undone: list[list[Loss]] = []
        """The losses of each stretch of steps that was lost or rolled back."""
        self.saves: list[int] = []
        self.restarts: list[int] = []
        self.rollbacks: list[int] = []
        self.autosaved: int | None = None
        self.rolled_back_to: int | None = None
        """Until a job starts again."""
        self.redone_seconds = 0.0
        self._jobs: dict[str, Start] = {}
        self._left_autosave: int | None = None
        """An earlier job's, which counts only once a resume has taken it."""
        self._work: list[_Work] = []
        self._goes_on_from: int | None = None
        """A start or a load undoes later steps only once it has taken one."""
        for event in events:
            with suppress(LookupError, TypeError, ValueError, OverflowError):  # Spoilt, or its start was dropped.
                self._take(event)

    def seconds_after(self, step: int) -> float:
        """Of training, which going back to this step would undo."""
        return sum(work.seconds_after(step) for work in self._work)

    def _take(self, event: Event) -> None:
        kind = event["event"]
        if kind == "start":
            self._start(event)
        elif kind == "progress":
            self._progress(self._jobs[event["job"]], event)
        elif kind == "resume":
            self._resume(self._jobs[event["job"]], int(event["step"]))
        elif kind == "loss":
            self._go_on(self._jobs[event["job"]])
            self.losses.append(Loss(int(event["step"]), float(event["loss"])))
        elif kind == "save":
            self.saves.append(int(event["step"]))
        elif kind == "autosave":
            self.autosaved = int(event["step"])
        elif kind == "rollback":
            self.rollbacks.append(step := int(event["step"]))
            self.rolled_back_to, self.autosaved = step, None
            self._undo(step)
        elif kind == "end":
            self._end(self._jobs[event["job"]], event)
        elif kind == "failure" and self.starts:
            self.starts[-1].failures.append(str(event["cause"]))
        elif kind == "failure":
            self.early_failure = str(event["cause"])

    def _start(self, event: Event) -> None:
        step, now = int(event["step"]), event["time"]
        self.starts.append(start := Start(event, float(event["since"]), step, step, now, now))
        self._jobs[event["job"]] = start
        self._goes_on_from, self.rolled_back_to = step, None
        self._left_autosave, self.autosaved = self.autosaved or self._left_autosave, None

    def _resume(self, start: Start, step: int) -> None:
        start.step = self._goes_on_from = step
        if not start.has_trained:
            start.first_step = step
        self.autosaved = step if step == self._left_autosave else None

    def _progress(self, start: Start, event: Event) -> None:
        step, seconds = int(event["step"]), {name: float(event[name]) for name in start.seconds}
        if step != start.step:
            self._go_on(start)
        if step < start.step:  # The script has begun another training, which undoes nothing.
            self._work, start.step = [], 0
        self._work.append(_Work(start.step, step, seconds["training"] - start.seconds["training"]))
        start.step, start.seconds, start.heard = step, seconds, event["time"]
        start.active, start.longest_gap = float(event["active"]), float(event["longest_gap"])
        start.total_steps = int(event["of"]) if event.get("of") else None

    def _go_on(self, start: Start) -> None:
        step, self._goes_on_from = self._goes_on_from, None
        if step is None:
            return
        is_restart, start.has_trained = not start.has_trained and len(self.starts) > 1, True
        if is_restart and step == 0 and self.starts[-2].ending == "finished":  # As the next fold does.
            self._work = []
        elif is_restart:
            self.restarts.append(step)
        self._undo(step)

    def _undo(self, step: int) -> None:
        self.redone_seconds += self.seconds_after(step)
        kept = (work for work in self._work if work.until <= step or work.after < step)
        self._work = [_Work(w.after, min(w.until, step), w.seconds - w.seconds_after(step)) for w in kept]
        if undone := [loss for loss in self.losses if loss.step > step]:
            self.losses = [loss for loss in self.losses if loss.step <= step]
            self.undone.append([*self.losses[-1:], *undone])

    def _end(self, start: Start, event: Event) -> None:
        start.ending, start.heard = str(event["state"]), event["time"]
        start.cause = str(event["cause"]) if "cause" in event else None
        if start.ending == "crashed":
            start.failures.append(str(start.cause))
        elif start.ending == "finished":
            self.autosaved = None
