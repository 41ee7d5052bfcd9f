"""`prune`: frees disk space in a run's folder, also beside its job."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from accel_ckpt.catalog.best import require_metric
from accel_ckpt.catalog.catalog import Catalog, State
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import set_aside_in
from accel_ckpt.catalog.retention import RESUMED, Action, Verdict, Wishes, if_damaged, on_request
from accel_ckpt.catalog.rules import Best, Retention, parse_best
from accel_ckpt.commands.prune.cut import Cut, cut_down
from accel_ckpt.commands.prune.files import Tally
from accel_ckpt.commands.prune.plan import checked_plan
from accel_ckpt.commands.prune.remove import files_to_remove, has_changed, is_in_use, remove
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store import disk
from accel_ckpt.store.folder import EVERYTHING, MARK, STAGING, Form, is_bookkeeping, marked_for_deletion
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.leftovers import clear_if_idle, hidden_in, is_left_over
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.transaction import HIDDEN

_IDLE_SECONDS = 600
"""A stock job takes no lock, so only time tells that its save has died."""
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
        damaged: Remove damaged ones, with those that a resume has set aside, unless their weights can be read.
        incomplete: Remove half-written ones: stock ones once they have not changed for ten minutes.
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
    if wishes == Wishes(Retention()):
        raise UsageError(
            "Say what to keep or remove: --keep-last, --keep-every, --keep-best, --keep-resumable, --abandoned, "
            "--damaged or --incomplete."
        )
    if not isinstance(yes, bool):  # "no" would count as true.
        raise UsageError(f"`yes` is True or False, not {yes!r}.")
    top = LocalPath(local_path(run))
    with reporting_os_errors("prune", top):
        catalog = Catalog.read(top)
        if yes and (interrupted := list(filter(_was_interrupted, catalog.own))):
            for entry in interrupted:
                with suppress(PermissionError):  # It is a colleague's, or protected.
                    clear_if_idle(entry.path)
            catalog = Catalog.read(top)
        if rule:
            require_metric(catalog, rule.metric)
        if any(entry.manifest and entry.manifest.nodes for entry in catalog.on_line):
            raise UsageError(
                f"{escape(top)} was saved to several nodes' own disks, so one machine cannot tell which checkpoints "
                "are whole. Give the job `keep_last` or `keep_resumable` instead."
            )
        verdicts = checked_plan(catalog, wishes, reads_all=yes)
        if any(verdict is RESUMED for verdict in verdicts.values()):
            verdicts = dict(_outside_the_run(catalog, wishes)) | verdicts
        pruner = _Pruner(top)
        results = {entry: pruner.plan(entry, verdict) for entry, verdict in verdicts.items()}
        if yes:
            results |= pruner.carry_out(results)
    listed = tuple(results.values())
    return Pruning(yes, sum(each.bytes for each in listed), listed, tuple(pruner.failures), tuple(pruner.notes))


def _was_interrupted(entry: Entry) -> bool:
    """Whether it holds a removal or a cut that was decided, and then killed. A killed save goes only on request."""
    if not is_left_over(entry.path) or (entry.manifest and entry.manifest.nodes):
        return False
    is_doomed = MARK in entry.names and marked_for_deletion(entry.folder) not in ([], EVERYTHING)
    has_other_files = not all(map(is_bookkeeping, entry.names))
    return is_doomed or entry.form is not Form.INCOMPLETE or (STAGING in entry.names and has_other_files)


def _outside_the_run(catalog: Catalog, wishes: Wishes) -> Iterator[tuple[Entry, Verdict]]:
    """What a resume has set aside, and what a killed save left under a hidden name."""
    home = catalog.home
    assert isinstance(home, LocalPath)
    for entry in set_aside_in(home):
        yield entry, Verdict(Action.KEEP, "it is a link") if entry.is_link else if_damaged(entry, wishes)
    for folder in hidden_in(home.path):
        yield Entry(home / folder.name, Form.INCOMPLETE), on_request(State.INCOMPLETE, wishes.incomplete)


class _Pruner:
    def __init__(self, top: LocalPath) -> None:
        self._top, self._tally, self._to_write = top, Tally(), dict[Entry, int]()
        self.failures, self.notes = list[str](), list[str]()

    def plan(self, entry: Entry, verdict: Verdict) -> Pruned:
        result = Pruned(str(entry.folder), relative_to(self._top, entry.folder), verdict.action.value, verdict.reason)
        if verdict.action is Action.KEEP:
            return result
        try:
            with reporting_os_errors("read", entry.folder):
                if obstacle := _obstacle(entry, verdict):
                    return _kept(result, obstacle)
                if verdict.action is Action.REMOVE:
                    return replace(result, bytes=self._tally.freed_by(entry.path, _doomed(entry, result)))
                doomed, self._to_write[entry] = Cut(entry).forecast()
                return replace(result, bytes=max(self._tally.freed_by(entry.path, doomed) - self._to_write[entry], 0))
        except CheckpointError as error:
            return _kept(result, _IN_USE) if has_changed(entry) else self._failed(result, error)

    def carry_out(self, planned: dict[Entry, Pruned]) -> dict[Entry, Pruned]:
        """What needs no space comes first, since the disk may be full."""
        due = [entry for entry, result in planned.items() if result.action != Action.KEEP]
        due.sort(key=lambda entry: self._to_write.get(entry, -1))
        with progress("Pruning", sum(planned[e].bytes + self._to_write.get(e, 0) for e in due)) as advance:
            return {entry: self._carry_out(entry, planned[entry], advance) for entry in due}

    def _carry_out(self, entry: Entry, result: Pruned, advance: ProgressCallback) -> Pruned:
        try:
            with reporting_os_errors("prune", entry.path):
                if not entry.path.exists():  # The job has been quicker.
                    return replace(result, bytes=0)
                if HIDDEN.fullmatch(entry.name):
                    return result if clear_if_idle(entry.path) else _kept(result, _IN_USE)
                if result.action == Action.REMOVE:
                    remove(entry, with_broken=result.reason == State.DAMAGED)
                else:
                    cut_down(entry, advance)
        except Busy:
            return _kept(result, _IN_USE)
        except CheckpointError as error:
            return self._failed(result, error)
        if result.action == Action.REMOVE and (left := disk.files_below(entry.path)):
            self.notes.append(
                f"{escape(entry.folder)} still holds {first_few(left)}, which may be yours and not the save's."
            )
        advance(result.bytes)
        return result

    def _failed(self, result: Pruned, error: CheckpointError) -> Pruned:
        if not os.path.lexists(result.path):
            return _kept(result, "the job has removed it")
        verb = "removed" if result.action == Action.REMOVE else "cut down"
        self.failures.append(f"{escape(result.path)} was not {verb}. {error}")
        return _kept(result, f"could not be {verb}")


def _kept(result: Pruned, reason: str) -> Pruned:
    return replace(result, action=Action.KEEP.value, reason=reason, bytes=0)


def _doomed(entry: Entry, result: Pruned) -> list[str]:
    if entry.path.is_file():
        return [""]
    every = disk.files_below(entry.path)
    if HIDDEN.fullmatch(entry.name):
        return every
    staged = (name for name in every if name.startswith(f"{STAGING}/"))
    return [*files_to_remove(entry, with_broken=result.reason == State.DAMAGED), *staged]


def _obstacle(entry: Entry, verdict: Verdict) -> str | None:
    if is_in_use(entry.path):
        return _IN_USE
    is_locked_by_writers = entry.manifest or STAGING in entry.names or HIDDEN.fullmatch(entry.name)
    if is_locked_by_writers or not (verdict.reason == State.INCOMPLETE or entry.problems):
        return None
    try:
        changed = max(os.lstat(entry.path / name).st_mtime for name in ("", *disk.files_below(entry.path)))
    except FileNotFoundError:  # The job has just moved it.
        return _IN_USE
    return "a job may still be writing it" if time.time() - changed < _IDLE_SECONDS else None
