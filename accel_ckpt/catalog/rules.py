"""The user's rules for what to keep."""

import re
from dataclasses import dataclass
from typing import Literal

from accel_ckpt.errors import UsageError, escape, require_positive

_HIGHER_IS_BETTER = re.compile(
    r"(^|[\W_])(acc|accurac(y|ies)|f1|precision|recall|auc|auroc|bleu|rouge\w*|m?iou|map|mrr|ndcg|rewards?|score"
    r"|exact_match|pearson|spearman|correlation)($|[\W_\d])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Best:
    """Keeps the `count` checkpoints with the lowest (`mode="min"`) or highest value of a metric.

    A checkpoint that may yet get the metric is kept until it has. One with NaN is never the best.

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
    """Parses METRIC, min:METRIC or max:METRIC."""
    mode, _, metric = text.partition(":")
    if mode in ("min", "max") and metric:
        return Best(metric, "max" if mode == "max" else "min")
    if _HIGHER_IS_BETTER.search(text) and not text.endswith("loss"):  # The lowest would be kept, and the best removed.
        name = escape(text)
        raise UsageError(f"A bare name keeps the lowest value. Write max:{name} for the highest, or min:{name}.")
    return Best(text)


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
        """Whether any rule is given that removes checkpoints."""
        return bool(self.keep_last or self.keep_every or self.keep_best)
