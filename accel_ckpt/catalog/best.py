"""Which of a run's checkpoints is the best."""

import math
import re
from collections.abc import Sequence

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.rules import Best, parse_best
from accel_ckpt.errors import UsageError, escape, first_few

_VALIDATION_LOSS = re.compile(r"(eval|val|valid|validation)[_/]loss")


def best_of(entries: Sequence[Entry], rule: Best) -> list[Entry]:
    """The best `rule.count` entries, best first. The older one wins a tie."""
    finite = [entry for entry in entries if entry.health in (None, "finite")]
    candidates = finite or entries  # If all of them hold Inf, that may be intended.
    scored = [entry for entry in candidates if not math.isnan(entry.metrics.get(rule.metric, math.nan))]
    sign = 1 if rule.mode == "min" else -1
    return sorted(scored, key=lambda entry: sign * entry.metrics[rule.metric])[: rule.count]


def metric_names(catalog: Catalog) -> list[str]:
    return list(dict.fromkeys(name for entry in reversed(catalog.counted) for name in entry.metrics))


def require_metric(catalog: Catalog, name: str) -> None:
    if name not in (names := metric_names(catalog)):
        raise UsageError(
            f"No checkpoint in {escape(catalog.folder)} has the metric '{escape(name)}'. "
            f"They have: {first_few(names, 20) or 'none'}. `accel-ckpt score` records one."
        )


def best_in(catalog: Catalog, rule: Best | None = None) -> Entry | None:
    """The best checkpoint by `rule`; without one, by the job's `keep_best`, Trainer's choice or the lowest loss."""
    rule = rule or _rule_of(catalog)
    if rule is None:
        return catalog.trainers_best
    return next(iter(best_of(catalog.counted, rule)), None)


def _rule_of(catalog: Catalog) -> Best | None:
    names = metric_names(catalog)
    rules = [entry.manifest.best_by for entry in catalog.counted if entry.manifest and entry.manifest.best_by]
    recorded = parse_best(rules[-1]) if rules else None
    if recorded and recorded.metric in names:
        return recorded
    if catalog.trainers_best:
        return None
    if losses := list(filter(_VALIDATION_LOSS.fullmatch, names)):
        return Best(losses[0])
    # The "loss" that a plain Trainer logs is its running training loss, so for a stock checkpoint only a score counts.
    has_loss = any("loss" in (entry.scores if entry.is_plain_stock else entry.metrics) for entry in catalog.counted)
    return Best("loss") if has_loss else None
