"""What becomes of each checkpoint of a run, and why. A job and `prune` carry the same plan out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from accel_ckpt.catalog import membership
from accel_ckpt.catalog.best import best_of
from accel_ckpt.catalog.catalog import Catalog, State, resume_order
from accel_ckpt.catalog.entry import AUTOMATIC_SERIES, LAST, Entry, is_a_counted_tag
from accel_ckpt.catalog.rules import Best, Retention
from accel_ckpt.errors import StrEnum

StockLimit = Callable[[Catalog, list[Entry]], list[Entry]]
"""Picks those of the counted checkpoints that a stock setting would delete."""
_CLEARLY_LATER = timedelta(minutes=1)
"""A copy of a run gives its checkpoints new times, in any order."""


class Action(StrEnum):
    KEEP = "keep"
    CUT_DOWN = "cut down"
    REMOVE = "remove"


class Verdict(NamedTuple):
    action: Action
    reason: str


RetentionPlan = dict[Entry, Verdict]
RESUMED = Verdict(Action.KEEP, "a resume would take it")
REMOVE_DAMAGED = Verdict(Action.REMOVE, State.DAMAGED.value)
REMOVE_INCOMPLETE = Verdict(Action.REMOVE, State.INCOMPLETE.value)


@dataclass(frozen=True)
class Wishes:
    """The retention rules, and which further states `prune` was asked to remove."""

    retention: Retention
    abandoned: bool = False
    damaged: bool = False
    incomplete: bool = False
    of_a_job: bool = False
    """A job counts only `checkpoint-N` or its own tags, and stock ones only under a stock limit."""
    stock_limit: StockLimit | None = None
    """`total_limit` or `save_total_limit`. With it, the rules of `retention` only spare checkpoints."""


def retention_plan(catalog: Catalog, wishes: Wishes, unsound: Collection[Entry] = ()) -> RetentionPlan:
    """A verdict for every entry, oldest first. `unsound` ones failed a full check: they stay, and replace no other."""
    anchor = _anchor(catalog, unsound, needs_optimizer=wishes.stock_limit is None)
    if anchor is None and not wishes.of_a_job:
        return dict.fromkeys(catalog.entries, Verdict(Action.KEEP, "no checkpoint of the run is intact and finite"))
    plan = {entry: _by_its_state(catalog, entry, wishes) for entry in catalog.entries}
    counted = _counted(catalog, wishes)
    plan |= _by_the_rules(catalog, counted, anchor, wishes)
    for entry in unsound:
        plan[entry] = Verdict(Action.KEEP, "fails its check: `accel-ckpt verify` says why")
    if anchor and not wishes.of_a_job and (later := _saved_after(anchor, counted)):
        plan[later] = Verdict(Action.KEEP, "saved last, though its number is lower")
    for entry in catalog.own:
        if entry.name == catalog.latest:
            plan[entry] = Verdict(Action.KEEP, "the file `latest` names it")
        elif entry.is_link:
            plan[entry] = Verdict(Action.KEEP, "it is a link")
    # Trainer's limit takes even the newest at the end of training, but never the last before a divergence.
    if anchor and not (wishes.stock_limit and anchor is catalog.on_line[-1]):
        plan[anchor] = RESUMED
    return plan


def _anchor(catalog: Catalog, unsound: Collection[Entry], needs_optimizer: bool) -> Entry | None:
    """The checkpoint that a resume needs, which must stay whole. If none has an optimizer, the newest with weights."""
    first = None
    for entry in resume_order(catalog, weights_suffice=True):
        if entry in unsound or entry.error:
            continue
        first = first or entry
        if catalog.state(entry) is not State.DAMAGED and (entry.has_optimizer or not needs_optimizer):
            return entry
    return first


def _by_its_state(catalog: Catalog, entry: Entry, wishes: Wishes) -> Verdict:
    """The verdict for an entry that the retention rules do not count."""
    match catalog.state(entry):
        case State.NOT_IN_RUN:
            return Verdict(Action.KEEP, catalog.strangers[entry])
        case State.INCOMPLETE:
            return on_request(State.INCOMPLETE, wishes.incomplete)
        case State.ABANDONED if entry.series == catalog.series:
            return on_request(State.ABANDONED, wishes.abandoned)
        case State.DAMAGED:
            return if_damaged(entry, wishes)
        case State.NEWER_FORMAT:
            return Verdict(Action.KEEP, "saved by a newer accel_ckpt")
        case State.UNREADABLE:
            return Verdict(Action.KEEP, "cannot be read")
    return Verdict(Action.KEEP, membership.NAMED_OTHERWISE)


def on_request(state: State, is_requested: bool) -> Verdict:
    if is_requested:
        return Verdict(Action.REMOVE, state.value)
    return Verdict(Action.KEEP, f"{state}: --{state} removes it")


def if_damaged(entry: Entry, wishes: Wishes) -> Verdict:
    if not wishes.of_a_job and entry.has_readable_weights:
        return Verdict(Action.KEEP, "damaged, but its weights can be read")
    return on_request(State.DAMAGED, wishes.damaged)


def _counted(catalog: Catalog, wishes: Wishes) -> list[Entry]:
    series = _series_of_a_job(catalog) if wishes.of_a_job else catalog.series
    takes_stock = not wishes.of_a_job or wishes.stock_limit is not None
    if series is None:
        named = _saves_of_one_name(catalog)
    else:
        named = [entry for entry in catalog.counted if entry.series == series and not LAST.fullmatch(entry.name)]
    counted = (entry for entry in named if entry.manifest or takes_stock)
    sound = (entry for entry in counted if catalog.state(entry) is not State.DAMAGED or entry.has_readable_weights)
    return [entry for entry in sound if not entry.error]


def _series_of_a_job(catalog: Catalog) -> str:
    """`checkpoint-N`, or in a plain DeepSpeed script the kind of tag that it has just saved."""
    newest = catalog.counted[-1] if catalog.counted else None
    if newest and newest.manifest and newest.manifest.layout == "deepspeed" and is_a_counted_tag(newest.name):
        return newest.series
    return AUTOMATIC_SERIES


def _saves_of_one_name(catalog: Catalog) -> list[Entry]:
    """The saves of a job that always uses one folder. On the mirror all of them stay, the later ones with a suffix."""
    if not catalog.counted:
        return []
    name = catalog.counted[-1].base_name
    saves = [entry for entry in catalog.counted if entry.base_name == name]
    return saves if any(entry.name.startswith(f"{name}.") for entry in saves) else []


def _by_the_rules(catalog: Catalog, counted: list[Entry], anchor: Entry | None, wishes: Wishes) -> RetentionPlan:
    rules = wishes.retention
    reasons = _kept_by(rules, counted, catalog)
    if wishes.stock_limit:
        surplus = wishes.stock_limit(catalog, counted)
        spared = {entry: reason for entry, reason in reasons.items() if entry.manifest and rules.is_set}
        reasons = dict.fromkeys(set(counted).difference(surplus), "") | spared
    best = catalog.trainers_best
    if best and best in counted:
        reasons[best] = reasons.get(best) or "Trainer's best"
    for best in set(catalog.lightnings_best).intersection(counted):
        reasons[best] = reasons.get(best) or "Lightning's best"

    plan = dict.fromkeys(counted, Verdict(Action.REMOVE, "no rule keeps it"))
    plan |= {entry: Verdict(Action.KEEP, reason) for entry, reason in reasons.items()}
    damaged = {entry for entry in counted if catalog.state(entry) is State.DAMAGED}
    plan |= {entry: if_damaged(entry, wishes) for entry in damaged if entry in reasons}
    if rules.keep_resumable:
        kept = [entry for entry in counted if (entry in reasons or entry is anchor) and entry not in damaged]
        for entry in _to_cut(catalog, kept, wishes):
            plan[entry] = Verdict(Action.CUT_DOWN, reasons.get(entry, ""))
    return plan


def _kept_by(rules: Retention, counted: list[Entry], catalog: Catalog) -> dict[Entry, str]:
    """The entries that any rule keeps. The reason is empty where the rule makes it obvious."""
    if not (rules.is_set and counted):
        return dict.fromkeys(counted, "")
    reasons = dict.fromkeys(counted[-(rules.keep_last or 1) :], "")
    for entry in counted:
        # After a start that forgot to resume, those with more steps than the newest hold the most work.
        is_ahead = entry.step > counted[-1].step and catalog.line.holds(entry)
        if is_ahead or is_milestone(entry, rules):
            reasons[entry] = ""
    if rule := rules.keep_best:
        reasons = dict.fromkeys(_awaiting_a_score(counted, rule), f"has no {rule.metric} yet") | reasons
        reasons |= dict.fromkeys(best_of(counted, rule), f"best by {rule}")
    return reasons


def _awaiting_a_score(counted: Sequence[Entry], rule: Best) -> list[Entry]:
    """The entries that may yet get the metric.

    `score` can add it to any of them. A metric that the job saves itself will not come for those before its last one.
    """
    scored = [index for index, entry in enumerate(counted) if rule.metric in entry.metrics]
    is_scored_later = any(rule.metric in entry.scores for entry in counted)
    first = 0 if is_scored_later or not scored else scored[-1]
    return [entry for entry in counted[first:] if rule.metric not in entry.metrics]


def is_milestone(entry: Entry, rules: Retention) -> bool:
    """Whether `keep_every` keeps it. The number in its name may count too, as that includes steps that fp16 skipped."""
    if not rules.keep_every:
        return False
    is_named_higher = entry.is_named_automatically and entry.number > entry.step
    return entry.step % rules.keep_every == 0 or (is_named_higher and entry.number % rules.keep_every == 0)


def _to_cut(catalog: Catalog, kept: list[Entry], wishes: Wishes) -> list[Entry]:
    resumable = [entry for entry in kept if (entry.manifest or not wishes.of_a_job) and entry.has_optimizer]
    older = resumable[: -(wishes.retention.keep_resumable or 1)]
    due = [entry for entry in older if entry.step <= resumable[-1].step or not catalog.line.holds(entry)]
    # At the end of training, Trainer may load its best from the shards, and delete all others.
    newest = catalog.on_line[-1].trainer_state if due and catalog.on_line else None
    is_training = wishes.of_a_job or (newest and not newest.is_last_step)
    best = [catalog.trainers_best, *catalog.lightnings_best]
    return [entry for entry in due if not (is_training and entry in best)]


def _saved_after(anchor: Entry, counted: list[Entry]) -> Entry | None:
    """The newest save of a stock job that has gone back, or has started again, in the same folder."""
    times = {e: e.created for e in counted if e.is_plain_stock and e.created and e.step < anchor.step}
    last = max(times, key=times.__getitem__, default=None)
    return last if last and anchor.created and times[last] - anchor.created > _CLEARLY_LATER else None


def why_it_must_stay(catalog: Catalog, old: Entry, new: Entry, rules: Retention) -> str | None:
    """Why the `new` save may not take the place of the `old` one, which has its name. The catalog has both."""
    assert new.manifest
    if old in catalog.strangers:
        whose = catalog.strangers[old]
        is_foreign = whose in (membership.OTHER_RUN, membership.OTHER_TRAINER)
        return f"{whose} checkpoint" if is_foreign and old.is_named_automatically else None
    if catalog.line.has_rolled_back(old) and old.is_named_automatically:
        return "a checkpoint that `accel-ckpt rollback` abandoned"
    # A checkpoint of unknown health may hold the same Inf, so it only beats NaN.
    is_healthier = (old.health, new.health) in (("finite", "inf"), ("finite", "nan"), ("inf", "nan"), (None, "nan"))
    resumed = next(resume_order(catalog), None)
    if new.health != "finite" and (resumed is old or (is_healthier and resumed in (new, None))):
        return "a checkpoint from before the run diverged"
    if not (old.manifest and rules.keep_best and old.is_named_automatically):
        return None
    if catalog.line.holds(old) and old.manifest.optimizer_steps == new.manifest.optimizer_steps:
        return None  # It is the same state.
    is_best = old in best_of([entry for entry in catalog.own if entry.manifest], rules.keep_best)
    return "one of the best checkpoints" if is_best else None
