"""What becomes of each checkpoint of a run, and why."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from accel_ckpt.checkpoint.member import CLOSING_FILES, Member
from accel_ckpt.checkpoint.survey import Survey
from accel_ckpt.commands.verify import verify
from accel_ckpt.errors import CheckpointError, Kind, StrEnum, UnsupportedError
from accel_ckpt.formats.names import LATEST
from accel_ckpt.formats.text import read_text
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST
from accel_ckpt.store.retention import Retention, best_of
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY, may_be_a_checkpoint
from accel_ckpt.store.sidecar import UNSHARDED_COPY


class Action(StrEnum):
    KEEP = "keep"
    CUT_DOWN = "cut down"
    REMOVE = "remove"


class Verdict(NamedTuple):
    action: Action
    reason: str


RESUMED = Verdict(Action.KEEP, "a resume would take it")
_NAMED_OTHERWISE = Verdict(Action.KEEP, "not named as the others are")
_CLEARLY_LATER = timedelta(minutes=1)
_ZERO_OPTIMIZER = "_optim_states.pt"


@dataclass(frozen=True)
class Wishes:
    retention: Retention
    abandoned: bool
    damaged: bool
    incomplete: bool


def choose(survey: Survey, wishes: Wishes, reads_all: bool) -> dict[Member, Verdict]:
    """With `reads_all`, the checkpoint for whose sake others go is proved byte by byte."""
    damaged = {member for member in survey.line if member.problems}
    verdicts = _choose(survey, wishes, damaged, anchor := _first_to_resume(survey, damaged))
    diverged: set[Member] = set()
    while reads_all and anchor and any(verdict.action is not Action.KEEP for verdict in verdicts.values()):
        kinds = _faults_of(anchor)
        is_meant = anchor.health == "inf" or anchor in diverged
        if not kinds - ({Kind.NOT_FINITE} if is_meant else set()):
            break
        (diverged if kinds == {Kind.NOT_FINITE} else damaged).add(anchor)
        anchor = _first_to_resume(survey, damaged | diverged) or _first_to_resume(survey, damaged)
        verdicts = _choose(survey, wishes, damaged, anchor)
    return verdicts


def _faults_of(member: Member) -> set[Kind]:
    """Not those of its unsharded copy, which a resume does not need and the job may still be moving into place."""
    try:
        problems = verify(member.folder).problems
        derived = {COPY_MANIFEST, *UNSHARDED_COPY.names(Path(str(member.folder)))}
        return {problem.kind for problem in problems if relative_to(member.folder, problem.file) not in derived}
    except CheckpointError:
        if not member.has_changed():
            raise
        return {Kind.MISSING}


def _first_to_resume(survey: Survey, passed_over: set[Member]) -> Member | None:
    """Where no checkpoint has an optimizer, the newest weights stand in."""
    found = [member for member in (*survey.in_order_of_resume(), *reversed(survey.line)) if member not in passed_over]
    sound = [member for member in found if member.health != "nan"]
    return next((member for member in sound if member.has_optimizer), next(iter(sound), None))


def _choose(survey: Survey, wishes: Wishes, damaged: set[Member], anchor: Member | None) -> dict[Member, Verdict]:
    if anchor is None:
        return dict.fromkeys(survey.members, Verdict(Action.KEEP, "no checkpoint of the run is intact and finite"))
    counted = _main_series([member for member in survey.line if member not in damaged])
    verdicts = dict.fromkeys(survey.line, _NAMED_OTHERWISE)
    verdicts |= _by_the_rules(survey, counted, anchor, wishes.retention)
    if later := _saved_after(anchor, counted):
        verdicts[later] = Verdict(Action.KEEP, "saved last, though its number is lower")
    for member in survey.members:
        if isinstance(member.entry.error, UnsupportedError):
            verdicts[member] = Verdict(Action.KEEP, "saved by a newer accel_ckpt")
        elif not member.is_finished:
            verdicts[member] = on_request("incomplete", wishes.incomplete)
        elif member in damaged and _is_stripped(member):
            verdicts[member] = Verdict(Action.KEEP, "has its weights, but no optimizer")
        elif member in damaged and _was_saved_over(member):
            verdicts[member] = Verdict(Action.KEEP, f"saved over without accel_ckpt: delete its {MANIFEST}")
        elif member.entry.error or member in damaged:
            verdicts[member] = on_request("damaged", wishes.damaged)
        elif member.is_abandoned:
            verdicts[member] = _if_abandoned(member, survey, wishes.abandoned)
    for member, reason in _untouchable(survey):
        verdicts[member] = Verdict(Action.KEEP, reason)
    verdicts[anchor] = RESUMED
    return {member: verdicts[member] for member in survey.members}


def _if_abandoned(member: Member, survey: Survey, is_requested: bool) -> Verdict:
    """A rollback knows a stock checkpoint only by its name, which a job may have used again since."""
    if member.entry.series not in {each.entry.series for each in _main_series(survey.members)}:
        return _NAMED_OTHERWISE
    if not member.entry.manifest and member.created and member.created.timestamp() > survey.line_chosen_at:
        return Verdict(Action.KEEP, "saved again after the rollback")
    return on_request("abandoned", is_requested)


def _was_saved_over(member: Member) -> bool:
    """Then it fails the checksums of an earlier save, though it may be sound."""
    folder, closing = Path(str(member.folder)), CLOSING_FILES.intersection(member.names)
    try:
        committed = (folder / MANIFEST).stat().st_mtime
        return any((folder / name).stat().st_mtime > committed for name in closing)
    except FileNotFoundError:  # It is a stock one, or the job is removing it.
        return False


def _is_stripped(member: Member) -> bool:
    """People delete all of DeepSpeed's optimizer files where the weights are also elsewhere, as below stage 3."""
    gone = [Path(p.file) for p in member.problems if p.kind is Kind.MISSING and p.file.endswith(_ZERO_OPTIMIZER)]
    if not (member.is_plain_stock and gone) or len(gone) < len(member.problems):
        return False
    tags = {file.parent for file in gone}
    has_weights = member.model or all((tag / "mp_rank_00_model_states.pt").is_file() for tag in tags)
    return bool(has_weights) and not any(any(tag.glob(f"*{_ZERO_OPTIMIZER}")) for tag in tags)


