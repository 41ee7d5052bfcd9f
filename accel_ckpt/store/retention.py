"""Which checkpoints to keep: those that any of the rules keeps."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from accel_ckpt.errors import UsageError, escape, require_positive
from accel_ckpt.store.folder import State
from accel_ckpt.store.run_folder import RunEntry

_HIGHER_IS_BETTER = re.compile(
    r"(^|[\W_])(acc|accurac(y|ies)|f1|precision|recall|auc|auroc|bleu|rouge\w*|m?iou|map|mrr|ndcg|rewards?|score"
    r"|exact_match|pearson|spearman|correlation)($|[\W_\d])",
    re.IGNORECASE,
)


class Saved(Protocol):
    """What the rules know of a checkpoint."""

    @property
    def name(self) -> str: ...

    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> Mapping[str, float]: ...

    @property
    def health(self) -> str | None: ...


@dataclass(frozen=True)
class Best:
    """Keeps the `count` checkpoints with the lowest (`mode="min"`) or highest value of a metric.

    Nothing is deleted until a checkpoint has the metric. After that, one without it, or with NaN, is never the best.

    Args:
        metric: A key of the `metrics` that are saved with each checkpoint, or a name that `score` records.
        mode: "min" if lower is better, "max" if higher is.
        count: How many to keep.

    Raises:
        ValueError: `mode` is neither, or `count` is not a positive whole number.

    Example:
        >>> checkpoints = CheckpointManager(accelerator, "run", keep_last=2, keep_best=Best("eval_loss"))
        >>> checkpoints.save_state(metrics={"eval_loss": 1.9})
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise UsageError(f'`mode` is "min" or "max", not {self.mode!r}.')
        require_positive("count", self.count, int)

    def __str__(self) -> str:
        return f"{self.mode}:{self.metric}"


def parse_best(text: str) -> Best:
    """From METRIC, min:METRIC or max:METRIC."""
    mode, _, metric = text.partition(":")
    if mode in ("min", "max") and metric:
        return Best(metric, "max" if mode == "max" else "min")
    if _HIGHER_IS_BETTER.search(text) and not text.endswith("loss"):  # The lowest would be kept, and the best removed.
        name = escape(text)
        raise UsageError(f"A bare name keeps the lowest value. Write max:{name} for the highest, or min:{name}.")
    return Best(text)


def best_of(history: Sequence[Saved], rule: Best) -> set[int]:
    sign = 1 if rule.mode == "min" else -1
    scores = [(sign * saved.metrics.get(rule.metric, math.nan), index) for index, saved in enumerate(history)]
    known = [score for score in scores if not math.isnan(score[0])]
    finite = [score for score in known if history[score[1]].health in (None, "finite")]
    is_never_finite = all(saved.health not in (None, "finite") for saved in history)  # Then it may be meant.
    return {index for _, index in sorted(known if is_never_finite else finite)[: rule.count]}


def last_healthy(line: Sequence[RunEntry]) -> RunEntry | None:
    """The newest checkpoint from before a divergence. None unless the newest of all has diverged."""
    from accel_ckpt.store.manifest import severity  # `Best` need not pay for pydantic's import.

    usable = [
        entry for entry in line if entry.state is not State.INCOMPLETE and not (entry.error or entry.is_weights_only)
    ]
    if not usable or not severity(usable[-1].health):
        return None
    healthy = min(reversed(usable), key=lambda entry: severity(entry.health))
    return None if healthy is usable[-1] else healthy


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: Best | None = None
    keep_resumable: int | None = None

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_resumable"):
            if (count := getattr(self, name)) is not None:
                require_positive(name, count, int)
        if self.keep_best is not None and not isinstance(self.keep_best, Best):
            raise UsageError('`keep_best` takes a rule, such as Best("eval_loss", mode="min", count=1).')

    @property
    def is_set(self) -> bool:
        """Whether it removes any checkpoint."""
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def keep(self, history: Sequence[Saved]) -> set[int]:
        """Indices into a history that is ordered oldest first."""
        if not self.is_set:
            return set(range(len(history)))
        kept = set(range(len(history))[-(self.keep_last or 1) :])
        for index, saved in enumerate(history):
            # After a start that forgot to resume, those with more steps than the newest hold the most work.
            if saved.step > history[-1].step or self.is_milestone(saved):
                kept.add(index)
        if (rule := self.keep_best) and not any(rule.metric in saved.metrics for saved in history):
            return set(range(len(history)))  # A misspelt name must not cost the run.
        return kept | (best_of(history, rule) if rule else set())

    def is_milestone(self, saved: Saved) -> bool:
        """A script that names the folder also counts the steps that fp16 has skipped, and the optimizer does not."""
        steps = [saved.step, *(int(n) for n in re.findall(r"^checkpoint[-_](\d+)$", saved.name) if int(n) > saved.step)]
        return any(self.keep_every and step % self.keep_every == 0 for step in steps)

    def cut(self, resumable: Sequence[Saved]) -> list[int]:
        """Indices of those to cut down to their weights, among the resumable checkpoints that are kept."""
        older = resumable[: -self.keep_resumable] if self.keep_resumable else []
        return [index for index, saved in enumerate(older) if saved.step <= resumable[-1].step]
