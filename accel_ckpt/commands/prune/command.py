"""`prune`: frees disk space in a run's folder, also beside its job."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.survey import Survey, survey_of
from accel_ckpt.commands.prune.choose import RESUMED, Action, Verdict, Wishes, choose, on_request
from accel_ckpt.commands.prune.cut import Cut
from accel_ckpt.commands.prune.files import Tally, saved_files
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors, unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store import commit, disk
from accel_ckpt.store.draft import HIDDEN
from accel_ckpt.store.folder import EVERYTHING, MARK, STAGING, State, is_moving, marked_for_deletion
from accel_ckpt.store.lineage import records_folder
from accel_ckpt.store.lock_file import RUN_LOCK
from accel_ckpt.store.locks import is_being_read, unless_in_use
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.remote.transfer import DOWNLOADS
from accel_ckpt.store.retention import Best, Retention, parse_best
from accel_ckpt.store.run_folder import DAMAGED, RunEntry, list_run

_IDLE_SECONDS = 600
"""A plain Trainer takes no lock, and some mounts have none, so only time tells that a save has died."""
_IN_USE = "in use by a job or a command"


@dataclass(frozen=True)
class Pruned:
    """What `prune` does with one checkpoint.

    Attributes:
        path: Its folder.
        name: That folder's path below the run's.
        action: "keep", "cut down" (to its weights) or "remove".
        reason: Why, where the rules alone do not say.
        bytes: The space that this frees.
    """

    path: str
    name: str
    action: str
    reason: str
    bytes: int = 0


@dataclass(frozen=True)
class Pruning:
    """The plan of `prune`, or its outcome.

    Attributes:
        done: False if it is only the plan.
        bytes: The space freed. Files that other checkpoints share do not count.
        checkpoints: A `Pruned` for each, oldest first.
        failures: Why a checkpoint could not be removed or cut down.
        notes: Your own files that were left in a removed checkpoint's folder.
    """

    done: bool
    bytes: int
    checkpoints: tuple[Pruned, ...]
    failures: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return not self.failures


def prune(
    run: Address,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: Best | str | None = None,
    keep_resumable: int | None = None,
    abandoned: bool = False,
    damaged: bool = False,
    incomplete: bool = False,
    yes: bool = False,
) -> Pruning:
    """Removes a run's checkpoints, or cuts them down to their weights. Without `yes`, it only returns the plan.

    It takes stock checkpoints too, and is safe beside a running job and when killed. The checkpoint that a resume
    would take stays whole, and every byte of it is checked before anything is deleted.

    Args:
        run: The run's local folder.
        keep_last: Keep the newest so many. Without this and the next two, none is removed for its age.
        keep_every: Also keep those whose step is a multiple of this.
        keep_best: Also keep the best, as in `Best("eval_loss")`, "eval_loss" or "max:accuracy".
        keep_resumable: Of those that are kept, cut all but the newest so many down to their weights.
        abandoned: Remove those that the run has gone back from.
        damaged: Remove damaged ones, with those that a resume has set aside.
        incomplete: Remove half-written ones that have not changed for ten minutes.
        yes: Carry the plan out.

    Returns:
        A `Pruning`. A checkpoint that cannot be cut down is left whole, and reported in its `failures`.

    Raises:
        CheckpointError: No rule is given, there is no such folder, or no checkpoint has the metric.

    Example:
        >>> accel_ckpt.prune("run", keep_every=1000, keep_last=2, keep_resumable=1, yes=True).bytes
        84000000000
    """
    rule = parse_best(keep_best) if isinstance(keep_best, str) else keep_best
    wishes = Wishes(Retention(keep_last, keep_every, rule, keep_resumable), abandoned, damaged, incomplete)
    if wishes == Wishes(Retention(), False, False, False):
        raise UsageError(
            "Say what to keep or remove: --keep-last, --keep-every, --keep-best, --keep-resumable, --abandoned, "
            "--damaged or --incomplete."
        )
    if not isinstance(yes, bool):  # "no" would count as true.
        raise UsageError(f"`yes` is True or False, not {yes!r}.")
    top = LocalPath(local_path(run))
    with reporting_os_errors("prune", top):
        survey = survey_of(top)
        if yes and [member for member in survey.members if _end_interrupted_work(member)]:
            survey = survey_of(top)
        if rule:
            survey.require_metric(rule.metric)
        if any(member.entry.manifest and member.entry.manifest.nodes for member in survey.line):
            raise UsageError(
                f"{escape(top)} was saved to several nodes' own disks, so one machine cannot tell which checkpoints "
                "are whole. Give the job `keep_last` or `keep_resumable` instead."
            )
        verdicts = choose(survey, wishes, reads_all=yes)
        if any(verdict is RESUMED for verdict in verdicts.values()):
            verdicts = dict(_outside_the_run(survey, wishes)) | verdicts
        pruner = _Pruner(top)
        results = {member: pruner.plan(member, verdict) for member, verdict in verdicts.items()}
        if yes:
            results |= pruner.carry_out(results)
    listed = tuple(results.values())
    return Pruning(yes, sum(each.bytes for each in listed), listed, tuple(pruner.failures), tuple(pruner.notes))


def _path(member: Member) -> Path:
    assert isinstance(member.folder, LocalPath)
    return member.folder.path


def _end_interrupted_work(member: Member) -> bool:
    """A removal or a cut that was decided, and then killed. Returns whether there was one."""
    is_doomed = MARK in member.names and DOWNLOADS not in member.names and STAGING not in member.names
    if is_doomed and unless_damaged(lambda: read_json(member.folder / MARK)) is None:
        is_doomed = len(member.names) > 1  # Killed as it wrote the mark. Without that, it is a checkpoint again.
    else:
        is_doomed = is_doomed and marked_for_deletion(member.folder) not in ([], EVERYTHING)
    if _path(member).is_symlink() or not (is_doomed or (member.entry.is_weights_only and is_moving(member.folder))):
        return False
    with unless_in_use(_path(member)) as is_ours:
        if is_ours:
            commit.tidy(_path(member))
    disk.remove_if_empty(_path(member))
    return True


def _outside_the_run(survey: Survey, wishes: Wishes) -> Iterator[tuple[Member, Verdict]]:
    """What a resume has set aside, and what a killed save left under a hidden name."""
    home = records_folder(survey.folder, [member.entry for member in survey.members])
    for entry in list_run(home / DAMAGED):
        yield Member(entry), on_request("damaged", wishes.damaged)
    for name in filter(HIDDEN.fullmatch, home.names()):
        yield Member(RunEntry(home / name, State.INCOMPLETE)), on_request("incomplete", wishes.incomplete)


class _Pruner:
    def __init__(self, top: LocalPath) -> None:
        self._top, self._tally, self._to_write = top, Tally(), dict[Member, int]()
        self.failures, self.notes = list[str](), list[str]()

    def plan(self, member: Member, verdict: Verdict) -> Pruned:
        folder = _path(member)
        member.remember_time()
        result = Pruned(str(member.folder), relative_to(self._top, member.folder), verdict.action.value, verdict.reason)
        if verdict.action is Action.KEEP:
            return result
        if obstacle := _obstacle(member):
            return _kept(result, obstacle)
        try:
            if verdict.action is Action.REMOVE:
                return replace(result, bytes=self._tally.freed_by(folder, _doomed(member)))
            doomed, self._to_write[member] = Cut(member, folder).forecast()
            return replace(result, bytes=max(self._tally.freed_by(folder, doomed) - self._to_write[member], 0))
        except CheckpointError as error:
            if _has_changed(member):
                return _kept(result, _IN_USE)
            return self._failed(result, error)

    def carry_out(self, planned: dict[Member, Pruned]) -> dict[Member, Pruned]:
        """What needs no space comes first, since the disk may be full."""
        due = [member for member, result in planned.items() if result.action != Action.KEEP]
        due.sort(key=lambda member: self._to_write.get(member, -1))
        with progress("Pruning", sum(planned[m].bytes + self._to_write.get(m, 0) for m in due)) as advance:
            return {member: self._carry_out(member, planned[member], advance) for member in due}

    def _carry_out(self, member: Member, result: Pruned, advance: ProgressCallback) -> Pruned:
        folder = _path(member)
        try:
            with reporting_os_errors("prune", folder):
                if not folder.is_dir():  # The job has been quicker.
                    return replace(result, bytes=0)
                with unless_in_use(folder) as is_ours:
                    if not is_ours or _has_changed(member):
                        return _kept(result, _IN_USE)
                    if result.action == Action.REMOVE:
                        commit.remove(folder, stock_files=_doomed(member))
                    else:
                        Cut(member, folder).carry_out(advance)
                disk.remove_if_empty(folder)
        except CheckpointError as error:
            return self._failed(result, error)
        if result.action == Action.REMOVE and (left := commit.all_files(folder)):
            self.notes.append(
                f"{escape(member.folder)} still holds {first_few(left)}, which may be yours and not the save's."
            )
        advance(result.bytes)
        return result

    def _failed(self, result: Pruned, error: CheckpointError) -> Pruned:
        with suppress(OSError):
            disk.remove_if_empty(Path(result.path))
        if not os.path.lexists(result.path):
            return _kept(result, "the job has removed it")
        verb = "removed" if result.action == Action.REMOVE else "cut down"
        self.failures.append(f"{escape(result.path)} was not {verb}. {error}")
        return _kept(result, f"could not be {verb}")


def _kept(result: Pruned, reason: str) -> Pruned:
    return replace(result, action=Action.KEEP.value, reason=reason, bytes=0)


def _doomed(member: Member) -> list[str]:
    folder = _path(member)
    every = [name for name in commit.all_files(folder) if name not in (RUN_LOCK, MARK)]
    if HIDDEN.fullmatch(member.name):
        return every
    return sorted({*saved_files(folder), *(name for name in every if name.startswith(f"{STAGING}/"))})


def _obstacle(member: Member) -> str | None:
    folder = _path(member)
    if folder.is_symlink():
        return "it is a link"
    if is_being_read(folder):
        return _IN_USE
    if member.is_finished and not (member.is_plain_stock and member.problems):
        return None
    try:
        changed = max(os.lstat(folder / name).st_mtime for name in ("", *commit.all_files(folder)))
    except FileNotFoundError:  # The job has just moved it.
        return _IN_USE
    return "a job may still be writing it" if time.time() - changed < _IDLE_SECONDS else None


def _has_changed(member: Member) -> bool:
    return not HIDDEN.fullmatch(member.name) and member.has_changed()
