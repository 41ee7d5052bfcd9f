"""Which checkpoints to keep: small pure rules, joined by "any"."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from accel_ckpt.errors import UsageError, require_positive


class Saved(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> Mapping[str, float]: ...


@dataclass(frozen=True)
class Best:
    """Keeps the `count` checkpoints with the lowest (`mode="min"`) or highest value of a metric."""

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise UsageError(f'`mode` is "min" or "max", not {self.mode!r}.')
        require_positive("count", self.count, int)


def last(history: Sequence[Saved], count: int) -> set[int]:
    return set(range(len(history))[-count:])


def every(history: Sequence[Saved], interval: int) -> set[int]:
    return {index for index, saved in enumerate(history) if saved.step % interval == 0}


def best(history: Sequence[Saved], rule: Best) -> set[int]:
    if not any(rule.metric in saved.metrics for saved in history):  # A misspelt name must not cost the run.
        return set(range(len(history)))
    sign = 1 if rule.mode == "min" else -1
    scores = [(sign * saved.metrics.get(rule.metric, math.nan), index) for index, saved in enumerate(history)]
    return {index for _, index in sorted(score for score in scores if not math.isnan(score[0]))[: rule.count]}


def ahead(history: Sequence[Saved]) -> set[int]:
    """The newest, and any with more steps: after a start that forgot to resume, they hold the most work."""
    return {index for index, saved in enumerate(history) if saved.step > history[-1].step} | last(history, 1)


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: Best | None = None

    def __post_init__(self) -> None:
        for name, count in (("keep_last", self.keep_last), ("keep_every", self.keep_every)):
            if count is not None:
                require_positive(name, count, int)
        if self.keep_best is not None and not isinstance(self.keep_best, Best):
            raise UsageError('`keep_best` takes a rule, such as Best("eval_loss", mode="min", count=1).')

    @property
    def is_set(self) -> bool:
        return self != Retention()

    def keep(self, history: Sequence[Saved]) -> set[int]:
        """Indices into a history that is ordered oldest first."""
        if not self.is_set:
            return set(range(len(history)))
        kept = ahead(history)
        kept |= last(history, self.keep_last) if self.keep_last else set()
        kept |= every(history, self.keep_every) if self.keep_every else set()
        return kept | (best(history, self.keep_best) if self.keep_best else set())
