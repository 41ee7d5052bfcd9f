"""`prune`: frees disk space in a run's folder, also beside its job."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from accel_ckpt.catalog.best import require_metric
from accel_ckpt.catalog.catalog import Catalog, State
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.listing import set_aside_in
from accel_ckpt.catalog.retention import RESUMED, Action, RetentionPlan, Verdict, Wishes, if_damaged, on_request
from accel_ckpt.catalog.rules import Best, Retention, parse_best
from accel_ckpt.commands.prune.bucket import InBucket
from accel_ckpt.commands.prune.plan import checked_plan
from accel_ckpt.commands.prune.remove import has_changed
from accel_ckpt.commands.prune.storage import IN_USE, OnDisk
from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath, Location, relative_to
from accel_ckpt.progress import ProgressCallback, progress
from accel_ckpt.store.folder import Form
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.leftovers import hidden_in
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.remote.buckets import is_bucket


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
        run: The run's folder or its mirror, as a path or a bucket's URL.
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
    top = locate(run)
    if not (isinstance(top, LocalPath) or is_bucket(top)):
        raise UsageError(f"{escape(top)} is neither a folder nor in a bucket, so nothing can be freed there.")
    storage = OnDisk if isinstance(top, LocalPath) else InBucket
    with reporting_os_errors("prune", top):
        catalog = Catalog.read(top)
        if yes and storage(catalog).finish_interrupted():
            catalog = Catalog.read(top.fresh())
        if rule:
            require_metric(catalog, rule.metric)
        if any(entry.is_of_one_node for entry in catalog.on_line):
            raise UsageError(
                f"{escape(top)} was saved to several nodes' own disks, so one machine cannot tell which checkpoints "
                "are whole. Give the job `keep_last` or `keep_resumable` instead."
            )
        verdicts = checked_plan(catalog, wishes, reads_all=yes)
        if any(verdict is RESUMED for verdict in verdicts.values()):
            verdicts = dict(_outside_the_run(catalog, wishes)) | verdicts
        pruner = _Pruner(top, storage(catalog), verdicts)
        results = {entry: pruner.plan(entry) for entry in verdicts}
        if yes:
            results |= pruner.carry_out(results)
    listed = tuple(results.values())
    return Pruning(yes, sum(each.bytes for each in listed), listed, tuple(pruner.failures), tuple(pruner.notes))


def _outside_the_run(catalog: Catalog, wishes: Wishes) -> Iterator[tuple[Entry, Verdict]]:
    """Verdicts for what a resume has set aside, and for what a killed save left under a hidden name."""
    home = catalog.home
    for entry in set_aside_in(home):
        yield entry, Verdict(Action.KEEP, "it is a link") if entry.is_link else if_damaged(entry, wishes)
    if isinstance(home, LocalPath):
        for folder in hidden_in(home.path):
            yield Entry(home / folder.name, Form.INCOMPLETE), on_request(State.INCOMPLETE, wishes.incomplete)


class _Pruner:
    def __init__(self, top: Location, storage: OnDisk | InBucket, verdicts: RetentionPlan) -> None:
        self._top, self._storage, self._verdicts = top, storage, verdicts
        self._to_write: dict[Entry, int] = {}
        self.failures, self.notes = list[str](), list[str]()

    def plan(self, entry: Entry) -> Pruned:
        verdict = self._verdicts[entry]
        result = Pruned(str(entry.folder), relative_to(self._top, entry.folder), verdict.action.value, verdict.reason)
        if verdict.action is Action.KEEP:
            return result
        try:
            with reporting_os_errors("read", entry.folder):
                if obstacle := self._storage.obstacle(entry, verdict):
                    return _kept(result, obstacle)
                deleted, self._to_write[entry] = self._storage.forecast(entry, verdict)
                return replace(result, bytes=max(deleted - self._to_write[entry], 0))
        except CheckpointError as error:
            return _kept(result, IN_USE) if has_changed(entry) else self._failed(entry, result, error)

    def carry_out(self, planned: dict[Entry, Pruned]) -> dict[Entry, Pruned]:
        """Removals come first, and then the cuts that write least, since the disk may be full."""
        due = [entry for entry, result in planned.items() if result.action != Action.KEEP]
        due.sort(key=lambda entry: (planned[entry].action != Action.REMOVE, self._to_write[entry]))
        with progress("Pruning", sum(planned[e].bytes + self._to_write[e] for e in due)) as advance:
            return {entry: self._carry_out(entry, planned[entry], advance) for entry in due}

    def _carry_out(self, entry: Entry, result: Pruned, advance: ProgressCallback) -> Pruned:
        try:
            with reporting_os_errors("prune", entry.folder):
                if _is_gone(entry):  # The job has been quicker.
                    return replace(result, bytes=0)
                left = self._storage.carry_out(entry, self._verdicts[entry], advance)
        except Busy:
            return _kept(result, IN_USE)
        except CheckpointError as error:
            return self._failed(entry, result, error)
        if left:
            self.notes.append(
                f"{escape(entry.folder)} still holds {first_few(left)}, which may be yours and not the save's."
            )
        advance(result.bytes)
        return result

    def _failed(self, entry: Entry, result: Pruned, error: CheckpointError) -> Pruned:
        if _is_gone(entry):
            return _kept(result, "the job has removed it")
        verb = "removed" if result.action == Action.REMOVE else "cut down"
        self.failures.append(f"{escape(result.path)} was not {verb}. {error}")
        return _kept(result, f"could not be {verb}")


def _kept(result: Pruned, reason: str) -> Pruned:
    return replace(result, action=Action.KEEP.value, reason=reason, bytes=0)


def _is_gone(entry: Entry) -> bool:
    place = entry.folder.fresh()
    return not (place.is_dir() or place.is_file())