def _saved_after(anchor: Member, counted: list[Member]) -> Member | None:
    """The newest save of a stock job that has gone back, or has started again, in the same folder."""
    times = {m: m.created for m in counted if m.is_plain_stock and m.created and m.step < anchor.step}
    last = max(times, key=times.__getitem__, default=None)
    return last if last and anchor.created and times[last] - anchor.created > _CLEARLY_LATER else None


def _untouchable(survey: Survey) -> Iterator[tuple[Member, str]]:
    latest = read_text(survey.folder / LATEST).strip() if (survey.folder / LATEST).is_file() else None
    linked = _link_targets(survey)
    for member in survey.members:
        path = Path(str(member.folder))
        if member.name == latest:
            yield member, "the file `latest` names it"
        elif linked and not path.is_symlink() and (link := linked.get(Path(os.path.realpath(path)))):
            yield member, f"the link `{link}` needs it"
        elif member.is_plain_stock and _is_a_run(member):
            yield member, "a run with checkpoints of its own"


def _link_targets(survey: Survey) -> dict[Path, str]:
    """By folder, a link that leads into it from outside: from the run's top, a folder there, or another checkpoint."""
    top, folders = Path(str(survey.folder)), [Path(str(member.folder)) for member in survey.members]
    homes = [LocalPath(home) for home in {top, *(folder.parent for folder in folders)}]
    paths = [home.path / name for home in homes for name in home.names()]
    others = (path for path in paths if not path.is_symlink() and os.access(path, os.R_OK | os.X_OK))
    paths += [path / name for path in list(others) for name in LocalPath(path).names()]
    paths += [Path(at, name) for folder in folders for at, below, names in os.walk(folder) for name in below + names]
    linked: dict[Path, str] = {}
    for link in filter(os.path.islink, paths):
        target, own = Path(os.path.realpath(link)), Path(os.path.realpath(link.parent), link.name).parents
        linked |= {folder: os.path.relpath(link, top) for folder in (target, *target.parents) if folder not in own}
    return linked


def _is_a_run(member: Member) -> bool:
    """A run's folder often holds the final model and state, as a checkpoint's does."""
    if any(NAMED_AUTOMATICALLY.fullmatch(name) or name == "checkpoints" for name in member.names):
        return True
    others = [n for n in member.names if not n.startswith("pytorch_model") and may_be_a_checkpoint(member.folder, n)]
    if any({MANIFEST, *CLOSING_FILES}.intersection((member.folder / name).names()) for name in others):
        return True
    return LATEST in member.names and sum(is_tag_folder(member.folder / name) for name in others) > 1


def on_request(state: str, is_requested: bool) -> Verdict:
    return Verdict(Action.REMOVE, state) if is_requested else Verdict(Action.KEEP, f"{state}: --{state} removes it")


def _main_series(members: list[Member]) -> list[Member]:
    """Those named checkpoint-N; or else the largest set of names that differ only in their numbers."""
    if automatic := [member for member in members if member.entry.is_named_automatically]:
        return automatic
    sizes = Counter(member.entry.series for member in reversed(members) if member.entry.number >= 0)
    return [member for series, _ in sizes.most_common(1) for member in members if member.entry.series == series]


def _by_the_rules(survey: Survey, counted: list[Member], anchor: Member, rules: Retention) -> dict[Member, Verdict]:
    kept = [counted[index] for index in sorted(rules.keep(counted))] if counted else []
    best = [counted[index] for index in best_of(counted, rules.keep_best)] if rules.keep_best else []
    reasons = dict.fromkeys(kept, "") | dict.fromkeys(best, f"best by {rules.keep_best}")
    if (trainers := survey.trainers_best) in counted and trainers:
        reasons[trainers] = reasons.get(trainers) or "Trainer's best"
    verdicts = dict.fromkeys(counted, Verdict(Action.REMOVE, "no rule keeps it"))
    if rule := rules.keep_best:
        unjudged = (member for member in counted if rule.metric not in member.metrics)
        verdicts |= dict.fromkeys(unjudged, Verdict(Action.REMOVE, f"has no {rule.metric}, and no rule keeps it"))
    verdicts |= {member: Verdict(Action.KEEP, reason) for member, reason in reasons.items()}
    resumable = [member for member in counted if (member in reasons or member is anchor) and member.has_optimizer]
    for member in (resumable[index] for index in rules.cut(resumable)):
        is_needed = member is trainers and _is_still_training(counted[-1])
        verdicts[member] = Verdict(Action.KEEP if is_needed else Action.CUT_DOWN, reasons.get(member, ""))
    return verdicts


def _is_still_training(newest: Member) -> bool:
    """At the end of training, Trainer may load its best from the shards, and delete all others."""
    return bool(newest.trainer_state and not newest.trainer_state.is_last_step)
