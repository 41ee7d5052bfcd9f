"""The folder that a job saves into again and again: its lock, its current line and its retention."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from accel_ckpt.checkpoint.member import Member
from accel_ckpt.commands.prune.cut import Cut
from accel_ckpt.errors import CheckpointError, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store import commit, disk, draft, lineage
from accel_ckpt.store.folder import STAGING, State
from accel_ckpt.store.lineage import Line
from accel_ckpt.store.locks import Lock, is_being_read, lock_run, unless_in_use
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.retention import Best, Retention, best_of, last_healthy
from accel_ckpt.store.run_folder import RunEntry, folders_in, in_order, move_aside
from accel_ckpt.store.run_memory import RunMemory
from accel_ckpt.training.cluster.nodes import Nodes, find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.mirror import Uploads

StockLimit = Callable[[list[RunEntry]], list[RunEntry]]
"""Picks what a stock setting would delete, which takes whole folders."""
T = TypeVar("T")
ByName = dict[str, RunEntry]
_NEWEST = 16
"""How many of the newest checkpoints are read again before an older one is removed in their favour."""
_TRIES = 3


class Run:
    """Methods that take `nodes` or `cluster` are collectives. The others are for a node's leader."""

    def __init__(
        self, folder: Path, retention: Retention, uploads: Uploads | None = None, bookkeeping: Path | None = None
    ) -> None:
        """`bookkeeping` is for a folder in which stock tools would trip on any name that is not a checkpoint's."""
        self.folder, self.retention, self.uploads = folder, retention, uploads
        self.bookkeeping = bookkeeping or folder
        self._lock: Lock | None = None
        self._memory = RunMemory(folder)
        self._leftovers: list[str] | None = None
        """The folders to tidy before the next save. None if a save has not ended, so that it may be any."""
        self._uncuttable: set[str] = set()
        self._warn_once = WarnOnce()

    def nodes(self, action: str, cluster: Cluster) -> Nodes:
        return find_nodes(action, self.folder, cluster, is_run=True)

    def claim(self, action: str, cluster: Cluster) -> Nodes:
        """Takes the lock, and completes whatever save the last job had committed on any node."""
        nodes = self.nodes(action, cluster)

        def lock() -> bool:
            if self._lock:
                self.require_lock()
                return False
            disk.make_folder(self.folder)
            self._lock = lock_run(self.bookkeeping, self.folder)
            return True

        def find_staged() -> list[str]:
            self._leftovers = self._find_leftovers()
            return [name for name in self._leftovers if (self.folder / name / STAGING).is_dir()]

        if nodes.each(action, lock, any):
            staged = nodes.union(action, find_staged)
            settle_commits(action, nodes, [self.folder / name for name in sorted(staged)])
        return nodes

    def require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def release(self) -> None:
        self._lock, self._memory = None, RunMemory(self.folder)

    def _find_leftovers(self) -> list[str]:
        return [name for name in folders_in(LocalPath(self.folder)) if commit.is_left_over(self.folder, name)]

    def entries(self, quickly: bool = False) -> list[RunEntry]:
        return self._memory.entries(quickly)

    def survey(
        self, action: str, nodes: Nodes, find: Callable[[], ByName], decide: Callable[[ByName, list[Line]], T]
    ) -> T:
        """Rank 0 decides by what any node finds, and by all their records. Nodes send it only what it lacks."""
        own: ByName = {}

        def report() -> tuple[ByName, list[Line]]:
            found = own if nodes.is_split else find()
            return {name: e for name, e in found.items() if not nodes.cluster.rank or name not in known}, self.records()

        def merge(reports: list[tuple[ByName, list[Line]]]) -> T:
            entries = {name: entry for found, _ in reports[::-1] for name, entry in found.items()}
            return decide(entries, [record for _, records in reports for record in records])

        if nodes.is_split:
            known = nodes.each(action, lambda: own.update(find()), lambda _: set(own), tell_all=False)
        return nodes.each(action, report, merge)

    def records(self) -> list[Line]:
        return lineage.read_records(LocalPath(self.bookkeeping))

    def record(self, line: Line) -> None:
        """Keeps the line current, should its own checkpoints be damaged or deleted."""
        if line not in self.records():
            lineage.write_record(LocalPath(self.bookkeeping), line)
        if self.uploads:
            self.uploads.add_record(line)

    def note_change(self, name: str) -> None:
        self._memory.forget(name)

    def note_first_save(self, manifest: Manifest, is_first_rank: bool) -> None:
        """After the commit that begins a stretch."""
        line, entries = Line.ending_in(manifest), self.entries(quickly=True)
        abandoned = [entry.name for entry in entries if not line.holds(entry)]
        if abandoned or self.records():
            self.record(line)
        if abandoned and is_first_rank:
            self._warn_once(
                f"The run has left {first_few(abandoned)} behind. Abandoned checkpoints are not resumed, counted or "
                f"deleted. Once you do not need them, run `accel-ckpt prune {self.folder} --abandoned`."
            )

    def next_number(self, cluster: Cluster) -> int:
        """For automatic naming, which must not reuse the name of an abandoned checkpoint either."""

        def after_own() -> int:
            return max((entry.number + 1 for entry in self.entries() if entry.state is not State.INCOMPLETE), default=0)

        return self.nodes("load_state", cluster).each("load_state", after_own, sorted)[-1]

    def clear_leftovers(self) -> None:
        known, self._leftovers = self._leftovers, None
        draft.clear_hidden(self.bookkeeping)
        for name in self._find_leftovers() if known is None else known:
            if commit.is_left_over(self.folder, name) and not (self.folder / name).is_symlink():
                draft.clear_if_idle(self.folder / name)

    def must_keep(self, old: RunEntry, new: Manifest) -> bool:
        """Whether the `new` save may not take the place of the `old` one, which has its name."""
        for _ in range(_TRIES):
            verdict, trusted = self._judge(old, new)
            if self._memory.confirm(entry.name for entry in trusted):
                return verdict
        return True

    def _judge(self, old: RunEntry, new: Manifest) -> tuple[bool, list[RunEntry]]:
        """Also returns the checkpoints on whose account `old` could go."""
        self._memory.confirm([old.name])
        entries, line, rule = self.entries(quickly=True), Line.ending_in(new), self.retention.keep_best
        healthy = last_healthy([*filter(line.holds, entries), RunEntry(old.folder, old.state, new)])
        trusted = [healthy] if healthy else []
        if healthy.key == old.key if healthy else old.is_healthier_than(new):
            return True, []
        if old.manifest is None:
            return False, trusted
        is_same_state = line.holds(old) and old.manifest.optimizer_steps == new.optimizer_steps
        if rule is None or is_same_state or not old.is_named_automatically:
            return False, trusted
        best = _best_among([*entries, RunEntry(old.folder, old.state, new)], rule)
        return any(entry.key == old.key for entry in best), [*trusted, *best]

    def prune(
        self, nodes: Nodes, stock_limit: StockLimit | None, committed: str | None = None, is_resumable: bool = False
    ) -> None:
        """Ends a save. What was just `committed` is the newest, whatever else lies there."""
        try:
            if self.retention.is_set or stock_limit:
                self._remove_surplus(nodes, stock_limit, committed)
            if self.retention.keep_resumable and is_resumable:
                self._cut_down(nodes, committed)
            self._leftovers = self._memory.untidy()
        except CheckpointError as error:  # Too many checkpoints are no reason to end a job.
            if nodes.cluster.rank == 0:
                logger.warning(f"Checkpoints that {self.folder} need not keep could not be removed: {error}")

    def _remove_surplus(self, nodes: Nodes, stock_limit: StockLimit | None, committed: str | None) -> None:
        """Rank 0 decides for all nodes, from memory. If a folder has changed that this rests on, it decides again."""

        def find() -> ByName:
            return {entry.name: entry for entry in self.entries(quickly=committed is not None)}

        def choose(found: ByName, records: list[Line]) -> tuple[list[str], list[str]]:
            on_the_line = _on_the_line(found.values(), records, committed)
            doomed = [entry.name for entry in self._doomed(on_the_line, stock_limit)]
            return doomed, [entry.name for entry in self._trusted(on_the_line)]

        def confirm() -> set[str] | None:
            return set(filter(self._is_in_use, doomed)) if self._memory.confirm({*doomed, *trusted}) else None

        def spare(in_use: list[set[str] | None]) -> list[str] | None:
            spared = set[str]().union(*filter(None, in_use))
            return None if None in in_use else [name for name in doomed if name not in spared]

        def remove() -> None:
            for name in filter(lambda name: (self.folder / name).is_dir(), confirmed or []):
                self.note_change(name)
                commit.remove(self.folder / name, everything=stock_limit is not None)

        for _ in range(_TRIES):
            doomed, trusted = self.survey("save_state", nodes, find, choose)
            if not doomed:
                return
            if (confirmed := nodes.each("save_state", confirm, spare)) is not None:
                nodes.each("save_state", remove)
                return

    def _cut_down(self, nodes: Nodes, committed: str | None) -> None:
        """Rank 0's node has the unsharded copy, and so keeps the weights. Other nodes then remove their parts."""

        def choose() -> list[RunEntry]:
            if nodes.cluster.is_terminating():
                return []
            line = _on_the_line(self.entries(quickly=True), self.records(), committed)
            whole = [e for e in line if e.manifest and e.is_named_automatically and not e.is_weights_only]
            due, healthy = [whole[index] for index in self.retention.cut(whole)], last_healthy(line)
            due = [entry for entry in due if entry is not healthy and entry.key not in self._uncuttable]
            if due:  # Trainer may end by loading its best, and by deleting all others.
                state = Member(whole[-1]).trainer_state
                due = [entry for entry in due if not state or entry.name != state.best]
            trusted = [*due, *whole[-(self.retention.keep_resumable or 1) :], *filter(None, [healthy])]
            return due if due and self._memory.confirm(entry.name for entry in trusted) else []

        def remove_parts() -> None:
            for name in (name for name in done if nodes.cluster.rank and (self.folder / name).is_dir()):
                self.note_change(name)
                commit.remove(self.folder / name)

        done = nodes.cluster.on_first("save_state", lambda: [entry.name for entry in choose() if self._cut(entry)])
        if done and nodes.is_split:
            nodes.each("save_state", remove_parts)

    def _cut(self, entry: RunEntry) -> bool:
        if self._is_in_use(entry.name):
            return False
        self.note_change(entry.name)
        try:
            with reporting_os_errors("cut down", entry.folder), unless_in_use(self.folder / entry.name) as is_ours:
                if is_ours:
                    Cut(Member(entry), self.folder / entry.name).carry_out(lambda _: None)
                return is_ours
        except CheckpointError as error:
            self._uncuttable.add(entry.key)
            logger.warning(f"{entry.folder} stays whole, as it could not be cut down to its weights. {error}")
            return False

    def _trusted(self, on_the_line: list[RunEntry]) -> list[RunEntry]:
        """Those for whose sake others are removed."""
        counted, rule = [entry for entry in on_the_line if entry.is_named_automatically], self.retention.keep_best
        best = _best_among(counted, rule) if rule else []
        return [*on_the_line[-1:], *counted[-_NEWEST:], *best, *filter(None, [last_healthy(on_the_line)])]

    def _is_in_use(self, name: str) -> bool:
        """A link leads to another run's checkpoint, or to one that the user has moved away to keep."""
        folder = self.folder / name
        return folder.is_symlink() or is_being_read(folder) or bool(self.uploads and self.uploads.holds(folder))

    def _doomed(self, on_the_line: list[RunEntry], stock_limit: StockLimit | None) -> list[RunEntry]:
        entries = [entry for entry in on_the_line if entry.is_named_automatically]
        ours = [entry for entry in entries if entry.manifest]
        kept, rule = self.retention.keep(ours), self.retention.keep_best
        if rule and not any(rule.metric in entry.metrics for entry in ours):
            self._warn_once(f"No checkpoint has the metric '{rule.metric}' of `keep_best` yet, so none is removed.")
        self._warn_of_missed_milestone(ours[-2:])
        if stock_limit is None:
            doomed = [entry for index, entry in enumerate(ours) if index not in kept]
        else:
            spared = {ours[index].key for index in kept} if self.retention.is_set else set()
            doomed = [entry for entry in stock_limit(entries) if not entry.error and entry.key not in spared]
        healthy = last_healthy(on_the_line)
        return [entry for entry in doomed if entry is not healthy]

    def _warn_of_missed_milestone(self, newest: list[RunEntry]) -> None:
        if not (every := self.retention.keep_every) or not newest or any(map(self.retention.is_milestone, newest)):
            return
        if newest[0].step < (step := newest[-1].step // every * every):
            self._warn_once(
                f"`keep_every` has no checkpoint of step {step} to keep. Save at multiples of {every}. If your own "
                "count differs, as it does once fp16 has skipped a step, pass it as save_state(step=).",
                topic="milestone",
            )

    def set_aside(self, folder: Path) -> None:
        if folder.is_dir():
            target = move_aside(folder, self.bookkeeping)
            logger.warning(f"The damaged {folder.name} was moved to {target}. Nothing was deleted.")

    def quarantine(self, cluster: Cluster, damaged: list[Path]) -> None:
        """Once an older checkpoint has loaded, or none was found."""

        def set_aside() -> None:
            for folder in damaged:
                self.set_aside(folder)
            self.clear_leftovers()
            self._leftovers = []

        self.nodes("resume", cluster).each("resume", set_aside)


def _best_among(entries: list[RunEntry], rule: Best) -> list[RunEntry]:
    ours = [entry for entry in entries if entry.manifest]
    return [ours[index] for index in best_of(ours, rule)]


def _on_the_line(found: Iterable[RunEntry], records: list[Line], committed: str | None) -> list[RunEntry]:
    entries = sorted(in_order(found), key=lambda entry: entry.name == committed)
    return list(filter(Line.of(entries, records).holds, entries))
