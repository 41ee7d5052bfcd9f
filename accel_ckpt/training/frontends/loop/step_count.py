"""The number of steps that a job has taken, which names its checkpoints and times its saves."""

from copy import copy
from typing import Any
from weakref import ref

from accel_ckpt.hooks.lifetime import Hook
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.training.backends.base import innermost, steps_of
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.state import steps

_IDLE_STEPS = 10
"""More than a GAN's critic takes between two steps of its generator."""


class StepCount:
    """It follows the first optimizer. Once that has stopped, as in a second stage of training, it follows another."""

    def __init__(self, frontend: LoopFrontend) -> None:
        self._frontend = frontend
        self._steppers: list[ref[Any]] = []
        """The trained models' engines or optimizers. The script must be able to free them."""
        self._prepared: list[int] = []
        self._last: dict[object, int] = {}
        """The count of each optimizer or engine, when last seen."""
        self._followed: object = None
        self._steps = self._idle = 0
        frontend.note_earlier_steps()
        self.begin()

    def begin(self) -> None:
        """Few optimizers count their steps themselves."""
        self._counting: Hook | None = steps.counting()

    def end(self) -> None:
        self._counting = None

    @property
    def has_optimizer(self) -> bool:
        return bool(self._last)

    @property
    def last(self) -> int:
        """As of the last call of `now` or `restart`."""
        return self._steps

    @property
    def followed(self) -> int:
        """Its position, which the manifest keeps."""
        return list(self._last).index(self._followed) if self._last else 0

    def now(self, models: list[LiveModel] | None = None) -> int:
        """Quick enough for every batch. Given the models, it also takes the count in an optimizer's own state."""
        counts = self._counts(models)
        moved, self._last = {key: count - self._last.get(key, 0) for key, count in counts.items()}, counts
        if not moved:
            return self._steps
        if moved[first := next(iter(moved))] or self._followed not in moved:
            self._followed = first
        if moved[self._followed]:
            self._steps, self._idle = self._steps + moved[self._followed], 0
        else:
            self._idle += max(moved.values())
        if self._idle >= _IDLE_STEPS:
            self._steps, self._idle, self._followed = self._steps + self._idle, 0, max(moved, key=moved.__getitem__)
        return self._steps

    @property
    def moment(self) -> int:
        """Tells where in the job a call was made. It is alike on ranks that took no part in a save or a load."""
        return sum(steps.taken_in_this_process(innermost(each)) for each in self._frontend.optimizers()[:1])

    def for_one_rank(self) -> "StepCount":
        """Only calls that all ranks make may move the count, or they would differ on when to save."""
        return copy(self)

    def restart(self, models: list[LiveModel], manifest: Manifest | None) -> int:
        """After a load."""
        self._last, self._idle = self._counts(models), 0
        keys, position = list(self._last), manifest.counted_optimizer if manifest else 0
        self._followed = next(iter(keys[position:] or keys), None)
        self._steps = manifest.optimizer_steps if manifest and keys else self._last.get(self._followed, 0)
        if keys and not (manifest or self._steps):  # The optimizer keeps no count, or has lost it.
            self._steps = self._frontend.steps_of_schedules()
        return self._steps

    def _counts(self, models: list[LiveModel] | None) -> dict[object, int]:
        self.begin()
        optimizers = self._frontend.optimizers()
        identities = list(map(id, (*self._frontend.held(), *optimizers)))
        is_known = self._steppers and identities == self._prepared and None not in [each() for each in self._steppers]
        recount = models is not None or not is_known
        if recount:
            self._steppers = [ref(m.backend.stepper) for m in models or self._frontend.models() if m.has_optimizer]
            self._prepared = identities
        counts: dict[object, int] = {each: steps_of(each(), recount) for each in self._steppers}
        if counts:
            for optimizer in map(innermost, optimizers):
                if ref(optimizer) not in counts:
                    counts[ref(optimizer)] = steps.taken_by(optimizer, False)
        return counts
