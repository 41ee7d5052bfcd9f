"""The number of steps that a job has taken, which names its checkpoints and times its saves."""

from accel_ckpt.training.backends.base import innermost
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.accelerate.files import AccelerateFrontend
from accel_ckpt.training.state import steps

_IDLE_STEPS = 10
"""More than a GAN's critic takes between two steps of its generator."""


class StepCount:
    """The first optimizer's steps. Once that has stopped, as in a second stage of training, the others' are added."""

    def __init__(self, frontend: AccelerateFrontend) -> None:
        self._frontend = frontend
        self._trained: list[LiveModel] = []
        self._prepared: list[int] = []
        self._last: list[int] = []
        self._added = self._idle = 0

    @property
    def has_optimizer(self) -> bool:
        return bool(self._trained)

    def now(self, models: list[LiveModel] | None = None) -> int:
        """Quick enough for every batch. Given the models, it also takes the count in the optimizer's own state."""
        counts = self._counts(models)
        if counts[:1] != self._last[:1]:
            self._idle = 0
        elif len(counts) > 1:
            before, last = self._idle, [*self._last, *[0] * len(counts)]
            self._idle += max(count - earlier for count, earlier in zip(counts, last, strict=False))
            if self._idle >= _IDLE_STEPS:
                self._added += self._idle - (before if before >= _IDLE_STEPS else 0)
        self._last = counts
        return sum(counts[:1]) + self._added

    def restart(self, models: list[LiveModel] | None, saved: int = 0) -> int:
        """After a load. An engine brings back only its own steps, and not those that were added."""
        self._trained = []
        self._last, self._idle = self._counts(models), 0
        self._added = max(saved - self._last[0], 0) if len(self._last) > 1 else 0
        return self.now()

    def _counts(self, models: list[LiveModel] | None) -> list[int]:
        optimizers = self._frontend.optimizers()
        prepared = list(map(id, optimizers))
        if recount := models is not None or not self._trained or prepared != self._prepared:
            self._trained = [model for model in models or self._frontend.models() if model.has_optimizer]
            self._prepared = prepared
        if not self._trained:
            return []
        first, *others = self._trained
        engines = [model.backend.optimizer_steps() for model in others if model.backend.holds_optimizer]
        further = (innermost(each) for each in optimizers if each is not first.optimizer)
        return [first.backend.optimizer_steps(recount), *engines, *(steps.taken_by(each, False) for each in further)]
