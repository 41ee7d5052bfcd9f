"""The folder that a job saves into again and again: its lock, its catalog and its retention."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from accel_ckpt.catalog import lineage
from accel_ckpt.catalog.best import best_of
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.links import spare_linked
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.memory import RunMemory
from accel_ckpt.catalog.retention import (
    RESUMED,
    Action,
    StockLimit,
    Wishes,
    is_milestone,
    retention_plan,
    why_it_must_stay,
)
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.commands.prune.cut import cut_down
from accel_ckpt.commands.prune.remove import is_in_use, remove
from accel_ckpt.errors import CheckpointError, describe_os_error, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.folder import STAGING, Form
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.leftovers import clear_if_idle, hidden_in, is_left_over
from accel_ckpt.store.locks import WriterLock, lock_run
from accel_ckpt.store.run_folder import move_aside
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads

T = TypeVar("T")
_NEWEST = 16
"""How many of the newest checkpoints are read again before an older one is removed in their favour."""
_MOST_TRIES = 3


class _ToPrune(NamedTuple):
    """What retention has decided. Checkpoints are given by name, so that each node can carry it out."""

    to_remove: list[str]
    to_cut: list[str]
    trusted: list[str]
    """The kept checkpoints on which the decision rests. They are read again before any other goes."""


class Run:
    """Methods that take `nodes` or `cluster` are collectives. The others are for a node's leader."""

    def __init__(
        self, folder: Path, retention: Retention, uploads: Uploads | None = None, bookkeeping: Path | None = None
    ) -> None:
        """`bookkeeping` is for a folder in which stock tools would trip on any name that is not a checkpoint's."""
        self.folder, self.retention, self.uploads = folder, retention, uploads
        self.bookkeeping = bookkeeping or folder
        self.trainer, self.setup = 0, ""
        """Which of the script's Trainers uses the folder, as a `Lineage` records it."""
        self.keeps_to_its_trainer = False
        """Whether the other Trainers' checkpoints count as other runs'."""
        self._lock: WriterLock | None = None
        self._memory = RunMemory(folder)
        self._is_save_under_way = False
        """Whether a save has begun and not ended. If it has failed, it may have left what the memory does not know."""
        self._uncuttable: set[str] = set()
        """Checkpoints that could not be cut down, and are not tried again."""
        self._warn_once = WarnOnce()

    def nodes(self, action: str, cluster: Cluster) -> Nodes:
        return find_nodes(action, self.folder, cluster, is_run=True)

    def claim(self, action: str, cluster: Cluster) -> Nodes:
        return self.claim_on(action, self.nodes(action, cluster))

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def claim_on(self, action: str, nodes: Nodes) -> Nodes:
        """Takes the lock, and completes whatever save the last job had committed on any node."""

        def lock() -> bool:
            if self._lock:
                self.require_lock()
                return False
            disk.make_folder(self.folder)
            self._lock = lock_run(self.folder, self.bookkeeping)
            return True

        def find_staged() -> list[str]:
            self.entries()
            return [name for name in self._memory.untidy() if (self.folder / name / STAGING).is_dir()]

        if nodes.each(action, lock, any):
            staged = nodes.union(action, find_staged)
            settle_commits(action, nodes, [self.folder / name for name in sorted(staged)])
        return nodes

    def require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def release(self) -> None:
        self._lock, self._memory = None, RunMemory(self.folder)

    # What it holds.

    def entries(self, quickly: bool = False) -> list[Entry]:
        return self._memory.entries(quickly)

    def records(self) -> list[Line]:
        return lineage.read_records(LocalPath(self.bookkeeping))

    def catalog_of(self, entries: Iterable[Entry], records: list[Line] | None = None) -> Catalog:
        records = self.records() if records is None else records
        trainer = self.trainer if self.keeps_to_its_trainer else None
        return Catalog(LocalPath(self.folder), entries, records, trainer, looks=False)

    def survey(self, action: str, nodes: Nodes, find: Callable[[], list[Entry]], decide: Callable[[Catalog], T]) -> T:
        """Each node lists its entries with `find`. Rank 0 makes one catalog of them all, and decides from that."""
        here = LocalPath(self.folder)
        own: dict[str, Entry] = {}
        on_first_node: set[str] = set()

        def list_own() -> None:
            own.update({relative_to(here, entry.folder): entry for entry in find()})

        def finished_names(_: object) -> set[str]:
            return {name for name, entry in own.items() if entry.form is not Form.INCOMPLETE}

        def report() -> tuple[dict[str, Entry], list[Line]]:
            if not nodes.is_split:
                list_own()
            if nodes.cluster.rank == 0:
                return own, self.records()
            return {name: entry for name, entry in own.items() if name not in on_first_node}, self.records()

        def merge(reports: list[tuple[dict[str, Entry], list[Line]]]) -> T:
            entries: dict[str, Entry] = {}
            records: list[Line] = []
            for found, of_node in reports:
                records += of_node
                for name, entry in found.items():
                    if name not in entries or entries[name].form is Form.INCOMPLETE:
                        # The run's folder may have another path on each node.
                        entries[name] = replace(entry, folder=here / name) if nodes.is_split else entry
            return decide(self.catalog_of(entries.values(), records))

        if nodes.is_split:  # The other nodes then send only what rank 0's lacks.
            on_first_node = nodes.each(action, list_own, finished_names, tell_all=False)
        return nodes.each(action, report, merge)

    def next_number(self, cluster: Cluster) -> int:
        """For automatic naming, which must not reuse the name of an abandoned checkpoint either."""

        def after_own() -> int:
            taken = (e for e in self.entries() if e.is_named_automatically and e.form is not Form.INCOMPLETE)
            return max((entry.number + 1 for entry in taken), default=0)

        return self.nodes("load_state", cluster).each("load_state", after_own, lambda numbers: max(numbers))

    # What a save changes.

    def record(self, line: Line) -> None:
        """Records the line as the current one, so that it stays so if its own checkpoints are damaged or deleted."""
        if line not in self.records():
            lineage.write_record(LocalPath(self.bookkeeping), line)
        if self.uploads:
            self.uploads.add_record(line)

    def note_change(self, name: str) -> None:
        self._memory.forget(name)

    def note_first_save(self, line: Line, is_first_rank: bool) -> None:
        """After the commit of a save that starts a branch. Warns of the checkpoints that this abandons."""
        catalog = self.catalog_of(self.entries(quickly=True))
        abandoned = [entry for entry in catalog.own if not line.holds(entry)]
        if abandoned or self.records():
            self.record(line)
        names = [entry.name for entry in abandoned if not line.has_superseded(entry)]
        if is_first_rank and names:
            self._warn_once(
                f"The run has left {first_few(names)} behind. Abandoned checkpoints are not resumed, counted or "
                f"deleted. Once you do not need them, run `accel-ckpt prune {self.folder} --abandoned`."
            )

    def why_it_must_stay(self, new: Entry) -> str | None:
        """Why the `new` save may not take the place of the checkpoint that has its name."""
        for _ in range(_MOST_TRIES):
            self._memory.confirm([new.name])
            entries = self.entries(quickly=True)
            old = next((entry for entry in entries if entry.name == new.name), None)
            if old is None:
                return None
            catalog = self.catalog_of([*entries, new])
            reason = why_it_must_stay(catalog, old, new, self.retention)
            if reason or self._memory.confirm(self._to_prune(catalog, None).trusted):
                return reason
        return "a checkpoint that may still be needed"

    def prune(self, nodes: Nodes, stock_limit: StockLimit | None, may_cut: bool = False, quickly: bool = False) -> None:
        """Carries out retention. It is the last step of a save."""
        try:
            if self.retention.is_set or stock_limit or (may_cut and self.retention.keep_resumable):
                self._prune(nodes, stock_limit, may_cut, quickly)
            self._is_save_under_way = False
        except CheckpointError as error:  # Too many checkpoints are no reason to end a job.
            if nodes.cluster.rank == 0:
                logger.warning(f"Checkpoints that {self.folder} need not keep could not be removed: {error}")

    def _prune(self, nodes: Nodes, stock_limit: StockLimit | None, may_cut: bool, quickly: bool) -> None:
        """Rank 0 decides for all nodes, from memory. If a folder that this rests on has changed, it decides again."""

        def decide(catalog: Catalog) -> _ToPrune:
            self._warn_of_idle_rules(catalog)
            due = self._to_prune(catalog, stock_limit)
            return due if may_cut and not nodes.cluster.is_terminating() else due._replace(to_cut=[])

        def find_in_use(due: _ToPrune) -> set[str] | None:
            """None if the decision is outdated."""
            names = [*due.to_remove, *due.to_cut]
            if not self._memory.confirm({*names, *due.trusted}):
                return None
            return set(filter(self._is_in_use, names))

        def join(found: list[set[str] | None]) -> set[str] | None:
            return None if None in found else set[str]().union(*filter(None, found))

        for _ in range(_MOST_TRIES):
            due = self.survey("save_state", nodes, lambda: self.entries(quickly), decide)
            if not (due.to_remove or due.to_cut):
                return
            in_use = nodes.each("save_state", partial(find_in_use, due), join)
            if in_use is not None:
                to_remove = [name for name in due.to_remove if name not in in_use]
                nodes.each("save_state", partial(self._remove, to_remove, everything=stock_limit is not None))
                self._cut_on_all_nodes(nodes, [name for name in due.to_cut if name not in in_use])
                return

    def _cut_on_all_nodes(self, nodes: Nodes, names: list[str]) -> None:
        """Rank 0's node has the unsharded copy, and so keeps the weights. Other nodes then remove their parts."""
        if not names:
            return
        done = nodes.cluster.on_first("save_state", partial(self._cut, names))
        if done and nodes.is_split:
            nodes.each("save_state", partial(self._remove, done if nodes.cluster.rank else []))

    def _to_prune(self, catalog: Catalog, stock_limit: StockLimit | None) -> _ToPrune:
        plan = retention_plan(catalog, Wishes(self.retention, of_a_job=True, stock_limit=stock_limit))
        kept = [entry for entry in catalog.counted if plan[entry].action is not Action.REMOVE]
        trusted = [*kept[-_NEWEST:], *(entry for entry, verdict in plan.items() if verdict is RESUMED)]
        if rule := self.retention.keep_best:
            trusted += best_of(kept, rule)
        if stock_limit is None:
            plan = spare_linked(plan, catalog, searched=trusted)
        to_remove = [entry.name for entry, verdict in plan.items() if verdict.action is Action.REMOVE]
        to_cut = [e.name for e in kept if plan[e].action is Action.CUT_DOWN and e.key not in self._uncuttable]
        return _ToPrune(to_remove, to_cut, [entry.name for entry in trusted])

    def _is_in_use(self, name: str) -> bool:
        folder = self.folder / name
        is_uploading = self.uploads is not None and self.uploads.holds(folder)
        try:
            return is_uploading or folder.is_symlink() or is_in_use(folder)
        except (OSError, CheckpointError):  # It is not ours to look into.
            return True

    def _entries_to_change(self, names: list[str]) -> Iterator[Entry]:
        """Reads each anew when its turn comes."""
        for name in names:
            self.note_change(name)
            if entry := read_entry(LocalPath(self.folder / name)):
                yield entry

    def _remove(self, names: list[str], everything: bool = False) -> None:
        """A checkpoint that cannot be removed gets a warning, and the others still go."""
        for entry in self._entries_to_change(names):
            try:
                with reporting_os_errors("remove", entry.folder), suppress(Busy):
                    remove(entry, everything=everything)
            except CheckpointError as error:
                self._warn_once(f"{entry.folder} need not be kept, but could not be removed. {error}", entry.name)

    def _cut(self, names: list[str]) -> list[str]:
        """Returns those that were cut down."""
        done = []
        for entry in self._entries_to_change(names):
            try:
                with reporting_os_errors("cut down", entry.folder), suppress(Busy):
                    cut_down(entry)
                    done.append(entry.name)
            except CheckpointError as error:
                self._uncuttable.add(entry.key)
                logger.warning(f"{entry.folder} stays whole, as it could not be cut down to its weights. {error}")
        return done

    def _warn_of_idle_rules(self, catalog: Catalog) -> None:
        """Warns if `keep_best` or `keep_every` finds nothing to keep."""
        ours = [entry for entry in catalog.counted if entry.manifest and entry.is_named_automatically]
        rule, every, newest = self.retention.keep_best, self.retention.keep_every, ours[-2:]
        if rule and not any(rule.metric in entry.metrics for entry in ours):
            self._warn_once(f"No checkpoint has the metric '{rule.metric}' of `keep_best` yet, so none is removed.")
        if not (every and newest) or any(is_milestone(entry, self.retention) for entry in newest):
            return
        step = newest[-1].step // every * every
        if newest[0].step < step:
            self._warn_once(
                f"`keep_every` has no checkpoint of step {step} to keep. Save at multiples of {every}. If your own "
                "count differs, as it does once fp16 has skipped a step, pass it as save_state(step=).",
                topic="milestone",
            )

    # What a crash or damage has left.

    def leftovers(self) -> list[Path]:
        """What earlier saves have left unfinished. Asking for that is the first step of a save."""
        if self._is_save_under_way:
            self.entries()
        self._is_save_under_way = True
        untidy = (self.folder / name for name in self._memory.untidy())
        return [*hidden_in(self.bookkeeping), *filter(is_left_over, untidy)]

    def set_aside(self, folder: Path) -> None:
        try:
            if folder.is_dir():
                target = move_aside(folder, self.bookkeeping)
                logger.warning(f"The damaged {folder.name} was moved to {target}. Nothing was deleted.")
        except PermissionError as error:
            logger.warning(f"The damaged {folder.name} stays where it is. {describe_os_error('move', folder, error)}")

    def quarantine(self, cluster: Cluster, damaged: list[Path]) -> None:
        """Moves the damaged checkpoints away. Call it once an older one has loaded, or none was found."""

        def set_aside() -> None:
            for folder in damaged:
                self.set_aside(folder)
            clear_away(self.leftovers(), self._warn_once)
            self._is_save_under_way = False

        self.nodes("resume", cluster).each("resume", set_aside)


def clear_away(leftovers: Iterable[Path], warn_once: WarnOnce) -> None:
    for folder in leftovers:
        try:
            clear_if_idle(folder)
        except (OSError, CheckpointError) as error:  # It may be a colleague's.
            warn_once(f"What an earlier save left in {folder} was not cleared away: {error}", "leftovers")
